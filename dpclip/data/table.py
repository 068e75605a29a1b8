"""What every reader gives back."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from datasets import Dataset
from datasets.table import InMemoryTable

from dpclip.errors import UserError, listing

_ALIASES = {"val": "validation", "valid": "validation", "dev": "validation"}
SPLIT_WORDS = ("train", "validation", "test", *_ALIASES)


def canonical_split(name: str) -> str:
    name = name.strip().lower()
    return _ALIASES.get(name, name)


def key_text(value: object) -> str:
    """One spelling for 17, 17.0 and " 17", so that they are one unit. Empty if there is no key."""
    is_nan = value != value
    return "" if value is None or is_nan else str(value).strip().removesuffix(".0")


@dataclass(frozen=True)
class Table:
    rows: Dataset
    image_roots: tuple[Path, ...] = ()  # where to look for a relative image path, in order
    image_subfolder: str = ""  # tried first within each root, as COCO's `train2017`


@dataclass(frozen=True)
class Source:
    """Named splits, each read on demand. `own_split` is set where the user named one split's file."""

    name: str
    splits: Mapping[str, Callable[[], Table]]
    own_split: str | None = None

    def training_split(self, wanted: str | None) -> str:
        return self._find(wanted or self.own_split or self._only_split() or "train")

    def evaluation_split(self, wanted: str | None) -> str:
        return self._find(wanted or self.own_split or self._only_split() or self.held_out_split() or "test")

    def held_out_split(self) -> str | None:
        names = {canonical_split(name): name for name in self.splits}
        return names.get("validation") or names.get("test")

    def _only_split(self) -> str | None:
        return next(iter(self.splits)) if len(self.splits) == 1 else None

    def _find(self, wanted: str) -> str:
        if wanted in self.splits:
            return wanted
        for name in self.splits:
            if canonical_split(name) == canonical_split(wanted):
                return name
        if wanted == "train" and self.own_split and self._only_split():
            return self.own_split  # `datasets` calls any lone file "train"
        raise UserError(
            f"{self.name} has no split {wanted!r}. Its splits: {listing(self.splits)}. "
            "Name one with --split or --eval-split."
        )


def in_memory(table: pa.Table) -> Dataset:
    # Without a fingerprint of ours, `datasets` would hash every image to make one.
    return Dataset(InMemoryTable(table), fingerprint=uuid.uuid4().hex)
