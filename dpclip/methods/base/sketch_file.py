"""A released sketch, or the moments so far, on disk twice, so that a resumed run need not pay for them again."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch

from dpclip.privacy.sketch import Sketch
from dpclip.runs import ledger_copies
from dpclip.utils import tensor_files
from dpclip.utils.files import atomic_write

FORMAT_VERSION = 2
Taken = TypeVar("Taken")
_HEADER_BYTES = 1 << 14


class SketchFile:
    """The two copies in a run's private `folder`. Each carries the ledger as it was, in case that is rolled back."""

    def __init__(self, folder: Path, run_id: str = "") -> None:
        self.path, self._spare = folder / "sketch.safetensors", folder / "sketch.spare.safetensors"
        self._run_id = run_id

    @property
    def copies(self) -> list[Path]:
        """Those that exist."""
        return [path for path in (self.path, self._spare) if path.exists()]

    def require_room(self, size: int) -> None:
        """Raise OSError unless tensors of `size` bytes in all can be saved. Call it before they are paid for."""
        draft = self.path.with_suffix(".draft")
        try:
            tensor_files.save_filler(2 * (size + _HEADER_BYTES), draft)
        finally:
            draft.unlink(missing_ok=True)

    def save(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Replace both copies."""
        ledger = ledger_copies.of_ledger(self.path.with_name("ledger.json"), self._run_id)
        metadata = {"format_version": str(FORMAT_VERSION), "run_id": self._run_id, ledger_copies.KEY: ledger}
        for path in (self.path, self._spare):
            with atomic_write(path) as draft:
                tensor_files.save(dict(tensors), draft, metadata)

    def load(self, take: Callable[[dict[str, torch.Tensor]], Taken], remedy: str) -> Taken:
        """Return what `take` makes of the first intact copy. If there is none, refuse with `remedy`."""

        def restore(path: Path) -> Taken:
            tensors, metadata = tensor_files.load(path)
            tensor_files.check_header(path, metadata, metadata, self._run_id, FORMAT_VERSION)
            return take(tensors)

        return tensor_files.load_first_intact(self.copies, "sketch", restore, remedy)

    def load_into(self, sketches: Mapping[str, Sketch]) -> None:
        """Overwrite the tensors of `sketches`, which are by side, with the stored ones."""

        def fill(tensors: dict[str, torch.Tensor]) -> None:
            for name, part in parts_of(sketches).items():
                part.copy_(tensors[name if name in tensors else name.replace("measured", "variances")])  # as in 0.1

        self.load(fill, "Restore this run's own, or delete it to pay for another with some of the remaining steps.")


def parts_of(sketches: Mapping[str, Sketch]) -> dict[str, torch.Tensor]:
    """Return the sketches' tensors, by the names that they have in the file."""
    return {f"{side}/{name}": part for side, sketch in sketches.items() for name, part in vars(sketch).items()}
