"""Moments: embed each unit once, release noisy means and products, and compute the head from those in closed form."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpclip.config import BudgetConfig, DPConfig, flag
from dpclip.methods.base import PrivateMethod, given_step_settings
from dpclip.privacy.moments import MomentsMechanism, MomentsPlan
from dpclip.utils.errors import UserError

if TYPE_CHECKING:
    from dpclip.data.units import Units
    from dpclip.encoding.pairs import PairEncoder
    from dpclip.methods.base.contrastive import ContrastiveObjective


class Moments(PrivateMethod):
    """Every unit takes part in nine releases. The loop counts them as one step, which has no gradient."""

    takes_steps = False
    takes_selective_release = False
    texts_per_image = 8

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        if config.tune != "head":
            raise UserError(f"--method moments changes the head alone. Drop --tune {config.tune}, or use --method gcl.")
        if given := given_step_settings(config):
            raise UserError(f"--method moments takes no steps, and so no {flag(given[0])}. Drop one of them.")

    def default_batch_size(self) -> int:
        return self.units

    def default_steps(self) -> int:
        return 1

    def create_plan(self, **sizes_and_budget: Any) -> MomentsPlan:
        sizes_and_budget["clip_norm"] = 1.0
        return MomentsPlan.create(**sizes_and_budget)

    def objective(
        self, pairs: "PairEncoder", config: DPConfig, units: "Units", scratch: Path | None
    ) -> "ContrastiveObjective":
        from dpclip.methods.moments.closed_form import ClosedForm

        return ClosedForm(pairs, config, self.texts_per_image)

    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> MomentsMechanism:
        return MomentsMechanism(self.plan, ledger_path, insecure_seed, resume=resume, population=self.population)

    def describe(self) -> dict[str, Any]:
        noises = [event.noise_multiplier for event in self.plan.sketch_events]
        return super().describe() | {"sketches": 1, "sketch_noise_multipliers": noises}
