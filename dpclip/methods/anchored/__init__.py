"""Anchored negatives: no private unit is another's negative, so each unit is clipped alone."""

import math
from pathlib import Path
from typing import Any, cast

from dpclip.config import BudgetConfig, DPConfig
from dpclip.data.units import Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.methods.anchored.banks import bank_of, banked_sides, kind_of_negatives, sketched_sides
from dpclip.methods.anchored.loss import AnchoredObjective
from dpclip.methods.base import LARGEST_BATCH, PrivateMethod
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.privacy.anchored import AnchoredMechanism
from dpclip.privacy.plan import UnitPlan
from dpclip.utils.errors import UserError

_PHASE_STEPS, _PHASE_EPOCHS, _MOST_PHASES = 16, 2, 8  # a phase in which towers train is the longer of the first two
_LEAST_BATCH, _LEAST_RATE, _MOST_RATE, _RATE_AN_EPSILON = 256, 0.05, 0.1, 1 / 80  # of lora+head
_LEAST_HEAD_STEPS, _MOST_HEAD_STEPS = 40, 400
_BUDGET_A_HEAD_STEP = 140  # in N × ε


class Anchored(PrivateMethod):
    takes_negatives, units_per_term = True, 1

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        if not isinstance(config, DPConfig):
            return
        if config.negatives == "classes" and "text" in config.trained_towers:
            raise UserError("Class prompts are negatives for images only. Use --freeze text, or --tune head.")
        if config.precondition and not config.trains_head:
            raise UserError("--precondition is for --tune head and lora+head. Drop one of them.")
        if config.views:
            raise UserError("Views are negatives within a group, and anchored has no groups. Drop --views.")

    def default_batch_size(self) -> int:
        if self.config.tune != "lora+head":
            return super().default_batch_size()
        # Small batches save the adapter time. But they bring σ below 1 at a high ε, where a step wastes half its cost.
        size = math.ceil(self.units * min(_MOST_RATE, max(_LEAST_RATE, (self.rough_epsilon or 1) * _RATE_AN_EPSILON)))
        return min(LARGEST_BATCH, size if self.config.selective_release else max(_LEAST_BATCH, size))

    def default_adapter_steps(self) -> int:
        return max(_PHASE_STEPS, self.steps_for(1))

    def default_steps(self) -> int:
        """Steps share the budget equally. An adapter needs little of a large one, so the head's cheap steps take it."""
        if self.config.tune != "lora+head":
            return super().default_steps()
        adapter_steps = self.config.adapter_steps or self.default_adapter_steps()
        wanted = round(self.units * (self.rough_epsilon or 1) / _BUDGET_A_HEAD_STEP)
        return adapter_steps + max(adapter_steps, min(_MOST_HEAD_STEPS, max(_LEAST_HEAD_STEPS, wanted)))

    @property
    def phase_starts(self) -> set[int]:
        return super().phase_starts | {*self._renewals()}

    def _renewals(self) -> tuple[int, ...]:
        """A bank goes stale as its tower trains, so it is renewed now and then, and once the tower has stopped."""
        moving, config = self.tower_steps, self.config
        if not set(banked_sides(config)) & set(config.trained_towers):
            return ()
        longest = max(_PHASE_STEPS, self.steps_for(_PHASE_EPOCHS))
        parts = min(_MOST_PHASES, max(round(len(moving) / longest), 1 if moving.stop < self.steps else 2))
        ends = {len(moving) * part // parts for part in range(1, parts + 1)}
        return tuple(sorted(ends - {0, self.steps}))

    def create_plan(self, **sizes_and_budget: Any) -> UnitPlan:
        towers, share = len(sketched_sides(self.config)), self.config.sketch_share
        return UnitPlan.create(
            sketched_towers=towers, sketch_share=share, renewals=self._renewals(), **sizes_and_budget
        )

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

    @property
    def releases(self) -> dict[str, list[str]]:
        return super().releases | ({"sketched": sides} if (sides := sketched_sides(self.config)) else {})

    def describe(self) -> dict[str, Any]:
        noises = [event.noise_multiplier for event in self.plan.sketch_events]
        sketches = {"sketches": len(self.plan.phase_starts) if noises else 0, "sketch_noise_multipliers": noises}
        return super().describe() | {"negatives": kind_of_negatives(self.config)} | sketches
