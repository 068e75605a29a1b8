"""The clipped sum, with many terms in one forward and one backward pass.

A kernel's rounding follows the shape of its pass, so one unit could change the low bits of many other terms. Where an
objective has `fixed_shapes`, a pass therefore holds terms of one kind, is padded with dummy rows to the micro-batch,
and has its loss computed in float64.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch

from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs, Row, finite_rows
from dpclip.gradients.tape import ALWAYS_DENSE, Tape

OnRowsDone = Callable[[int], object]
_MANY_WEIGHTS = 1 << 24


class LossGradient(NamedTuple):
    """The loss of some rows, and its gradient by their outputs."""

    grads: dict[int, torch.Tensor]  # by the output's index, with an entry for every row
    kept: torch.Tensor  # on the CPU: whether each row is finite, and no dummy
    loss: torch.Tensor
    dropped_rows: int


def clipped_sum(
    objective: Objective[Row],
    terms: Sequence[Sequence[Row]],
    clip_rule: ClipRule,
    micro_batch: int,
    on_rows_done: OnRowsDone = lambda rows: None,
    dtype: torch.dtype | None = None,
) -> ClippedSum:
    """Compute what `reference.clipped_sum` does. The norm and the sum come from the same recorded gradient.

    Args:
        objective: The loss.
        terms: The rows of each term.
        clip_rule: Is called once for each pass, with the norms of its terms.
        micro_batch: The most rows whose activations are held at once.
        on_rows_done: Is told how many rows each backward pass has finished.
        dtype: Of the sums, if not the parameters' own.

    Returns:
        Σ clip_rule(‖g‖) × g over the terms' gradients g.
    """
    parameters = objective.parameters
    sums = zero_sums(parameters, dtype)
    norms = parameters[0].new_zeros(len(terms), dtype=torch.float64)
    loss, dropped_rows = parameters[0].new_zeros(()), 0
    for members in terms_by_pass(terms, micro_batch, objective):
        tape, result = record(objective, [terms[i] for i in members], micro_batch, on_rows_done)
        loss += result.loss
        dropped_rows += result.dropped_rows
        if tape.gradients:
            places = torch.tensor(members).to(norms.device, non_blocking=True)
            norms.index_copy_(0, places, tape.add_clipped(sums, clip_rule))
    return ClippedSum(list(sums.values()), norms, loss, dropped_rows)


def record(
    objective: Objective[Row],
    terms: Sequence[Sequence[Row]],
    micro_batch: int,
    on_rows_done: OnRowsDone,
    differentiate: Callable[[Outputs], LossGradient] | None = None,
) -> tuple[Tape, LossGradient]:
    """Record the gradients of the terms of one pass on a new tape. `differentiate` replaces `loss_gradient`.

    Rows past the first micro-batch use gradient caching (Gao et al., arXiv 2101.06983): they are encoded without a
    graph for the loss, and then once more to carry its gradient back.
    """
    real_rows = [row for term in terms for row in term]
    rows = pad_with_dummies(real_rows, micro_batch) if objective.fixed_shapes else real_rows
    row_terms = torch.tensor(pad_with_dummies([i for i, term in enumerate(terms) for _ in term], len(rows)))
    differentiate = differentiate or partial(loss_gradient, objective, real_rows, row_terms)
    first, *overflow = _chunks(len(rows), micro_batch)
    tape = Tape(len(terms))
    with torch.no_grad():
        cached = [objective.encode(rows[chunk], tape) for chunk in overflow]
    with objective.taps.recording(tape):
        traced = objective.encode(rows[first], tape)
        outputs = [torch.cat([part.detach() for part in parts]) for parts in zip(traced, *cached, strict=True)]
        result = differentiate(outputs)
        for chunk in (first, *overflow):
            if chunk is not first:
                traced = objective.encode(rows[chunk], tape)
            grads = [grad[chunk] for grad in result.grads.values()]
            tape.backward([traced[i] for i in result.grads], grads, row_terms[chunk], result.kept[chunk])
            del traced  # a pass whose rows were all dropped still holds its graph
            on_rows_done(len(real_rows[chunk]))
    return tape, result


def loss_gradient(
    objective: Objective[Row], rows: Sequence[Row], row_terms: torch.Tensor, outputs: Outputs
) -> LossGradient:
    """Differentiate the terms' losses by `outputs`. The loss sees no row that is not finite, and no dummy."""
    kept = finite_rows(outputs).cpu()  # a pass's one wait for the device
    kept[len(rows) :] = False
    places = kept.nonzero()[:, 0].to(outputs[0].device, non_blocking=True)
    # The loss's sums run over the whole pass. In float32, their order would show in what goes back to the towers.
    dtype = torch.float64 if objective.fixed_shapes else None
    leaves = [output[places].to(dtype).requires_grad_() for output in outputs]
    loss = outputs[0].new_zeros(())
    if kept.any():
        for part in objective.losses(leaves, list(compress(rows, kept.tolist())), row_terms[kept]):
            part.backward()
            loss += part.detach()
    grads = {
        i: torch.zeros_like(outputs[i]).index_copy_(0, places, leaf.grad.to(outputs[i].dtype))
        for i, leaf in enumerate(leaves)
        if leaf.grad is not None
    }
    return LossGradient(grads, kept, loss, len(rows) - len(places))


