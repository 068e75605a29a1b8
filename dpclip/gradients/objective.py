"""What a clipped sum takes and gives."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from dpclip.gradients.tape import Tape
from dpclip.gradients.taps import Taps

Row = TypeVar("Row")
Row_contra = TypeVar("Row_contra", contravariant=True)
Outputs = Sequence[torch.Tensor]
ClipRule = Callable[[torch.Tensor], torch.Tensor]  # from each term's norm to its weight; 0 leaves the term out

SIDES = ("image", "text")
OTHER = {"image": "text", "text": "image"}
MIN_LENGTH = 1e-12  # that an embedding is divided by, as in torch's `normalize`


class Objective(Protocol[Row_contra]):
    """A loss that is a sum over terms. The guarantee rests on what `encode` and `losses` promise."""

    taps: Taps

    @property
    def fixed_shapes(self) -> bool:
        """Whether passes are padded to one shape, so that no term changes another's rounding."""

    @property
    def parameters(self) -> Sequence[torch.nn.Parameter]:
        """Every tensor that trains."""

    def kind_of(self, term: Sequence[Row_contra]) -> Hashable:
        """Return what the term's own rows decide of a pass's shape. Only terms of one kind share a padded pass."""

    def prefetch(self, terms: Sequence[Sequence[Row_contra]], micro_batch: int) -> None:
        """Start to load the inputs of terms that are about to be summed. This only saves time."""

    def encode(self, rows: Sequence[Row_contra], tape: Tape | None) -> Outputs:
        """Return tensors with one entry a row. Each entry depends on that row alone, and is the same every time.

        With a `tape`, each of the `parameters` must be in a layer that `taps` covers, or be read through the tape.
        With none, plain autograd must reach them all.
        """

    def losses(self, outputs: Outputs, rows: Sequence[Row_contra], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield scalars with separate graphs, which add up to the sum of the terms' losses.

        `terms` gives each row's term. A term's loss must read no other term's rows.
        """


@dataclass(frozen=True)
class ClippedSum:
    """A step's gradient before the noise. All of it is private, and a mechanism releases only `sums`."""

    sums: list[torch.Tensor]  # one for each parameter
    norms: torch.Tensor  # of each term's gradient, before clipping
    loss: torch.Tensor  # summed over the terms
    dropped_rows: int  # those that were not finite


def finite_rows(outputs: Outputs) -> torch.Tensor:
    """Return whether each row is finite in all of `outputs`."""
    return torch.stack([output.isfinite().reshape(len(output), -1).all(1) for output in outputs]).all(0)
