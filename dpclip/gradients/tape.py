"""Each term's gradient, recorded during one backward pass that many terms share.

That pass is asked only for the gradients of activations. A *tap* on an activation forms those of the weights from it,
term by term. Every activation's leading axes are in row order, with the same number of entries for each row.

A gradient is held in its smallest form: `Dense` (LoRA, biases), `Factored` (wide layers with few tokens) or `Sparse`
(token embeddings). In each, a term's numbers meet another's only in the weighted sum, after terms of weight 0 have been
selected away. So a NaN in one term cannot reach the others.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

# Covers float64 rounding in a Gram norm, relative to the square of the summed sizes of its outer products.
GRAM_SLACK = 2.0**-40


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


@dataclass
class Dense:
    """Each term's gradient in full."""

    values: torch.Tensor  # (terms, *parameter)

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
        dense += self.values.view_as(dense)


@dataclass
class Factored:
    """A linear layer's gradient as Σ output_grad ⊗ input over each term's tokens ("ghost" clipping).

    The norm comes from Gram matrices, and not from the numbers that get summed. Large outer products that cancel could
    make it too small, so it is computed in float64, and a bound on the rounding is added.
    """

    inputs: torch.Tensor  # (tokens, width), in the order of their terms
    output_grads: torch.Tensor
    tokens_per_term: list[int]

    def _by_term(self, tokens: torch.Tensor) -> torch.Tensor:
        if len(set(self.tokens_per_term)) == 1:
            return tokens.double().unflatten(0, (len(self.tokens_per_term), -1))
        return pad_sequence(list(tokens.double().split(self.tokens_per_term)), batch_first=True)

    def squared_norms(self) -> torch.Tensor:
        inputs, grads = self._by_term(self.inputs), self._by_term(self.output_grads)
        products = (inputs @ inputs.mT) * (grads @ grads.mT)
        summed_sizes = products.diagonal(dim1=1, dim2=2).sqrt().sum(1)
        return products.sum((1, 2)).clamp(min=0) + GRAM_SLACK * summed_sizes.square()

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        inputs, grads = self.inputs, self.output_grads
        sizes = torch.tensor(self.tokens_per_term).to(weights.device, non_blocking=True)
        weights = weights.repeat_interleave(sizes, output_size=len(inputs))
        if any_left_out:
            inputs, grads = (torch.where(weights[:, None] > 0, factor, 0.0) for factor in (inputs, grads))
        total += ((grads.double() * weights[:, None]).T @ inputs.double()).view_as(total).to(total.dtype)

    def add_to(self, dense: torch.Tensor) -> None:
        products = self._by_term(self.output_grads).mT @ self._by_term(self.inputs)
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
        squares = Dense(self._values).squared_norms()
        return squares.new_zeros(self._terms).index_add_(0, self._value_terms, squares)

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        weights = weights[self._value_terms, None].to(total.dtype)
        total.index_add_(0, self._ids, torch.where(weights > 0, self._values * weights, 0.0))

    def add_to(self, dense: torch.Tensor) -> None:
        dense.index_put_((self._value_terms, self._ids), self._values, accumulate=True)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Callable[..., None], output: torch.Tensor, *anchor_and_saved: Any) -> torch.Tensor:
        ctx.save_for_backward(*anchor_and_saved[1:])
        ctx.record = record
        return output.detach()  # unlike a view, the model may go on to change this in place

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        with torch.autocast(grads[0].device.type, enabled=False):
            ctx.record(grads[0], *(saved := ctx.saved_tensors))
        return None, grads[0], None, *(None for _ in saved)


