"""Cosines of each row with banks of negatives, where both go through linear maps that train (`--method anchored`).

A bank holds no private row, so a row's cosines depend on that row alone. Its gradient of a map is one outer product,
plus whatever flows through a bank that is not constant. That part is inside the row's own clip. In full it would be a
matrix for every unit, so it is held as a combination of the bank's outer products, whose Gram matrix all terms share.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import functional

from dpclip.gradients.forms import GRAM_SLACK, Factored, TermRows
from dpclip.gradients.objective import MIN_LENGTH, OTHER, SIDES
from dpclip.gradients.tape import Tape


@dataclass(frozen=True)
class Preconditioner:
    """A map's gradient G is clipped, and gets its noise, as `outputs` @ G @ `inputs`. Both are symmetric."""

    outputs: torch.Tensor
    inputs: torch.Tensor

    def __call__(self, matrix: torch.Tensor) -> torch.Tensor:
        return self.outputs @ matrix @ self.inputs


class BankProducts:
    """One outer product for each negative of a bank, and their Gram matrix, in float64."""

    def __init__(self, outputs: torch.Tensor, inputs: torch.Tensor) -> None:
        self.outputs, self.inputs = outputs.double(), inputs.double()
        self.gram = (self.outputs @ self.outputs.T) * (self.inputs @ self.inputs.T)


class Combined:
    """`TermGradients` that are Σ output ⊗ input over a term's own factors, plus its `mix` of a bank's products."""

    def __init__(
        self, inputs: torch.Tensor, outputs: torch.Tensor, mix: torch.Tensor, bank: BankProducts, rows: TermRows
    ) -> None:
        """The factors are (rows, factors a row, width), and `mix` is (rows, bank)."""
        self._inputs, self._outputs, self._bank = inputs.double(), outputs.double(), bank
        self._own, self._mix = Factored(self._inputs, self._outputs, rows), rows.summed(mix.double())

    def squared_norms(self) -> torch.Tensor:
        bank, mix = self._bank, self._mix
        overlaps = self._own.rows.summed(((self._outputs @ bank.outputs.T) * (self._inputs @ bank.inputs.T)).sum(1))
        squares = self._own.squared_norms() + (mix * (2 * overlaps + mix @ bank.gram)).sum(1)
        # Rounding is bounded as in `Factored`, which adds the own part's share.
        return squares.clamp(min=0) + GRAM_SLACK * (mix.abs() @ bank.gram.diagonal().sqrt()).square()

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        mix = weights.double() @ torch.where(weights[:, None] > 0, self._mix, 0.0)
        both = (self._bank.outputs.T * mix) @ self._bank.inputs  # the parts may cancel, so they meet in float64
        self._own.add_weighted(both, weights, any_left_out)
        total += both.to(total.dtype)

    def add_to(self, dense: torch.Tensor) -> None:
        both = (self._bank.outputs.T * self._mix[:, None]) @ self._bank.inputs
        self._own.add_to(both)
        dense += both.to(dense.dtype)


