"""What every reader returns: a `Source` of named splits, each of which is a `Table`."""

import struct
import uuid
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features
from datasets.table import InMemoryTable
from numpy.typing import NDArray

from dpclip.data.names import canonical_split, split_of_value
from dpclip.data.readers.text import not_utf8, opened
from dpclip.utils.errors import UserError, listing

Finder = Callable[[], Iterable[Path | str]]  # of files, or of the names of a file's parts
Splits = Mapping[str, Callable[[], "Table"]]  # each is read on demand
REFERENCE = struct.Struct("<32sQQ")  # to an image in a `Pack`: its SHA-256, offset and size
_HELD_OUT = ("validation", "test")  # in order of precedence


@dataclass(frozen=True)
class Pack:
    """A table's embedded images, each stored once. An offset depends on other rows, so a reference is never a key."""

    contents: bytes | Path
    columns: frozenset[str]  # whose bytes are references

    def read(self, reference: bytes) -> bytes:
        """Return the bytes that a `REFERENCE` points to."""
        _, offset, size = REFERENCE.unpack(reference)
        if isinstance(self.contents, bytes):
            return self.contents[offset : offset + size]
        with opened(self.contents) as file:  # anew, since threads and forked workers would share its position
            file.seek(offset)
            return file.read(size)

    def unpack(self, cell: Any) -> Any:
        """Return a cell of a packed column as the source has it."""
        if isinstance(cell, dict):
            return cell | {"bytes": self.unpack(cell["bytes"])}
        return cell and self.read(cell)


def _by_position(row: int) -> str:
    return f"row {row} (counting from 0)"


@dataclass(frozen=True)
class Table:
    """The rows of one split, with what their reader knows about them. Workers may be sent it, so it must pickle."""

    rows: Dataset
    image_roots: tuple[Path, ...] = ()  # where to look for a relative image path, in order
    image_subfolder: str = ""  # tried first within each root, as COCO's `train2017`
    holds_its_images: bool = False  # so they are never looked for anywhere else
    place: Callable[[int], str] = _by_position  # where its owner finds a row
    selected: Sequence[int] | None = None  # the rows that count, in rising order, if not all
    origins: NDArray[np.int64] | None = None  # each row's number in the source, where rows were repeated or dropped
    if_empty: str = "The data has no rows. Check the source and its split."
    class_file: Path | None = None  # the source's own list of class names
    samples: NDArray[np.int64] | None = None  # a number for each row; those that share one have one image as their key
    pack: Pack | None = None
    is_from_records: bool = False  # whose lists and objects are kept as JSON text
    listed: frozenset[str] = frozenset()  # the columns of text in which some record had a list
    mapped: tuple[str, ...] = ()  # the files beneath `rows` that it no longer knows of
    disputed: Mapping[str, str] = field(default_factory=dict)  # how a column differs from that of a joined table
    # The rest says how one unit could change the reading of others, so that the checks can refuse it.
    partial_columns: frozenset[str] = frozenset()  # where there is no header: the columns that some rows lack
    respelt: frozenset[str] = frozenset()  # the columns that some records or files spell otherwise
    parts: Sequence[tuple[Path, int]] = ()  # the files that it joins, and how many rows each has
    shared: Sequence[tuple[str, NDArray[Any]]] = ()  # what rows take their text from, and each row's own or None
    excluded: Sequence[str] = ()  # the paths of the rows that --exclude left out
    outer_fields: frozenset[str] = frozenset()  # in a document, those of the objects that hold its records
    inner_lines: Sequence[tuple[str, str]] = ()  # the key of a quoted line if it were a row, and how to say so
    passed_over: tuple[Finder, ...] = ()  # what might be read if this table were not there
    unfit_for_training: Callable[[], str] = str  # why its rows cannot be taken as independent, if so

    def passing_over(self, others: Finder) -> "Table":
        """Return this table with `others` added to `passed_over`."""
        return replace(self, passed_over=(*self.passed_over, others))

    def require_undisputed(self, *columns: str | None) -> None:
        """Refuse a column that a joined table has too, with other cells."""
        for column in self.disputed.keys() & columns:
            raise UserError(self.disputed[column])

    @property
    def mapped_files(self) -> list[Path]:
        return list(map(Path, [*self.mapped, *(entry["filename"] for entry in self.rows.cache_files)]))

    def pack_of(self, name: str) -> Pack | None:
        """Return the pack into which a column's bytes refer, if they do."""
        return self.pack if self.pack and name in self.pack.columns else None

    def column(self, name: str) -> pa.ChunkedArray:
        """Return a column as it is stored, of all rows."""
        return self.rows.select_columns([name]).with_format("arrow")[:].column(0)

    def cells(self, name: str) -> list[Any]:
        """Return a column's cells as the source has them, of all rows."""
        try:
            cells = self.column(name).to_pylist()
        except UnicodeError as error:
            raise not_utf8(name) from error
        return list(map(pack.unpack, cells)) if (pack := self.pack_of(name)) else cells

    def with_columns(self, columns: Mapping[str, Any], features: Mapping[str, Any] = {}) -> "Table":
        """Return this table with more `columns` or other cells in them. `features` are theirs in `datasets`."""
        own = self.rows.with_format("arrow")[:]
        table = pa.table(dict(zip(own.column_names, own.columns, strict=True)) | dict(columns))
        rows = in_memory(table.replace_schema_metadata(Features(self.rows.features | features).arrow_schema.metadata))
        rows.info.builder_name = self.rows.info.builder_name
        return replace(self, rows=rows, mapped=tuple(map(str, self.mapped_files)))

    def take(self, rows: NDArray[np.int64], new: Mapping[str, Any] = {}) -> "Table":
        """Return these `rows`, which rise and may repeat, before any are `selected`. `new` replaces columns."""
        if not new and np.array_equal(rows, np.arange(len(self.rows))):
            return self
        kept = {name: taken(self.column(name), rows) for name in self.rows.column_names if name not in new}
        counts = np.diff(np.searchsorted(rows, np.cumsum([0, *(count for _, count in self.parts)])))
        return replace(
            self.with_columns(kept | dict(new)),
            place=partial(_place_of, self.place, rows),
            origins=rows if self.origins is None else self.origins[rows],
            samples=None if self.samples is None else self.samples[rows],
            parts=[(file, int(count)) for (file, _), count in zip(self.parts, counts, strict=True)],
            shared=[(what, things[rows]) for what, things in self.shared],
        )


