"""The loss of Logit-DP, as the cosines whose gradients are clipped."""

from collections.abc import Hashable, Iterator, Sequence

import torch
from torch.nn import functional

from dpclip.config import BudgetConfig
from dpclip.data.units import Pair
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients import fast_path, pairwise
from dpclip.gradients.objective import SIDES, ClippedSum, ClipRule, Outputs
from dpclip.gradients.pairwise import CrossPair, Side
from dpclip.gradients.parallel import OnProgress
from dpclip.gradients.tape import Tape
from dpclip.methods.base.contrastive import ContrastiveObjective, Terms
from dpclip.privacy.plan import LogitPlan
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World


class LogitObjective(ContrastiveObjective):
    """Sums over the whole batch's cosines, at the temperature and regulariser on which the plan's sensitivity rests."""

    def __init__(self, pairs: PairEncoder, config: BudgetConfig, plan: LogitPlan) -> None:
        super().__init__(pairs, config)
        if pairs.tuning.encoder.scale.requires_grad:
            raise UserError("The bound of --method logit does not cover a trained temperature. Freeze logit_scale.")
        self._plan = plan

    def clipped_sum(
        self, terms: Terms, clip_rule: ClipRule, micro_batch: int, world: World, on_progress: OnProgress
    ) -> ClippedSum:
        cosines, rows = _Cosines(self.pairs, self.parameters, self._plan), [pair for term in terms for pair in term]
        return pairwise.clipped_sum(cosines, rows, clip_rule, micro_batch, world, on_progress)

    def for_dry_run(self, pairs: PairEncoder) -> "_Cosines":
        return _Cosines(pairs, self.parameters, self._plan)

    def dry_run_row(self, pair: Pair) -> CrossPair:
        return CrossPair(pair, pair, 1.0)


class _Cosines:
    """A `pairwise.CosineObjective`. A row's one output is its loss."""

    def __init__(self, pairs: PairEncoder, parameters: Sequence[torch.nn.Parameter], plan: LogitPlan) -> None:
        self._pairs, self.parameters = pairs, parameters
        self.taps, self.fixed_shapes = pairs.tuning.taps, pairs.fixed_shapes
        self.temperature, self.spread_out = plan.temperature, plan.spread_out

    @torch.no_grad()
    def sides(self, rows: Sequence[Pair], world: World) -> list[Side]:
        tuning, inputs = self._pairs.tuning, self._pairs.embed_all(rows, SIDES, world, "Encoding the batch")
        return [Side(tuning.apply_head(side, inputs[side]), inputs[side], tuning.head_maps.get(side)) for side in SIDES]

    def kind_of(self, term: Sequence[CrossPair]) -> Hashable:
        return self._pairs.kind_of([row.second for row in term])

    def prefetch(self, terms: Sequence[Sequence[CrossPair]], micro_batch: int) -> None:
        self._pairs.prefetch([row.first for row in rows] for rows in fast_path.passes(terms, micro_batch, self))

    def encode(self, rows: Sequence[CrossPair], tape: Tape | None) -> Outputs:
        def directions(side: str, pairs: list[Pair]) -> torch.Tensor:
            return functional.normalize(self._pairs.tuning.apply_head(side, self._pairs.tower(side, pairs, tape), tape))

        first = directions("image", [row.first for row in rows])
        second = directions("text", [row.second for row in rows])
        signs = torch.tensor([row.sign for row in rows]).to(first.device, non_blocking=True)
        return [signs * (first * second).sum(1)]

    def losses(self, outputs: Outputs, rows: Sequence[CrossPair], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        yield outputs[0].sum()
