"""Linear maps on embeddings, trained against banks of negatives that go through the same maps.

Unless a bank is constant, a term's gradient includes what flows through it. In full that would be a matrix for every
unit. Here it is a few outer products of the term's own, plus a combination of the bank's, whose Gram matrix all share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from dpclip.gradients.tape import Tape
from dpclip.gradients.term_gradients import GRAM_SLACK, Factored, TermGradients

SIDES = ("image", "text")
OTHER = {"image": "text", "text": "image"}
_LEAST_LENGTH = 1e-12  # as in torch's `normalize`


@dataclass(frozen=True)
class Coordinates:
    """A map's gradient G is clipped, and gets its noise, as `outputs` @ G @ `inputs`. Both are symmetric."""

    outputs: torch.Tensor
    inputs: torch.Tensor

    def scale(self, matrix: torch.Tensor) -> torch.Tensor:
        return self.outputs @ matrix @ self.inputs


class _Basis:
    """One outer product for each member of a bank, in float64."""

    def __init__(self, outputs: torch.Tensor, inputs: torch.Tensor) -> None:
        self.outputs, self.inputs = outputs.double(), inputs.double()
        self.gram = (self.outputs @ self.outputs.T) * (self.inputs @ self.inputs.T)


class Combined:
    """Σ output ⊗ input over a term's own factors, plus its combination of a `_Basis`."""

    def __init__(
        self, inputs: torch.Tensor, outputs: torch.Tensor, mix: torch.Tensor, basis: _Basis, rows_per_term: list[int]
    ) -> None:
        """The factors are (rows, factors a row, width), and `mix` is (rows, bank)."""
        self._inputs, self._outputs, self._basis = inputs.double(), outputs.double(), basis
        sizes = [count * inputs.shape[1] for count in rows_per_term]
        self._own = Factored(self._inputs.flatten(0, 1), self._outputs.flatten(0, 1), sizes)
        self._terms = len(rows_per_term)
        row_terms = torch.arange(self._terms).repeat_interleave(torch.tensor(rows_per_term))
        self._row_terms = row_terms.to(inputs.device, non_blocking=True)
        self._mix = self._by_term(mix.double())

    def _by_term(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_zeros(self._terms, rows.shape[1]).index_add_(0, self._row_terms, rows)

    def squared_norms(self) -> torch.Tensor:
        basis, mix = self._basis, self._mix
        overlaps = self._by_term(((self._outputs @ basis.outputs.T) * (self._inputs @ basis.inputs.T)).sum(1))
        squares = self._own.squared_norms() + (mix * (2 * overlaps + mix @ basis.gram)).sum(1)
        # Rounding is bounded as in `Factored`, which adds the own part's share.
        return squares.clamp(min=0) + GRAM_SLACK * (mix.abs() @ basis.gram.diagonal().sqrt()).square()

    def add_weighted(self, total: torch.Tensor, weights: torch.Tensor, any_left_out: bool) -> None:
        mix = weights.double() @ torch.where(weights[:, None] > 0, self._mix, 0.0)
        both = (self._basis.outputs.T * mix) @ self._basis.inputs  # the parts may cancel, so they meet in float64
        self._own.add_weighted(both, weights, any_left_out)
        total += both.to(total.dtype)

    def add_to(self, dense: torch.Tensor) -> None:
        both = (self._basis.outputs.T * self._mix[:, None]) @ self._basis.inputs
        self._own.add_to(both)
        dense += both.to(dense.dtype)


@dataclass(frozen=True)
class Side:
    """A tower's bank, (negatives, width), and its map: embedding + `weight` @ embedding. Good for one step."""

    bank: torch.Tensor
    weight: torch.Tensor | None = None
    coordinates: Coordinates | None = None
    is_constant: bool = False  # whether no gradient flows through the bank

    def directions(self, embeddings: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mapped embeddings at length 1, and the lengths that they had."""
        mapped = embeddings if self.weight is None else embeddings.addmm(embeddings, self.weight.detach().T)
        lengths = mapped.norm(dim=1, keepdim=True).clamp(min=_LEAST_LENGTH)
        return mapped / lengths, lengths

    def plain_directions(self, embeddings: torch.Tensor) -> torch.Tensor:
        """The same directions, of which ordinary autograd gives the gradient in `coordinates`."""
        if self.weight is not None:
            change = self.weight - self.weight.detach()
            weight = self.weight.detach() + (self.coordinates.scale(change) if self.coordinates else change)
            embeddings = embeddings + embeddings @ weight.T
        return torch.nn.functional.normalize(embeddings, dim=1)

    def as_inputs(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors @ self.coordinates.inputs if self.coordinates else vectors

    def as_outputs(self, vectors: torch.Tensor) -> torch.Tensor:
        return vectors @ self.coordinates.outputs if self.coordinates else vectors

    @cached_property
    def negatives(self) -> torch.Tensor:
        return self.directions(self.bank)[0]

    @cached_property
    def bank_inputs(self) -> torch.Tensor:
        return self.as_inputs(self.bank / self.directions(self.bank)[1])

    @cached_property
    def basis(self) -> _Basis:
        return _Basis(self.as_outputs(self.negatives), self.bank_inputs)


def cosines(sides: Mapping[str, Side], embeddings: Mapping[str, torch.Tensor], tape: Tape) -> torch.Tensor:
    """For each row: of its own pair, of its text with the image bank, and of its image with the text bank.

    Ordinary autograd carries the gradient on to `embeddings`.
    """
    mapped = {name: sides[name].directions(embeddings[name]) for name in SIDES}
    output = _cosines({name: mapped[name][0] for name in SIDES}, {name: sides[name].negatives for name in SIDES})
    widths = [1, *(len(sides[name].bank) for name in SIDES)]

    def gradients(
        grad: torch.Tensor, saved: Sequence[torch.Tensor], rows_per_term: list[int]
    ) -> dict[torch.Tensor, TermGradients]:
        kept = {name: saved[1 + 3 * place : 4 + 3 * place] for place, name in enumerate(SIDES)}
        (own_grad, *bank_grads), (_, *bank_cosines) = grad.split(widths, 1), saved[0].split(widths, 1)
        by_bank, forms = dict(zip(SIDES, bank_grads, strict=True)), dict[torch.Tensor, TermGradients]()
        for name, bank_cosine in zip(SIDES, bank_cosines, strict=True):
            side, (embedding, direction, length), partner = sides[name], kept[name], kept[OTHER[name]][1]
            if side.weight is None:
                continue
            pull = own_grad * partner + by_bank[OTHER[name]] @ sides[OTHER[name]].negatives
            pull = (pull - (pull * direction).sum(1, keepdim=True) * direction) / length
            if side.is_constant:
                forms[side.weight] = Factored(side.as_inputs(embedding), side.as_outputs(pull), rows_per_term)
                continue
            # By a negative's mapped embedding, a cosine's gradient is (partner - cosine × direction) / length.
            inputs = torch.stack([side.as_inputs(embedding), by_bank[name] @ side.bank_inputs], dim=1)
            outputs = side.as_outputs(torch.stack([pull, partner], dim=1))
            forms[side.weight] = Combined(inputs, outputs, -by_bank[name] * bank_cosine, side.basis, rows_per_term)
        return forms

    saved = [output, *(tensor for name in SIDES for tensor in (embeddings[name], *mapped[name]))]
    return tape.by_hand(output, saved, gradients)


def plain_cosines(sides: Mapping[str, Side], embeddings: Mapping[str, torch.Tensor]) -> torch.Tensor:
    directions = {name: sides[name].plain_directions(embeddings[name]) for name in SIDES}
    banks = {
        name: side.negatives if side.is_constant else side.plain_directions(side.bank) for name, side in sides.items()
    }
    return _cosines(directions, banks)


def _cosines(directions: Mapping[str, torch.Tensor], negatives: Mapping[str, torch.Tensor]) -> torch.Tensor:
    own = (directions["image"] * directions["text"]).sum(1, keepdim=True)
    return torch.cat([own, *(directions[OTHER[name]] @ negatives[name].T for name in SIDES)], dim=1)