@dataclass(frozen=True)
class Side:
    """A tower's bank and map, for one step. The map takes an embedding to embedding + `weight` @ embedding."""

    bank: torch.Tensor  # (negatives, width), before the map
    weight: torch.Tensor | None = None
    preconditioner: Preconditioner | None = None
    is_constant: bool = False  # whether no gradient flows through the bank

    def directions(self, embeddings: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mapped embeddings at length 1, and the lengths that they had. `weight` is not in the graph."""
        mapped = embeddings if self.weight is None else embeddings.addmm(embeddings, self.weight.detach().T)
        lengths = mapped.norm(dim=1, keepdim=True).clamp(min=MIN_LENGTH)
        return mapped / lengths, lengths

    def plain_directions(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Return the same directions, of which plain autograd gives the preconditioned gradient of `weight`."""
        if self.weight is not None:
            change = self.weight - self.weight.detach()
            weight = self.weight.detach() + (self.preconditioner(change) if self.preconditioner else change)
            embeddings = embeddings + embeddings @ weight.T
        return functional.normalize(embeddings, dim=1)

    def as_inputs(self, vectors: torch.Tensor) -> torch.Tensor:
        """Precondition the input factors of a gradient."""
        return vectors @ self.preconditioner.inputs if self.preconditioner else vectors

    def as_outputs(self, vectors: torch.Tensor) -> torch.Tensor:
        """Precondition the output factors of a gradient."""
        return vectors @ self.preconditioner.outputs if self.preconditioner else vectors

    @cached_property
    def negatives(self) -> torch.Tensor:
        return self.directions(self.bank)[0]

    @cached_property
    def bank_inputs(self) -> torch.Tensor:
        return self.as_inputs(self.bank / self.directions(self.bank)[1])

    @cached_property
    def bank_products(self) -> BankProducts:
        return BankProducts(self.as_outputs(self.negatives), self.bank_inputs)


def cosines(sides: Mapping[str, Side], embeddings: Mapping[str, torch.Tensor], tape: Tape) -> torch.Tensor:
    """Return each row's cosines: of its own pair, of its text with the image bank, and of its image with the text bank.

    The maps' gradients are recorded on `tape`, and autograd carries the rest on to `embeddings`.
    """
    mapped = {name: sides[name].directions(embeddings[name]) for name in SIDES}
    output = _cosines({name: mapped[name][0] for name in SIDES}, {name: sides[name].negatives for name in SIDES})
    widths = [1, *(len(sides[name].bank) for name in SIDES)]

    def record(*tensors: torch.Tensor) -> None:
        grad, values, *saved = (tape.by_row(tensor)[:, 0] for tensor in tensors)
        own_grad, *grads = grad.split(widths, 1)
        bank_grads = dict(zip(SIDES, grads, strict=True))
        by_side = {"image": saved[:3], "text": saved[3:]}
        for name, bank_cosines in zip(SIDES, values.split(widths, 1)[1:], strict=True):
            side, other = sides[name], OTHER[name]
            if side.weight is None:
                continue
            embedding, direction, length = by_side[name]
            _, partner, _ = by_side[other]
            by_direction = own_grad * partner + bank_grads[other] @ sides[other].negatives
            by_mapped = (by_direction - (by_direction * direction).sum(1, keepdim=True) * direction) / length
            inputs = side.as_inputs(embedding)
            if side.is_constant:
                tape.add(side.weight, Factored(inputs[:, None], side.as_outputs(by_mapped)[:, None], tape.kept_rows))
                continue
            # By a negative's mapped embedding, a cosine's gradient is (partner - cosine × direction) / length.
            inputs = torch.stack([inputs, bank_grads[name] @ side.bank_inputs], dim=1)
            outputs = side.as_outputs(torch.stack([by_mapped, partner], dim=1))
            mix = -bank_grads[name] * bank_cosines
            tape.add(side.weight, Combined(inputs, outputs, mix, side.bank_products, tape.kept_rows))

    saved = [tensor for name in SIDES for tensor in (embeddings[name], *mapped[name])]
    return tape.tap(output, record, output, *saved)


def plain_cosines(sides: Mapping[str, Side], embeddings: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return what `cosines` does, for plain autograd."""
    directions = {name: sides[name].plain_directions(embeddings[name]) for name in SIDES}
    banks = {
        name: side.negatives if side.is_constant else side.plain_directions(side.bank) for name, side in sides.items()
    }
    return _cosines(directions, banks)


def _cosines(directions: Mapping[str, torch.Tensor], negatives: Mapping[str, torch.Tensor]) -> torch.Tensor:
    own = (directions["image"] * directions["text"]).sum(1, keepdim=True)
    return torch.cat([own, *(directions[OTHER[name]] @ negatives[name].T for name in SIDES)], dim=1)
