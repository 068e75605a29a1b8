"""Logit-DP's sum: Σ coefficient × clipped ∇cosine over all n² crossings of a batch, a block of them at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import torch

from dpclip.gradients import fast_path
from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, finite_rows
from dpclip.gradients.parallel import World
from dpclip.gradients.term_gradients import GRAM_SLACK

MAX_CROSSINGS = 1 << 20  # held at once, as numbers
_LEAST_LENGTH = 1e-12  # as in `torch.nn.functional.normalize`


class Crossing(NamedTuple):
    """One row's first side with another's second side. Its loss is `sign` × their cosine."""

    first: Any
    second: Any
    sign: float


@dataclass(frozen=True)
class Side:
    """Each row's embedding. With a `map`, that is inputs + map @ inputs, and nothing else trains on this side."""

    embeddings: torch.Tensor
    inputs: torch.Tensor
    map: torch.Tensor | None

    def of(self, kept: torch.Tensor) -> "Side":
        return Side(self.embeddings[kept].double(), self.inputs[kept].double(), self.map)


class PairwiseObjective(Protocol):
    temperature: float
    spread_out: float

    @property
    def crossed(self) -> Objective[Crossing]: ...

    def sides(self, rows: Sequence[Any], world: Any) -> Sequence[Side]:
        """Both, for all of the rows, in every process."""

    def expect(self, passes: Iterable[Sequence[Crossing]]) -> None: ...


