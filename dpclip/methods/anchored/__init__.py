"""Anchored negatives: no private unit is another's negative, so each unit is clipped alone."""

from pathlib import Path
from typing import Any, cast

from dpclip.config import BudgetConfig, DPConfig
from dpclip.data.units import Units
from dpclip.errors import UserError
from dpclip.methods.anchored.banks import bank_of, kind_of_negatives, sketched_sides
from dpclip.methods.anchored.loss import AnchoredObjective
from dpclip.methods.anchored.sketch_file import SketchFile
from dpclip.methods.clipped import ClippedMethod
from dpclip.models.pairs import PairEncoder
from dpclip.privacy.anchored import AnchoredMechanism
from dpclip.privacy.plan import UnitPlan


class Anchored(ClippedMethod):
    takes_negatives, units_a_term = True, 1

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        if not isinstance(config, DPConfig):
            return
        if config.tune != "head" and config.freeze is None:
            raise UserError(
                f"--method anchored --tune {config.tune} trains one tower against negatives from the other. "
                "Name the other with --freeze text or --freeze image, or use --tune head."
            )
        if config.tune != "head" and config.freeze == "image" and config.negatives == "classes":
            raise UserError("Class prompts are negatives for images only. Use --freeze text, or --tune head.")
        if config.tune != "head" and config.precondition:
            raise UserError("--precondition is for --tune head. Drop one of them.")
        if config.views:
            raise UserError("Views are negatives within a group, and anchored has no groups. Drop --views.")

    def create_plan(self, **sizes_and_budget: Any) -> UnitPlan:
        towers = len(sketched_sides(self.config))
        return UnitPlan.create(sketched_towers=towers, sketch_share=self.config.sketch_share, **sizes_and_budget)

    def objective(self, pairs: PairEncoder, config: DPConfig, units: Units, scratch: Path | None) -> AnchoredObjective:
        return AnchoredObjective(pairs, config, bank_of(pairs, config, units, scratch))

    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> AnchoredMechanism:
        return AnchoredMechanism(
            cast(UnitPlan, self.plan),
            ledger_path,
            insecure_seed,
            resume=resume,
            population=self.population,
            negatives=kind_of_negatives(self.config),
            has_sketch=resume and bool(SketchFile(ledger_path.parent).copies),
        )

    def describe(self) -> dict[str, Any]:
        noises = [event.noise_multiplier for event in self.plan.sketch_events]
        return super().describe() | {"negatives": kind_of_negatives(self.config), "sketch_noise_multipliers": noises}
