"""The clipped sum over several processes."""

import heapq
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from dpclip.gradients import fast_path
from dpclip.gradients.forms import Dense, total_norms
from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs, Row

OnProgress = Callable[[float], object]  # is told each further share of a process's work that is done
_CACHING_COST = 0.5  # of a row that is encoded twice, beyond that of any row
# A running sum's rounding grows with it, and one more unit changes all of it: by 0.25% of a clip at 8,192 terms.
_MOST_TERMS_IN_FLOAT32 = 4096


class World(Protocol):
    """The part of `dpclip.utils.processes.World` that a sum needs."""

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
    on_progress: OnProgress = lambda share: None,
) -> ClippedSum:
    """Share the work of `fast_path.clipped_sum`. Every process gives the same terms, and the main one gets the sums.

    Each term goes whole to one process. A lone term is split instead, and is clipped once its parts are summed. With
    fixed shapes it is not, since its shapes would then depend on whether there is another term.
    """
    split = world.size > 1 and len(terms) == 1 and len(terms[0]) > 0 and not objective.fixed_shapes
    if split:
        own = [terms[0][world.share(len(terms[0]))]]
    else:
        own = [terms[i] for i in assign_terms([len(term) for term in terms], world.size, micro_batch)[world.rank]]
    objective.prefetch(own, micro_batch)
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
    loss, dropped_rows = world.gather(torch.tensor([[float(result.loss), result.dropped_rows]])).sum(0)
    return ClippedSum(result.sums, world.gather(result.norms), loss, int(dropped_rows))


def assign_terms(sizes: Sequence[int], processes: int, micro_batch: int) -> list[list[int]]:
    """Return the indices of each process's terms, ascending. The costliest term goes to whoever has least to do."""
    if processes == 1:
        return [list(range(len(sizes)))]
    assigned: list[list[int]] = [[] for _ in range(processes)]
    loads = [(0.0, rank) for rank in range(processes)]
    for term in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        load, rank = loads[0]
        assigned[rank].append(term)
        heapq.heapreplace(loads, (load + sizes[term] + _CACHING_COST * max(0, sizes[term] - micro_batch), rank))
    return [sorted(own) for own in assigned]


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

    def differentiate(own_outputs: Outputs) -> fast_path.LossGradient:
        count = int(world.gather(torch.tensor([len(own_outputs)])).max())
        outputs = [world.gather(output) for output in own_outputs or [parameters[0].new_zeros(0)] * count]
        whole = fast_path.loss_gradient(objective, rows, torch.zeros(len(rows), dtype=torch.long), outputs)
        return whole._replace(grads={i: grad[own] for i, grad in whole.grads.items()}, kept=whole.kept[own])

    if rows[own]:
        tape, result = fast_path.record(objective, [rows[own]], micro_batch, on_rows_done, differentiate)
        while tape.gradients:
            parameter, gradients = tape.gradients.popitem()
            gradients.add_to(sums[parameter][None])
    else:  # a process with no rows still joins the collectives
        result = differentiate([])
    totals = list(sums.values())
    world.sum_on_main_(totals)
    norm = total_norms(Dense(total[None]) for total in totals)
    weight = float(clip_rule(norm))
    for total in totals:
        total.mul_(weight) if weight > 0 else total.zero_()
    return ClippedSum(totals, norm, result.loss, result.dropped_rows)
