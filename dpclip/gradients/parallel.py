"""The clipped sum over several processes. It is whole in the main process only."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import torch

from dpclip.gradients import fast_path
from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs
from dpclip.gradients.term_gradients import Dense

Row = TypeVar("Row")
_CACHING_COST = 0.5  # of a row that is encoded twice, beyond that of any row
# A running sum's rounding grows with it, and one more unit changes all of it: by 0.25% of a clip at 8,192 terms.
_MOST_TERMS_IN_FLOAT32 = 4096


class World(Protocol):
    rank: int
    size: int

    def share(self, count: int) -> slice: ...

    def gather(self, rows: torch.Tensor) -> torch.Tensor: ...

    def sum_on_main_(self, tensors: Sequence[torch.Tensor]) -> None: ...


def clipped_sum(
    objective: Objective[Row],
    terms: Sequence[Sequence[Row]],
    clip_rule: ClipRule,
    micro_batch: int,
    world: World,
    announce: Callable[[Iterable[Sequence[Row]]], object] = lambda passes: None,
    on_progress: Callable[[float], object] = lambda share: None,
    preload: Callable[[Iterable[Row]], object] = lambda rows: None,
) -> ClippedSum:
    """Every process gives the same `terms`. `preload` is told this one's rows, and then `announce` its passes.

    Whole terms are dealt out. A lone term is split instead, and clipped once its parts are summed, unless its
    shapes are fixed: they would then depend on whether it had company.
    """
    split = world.size > 1 and len(terms) == 1 and not objective.fixed_shapes
    if split:
        own = [terms[0][world.share(len(terms[0]))]]
    else:
        own = [terms[i] for i in assign_terms([len(term) for term in terms], world.size, micro_batch)[world.rank]]
    preload(row for term in own for row in term)
    announce(fast_path.passes(own, micro_batch, objective))
    own_rows = sum(map(len, own))

    def on_rows_done(rows: int) -> None:
        on_progress(rows / own_rows)

    if split:
        return _split_term(objective, terms[0], clip_rule, micro_batch, world, on_rows_done)
    dtype = torch.float64 if len(terms) > _MOST_TERMS_IN_FLOAT32 else None
    result = fast_path.clipped_sum(objective, own, clip_rule, micro_batch, on_rows_done, dtype)
    if world.size == 1:
        return result
    world.sum_on_main_(result.sums)
    loss, dropped = world.gather(torch.tensor([[float(result.loss), result.dropped_rows]])).sum(0)
    return ClippedSum(result.sums, world.gather(result.norms), loss, int(dropped))


def assign_terms(sizes: Sequence[int], processes: int, micro_batch: int) -> list[list[int]]:
    """Each process's terms, in ascending order: the costliest term goes to whoever has least to do."""
    if processes == 1:
        return [list(range(len(sizes)))]
    hands: list[list[int]] = [[] for _ in range(processes)]
    loads = [(0.0, rank) for rank in range(processes)]
    for term in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        load, rank = loads[0]
        hands[rank].append(term)
        heapq.heapreplace(loads, (load + sizes[term] + _CACHING_COST * max(0, sizes[term] - micro_batch), rank))
    return [sorted(hand) for hand in hands]


def _split_term(
    objective: Objective[Row],
    rows: Sequence[Row],
    clip_rule: ClipRule,
    micro_batch: int,
    world: World,
    on_rows_done: fast_path.OnRowsDone,
) -> ClippedSum:
    """Each process encodes a share of the rows. All see all the outputs, so every row is a negative."""
    parameters, own = objective.parameters, world.share(len(rows))
    sums = fast_path.zero_sums(parameters)
    loss, dropped = parameters[0].new_zeros(()), 0

    def differentiate(own_outputs: Outputs) -> fast_path.LossGradient:
        nonlocal loss, dropped
        count = int(world.gather(torch.tensor([len(own_outputs)])).max())
        outputs = [world.gather(output) for output in own_outputs or [parameters[0].new_zeros(0)] * count]
        grads, kept, loss = fast_path.loss_gradient(objective, rows, torch.zeros(len(rows), dtype=torch.long), outputs)
        dropped = int((~kept).sum())
        return fast_path.LossGradient({i: grad[own] for i, grad in grads.items()}, kept[own], loss)

    if rows[own]:
        tape, _, _ = fast_path.record(objective, [rows[own]], micro_batch, on_rows_done, differentiate)
        while tape.gradients:
            parameter, form = tape.gradients.popitem()
            form.add_to(sums[parameter][None])
    elif rows:
        differentiate([])
    totals = list(sums.values())
    world.sum_on_main_(totals)
    norm = torch.stack([Dense(total[None]).squared_norms() for total in totals]).sum(0).sqrt()
    weight = float(clip_rule(norm))
    for total in totals:
        total.mul_(weight) if weight > 0 else total.zero_()
    return ClippedSum(totals, norm, loss, dropped)
