"""Each term's gradient, recorded during one backward pass that many terms share.

That pass is asked only for the gradients of activations. A `tap` on an activation forms those of the weights from it,
term by term. Every activation's leading axes are in row order, with the same number of entries for each row.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from dpclip.gradients.term_gradients import Dense, Factored, Sparse, TermGradients

HandGradients = Callable[[torch.Tensor, Sequence[torch.Tensor], list[int]], Mapping[torch.Tensor, TermGradients]]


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
    """Collects the gradients of `terms` terms, over one or more calls of `backward`."""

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
        """Record the gradients of one forward pass, leaving out the rows that are not `kept`.

        `row_terms` (ascending over the kept rows) and `kept` have one entry a row and are on the CPU.
        """
        if not kept.any():
            return
        device = outputs[0].device
        self._rows = len(row_terms)
        self._kept = None if kept.all() else kept.nonzero()[:, 0].to(device, non_blocking=True)
        self._row_terms = row_terms[kept].to(device, non_blocking=True)
        self._rows_per_term: list[int] = row_terms[kept].bincount(minlength=self.terms).tolist()
        traced = [i for i, output in enumerate(outputs) if output.requires_grad]
        torch.autograd.backward([outputs[i] for i in traced], [output_grads[i] for i in traced], inputs=[self._anchor])

    def tap(self, output: torch.Tensor, record: Callable[..., None], *saved: torch.Tensor) -> torch.Tensor:
        """`output` itself. The backward pass will call `record` with its gradient and `saved`."""
        if not torch.is_grad_enabled():
            return output
        return _Tap.apply(record, output, self._anchor, *(tensor.detach() for tensor in saved))

    def linear(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """inputs @ weight.T, for a trainable weight that is in no layer of the model."""
        output = functional.linear(inputs, weight.detach())
        return self.tap(output, lambda grad, saved: self.add_outer_products(weight, saved, grad), inputs)

    def repeat(self, tensor: torch.Tensor, copies: int) -> torch.Tensor:
        """A tensor that the loss would broadcast, with a leading axis of `copies`."""
        output = tensor.detach().expand(copies, *tensor.shape)
        if not tensor.requires_grad:
            return output
        return self.tap(output, lambda grad: self.add_summed(tensor, grad.reshape(copies, -1)))

    def by_hand(self, output: torch.Tensor, saved: Sequence[torch.Tensor], gradients: HandGradients) -> torch.Tensor:
        """An `output` whose graph lacks some weights. It and each of `saved` are (rows, width).

        `gradients` gets the kept rows of the output's gradient and of `saved`, and how many each term has.
        """

        def record(*tensors: torch.Tensor) -> None:
            grad, *kept = (self._by_row(tensor)[:, 0] for tensor in tensors)
            for parameter, form in gradients(grad, kept, self._rows_per_term).items():
                self.add(parameter, form)

        return self.tap(output, record, *saved)

    def by_term(self, activations: Sequence[torch.Tensor]) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """Each term that has a kept row, and its own part of each of `activations`."""
        by_row = [tensor.unflatten(0, (self._rows, -1)) for tensor in activations]
        parts = [(rows if self._kept is None else rows[self._kept]).split(self._rows_per_term) for rows in by_row]
        for term, count in enumerate(self._rows_per_term):
            if count:
                yield term, [own[term].flatten(0, 1) for own in parts]

    def add_outer_products(
        self,
        weight: torch.Tensor,
        inputs: torch.Tensor,
        grads: torch.Tensor,
        reorder: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
    ) -> None:
        """Σ grad ⊗ input over each term's tokens, in whichever form is smallest. `reorder` permutes the input axis.

        A term's neighbours decide the form, so none is narrower than float32.
        """
        if not weight.requires_grad:
            return
        inputs, grads = self._by_row(inputs), self._by_row(grads)
        rows, tokens, input_width = inputs.shape
        row_size = tokens * (input_width + grads.shape[2])
        if 2 * weight.numel() <= row_size:  # as for LoRA
            inputs, grads = inputs.float(), grads.float()
            is_tall = grads.shape[2] > input_width  # a product with few columns is several times slower
            products = (inputs.mT @ grads).mT if is_tall else grads.mT @ inputs
            return self.add(weight, self._summed_by_term(reorder(products)))
        sizes = [count * tokens for count in self._rows_per_term]
        inputs, grads = inputs.flatten(0, 1), grads.flatten(0, 1)
        if self.terms > 1 and 2 * rows * row_size <= self.terms * weight.numel():
            return self.add(weight, Factored(reorder(inputs), grads, sizes))
        inputs, grads = inputs.float(), grads.float()
        products = inputs.new_empty(self.terms, grads.shape[1], input_width)
        for product, term_inputs, term_grads in zip(products, inputs.split(sizes), grads.split(sizes), strict=True):
            torch.mm(term_grads.T, term_inputs, out=product)
        self.add(weight, Dense(reorder(products)))

    def add_summed(self, parameter: torch.Tensor | None, token_grads: torch.Tensor) -> None:
        """For a tensor that every token reads whole, such as a bias."""
        if parameter is not None and parameter.requires_grad:
            row_grads = self._by_row(token_grads).sum(1, dtype=torch.float32)
            self.add(parameter, self._summed_by_term(row_grads.view(len(row_grads), *parameter.shape)))

    def add_looked_up(self, table: torch.Tensor, ids: torch.Tensor, grads: torch.Tensor) -> None:
        ids, grads = self._by_row(ids[..., None]).flatten(), self._by_row(grads).float()
        token_terms = self._row_terms.repeat_interleave(grads.shape[1])
        self.add(table, Sparse(ids, grads.flatten(0, 1), token_terms, self.terms, len(table)))

    def add(self, parameter: torch.Tensor, gradients: TermGradients) -> None:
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

    def _by_row(self, activation: torch.Tensor) -> torch.Tensor:
        """As (kept rows, tokens, width)."""
        activation = activation.reshape(self._rows, -1, activation.shape[-1])
        return activation if self._kept is None else activation[self._kept]

    def _summed_by_term(self, row_values: torch.Tensor) -> Dense:
        totals = row_values.new_zeros((self.terms, *row_values.shape[1:]), dtype=torch.float32)
        return Dense(totals.index_add_(0, self._row_terms, row_values.float()))
