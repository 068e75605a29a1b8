"""Anchored negatives: each pair meets a bank that holds no private pair, so each unit is clipped alone.

`objective.py` has the loss, and `banks.py` the negatives.

A bank goes stale as its tower trains. `head`, and one tower against the other's frozen bank, need one
sketch. `lora+head` takes one before the adapter trains and one after. Two towers take one for about every 2 epochs and
16 steps, and 2 to 8 in all.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from dpclip.config import BudgetConfig, DPConfig
from dpclip.methods.anchored.sides import banked_sides, kind_of_negatives, sketched_sides
from dpclip.methods.base import LARGEST_BATCH, PrivateMethod
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.privacy.plan import UnitPlan
from dpclip.privacy.sketch import AnchoredMechanism
from dpclip.utils.errors import UserError

if TYPE_CHECKING:
    from dpclip.data.units import Units
    from dpclip.encoding.pairs import PairEncoder
    from dpclip.methods.base.contrastive import ContrastiveObjective

_PHASE_STEPS, _PHASE_EPOCHS, _MAX_PHASES = 16, 2, 8  # a phase in which towers train is the longer of the first two


class Anchored(PrivateMethod):
    """A term is one unit, as in plain DP-SGD.

    With `lora+head`, the default batch is Nε/80, kept between N/20 and N/10, and between 256 and 8,192. The adapter
    gets an epoch and at least 16 steps. The head gets Nε/140 steps, kept between 40 and 400, and no fewer than that.
    """

    takes_negatives = True

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        if config.negatives == "classes" and "text" in config.trained_towers:
            raise UserError("Class prompts are negatives for images only. Use --freeze text, or --tune head.")
        if config.precondition and not config.trains_head:
            raise UserError("--precondition is for --tune head and lora+head. Drop one of them.")
        if config.views:
            raise UserError("Views are negatives within a group, and anchored has no groups. Drop --views.")

    @property
    def _rough_epsilon(self) -> float:
        if self.payment and self.config.share:  # a Rényi cost grows with the square of ε
            return self.payment.account.cap.epsilon * self.config.share**0.5
        return self.nominal_epsilon or 1

    def default_batch_size(self) -> int:
        if self.config.tune != "lora+head":
            return super().default_batch_size()
        # Small batches save the adapter time. But they bring σ below 1 at a high ε, where a step wastes half its cost.
        size = math.ceil(self.units * min(0.1, max(0.05, self._rough_epsilon * (1 / 80))))
        return min(LARGEST_BATCH, size if self.config.selective_release else max(256, size))

    def default_adapter_steps(self) -> int:
        return max(_PHASE_STEPS, self.steps_for(1))

    def default_steps(self) -> int:
        if self.config.tune != "lora+head":
            return super().default_steps()
        # Steps share the budget equally. An adapter needs little of a large one, so the head's cheap steps take it.
        adapter_steps = self.config.adapter_steps or self.default_adapter_steps()
        head_steps = min(400, max(40, round(self.units * self._rough_epsilon / 140)))
        return adapter_steps + max(adapter_steps, head_steps)

    @property
    def phase_starts(self) -> set[int]:
        return super().phase_starts | set(self._renewals())

    def _renewals(self) -> tuple[int, ...]:
        """How many steps come before each bank but the first."""
        if not set(banked_sides(self.config)) & set(self.config.trained_towers):
            return ()
        tower_steps, longest = len(self.tower_steps), max(_PHASE_STEPS, self.steps_for(_PHASE_EPOCHS))
        parts = min(_MAX_PHASES, max(round(tower_steps / longest), 1 if self.head_steps else 2))
        ends = {tower_steps * part // parts for part in range(1, parts + 1)}
        return tuple(sorted(ends - {0, self.steps}))

    def create_plan(self, **sizes_and_budget: Any) -> UnitPlan:
        towers, share = len(sketched_sides(self.config)), self.config.sketch_share
        return UnitPlan.create(
            sketched_towers=towers, sketch_share=share, renewals=self._renewals(), **sizes_and_budget
        )

    def objective(
        self, pairs: "PairEncoder", config: DPConfig, units: "Units", scratch: Path | None
    ) -> "ContrastiveObjective":
        from dpclip.methods.anchored.banks import create_bank
        from dpclip.methods.anchored.objective import AnchoredObjective

        return AnchoredObjective(pairs, config, create_bank(pairs.tuning.encoder, config, units, scratch))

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
    def releases(self) -> dict[str, Any]:
        return super().releases | ({"sketched": sides} if (sides := sketched_sides(self.config)) else {})

    def describe(self) -> dict[str, Any]:
        noises = [event.noise_multiplier for event in self.plan.sketch_events]
        sketches = {"sketches": len(self.plan.phase_starts) if noises else 0, "sketch_noise_multipliers": noises}
        return super().describe() | {"negatives": kind_of_negatives(self.config)} | sketches
