"""Moments: a closed form for the head, from noisy means and products of the frozen towers' embeddings."""

from pathlib import Path
from typing import Any

from dpclip.config import BudgetConfig, DPConfig, flag
from dpclip.data.units import Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.methods.base import PrivateMethod, given_step_settings
from dpclip.methods.moments.closed_form import ClosedForm
from dpclip.privacy.moments import MomentsMechanism, MomentsPlan
from dpclip.utils.errors import UserError


class Moments(PrivateMethod):
    takes_steps, can_select, units_per_term = False, False, 1

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        if config.tune != "head":
            raise UserError(f"--method moments changes the head alone. Drop --tune {config.tune}, or use --method gcl.")
        for name in given_step_settings(config):
            raise UserError(f"--method moments takes no steps, and so no {flag(name)}. Drop one of them.")

    def default_batch_size(self) -> int:
        return self.units

    def default_steps(self) -> int:
        return 1

    def create_plan(self, **sizes_and_budget: Any) -> MomentsPlan:
        sizes_and_budget["clip_norm"] = 1.0
        return MomentsPlan.create(**sizes_and_budget)

    def objective(self, pairs: PairEncoder, config: DPConfig, units: Units, scratch: Path | None) -> ClosedForm:
        return ClosedForm(pairs, config)

    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> MomentsMechanism:
        return MomentsMechanism(self.plan, ledger_path, insecure_seed, resume=resume, population=self.population)

    def describe(self) -> dict[str, Any]:
        noises = [event.noise_multiplier for event in self.plan.sketch_events]
        return super().describe() | {"sketches": 1, "sketch_noise_multipliers": noises}
