"""The plain loop that defines the right answer: one term at a time, by ordinary autograd."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import TypeVar

import torch

from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs, finite_rows
from dpclip.gradients.tape import Tape
from dpclip.gradients.taps import Taps

Row = TypeVar("Row")
_MOST_ERROR = 1e-2  # far above float32's rounding in a deep tower, and far below a path that the taps miss


def clipped_sum(objective: Objective[Row], terms: Sequence[Sequence[Row]], clip_rule: ClipRule) -> ClippedSum:
    parameters = objective.parameters
    sums = [torch.zeros_like(parameter) for parameter in parameters]
    norms = parameters[0].new_zeros(len(terms), dtype=torch.float64)
    total_loss, dropped_rows = parameters[0].new_zeros(()), 0
    for index, term in enumerate(terms):
        with torch.no_grad():
            rows = list(compress(term, finite_rows(objective.encode(term, None)))) if term else []
        dropped_rows += len(term) - len(rows)
        if not rows:
            continue
        one_term = torch.zeros(len(rows), dtype=torch.long)
        loss = torch.stack(list(objective.losses(objective.encode(rows, None), rows, one_term))).sum()
        grads = torch.autograd.grad(loss, parameters)
        total_loss += loss.detach()
        norms[index] = torch.cat([grad.flatten() for grad in grads]).double().norm()
        weight = float(clip_rule(norms[index]))
        if weight > 0:
            for total, grad in zip(sums, grads, strict=True):
                total += weight * grad
    return ClippedSum(sums, norms, total_loss, dropped_rows)


@torch.enable_grad()
def wrongly_tapped(taps: Taps, forward: Callable[[slice], Outputs], tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The names of the tensors for which `taps` gives one row of a pass another gradient than autograd gives it alone.

    `forward` gives the outputs of some of a few made-up rows.
    """
    own, public = slice(1, 2), torch.Generator().manual_seed(0)
    alone = forward(own)
    pulls = [torch.randn(output.shape, generator=public).to(output) for output in alone]
    expected = torch.autograd.grad(alone, list(tensors.values()), pulls, materialize_grads=True)
    with taps.recording(tape := Tape(terms=3)):
        outputs = forward(slice(3))
        tape.backward(outputs, [pull.expand(3, -1) for pull in pulls], torch.arange(3), torch.ones(3, dtype=torch.bool))
    # Some gradients are zero but for rounding, as that of a key's bias.
    floor, faulty = _MOST_ERROR * torch.nn.utils.get_total_norm(expected), []
    for (name, tensor), plain in zip(tensors.items(), expected, strict=True):
        tapped = torch.zeros_like(tensor)
        if form := tape.gradients.pop(tensor, None):
            form.add_weighted(tapped, tapped.new_tensor([0, 1, 0]), any_left_out=True)
        if not (form and (tapped - plain).norm() <= _MOST_ERROR * (plain.norm() + floor)):
            faulty.append(name)
    return faulty
