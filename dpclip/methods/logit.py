"""Logit-DP: the gradient of each pairwise cosine is clipped, and the loss's own weights recombine them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch.nn import functional

from dpclip.config import BudgetConfig, DPConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients import pairwise
from dpclip.gradients.bank_cosines import SIDES
from dpclip.gradients.objective import ClippedSum, ClipRule, Outputs
from dpclip.gradients.pairwise import Crossing, Side
from dpclip.gradients.tape import Tape
from dpclip.methods.base import PrivateMethod
from dpclip.methods.base.contrastive import ContrastiveObjective, Terms
from dpclip.privacy.plan import LogitPlan
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World

_NOT_COVERED = {
    "pairs_per_unit": (1, "several pairs of one unit. Drop --pairs-per-unit"),
    "views": (0, "extra views. Drop --views"),
    "loss": ("infonce", "the sigmoid loss. Drop --loss"),
}


class LogitClipping(PrivateMethod):
    clips_cosines, can_select, units_per_term = True, False, 1

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        for name, (covered, what) in _NOT_COVERED.items():
            if getattr(config, name, covered) != covered:
                raise UserError(f"The bound of --method logit does not cover {what}, or use --method gcl.")

    def default_batch_size(self) -> int:
        """A step's cost grows with its square."""
        return 1024 if self.config.tune == "head" else 32

    @property
    def max_units_per_step(self) -> int:
        return self.config.batch_size or self.default_batch_size()

    @property
    def passes_per_pair(self) -> float:
        return 1 if self.config.tune == "head" else self.batch_size + 1

    def create_plan(self, **sizes_and_budget: Any) -> LogitPlan:
        temperature = cast(float, self.config.fixed_temperature)
        return LogitPlan.create(temperature=temperature, spread_out=self.config.spread_out, **sizes_and_budget)

    def objective(self, pairs: PairEncoder, config: DPConfig, units: Units, scratch: Path | None) -> "LogitObjective":
        return LogitObjective(pairs, config, cast(LogitPlan, self.plan))


class LogitObjective(ContrastiveObjective):
    """Takes the temperature and the regulariser from the plan, whose sensitivity rests on them."""

    def __init__(self, pairs: PairEncoder, config: DPConfig, plan: LogitPlan) -> None:
        super().__init__(pairs, config)
        if pairs.tuning.encoder.scale.requires_grad:
            raise UserError("The bound of --method logit does not cover a trained temperature. Freeze logit_scale.")
        self.temperature, self.spread_out = plan.temperature, plan.spread_out
        self.crossed = _Cosines(pairs, self.parameters)

    def clipped_sum(
        self, terms: Terms, clip_rule: ClipRule, micro_batch: int, world: World, on_progress: Callable[[float], object]
    ) -> ClippedSum:
        rows = [pair for term in terms for pair in term]
        return pairwise.clipped_sum(self, rows, clip_rule, micro_batch, world, on_progress)

    def stand_in(self, pairs: PairEncoder) -> "_Cosines":
        return _Cosines(pairs, self.parameters)

    def dry_run_row(self, pair: Pair) -> Crossing:
        return Crossing(pair, pair, 1.0)

    @torch.no_grad()
    def sides(self, rows: Sequence[Pair], world: World) -> list[Side]:
        tuning, inputs = self.pairs.tuning, self.pairs.survey(rows, SIDES, world, "Encoding the batch")
        return [Side(tuning.apply_head(side, inputs[side]), inputs[side], tuning.head_maps.get(side)) for side in SIDES]

    def expect(self, passes: Iterable[Sequence[Crossing]]) -> None:
        self.pairs.expect([crossing.first for crossing in some] for some in passes)


class _Cosines:
    """A row is a `Crossing`, and its output is its loss."""

    def __init__(self, pairs: PairEncoder, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._pairs, self.parameters, self.fixed_shapes = pairs, parameters, pairs.fixed_shapes
        self.taps = pairs.tuning.taps

    def kind_of(self, term: Sequence[Crossing]) -> Hashable:
        return self._pairs.kind_of([row.second for row in term])

    def encode(self, rows: Sequence[Crossing], tape: Tape | None) -> Outputs:
        by_side = zip(SIDES, ([row.first for row in rows], [row.second for row in rows]), strict=True)
        head, tower = self._pairs.tuning.apply_head, self._pairs.tower
        first, second = (functional.normalize(head(side, tower(side, pairs, tape), tape)) for side, pairs in by_side)
        signs = torch.tensor([row.sign for row in rows]).to(first.device, non_blocking=True)
        return [signs * (first * second).sum(1)]

    def losses(self, outputs: Outputs, rows: Sequence[Crossing], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        yield outputs[0].sum()
