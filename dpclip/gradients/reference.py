"""The plain loop that defines the right answer: one term at a time, by ordinary autograd."""

from collections.abc import Sequence
from itertools import compress
from typing import TypeVar

import torch

from .objective import ClippedSum, Objective, Weigh, finite_rows

Row = TypeVar("Row")


def clipped_sum(objective: Objective[Row], terms: Sequence[Sequence[Row]], weigh: Weigh) -> ClippedSum:
    parameters = objective.parameters
    sums = [torch.zeros_like(parameter) for parameter in parameters]
    norms = parameters[0].new_zeros(len(terms), dtype=torch.float64)
    total_loss, dropped_rows = parameters[0].new_zeros(()), 0
    for index, term in enumerate(terms):
        with torch.no_grad():
            rows = list(compress(term, finite_rows(objective.encode_plainly(term)))) if term else []
        dropped_rows += len(term) - len(rows)
        if not rows:
            continue
        one_term = torch.zeros(len(rows), dtype=torch.long)
        loss = torch.stack(list(objective.losses(objective.encode_plainly(rows), rows, one_term))).sum()
        grads = torch.autograd.grad(loss, parameters)
        total_loss += loss.detach()
        norms[index] = torch.cat([grad.flatten() for grad in grads]).double().norm()
        weight = float(weigh(norms[index]))
        if weight > 0:
            for total, grad in zip(sums, grads, strict=True):
                total += weight * grad
    return ClippedSum(sums, norms, total_loss, dropped_rows)
