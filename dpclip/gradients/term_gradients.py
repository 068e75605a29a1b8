"""Three ways to hold one tensor's gradient for each of several terms.

In each, a term's numbers meet another's only in the weighted sum, and only after terms of weight 0 have
been selected away. So a NaN in one term cannot reach the others.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn.utils.rnn import pad_sequence

# Covers float64 rounding in a Gram norm, relative to the square of the summed sizes of its outer products.
GRAM_SLACK = 2.0**-40


class TermGradients(Protocol):
    def squared_norms(self) -> torch.Tensor:
        """One float64 a term."""

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        """total += Σ weight × gradient over the terms whose weight is not 0."""

    def add_to(self, dense: torch.Tensor) -> None:
        """Add each term's gradient to its slice of a tensor of shape (terms, *parameter)."""


def _squares(values: torch.Tensor) -> torch.Tensor:
    # A long float32 reduction loses digits, so only the last axis is reduced in float32.
    values = values.reshape(len(values), -1, values.shape[-1] if values.dim() > 1 else 1)
    return torch.linalg.vector_norm(values, dim=-1).double().square().sum(1)


@dataclass
class Dense:
    """Each term's gradient in full."""

    values: torch.Tensor  # (terms, *parameter)

    def squared_norms(self) -> torch.Tensor:
        return _squares(self.values)

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        values = self.values.reshape(len(weights), -1)
        if any_left_out:
            values = torch.where(weights[:, None] > 0, values, 0.0)
        if total.dtype == values.dtype:
            total.view(-1).addmv_(values.T, weights.to(total.dtype))
        else:
            total.view(-1).add_(values.T @ weights.to(values.dtype))

    def add_to(self, dense: torch.Tensor) -> None:
        dense += self.values.view_as(dense)


class Factored:
    """A linear layer's gradient as its two factors, for terms with few tokens ("ghost" norms).

    The norm comes from Gram matrices, not from the numbers that get summed. Large outer products that
    cancel could make it too small, so this works in float64 and adds a bound on the rounding.
    """

    def __init__(self, inputs: torch.Tensor, output_grads: torch.Tensor, tokens_per_term: list[int]) -> None:
        self._inputs, self._output_grads, self._sizes = inputs, output_grads, tokens_per_term

    def _by_term(self, tokens: torch.Tensor) -> torch.Tensor:
        if len(set(self._sizes)) == 1:
            return tokens.double().unflatten(0, (len(self._sizes), -1))
        return pad_sequence(list(tokens.double().split(self._sizes)), batch_first=True)

    def squared_norms(self) -> torch.Tensor:
        inputs, grads = self._by_term(self._inputs), self._by_term(self._output_grads)
        products = (inputs @ inputs.mT) * (grads @ grads.mT)
        summed_sizes = products.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return products.sum((1, 2)).clamp(min=0) + GRAM_SLACK * summed_sizes.square()

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        inputs, grads = self._inputs, self._output_grads
        sizes = torch.tensor(self._sizes).to(weights.device, non_blocking=True)
        weights = weights.repeat_interleave(sizes, output_size=len(inputs))
        if any_left_out:
            inputs, grads = (torch.where(weights[:, None] > 0, factor, 0.0) for factor in (inputs, grads))
        total += ((grads.double() * weights[:, None]).T @ inputs.double()).view_as(total).to(total.dtype)

    def add_to(self, dense: torch.Tensor) -> None:
        products = self._by_term(self._output_grads).mT @ self._by_term(self._inputs)
        dense += products.view_as(dense).to(dense.dtype)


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
        squares = _squares(self._values)
        return squares.new_zeros(self._terms).index_add_(0, self._value_terms, squares)

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        weights = weights[self._value_terms, None].to(total.dtype)
        total.index_add_(0, self._ids, torch.where(weights > 0, self._values * weights, 0.0))

    def add_to(self, dense: torch.Tensor) -> None:
        dense.index_put_((self._value_terms, self._ids), self._values, accumulate=True)
