"""Logit-DP's sum, in which a term is one of the n² cosines of a batch (`--method logit`).

Each cosine's gradient is clipped alone, and is then weighted by the loss's derivative by that cosine. Those weights
depend on the whole batch. `privacy.plan.LogitPlan` bounds how far one unit moves them, for exactly `BatchLoss`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Protocol

import torch

from dpclip.gradients import fast_path
from dpclip.gradients.forms import GRAM_SLACK
from dpclip.gradients.objective import MIN_LENGTH, ClippedSum, ClipRule, Objective, finite_rows
from dpclip.gradients.parallel import OnProgress, World

MAX_COSINES = 1 << 20  # held at once
Sums = dict[torch.Tensor, torch.Tensor]  # by parameter


class CrossPair(NamedTuple):
    """One row's first side with another's second side. Its loss is `sign` × their cosine."""

    first: Any
    second: Any
    sign: float


class Side(NamedTuple):
    """Each row's embedding. With a `map`, that is inputs + map @ inputs."""

    embeddings: torch.Tensor
    inputs: torch.Tensor
    map: torch.Tensor | None


class CosineObjective(Objective[CrossPair], Protocol):
    """The loss of single cosines, and the settings of the `BatchLoss` that weights them."""

    temperature: float
    spread_out: float

    def sides(self, rows: Sequence[Any], world: Any) -> Sequence[Side]:
        """Return both sides of all the rows, in every process."""


class BatchLoss:
    """Symmetric InfoNCE, summed over the batch, plus spread_out × Σ_{i≠j} s² / (n − 1). Nothing is masked."""

    def __init__(self, sides: Sequence[Side], temperature: float, spread_out: float) -> None:
        self.lengths = [side.embeddings.norm(dim=1, keepdim=True).clamp(min=MIN_LENGTH) for side in sides]
        self.directions = [side.embeddings / length for side, length in zip(sides, self.lengths, strict=True)]
        count = len(self.lengths[0])
        self._rows = torch.arange(count, device=self.lengths[0].device)
        self._temperature = temperature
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
        """Cut `rows` into blocks that have at most `MAX_COSINES` cosines."""
        size = max(1, MAX_COSINES // len(self._rows))
        return [slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)]

    def cosines(self, block: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the cosines of the block's first sides with every second side, and which are of a row's own."""
        return self.directions[0][block] @ self.directions[1].T, self._rows[block, None] == self._rows

    def coefficients(self, block: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the block's cosines, and the loss's derivative by each."""
        cosines, own = self.cosines(block)
        logits = cosines / self._temperature
        chances = ((logits - self._by_first[block, None]).exp() + (logits - self._by_second).exp()) / 2
        spreading = torch.where(own, 0.0, 2 * self._spread_out * cosines)
        return cosines, (chances - own.double()) / self._temperature + spreading


def clipped_sum(
    objective: CosineObjective,
    rows: Sequence[Any],
    clip_rule: ClipRule,
    micro_batch: int,
    world: World,
    on_progress: OnProgress = lambda share: None,
) -> ClippedSum:
    """Return Σ coefficient × clip_rule(‖∇s‖) × ∇s over the cosines s of the finite rows, and their own cosines' norms.

    Every process gives the whole batch, and works on a share of its first sides. The main one gets the sums.
    """
    parameters = objective.parameters
    sums = fast_path.zero_sums(parameters)
    norms, value, kept_rows = [parameters[0].new_zeros(0, dtype=torch.float64)], parameters[0].new_zeros(()), []
    if rows:
        sides = objective.sides(rows, world)
        kept = finite_rows([tensor for side in sides for tensor in (side.embeddings, side.inputs)])
        sides = [Side(side.embeddings[kept].double(), side.inputs[kept].double(), side.map) for side in sides]
        kept_rows = list(compress(rows, kept.tolist()))
    if kept_rows:
        loss, own = BatchLoss(sides, objective.temperature, objective.spread_out), world.share(len(kept_rows))
        value = loss.value.float() / len(kept_rows)
        if sorted(map(id, parameters)) == sorted(id(side.map) for side in sides if side.map is not None):
            parts = _add_for_maps(sides, loss, own, clip_rule, sums)
        else:
            parts = _add_one_by_one(objective, kept_rows, loss, own, clip_rule, micro_batch, sums)
        for part in parts:
            norms.append(part)
            on_progress(len(part) / (own.stop - own.start))
    world.sum_on_main_(list(sums.values()))
    return ClippedSum(list(sums.values()), world.gather(torch.cat(norms)), value, len(rows) - len(kept_rows))


def _add_for_maps(
    sides: Sequence[Side], loss: BatchLoss, own: slice, clip_rule: ClipRule, sums: Sums
) -> Iterator[torch.Tensor]:
    """By a side's map, a cosine s has the gradient (other − s × own) ⊗ inputs / length. So its norm follows from s."""
    maps = {axis: side.map for axis, side in enumerate(sides) if side.map is not None}
    for block in loss.blocks(own):
        cosines, coefficients = loss.coefficients(block)
        directions = (loss.directions[0][block], loss.directions[1])
        squares = (directions[0].square().sum(1)[:, None], directions[1].square().sum(1))  # 1, or less for a zero row
        inputs, squared_norms = {}, torch.zeros_like(cosines)
        for axis in maps:
            rows = slice(None) if axis else block
            inputs[axis] = sides[axis].inputs[rows] / loss.lengths[axis][rows]
            residuals = (squares[1 - axis] + cosines.square() * (squares[axis] - 2)).clamp(min=0) + GRAM_SLACK
            squared_norms += residuals * inputs[axis].square().sum(1).view_as(squares[axis])
        norms = squared_norms.sqrt()  # finite: float32 inputs cannot overflow float64
        weights = coefficients * clip_rule(norms)
        for axis, weight in maps.items():
            along_own = (weights * cosines).sum(1 - axis)[:, None] * directions[axis]
            output_grads = (weights.T if axis else weights) @ directions[1 - axis] - along_own
            sums[weight] += (output_grads.T @ inputs[axis]).float()
        yield norms.diagonal(block.start)


def _add_one_by_one(
    objective: CosineObjective,
    rows: Sequence[Any],
    loss: BatchLoss,
    own: slice,
    clip_rule: ClipRule,
    micro_batch: int,
    sums: Sums,
) -> Iterator[torch.Tensor]:
    """Each cosine is a term of the fast path, so n² rows go through the towers, `micro_batch` at a time."""

    def clip_and_scale(sizes: torch.Tensor, norms: torch.Tensor) -> torch.Tensor:
        return clip_rule(norms) * sizes

    for first in range(own.start, own.stop):
        coefficients = loss.coefficients(slice(first, first + 1))[1][0]
        signs, norms = coefficients.sign().tolist(), torch.zeros_like(coefficients)
        terms = [[CrossPair(rows[first], second, sign)] for second, sign in zip(rows, signs, strict=True)]
        objective.prefetch(terms, micro_batch)
        for members in fast_path.terms_by_pass(terms, micro_batch, objective):
            rule = partial(clip_and_scale, coefficients[members].abs())
            result = fast_path.clipped_sum(objective, [terms[i] for i in members], rule, micro_batch)  # one pass
            torch._foreach_add_(list(sums.values()), result.sums)
            norms[members] = result.norms
        yield norms[first, None]