class Tape:
    """Collects the `gradients` of `terms` terms, in float32 or wider, over one or more calls of `backward`."""

    def __init__(self, terms: int = 1) -> None:
        self.terms = terms
        self.gradients: dict[torch.Tensor, TermGradients] = {}
        self._anchor = torch.zeros((), requires_grad=True)  # every tap leads to it, and no weight does

    def backward(
        self,
        outputs: Sequence[torch.Tensor],
        output_grads: Sequence[torch.Tensor],
        row_terms: torch.Tensor,
        kept: torch.Tensor,
    ) -> None:
        """Run the backward pass, in which the taps record the gradients of the rows that are `kept`.

        `row_terms` gives each row's term, and ascends over the kept rows. It and `kept` are on the CPU.
        """
        if not kept.any():
            return
        device = outputs[0].device
        self._rows = len(row_terms)
        self._kept = None if kept.all() else kept.nonzero()[:, 0].to(device, non_blocking=True)
        self._row_terms = row_terms[kept].to(device, non_blocking=True)
        self.rows_per_term: list[int] = row_terms[kept].bincount(minlength=self.terms).tolist()
        traced = [i for i, output in enumerate(outputs) if output.requires_grad]
        torch.autograd.backward([outputs[i] for i in traced], [output_grads[i] for i in traced], inputs=[self._anchor])

    def tap(self, output: torch.Tensor, record: Callable[..., None], *saved: torch.Tensor) -> torch.Tensor:
        """Return `output`, so that the backward pass calls `record` with its gradient and `saved`."""
        if not torch.is_grad_enabled():
            return output
        return _Tap.apply(record, output, self._anchor, *(tensor.detach() for tensor in saved))

    def linear(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return inputs @ weight.T, with a tap for a weight that is in no layer of the model."""
        output = functional.linear(inputs, weight.detach())
        return self.tap(output, lambda grad, saved: self.add_outer_products(weight, saved, grad), inputs)

    def repeat(self, tensor: torch.Tensor, rows: int) -> torch.Tensor:
        """Return a copy for each row of a tensor that the loss would broadcast, with a tap if it trains."""
        output = tensor.detach().expand(rows, *tensor.shape)
        if not tensor.requires_grad:
            return output
        return self.tap(output, lambda grad: self.add_summed(tensor, grad.reshape(rows, -1)))

    # The rest is for taps to call, during the backward pass.

    def by_row(self, activation: torch.Tensor) -> torch.Tensor:
        """Return the kept rows of an activation, as (rows, tokens, width)."""
        activation = activation.reshape(self._rows, -1, activation.shape[-1])
        return activation if self._kept is None else activation[self._kept]

    def by_term(self, activations: Sequence[torch.Tensor]) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """Yield each term that has a kept row, with its own part of each of `activations`."""
        by_row = [tensor.unflatten(0, (self._rows, -1)) for tensor in activations]
        parts = [(rows if self._kept is None else rows[self._kept]).split(self.rows_per_term) for rows in by_row]
        for term, count in enumerate(self.rows_per_term):
            if count:
                yield term, [own[term].flatten(0, 1) for own in parts]

    def add_outer_products(
        self,
        weight: torch.Tensor,
        inputs: torch.Tensor,
        grads: torch.Tensor,
        reorder: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
    ) -> None:
        """Record Σ grad ⊗ input over each term's tokens. `reorder` permutes the input axis into the weight's order.

        The other terms of the pass decide which form is smallest, so no form may be narrower than float32.
        """
        if not weight.requires_grad:
            return
        inputs, grads = self.by_row(inputs), self.by_row(grads)
        rows, tokens, input_width = inputs.shape
        row_size = tokens * (input_width + grads.shape[2])
        if 2 * weight.numel() <= row_size:  # as for LoRA
            inputs, grads = inputs.float(), grads.float()
            is_tall = grads.shape[2] > input_width  # a product with few columns is several times slower
            products = (inputs.mT @ grads).mT if is_tall else grads.mT @ inputs
            return self.add(weight, self._summed_by_term(reorder(products)))
        sizes = [count * tokens for count in self.rows_per_term]
        inputs, grads = inputs.flatten(0, 1), grads.flatten(0, 1)
        if self.terms > 1 and 2 * rows * row_size <= self.terms * weight.numel():
            return self.add(weight, Factored(reorder(inputs), grads, sizes))
        inputs, grads = inputs.float(), grads.float()
        products = inputs.new_empty(self.terms, grads.shape[1], input_width)
        for product, term_inputs, term_grads in zip(products, inputs.split(sizes), grads.split(sizes), strict=True):
            torch.mm(term_grads.T, term_inputs, out=product)
        self.add(weight, Dense(reorder(products)))

    def add_summed(self, parameter: torch.Tensor | None, token_grads: torch.Tensor) -> None:
        """Record the gradient of a tensor that every token reads whole, such as a bias."""
        if parameter is not None and parameter.requires_grad:
            row_grads = self.by_row(token_grads).sum(1, dtype=torch.float32)
            self.add(parameter, self._summed_by_term(row_grads.view(len(row_grads), *parameter.shape)))

    def add_looked_up(self, table: torch.Tensor, ids: torch.Tensor, grads: torch.Tensor) -> None:
        """Record the gradient of an embedding table, of which each token read the row in `ids`."""
        ids, grads = self.by_row(ids[..., None]).flatten(), self.by_row(grads).float()
        token_terms = self._row_terms.repeat_interleave(grads.shape[1])
        self.add(table, Sparse(ids, grads.flatten(0, 1), token_terms, self.terms, len(table)))

    def add(self, parameter: torch.Tensor, gradients: TermGradients) -> None:
        """Record `gradients`, on top of any that the parameter has."""
        earlier = self.gradients.get(parameter)
        if earlier is None:
            self.gradients[parameter] = gradients
            return
        # A tensor used twice, or a term in several passes: norms do not add, so the gradients must.
        if not isinstance(earlier, Dense):
            values = parameter.new_zeros(self.terms, *parameter.shape)
            earlier.add_to(values)
            earlier = self.gradients[parameter] = Dense(values)
        gradients.add_to(earlier.values)

    def _summed_by_term(self, row_values: torch.Tensor) -> Dense:
        totals = row_values.new_zeros((self.terms, *row_values.shape[1:]), dtype=torch.float32)
        return Dense(totals.index_add_(0, self._row_terms, row_values.float()))
