"""The plain loop that defines the right answer, and a check of the taps against plain autograd."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress

import torch

from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs, Row, finite_rows
from dpclip.gradients.tape import Tape
from dpclip.gradients.taps import Taps, allowing_any_kernel

_TOLERANCE = 1e-2  # far above float32's rounding in a deep tower, and far below a path that the taps miss


def clipped_sum(objective: Objective[Row], terms: Sequence[Sequence[Row]], clip_rule: ClipRule) -> ClippedSum:
    """Return Σ clip_rule(‖g‖) × g over the terms' gradients g. Each term has its own forward and backward pass."""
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
        with allowing_any_kernel():
            grads = torch.autograd.grad(loss, parameters)
        total_loss += loss.detach()
        norms[index] = torch.cat([grad.flatten() for grad in grads]).double().norm()
        weight = float(clip_rule(norms[index]))
        if weight > 0:  # 0 × NaN would be NaN
            for total, grad in zip(sums, grads, strict=True):
                total += weight * grad
    return ClippedSum(sums, norms, total_loss, dropped_rows)


@torch.enable_grad()
def wrongly_tapped(
    taps: Taps, forward: Callable[[slice, Tape | None], Outputs], tensors: Mapping[str, torch.Tensor]
) -> list[str]:
    """Find the tensors for which the taps give the middle one of three rows another gradient than autograd does.

    Args:
        taps: Those of the user's model.
        forward: Runs the model on a slice of three synthetic rows: with a tape as a step does, and with none plainly.
        tensors: The tensors that train, by name.

    Returns:
        The names of the tensors that cannot be clipped.
    """
    generator = torch.Generator().manual_seed(0)
    alone = forward(slice(1, 2), None)
    output_grads = [torch.randn(output.shape, generator=generator).to(output) for output in alone]
    with allowing_any_kernel():
        expected = torch.autograd.grad(alone, list(tensors.values()), output_grads, materialize_grads=True)
    with taps.recording(tape := Tape(terms=3)):
        repeated = [grad.expand(3, -1) for grad in output_grads]
        tape.backward(forward(slice(3), tape), repeated, torch.arange(3), torch.ones(3, dtype=torch.bool))
    floor = _TOLERANCE * torch.nn.utils.get_total_norm(expected)  # a key's bias has a gradient of rounding alone
    faulty = []
    for (name, tensor), plain in zip(tensors.items(), expected, strict=True):
        tapped = torch.zeros_like(tensor)
        if recorded := tape.gradients.pop(tensor, None):
            recorded.add_weighted(tapped, tapped.new_tensor([0, 1, 0]), any_left_out=True)
        if not (recorded and (tapped - plain).norm() <= _TOLERANCE * (plain.norm() + floor)):
            faulty.append(name)
    return faulty