def zero_sums(parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> dict[torch.Tensor, torch.Tensor]:
    """Return zeros of each parameter's shape, by parameter."""
    return {parameter: parameter.new_zeros(parameter.shape, dtype=dtype) for parameter in parameters}


def terms_by_pass(terms: Sequence[Sequence[Row]], micro_batch: int, objective: Objective[Row]) -> Iterator[list[int]]:
    """Yield the indices of the terms that go through the model together."""
    indices, most_terms, parameters = range(len(terms)), len(terms), objective.parameters
    if objective.fixed_shapes:
        kinds = group_by(indices, lambda i: objective.kind_of(terms[i]))
    elif parameters[0].is_cpu and sum(map(torch.numel, parameters)) >= _MANY_WEIGHTS:
        # Dense gradients take the fewest products, and a CPU loses little in passes so small that they fit.
        kinds, most_terms = group_by(indices, lambda i: len(terms[i]) == 1), ALWAYS_DENSE
    else:
        kinds = [list(indices)]
    for kind in kinds:
        for members in pack([len(terms[i]) for i in kind], micro_batch, most_terms):
            yield [kind[i] for i in members]


def passes(terms: Sequence[Sequence[Row]], micro_batch: int, objective: Objective[Row]) -> Iterator[list[Row]]:
    """Yield the rows of each call that `clipped_sum` will make to `encode`, in order."""
    for members in terms_by_pass(terms, micro_batch, objective):
        rows = [row for i in members for row in terms[i]]
        rows = pad_with_dummies(rows, micro_batch) if objective.fixed_shapes else rows
        first, *overflow = _chunks(len(rows), micro_batch)
        yield from (rows[chunk] for chunk in (*overflow, first, *overflow))


def pack(sizes: Sequence[int], capacity: int, most: int = sys.maxsize) -> list[list[int]]:
    """Pack indices into bins, largest first and by best fit. A size over `capacity` goes alone, and 0 nowhere.

    A bin has at `most` so many indices, unless all sizes are 1.
    """
    if set(sizes) == {1}:
        return [list(range(len(sizes))[chunk]) for chunk in _chunks(len(sizes), capacity)]
    bins: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}
    for index in sorted((i for i, size in enumerate(sizes) if size), key=lambda i: -sizes[i]):
        room = min((room for room in by_room if room >= sizes[index]), default=None)
        if room is None:
            room, members = capacity, list[int]()
            bins.append(members)
        else:
            members = by_room[room].pop()
            if not by_room[room]:
                del by_room[room]
        members.append(index)
        if len(members) < most:
            by_room.setdefault(room - sizes[index], []).append(members)
    return bins


def group_by(items: Iterable[Row], kind_of: Callable[[Row], Hashable]) -> list[list[Row]]:
    """Return the items of each kind, in their order."""
    kinds: dict[Hashable, list[Row]] = {}
    for item in items:
        kinds.setdefault(kind_of(item), []).append(item)
    return list(kinds.values())


def pad_with_dummies(rows: Sequence[Row], size: int) -> list[Row]:
    """Return `rows`, and then copies of the first until there are `size`. The caller discards the copies' results."""
    return [*rows, *[rows[0]] * (size - len(rows))]


def _chunks(rows: int, micro_batch: int) -> list[slice]:
    return [slice(start, start + micro_batch) for start in range(0, rows, micro_batch)]
