"""The forms in which a pass holds one tensor's gradient for each of its terms.

A gradient is held in its smallest form: `Dense` (LoRA, biases, large terms), `Factored` (wide layers with few tokens a
term) or `Sparse` (token embeddings). In each, a term's numbers meet another's only in the weighted sum, after terms of
weight 0 have been selected away. So a NaN in one term cannot reach the others. No form loops over terms.

The forms take about the memory that the backward pass frees, so full tuning needs no second pass. Operator calls and
device reads do not grow with a pass's terms, except in NaFlex's position table. `Factored` takes up to half as many
calls again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional

# Covers float64 rounding in a Gram norm, relative to the square of the summed sizes of its outer products.
GRAM_SLACK = 2.0**-40
_MOST_CANCELLING_IN_FLOAT32 = 2.0**8  # the summed sizes of a term's outer products, over the size of their sum
_ALIGNMENT = 4  # float32 entries, for a grouped product


class TermGradients(Protocol):
    """One tensor's gradient, for each term of a pass."""

    def squared_norms(self) -> torch.Tensor:
        """Return each term's squared norm, in float64."""

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        """Add Σ weight × gradient to `total`. `any_left_out` must be true if a weight may be 0."""

    def add_to(self, dense: torch.Tensor) -> None:
        """Add each term's gradient to its slice of a tensor of shape (terms, *parameter)."""


def total_norms(gradients: Iterable[TermGradients]) -> torch.Tensor:
    """Return each term's norm over all of these tensors together, which is what gets clipped."""
    return torch.stack([own.squared_norms() for own in gradients]).sum(0).sqrt()


def row_products(inputs: torch.Tensor, grads: torch.Tensor) -> torch.Tensor:
    """Return Σ grad ⊗ input over each row's tokens, in float32. Both are (rows, tokens, width)."""
    if inputs.dtype == grads.dtype == torch.bfloat16 and _multiplies_bf16(inputs.device):
        return torch.bmm(grads.mT, inputs, out_dtype=torch.float32)  # exact products, summed in float32
    inputs, grads = inputs.float(), grads.float()
    if 8 * inputs.shape[2] < grads.shape[2]:  # a product with few columns is several times slower
        return inputs.mT.bmm(grads).mT
    return grads.mT.bmm(inputs)