def _place_of(place: Callable[[int], str], rows: NDArray[np.int64], row: int) -> str:
    return place(rows.item(row))


def taken(cells: pa.ChunkedArray, rows: NDArray[np.int64]) -> pa.ChunkedArray:
    """Return the cells of these rows. Arrow cannot take from a view, nor over 2 GiB of plain strings."""
    return (cells.cast(pa.large_string()) if cells.type in (pa.string(), pa.string_view()) else cells).take(rows)


def in_memory(table: pa.Table) -> Dataset:
    """Wrap an Arrow table as a `Dataset`. Without a fingerprint of ours, `datasets` would hash every image."""
    return Dataset(InMemoryTable(table), fingerprint=uuid.uuid4().hex)


class Places:
    """The file, and the line in it, that each row came from. A reader appends each row's line to `numbers`."""

    def __init__(self) -> None:
        self.numbers = array("q")
        self._files: list[str] = []
        self._nouns: list[str] = []
        self._starts: list[int] = []

    def start(self, file: str, noun: str) -> None:
        """Begin the rows of another file, whose numbers count lines, rows or whatever `noun` says."""
        self._files.append(file)
        self._nouns.append(noun)
        self._starts.append(len(self.numbers))

    def parts(self, files: Sequence[Path]) -> list[tuple[Path, int]]:
        """Return `Table.parts`, given the paths of the files that were started."""
        bounds = pairwise([*self._starts, len(self.numbers)])
        return [(file, end - start) for file, (start, end) in zip(files, bounds, strict=True)]

    def __call__(self, row: int) -> str:
        file = bisect_right(self._starts, row) - 1
        return f"{self._nouns[file]} {self.numbers[row]} of {self._files[file]}"


@dataclass(frozen=True)
class Choice:
    """A split that takes precedence over its `rivals`, which would be read if it were not there."""

    name: str
    read: Callable[[], Table]
    rivals: Callable[[], Splits]
    is_all_that_is_read: bool  # so that whatever its table passes over is a rival too


@dataclass(frozen=True)
class Source:
    """Named splits, and every choice among them."""

    name: str
    splits: Splits
    own_split: str | None = None  # set where the user named one split's file
    marked: Callable[[], Splits] = dict  # the splits that a column would make, if no file or sheet took precedence
    check: Callable[[Choice], None] = lambda _: None  # refuses a choice that one unit could have made

    def training_split(self, wanted: str | None) -> str:
        """Return the name of the split to train on: `wanted`, else the only one, else `train`."""
        return self.find(wanted or self.own_split or self.only_split() or "train")

    def evaluation_split(self, wanted: str | None) -> str:
        """Return the name of the split to score on: `wanted`, else the only one, else the held-out one."""
        if wanted:
            return self.find(wanted)
        split = self.find(self.own_split or self.only_split() or self.held_out_split() or "test")
        return self._choose([split, *(name for name in self.splits if name != split)], (), is_all_that_is_read=True)

    def held_out_split(self) -> str | None:
        """Return the name of the validation split, else of the test split, else None."""
        found = [name for usual in _HELD_OUT for name in reversed([*self.splits]) if canonical_split(name) == usual]
        return self._choose(found, _HELD_OUT) if found else None

    def fitting_split(self) -> str | None:
        """Return the name of the split that is called `train`, in any letter case, or None."""
        return next((name for name in self.splits if canonical_split(name) == "train"), None)

    def only_split(self) -> str | None:
        """Return the name of the only split, or None if there are several."""
        return next(iter(self.splits)) if len(self.splits) == 1 else None

    def find(self, wanted: str) -> str:
        """Return the source's own spelling of a split's name, or refuse a split that it lacks."""
        spellings = {canonical_split(wanted), split_of_value(wanted) or canonical_split(wanted)}
        if found := [name for name in self.splits if canonical_split(name) in spellings]:
            return self._choose(sorted(found, key=lambda name: name != wanted), spellings - {"train"})
        if wanted == "train" and self.own_split and self.only_split():
            return self.own_split  # `datasets` calls any lone file "train"
        raise UserError(
            f"{self.name} has no split {wanted!r}. Its splits: {listing(self.splits)}. "
            "Name one with --split or --eval-split."
        )

    def _choose(self, names: Sequence[str], marks: Collection[str], *, is_all_that_is_read: bool = False) -> str:
        """Return the first of `names`, checked against the others and the rows that a column gives one of `marks`."""
        first, *others = names

        def rivals() -> Splits:
            by_column = self.marked() if marks else {}
            named = {f"the rows marked {mark!r}": by_column[mark] for mark in marks if mark in by_column}
            return {f"the split {name!r}": self.splits[name] for name in others} | named

        if others or marks or is_all_that_is_read:
            self.check(Choice(first, self.splits[first], rivals, is_all_that_is_read))
        return first
