"""What the fast path and the reference loop take and give."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from dpclip.gradients.tape import Tape
from dpclip.gradients.taps import Taps

Row_contra = TypeVar("Row_contra", contravariant=True)
Outputs = Sequence[torch.Tensor]
ClipRule = Callable[[torch.Tensor], torch.Tensor]  # each term's norm to its weight; 0 leaves the term out


class Objective(Protocol[Row_contra]):
    @property
    def parameters(self) -> Sequence[torch.nn.Parameter]:
        """Every trainable tensor."""

    @property
    def taps(self) -> Taps: ...

    @property
    def fixed_shapes(self) -> bool:
        """Whether a term's bits must be the same in any company. Its pass is then filled, with terms of its kind."""

    def kind_of(self, term: Sequence[Row_contra]) -> Hashable:
        """Whatever the term's own rows decide of the shape of its pass."""

    def encode(self, rows: Sequence[Row_contra], tape: Tape | None) -> Outputs:
        """Tensors with one entry a row, each of which depends on that row alone, and is the same every time.

        A trainable tensor is in a layer that `taps` covers, or is read through `tape`. With no tape, ordinary
        autograd reaches them all.
        """

    def losses(self, outputs: Outputs, rows: Sequence[Row_contra], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        """Scalars with separate graphs that add up to the sum of the terms' losses.

        `terms` gives each row's term. A term's loss reads its own rows only.
        """


@dataclass(frozen=True)
class ClippedSum:
    """All of this is private until a mechanism has released `sums`."""

    sums: list[torch.Tensor]  # one for each parameter
    norms: torch.Tensor  # of each term's gradient, before clipping
    loss: torch.Tensor  # summed over the terms
    dropped_rows: int


def finite_rows(outputs: Outputs) -> torch.Tensor:
    return torch.stack([output.isfinite().reshape(len(output), -1).all(1) for output in outputs]).all(0)