@cache
def _multiplies_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class TermRows:
    """Which rows belong to which term: the first `sizes[0]` rows are the first term's, and so on."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self._device = np.array(sizes), device
        self._are_equal = self.sizes.min() == self.sizes.max()

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def terms(self) -> torch.Tensor:
        """Each row's term."""
        return self._on_device(np.arange(len(self)).repeat(self.sizes))

    @cached_property
    def _padding(self) -> tuple[torch.Tensor, torch.Tensor]:
        is_real = (np.arange(self.sizes.max()) < self.sizes[:, None]).ravel()
        return self._on_device(np.maximum(0, is_real.cumsum() - 1)), self._on_device(np.flatnonzero(~is_real))

    def _on_device(self, indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(indices).to(self._device, non_blocking=True)

    def padded(self, rows: torch.Tensor, *, with_zeros: bool = True) -> torch.Tensor:
        """Return `rows` as (terms, the most rows of a term, ...). After a term's own come zeros, or its last again."""
        if not self._are_equal:
            sources, blanks = self._padding
            rows = rows.index_select(0, sources)
            rows = rows.index_fill_(0, blanks, 0) if with_zeros else rows
        return rows.unflatten(0, (len(self), -1))

    def summed(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the sum of each term's rows."""
        if rows.is_cpu:  # on a GPU this is either slow or not repeatable
            return rows.new_zeros(len(self), *rows.shape[1:]).index_add_(0, self.terms, rows)
        return self.padded(rows).sum(1)

    def products(self, inputs: torch.Tensor, grads: torch.Tensor) -> torch.Tensor:
        """Return what `row_products` does, over each term's tokens."""
        if inputs.is_cpu and len(self) > 1 and not (inputs.shape[2] % _ALIGNMENT or grads.shape[2] % _ALIGNMENT):
            # This needs no padding. On a GPU its result would be bf16.
            ends = torch.from_numpy(self.sizes.cumsum() * inputs.shape[1]).int()
            inputs, grads = (factor.flatten(0, 1).float().contiguous() for factor in (inputs, grads))
            return functional.grouped_mm(grads.T, inputs, offs=ends)
        return row_products(self.padded(inputs).flatten(1, 2), self.padded(grads).flatten(1, 2))


@dataclass
class Dense:
    """Each term's gradient in full."""

    values: torch.Tensor  # (terms, *parameter)

    def block(self, outputs: slice, inputs: slice) -> "Dense":
        """Return the gradient of a part of a matrix."""
        return Dense(self.values[:, outputs, inputs])

    def squared_norms(self) -> torch.Tensor:
        # A long float32 reduction loses digits, so only the last axis is reduced in float32.
        values = self.values.reshape(len(self.values), -1, self.values.shape[-1] if self.values.dim() > 1 else 1)
        return torch.linalg.vector_norm(values, dim=-1).double().square().sum(1)

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        values = self.values.reshape(len(weights), -1)
        if any_left_out:
            values = torch.where(weights[:, None] > 0, values, 0.0)
        if total.dtype == values.dtype:
            total.view(-1).addmv_(values.T, weights.to(total.dtype))
        else:
            total.view(-1).add_(values.T @ weights.to(values.dtype))

    def add_to(self, dense: torch.Tensor) -> None:
        dense += self.values.reshape(dense.shape)


@dataclass
class Factored:
    """A linear layer's gradient as Σ output_grad ⊗ input over each term's tokens ("ghost" clipping).

    The norm comes from Gram matrices, and not from the numbers that get summed. Large outer products that cancel could
    make it too small, so it is computed in float64, and a bound on the rounding is added. They are summed in `dtype`,
    which may be float32 unless `cancels_much`.
    """

    inputs: torch.Tensor  # (rows, tokens, width)
    output_grads: torch.Tensor
    rows: TermRows
    dtype: torch.dtype = torch.float64

    def block(self, outputs: slice, inputs: slice) -> "Factored":
        """Return the gradient of a part of a matrix."""
        return Factored(self.inputs[..., inputs], self.output_grads[..., outputs], self.rows)

    def _by_term(self) -> list[torch.Tensor]:
        return [self.rows.padded(factor).flatten(1, 2).double() for factor in (self.inputs, self.output_grads)]

    @cached_property
    def _squares(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Of each term's norm, and of the summed sizes of its outer products."""
        inputs, grads = self._by_term()
        products = inputs.bmm(inputs.mT).mul_(grads.bmm(grads.mT))
        return products.sum((1, 2)).clamp(min=0), products.diagonal(dim1=1, dim2=2).sqrt().sum(1).square()

    def squared_norms(self) -> torch.Tensor:
        norms, sizes = self._squares
        return norms + GRAM_SLACK * sizes

    def cancels_much(self) -> torch.Tensor:
        """Return whether any term is so much smaller than its outer products that float32 would blur their sum."""
        norms, sizes = self._squares
        return (sizes > _MOST_CANCELLING_IN_FLOAT32**2 * norms).any()

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        dtype = torch.promote_types(self.dtype, total.dtype)
        inputs, grads, weights = self.inputs, self.output_grads, weights[self.rows.terms, None, None].to(dtype)
        if any_left_out:
            inputs, grads = (torch.where(weights > 0, factor, 0.0) for factor in (inputs, grads))
        total += ((grads.to(dtype) * weights).flatten(0, 1).T @ inputs.flatten(0, 1).to(dtype)).view_as(total)

    def add_to(self, dense: torch.Tensor) -> None:
        inputs, grads = self._by_term()
        dense += (grads.mT @ inputs).view_as(dense).to(dense.dtype)


class Sparse:
    """An embedding table's gradient, as the table rows that each term looked up."""

    def __init__(
        self, ids: torch.Tensor, grads: torch.Tensor, token_terms: torch.Tensor, terms: int, table_size: int
    ) -> None:
        keys, slots = torch.unique(token_terms * table_size + ids, return_inverse=True)
        totals = grads.new_zeros(len(keys), grads.shape[1], dtype=torch.float64)  # BERT's type row sums every token
        self._values = totals.index_add_(0, slots, grads.double()).float()
        self._value_terms, self._ids, self._terms = keys // table_size, keys % table_size, terms

    def squared_norms(self) -> torch.Tensor:
        squares = Dense(self._values).squared_norms()
        return squares.new_zeros(self._terms).index_add_(0, self._value_terms, squares)

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        weights = weights[self._value_terms, None].to(total.dtype)
        total.index_add_(0, self._ids, torch.where(weights > 0, self._values * weights, 0.0))

    def add_to(self, dense: torch.Tensor) -> None:
        dense.index_put_((self._value_terms, self._ids), self._values, accumulate=True)