class BatchLoss:
    """Symmetric InfoNCE, summed over the batch, plus spread_out × Σ_{i≠j} s² / (n − 1). Nothing is masked."""

    def __init__(self, sides: Sequence[Side], temperature: float, spread_out: float) -> None:
        self.lengths = [side.embeddings.norm(dim=1, keepdim=True).clamp(min=_LEAST_LENGTH) for side in sides]
        self.directions = [side.embeddings / length for side, length in zip(sides, self.lengths, strict=True)]
        self._everyone = torch.arange(len(self.lengths[0]), device=self.lengths[0].device)
        self._temperature, count = temperature, len(self._everyone)
        self._spread_out = spread_out / (count - 1) if count > 1 else 0.0
        by_first, by_second, rest = [], [], 0.0 * self.lengths[0].sum()
        for block in self.blocks(slice(0, count)):
            cosines, own = self.cosines(block)
            by_first.append((cosines / temperature).logsumexp(1))
            by_second.append((cosines / temperature).logsumexp(0))
            rest += torch.where(own, -cosines / temperature, self._spread_out * cosines.square()).sum()
        self._by_first, self._by_second = torch.cat(by_first), torch.stack(by_second).logsumexp(0)
        self.value = (self._by_first.sum() + self._by_second.sum()) / 2 + rest

    def blocks(self, rows: slice) -> list[slice]:
        size = max(1, MAX_CROSSINGS // len(self._everyone))
        return [slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)]

    def cosines(self, block: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Of the block's first sides with every second side, and which of them are a row's own."""
        return self.directions[0][block] @ self.directions[1].T, self._everyone[block, None] == self._everyone

    def coefficients(self, block: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """The block's cosines, and the loss's derivative by each."""
        cosines, own = self.cosines(block)
        logits = cosines / self._temperature
        chances = ((logits - self._by_first[block, None]).exp() + (logits - self._by_second).exp()) / 2
        spreading = torch.where(own, 0.0, 2 * self._spread_out * cosines)
        return cosines, (chances - own.double()) / self._temperature + spreading


def clipped_sum(
    objective: PairwiseObjective,
    rows: Sequence[Any],
    clip_rule: ClipRule,
    micro_batch: int,
    world: World,
    on_progress: Callable[[float], object] = lambda share: None,
) -> ClippedSum:
    """Every process gives the whole batch, and takes a share of its first sides. `norms` are of the rows' own."""
    parameters = objective.crossed.parameters
    sums = fast_path.zero_sums(parameters)
    norms, value, kept_rows = [parameters[0].new_zeros(0, dtype=torch.float64)], parameters[0].new_zeros(()), []
    if rows:
        sides = objective.sides(rows, world)
        kept = finite_rows([tensor for side in sides for tensor in (side.embeddings, side.inputs)])
        sides, kept_rows = [side.of(kept) for side in sides], [rows[i] for i in kept.nonzero()[:, 0].tolist()]
    if kept_rows:
        loss, own = BatchLoss(sides, objective.temperature, objective.spread_out), world.share(len(kept_rows))
        value = loss.value.float() / len(kept_rows)
        if sorted(map(id, parameters)) == sorted(id(side.map) for side in sides if side.map is not None):
            parts: Iterator[torch.Tensor] = (
                _through_maps(sides, loss, block, clip_rule, sums) for block in loss.blocks(own)
            )
        else:
            parts = _one_by_one(objective, kept_rows, loss, own, clip_rule, micro_batch, sums)
        for part in parts:
            norms.append(part)
            on_progress(len(part) / (own.stop - own.start))
    world.sum_on_main_(list(sums.values()))
    return ClippedSum(list(sums.values()), world.gather(torch.cat(norms)), value, len(rows) - len(kept_rows))


def _through_maps(
    sides: Sequence[Side], loss: BatchLoss, block: slice, clip_rule: ClipRule, sums: dict[torch.Tensor, torch.Tensor]
) -> torch.Tensor:
    """By a side's map, a cosine s has the gradient (other − s × own) ⊗ inputs / length. So its norm follows from s."""
    cosines, coefficients = loss.coefficients(block)
    directions = (loss.directions[0][block], loss.directions[1])
    squares = (directions[0].square().sum(1)[:, None], directions[1].square().sum(1))  # 1, or less for a zero row
    levers, squared_norms = {}, torch.zeros_like(cosines)
    for own, rows in enumerate((block, slice(None))):
        if sides[own].map is not None:
            levers[own] = sides[own].inputs[rows] / loss.lengths[own][rows]
            residuals = (squares[1 - own] + cosines.square() * (squares[own] - 2)).clamp(min=0) + GRAM_SLACK
            squared_norms += residuals * levers[own].square().sum(1).view_as(squares[own])
    norms = squared_norms.sqrt()  # finite: float32 inputs cannot overflow float64
    weights = coefficients * clip_rule(norms)
    for own, lever in levers.items():
        by_own, along_own = (weights.T if own else weights), (weights * cosines).sum(1 - own)
        pulls = by_own @ directions[1 - own] - along_own[:, None] * directions[own]
        sums[cast(torch.Tensor, sides[own].map)] += (pulls.T @ lever).float()
    return norms.diagonal(block.start)


def _one_by_one(
    objective: PairwiseObjective,
    rows: Sequence[Any],
    loss: BatchLoss,
    own: slice,
    clip_rule: ClipRule,
    micro_batch: int,
    sums: dict[torch.Tensor, torch.Tensor],
) -> Iterator[torch.Tensor]:
    """Each crossing is a term of the fast path, so n² rows go through the towers, `micro_batch` at a time."""
    for first in range(own.start, own.stop):
        coefficients = loss.coefficients(slice(first, first + 1))[1][0]
        crossings = [Crossing(rows[first], *rest) for rest in zip(rows, coefficients.sign().tolist(), strict=True)]
        terms, norms = [[crossing] for crossing in crossings], torch.zeros_like(coefficients)
        objective.expect(fast_path.passes(terms, micro_batch, objective.crossed))
        for members in fast_path.packs(terms, micro_batch, objective.crossed):
            scaled = partial(_scaled, clip_rule, coefficients[members].abs())
            result = fast_path.clipped_sum(
                objective.crossed, [terms[i] for i in members], scaled, micro_batch
            )  # one pass
            torch._foreach_add_(list(sums.values()), result.sums)
            norms[members] = result.norms
        yield norms[first, None]


def _scaled(clip_rule: ClipRule, sizes: torch.Tensor, norms: torch.Tensor) -> torch.Tensor:
    return clip_rule(norms) * sizes
