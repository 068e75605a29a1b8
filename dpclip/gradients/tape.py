"""Each term's gradient, recorded during one backward pass that many terms share, and then clipped and summed.

That pass is asked only for the gradients of activations. A *tap* on an activation forms those of the weights from it,
for all terms at once. Every activation's leading axes are in row order, with the same number of entries for each row.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from dpclip.gradients.forms import Dense, Factored, Sparse, TermGradients, TermRows, row_products, total_norms

ALWAYS_DENSE = 3  # so few terms' gradients take about as much memory as the optimizer does
# Of a layer's inputs and output gradients, which take about as much as the activations that its backward pass frees.
_MOST_DENSE_MEMORY = 1.25
_MOST_JOINED, _JOINED_WIDTH = 1 << 16, 1024  # entries of a tensor that is clipped as one with others; of its rows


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
        if not (count := int(kept.sum())):
            return
        device, self.rows = outputs[0].device, len(row_terms)
        # Dummies come last, so leaving out only those needs no copy.
        self._kept = slice(count) if kept[:count].all() else kept.nonzero()[:, 0].to(device, non_blocking=True)
        self.kept_rows = TermRows(row_terms[kept].bincount(minlength=self.terms).tolist(), device)
        traced = [i for i, output in enumerate(outputs) if output.requires_grad]
        torch.autograd.backward([outputs[i] for i in traced], [output_grads[i] for i in traced], inputs=[self._anchor])

    def add_clipped(
        self, sums: Mapping[torch.Tensor, torch.Tensor], clip_rule: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Add Σ clip_rule(‖g‖) × g to each parameter's entry of `sums`, and return the norms. It empties the tape."""
        gradients, sums = self.gradients, dict(sums)
        # A GPU would wait for the host if each of hundreds of small tensors had its own calls.
        small = {
            parameter: form.values.reshape(self.terms, -1)
            for parameter, form in gradients.items()
            if isinstance(form, Dense) and parameter.numel() <= _MOST_JOINED
        }
        sizes, small_sums = [parameter.numel() for parameter in small], [sums[own].view(-1) for own in small]
        if small:
            filler = next(iter(small.values())).new_zeros(self.terms, -sum(sizes) % _JOINED_WIDTH)
            values = torch.cat([*small.values(), filler], 1)
            while small:
                del gradients[small.popitem()[0]]
            joined = values.new_zeros(values.shape[1])
            gradients[joined], sums[joined] = Dense(values.view(self.terms, -1, _JOINED_WIDTH)), joined
        norms = total_norms(gradients.values())
        weights = clip_rule(norms)
        factored, any_left_out = [form for form in gradients.values() if isinstance(form, Factored)], True
        if len(gradients) > bool(sizes):  # one wait for the device, which spares large gradients a copy or float64
            questions = [(weights > 0).all().logical_not(), *(form.cancels_much() for form in factored)]
            any_left_out, *answers = torch.stack(questions).tolist()
            for cancels_much in reversed(answers):
                factored.pop().dtype = torch.float64 if cancels_much else torch.float32
        while gradients:  # each is freed once it is added
            parameter, form = gradients.popitem()
            form.add_weighted(sums[parameter], weights, any_left_out)
        if sizes:
            torch._foreach_add_(small_sums, joined[: sum(sizes)].split(sizes))
        return norms

    def tap(self, output: torch.Tensor, record: Callable[..., None], *saved: torch.Tensor) -> torch.Tensor:
        """Return `output`, so that the backward pass calls `record` with its gradient and `saved`."""
        if not torch.is_grad_enabled():
            return output
        return _Tap.apply(record, output, self._anchor, *(tensor.detach() for tensor in saved))

    def linear(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return inputs @ weight.T, with a tap for a weight that is in no layer of the model."""
        output = functional.linear(inputs, weight.detach())
        if not weight.requires_grad:
            return output
        return self.tap(output, lambda grad, saved: self.add(weight, self.outer_products(saved, grad)), inputs)

    def repeat(self, tensor: torch.Tensor, rows: int) -> torch.Tensor:
        """Return a copy for each row of a tensor that the loss would broadcast, with a tap if it trains."""
        output = tensor.detach().expand(rows, *tensor.shape)
        if not tensor.requires_grad:
            return output
        return self.tap(output, lambda grad: self.add_summed(tensor, grad.reshape(rows, -1)))

    # The rest is for taps to call, during the backward pass.

    def by_row(self, activation: torch.Tensor) -> torch.Tensor:
        """Return the kept rows of an activation, as (rows, tokens, width)."""
        return activation.reshape(self.rows, -1, activation.shape[-1])[self._kept]

    def by_term(self, tensor: torch.Tensor, *, with_zeros: bool) -> torch.Tensor:
        """Return each term's part of a tensor's leading axis, `padded` to one length, on a new leading axis."""
        rows = tensor.unflatten(0, (self.rows, -1))[self._kept]
        return self.kept_rows.padded(rows, with_zeros=with_zeros).flatten(1, 2)

    def narrow_products(self, inputs: torch.Tensor, grads: torch.Tensor) -> Dense:
        """Return Σ grad ⊗ input over each term's tokens, for a layer so small that each row may have a copy."""
        return Dense(self.kept_rows.summed(row_products(self.by_row(inputs), self.by_row(grads))))

    def outer_products(
        self, inputs: torch.Tensor, grads: torch.Tensor, reorder: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
    ) -> Dense | Factored:
        """Return Σ grad ⊗ input over each term's tokens. `reorder` permutes the input axis into the weight's order.

        The other terms of the pass decide which form is smallest, so no form may be narrower than float32.
        """
        size, factors = inputs.shape[-1] * grads.shape[-1], inputs.numel() + grads.numel()
        if 2 * self.rows * size <= factors:
            return Dense(reorder(self.narrow_products(inputs, grads).values))
        inputs, grads = self.by_row(inputs), self.by_row(grads)
        if self.terms <= ALWAYS_DENSE or self.terms * size <= _MOST_DENSE_MEMORY * factors:
            return Dense(reorder(self.kept_rows.products(inputs, grads)))
        return Factored(reorder(inputs), grads, self.kept_rows)

    def token_sums(self, grads: torch.Tensor) -> Dense:
        """Return the gradient of a vector that every token reads whole, such as a bias."""
        return Dense(self.kept_rows.summed(self.by_row(grads).sum(1, dtype=torch.float32)))

    def add_summed(self, parameter: torch.Tensor | None, token_grads: torch.Tensor) -> None:
        """Record the `token_sums` of a tensor, if it trains."""
        if parameter is not None and parameter.requires_grad:
            self.add(parameter, Dense(self.token_sums(token_grads).values.view(self.terms, *parameter.shape)))

    def add_looked_up(self, table: torch.Tensor, ids: torch.Tensor, grads: torch.Tensor) -> None:
        """Record the gradient of an embedding table, of which each token read the row in `ids`."""
        ids, grads = self.by_row(ids[..., None]).flatten(), self.by_row(grads).float()
        token_terms = self.kept_rows.terms.repeat_interleave(grads.shape[1])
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
