"""The fast path: many terms share one forward and one backward pass."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple, TypeVar

import torch

from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs, finite_rows
from dpclip.gradients.tape import Tape

Row = TypeVar("Row")
OnRowsDone = Callable[[int], object]


class LossGradient(NamedTuple):
    grads: dict[int, torch.Tensor]  # by output, with an entry for every row
    kept: torch.Tensor  # on the CPU: whether each row is finite
    loss: torch.Tensor


def clipped_sum(
    objective: Objective[Row],
    terms: Sequence[Sequence[Row]],
    clip_rule: ClipRule,
    micro_batch: int,
    on_rows_done: OnRowsDone = lambda rows: None,
    dtype: torch.dtype | None = None,
) -> ClippedSum:
    """Σ weigh(‖g‖) × g over the terms' gradients g, with activations held for `micro_batch` rows at most."""
    parameters = objective.parameters
    sums = zero_sums(parameters, dtype)
    norms = parameters[0].new_zeros(len(terms), dtype=torch.float64)
    loss, dropped_rows = parameters[0].new_zeros(()), 0
    for members in packs(terms, micro_batch, objective):
        tape, pack_loss, dropped = record(objective, [terms[i] for i in members], micro_batch, on_rows_done)
        loss += pack_loss
        dropped_rows += dropped
        if not tape.gradients:
            continue
        pack_norms = torch.stack([form.squared_norms() for form in tape.gradients.values()]).sum(0).sqrt()
        norms[torch.tensor(members).to(norms.device, non_blocking=True)] = pack_norms
        weights = clip_rule(pack_norms)
        # Asking a GPU would stall the host, so there every term goes through the selection.
        any_left_out = weights.device.type != "cpu" or not bool((weights > 0).all())
        while tape.gradients:
            parameter, form = tape.gradients.popitem()
            form.add_weighted(sums[parameter], weights, any_left_out)
    return ClippedSum(list(sums.values()), norms, loss, dropped_rows)


def zero_sums(parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> dict[torch.Tensor, torch.Tensor]:
    return {parameter: parameter.new_zeros(parameter.shape, dtype=dtype) for parameter in parameters}


def packs(terms: Sequence[Sequence[Row]], micro_batch: int, objective: Objective[Row] | None) -> list[list[int]]:
    """The places of the terms that go through the model together."""
    if objective is None or not objective.fixed_shapes:
        return pack([len(term) for term in terms], micro_batch)
    kinds = alike(range(len(terms)), list(map(objective.kind_of, terms)).__getitem__)
    return [[kind[i] for i in some] for kind in kinds for some in pack([len(terms[i]) for i in kind], micro_batch)]


def pack(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Deal whole terms into passes, best fit first. A term over `capacity` goes alone; empty ones nowhere."""
    if set(sizes) == {1}:
        return [list(range(len(sizes))[chunk]) for chunk in _chunks(len(sizes), capacity)]
    packs: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = {}
    for term in sorted((i for i, size in enumerate(sizes) if size), key=lambda i: -sizes[i]):
        room = min((room for room in with_room if room >= sizes[term]), default=None)
        if room is None:
            room, members = capacity, list[int]()
            packs.append(members)
        else:
            members = with_room[room].pop()
            if not with_room[room]:
                del with_room[room]
        members.append(term)
        with_room.setdefault(room - sizes[term], []).append(members)
    return packs


def passes(
    terms: Sequence[Sequence[Row]], micro_batch: int, objective: Objective[Row] | None = None
) -> Iterator[list[Row]]:
    """The rows of each call that `clipped_sum` makes to `encode`, in order."""
    for members in packs(terms, micro_batch, objective):
        rows = _with_dummies(objective, [row for i in members for row in terms[i]], micro_batch)
        first, *overflow = _chunks(len(rows), micro_batch)
        yield from (rows[chunk] for chunk in (*overflow, first, *overflow))


def _with_dummies(objective: Objective[Row] | None, rows: list[Row], micro_batch: int) -> list[Row]:
    """A term that overflows a pass shares none, so its shapes are its own."""
    return filled(rows, micro_batch) if objective and objective.fixed_shapes else rows


def _chunks(rows: int, micro_batch: int) -> list[slice]:
    return [slice(start, start + micro_batch) for start in range(0, rows, micro_batch)]


def loss_gradient(
    objective: Objective[Row], rows: Sequence[Row], row_terms: torch.Tensor, outputs: Outputs
) -> LossGradient:
    """The gradient of the terms' losses by the outputs. Those not finite, and dummies past `rows`, take no part."""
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
    return LossGradient(grads, kept, loss)


def record(
    objective: Objective[Row],
    terms: Sequence[Sequence[Row]],
    micro_batch: int,
    on_rows_done: OnRowsDone,
    differentiate: Callable[[Outputs], LossGradient] | None = None,
) -> tuple[Tape, torch.Tensor, int]:
    """The terms' gradients, their summed loss, and the number of rows dropped as not finite.

    Rows past the first micro-batch use gradient caching (Gao et al., arXiv 2101.06983): they are encoded
    without a graph for the loss, then once more to carry its gradient back.
    """
    real = [row for term in terms for row in term]
    rows = _with_dummies(objective, real, micro_batch)
    row_terms = torch.tensor(filled([i for i, term in enumerate(terms) for _ in term], len(rows)))
    first, *overflow = _chunks(len(rows), micro_batch)
    tape = Tape(len(terms))
    with torch.no_grad():
        cached = [objective.encode(rows[chunk], tape) for chunk in overflow]
    with objective.taps.recording(tape):
        traced = objective.encode(rows[first], tape)
        outputs = [torch.cat([part.detach() for part in parts]) for parts in zip(traced, *cached, strict=True)]
        grads, kept, loss = (differentiate or partial(loss_gradient, objective, real, row_terms))(outputs)
        for chunk in (first, *overflow):
            if chunk is not first:
                traced = objective.encode(rows[chunk], tape)
            tape.backward([traced[i] for i in grads], [g[chunk] for g in grads.values()], row_terms[chunk], kept[chunk])
            del traced  # a pass whose rows were all dropped still holds its graph
            on_rows_done(len(real[chunk]))
    return tape, loss, len(real) - int(kept.sum())


Item = TypeVar("Item")


def alike(items: Iterable[Item], kind_of: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The items of each kind, which may share passes."""
    kinds: dict[Hashable, list[Item]] = {}
    for item in items:
        kinds.setdefault(kind_of(item), []).append(item)
    return list(kinds.values())


def filled(rows: Sequence[Item], size: int) -> list[Item]:
    """`rows`, and then copies of the first as dummies. The caller discards what becomes of those."""
    return [*rows, *[rows[0]] * (size - len(rows))]
