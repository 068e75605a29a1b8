"""What every reader gives back."""

import uuid
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
from datasets import Dataset
from datasets.table import InMemoryTable

from dpclip.config.data import SourceSettings
from dpclip.data.names import canonical_split, split_of_value
from dpclip.data.packing import Pack
from dpclip.utils.errors import UserError, listing

Finder = Callable[[], Iterable[Path | str]]  # of files, or of the names of a file's parts
Splits = Mapping[str, Callable[[], "Table"]]  # each is read on demand
_HELD_OUT = ("validation", "test")  # in order of precedence


def _by_position(row: int) -> str:
    return f"row {row} (counting from 0)"


@dataclass(frozen=True)
class Table:
    rows: Dataset
    image_roots: tuple[Path, ...] = ()  # where to look for a relative image path, in order
    image_subfolder: str = ""  # tried first within each root, as COCO's `train2017`
    holds_its_images: bool = False  # so they are never looked for anywhere else
    place: Callable[[int], str] = _by_position  # where its owner finds a row
    selected: Sequence[int] | None = None  # the rows that count, in rising order, if not all
    if_empty: str = "The data has no rows. Check the source and its split."
    class_file: Path | None = None  # the source's own list of class names
    samples: Sequence[int] = ()  # for each row, the row whose image is its key, where the source groups them
    pack: Pack | None = None  # if set, cells of bytes hold references into it
    inner_fields: frozenset[tuple[str, str]] = frozenset()  # a column, and a field within it that is not read
    # The rest says how one unit could sway the reading of others.
    patchy: frozenset[str] = frozenset()  # where there is no header: the columns that some rows lack
    respelt: frozenset[str] = frozenset()  # the columns that some records or files spell otherwise
    parts: Sequence[tuple[Path, int]] = ()  # the files that it joins, and how many rows each has
    shared: Sequence[tuple[int, int, str]] = ()  # two rows, and what both take their text from
    passed_over: tuple[Finder, ...] = ()  # what might be read if this table were not there
    unfit_for_training: Callable[[], str] = str  # why its rows cannot be taken as independent, if so

    def resolved(self, config: SourceSettings) -> "Table":
        return self

    def passing_over(self, others: Finder) -> "Table":
        return replace(self, passed_over=(*self.passed_over, others))


class Deferred(Table):
    """A table that is read once the flags are known: they may name the column that marks its header, for one."""

    def __init__(self, read: Callable[[SourceSettings], Table]) -> None:
        self._read = read

    def resolved(self, config: SourceSettings) -> Table:
        return self._read(config)

    def passing_over(self, others: Finder) -> Table:
        return Deferred(lambda config: self._read(config).passing_over(others))

    @property
    def rows(self) -> Dataset:
        return self.resolved(SourceSettings()).rows


def sharing(uses: Iterable[tuple[int, Hashable]], what: str) -> list[tuple[int, int, str]]:
    """For `Table.shared`, from rows and the things that they use."""
    first_users: dict[Hashable, int] = {}
    return [(first, row, what) for row, thing in uses if (first := first_users.setdefault(thing, row)) != row]


class Places:
    """The file, and the line in it, that each row came from."""

    def __init__(self, noun: str = "line") -> None:
        self._noun, self.numbers = noun, array("q")
        self._starts: list[int] = []
        self._files: list[tuple[str, str]] = []

    def start(self, file: str, noun: str | None = None) -> None:
        self._starts.append(len(self.numbers))
        self._files.append((file, noun or self._noun))

    def parts(self, files: Sequence[Path]) -> list[tuple[Path, int]]:
        """For `Table.parts`, from the files that were started."""
        bounds = pairwise([*self._starts, len(self.numbers)])
        return [(file, end - start) for file, (start, end) in zip(files, bounds, strict=True)]

    @property
    def files(self) -> list[str]:
        return [file for file, _ in self._files]

    def __call__(self, row: int) -> str:
        file, noun = self._files[bisect_right(self._starts, row) - 1]
        return f"{noun} {self.numbers[row]} of {file}"


@dataclass(frozen=True)
class Choice:
    """A split that takes precedence over others, which would be read if it were not there."""

    name: str
    read: Callable[[], Table]
    rivals: Callable[[], Splits]
    is_all_that_is_read: bool  # so that whatever its table passes over is a rival too


@dataclass(frozen=True)
class Source:
    """Named splits, and every choice among them. `own_split` is set where the user named one split's file."""

    name: str
    splits: Splits
    own_split: str | None = None
    marked: Callable[[], Splits] = dict  # those that a column would make, if no file or sheet took precedence
    check: Callable[[Choice], None] = lambda _: None  # refuses a choice that one unit could have made

    def training_split(self, wanted: str | None) -> str:
        return self.find(wanted or self.own_split or self.only_split() or "train")

    def evaluation_split(self, wanted: str | None) -> str:
        if wanted:
            return self.find(wanted)
        split = self.find(self.own_split or self.only_split() or self.held_out_split() or "test")
        return self._first([split, *(name for name in self.splits if name != split)], (), is_all_that_is_read=True)

    def held_out_split(self) -> str | None:
        found = [name for usual in _HELD_OUT for name in reversed([*self.splits]) if canonical_split(name) == usual]
        return self._first(found, _HELD_OUT) if found else None

    def fitting_split(self) -> str | None:
        """The training split, if there is one."""
        return next((name for name in self.splits if canonical_split(name) == "train"), None)

    def has(self, wanted: str) -> bool:
        return canonical_split(wanted) in map(canonical_split, self.splits)

    def only_split(self) -> str | None:
        return next(iter(self.splits)) if len(self.splits) == 1 else None

    def find(self, wanted: str) -> str:
        spellings = {canonical_split(wanted), split_of_value(wanted) or canonical_split(wanted)}
        if found := [name for name in self.splits if canonical_split(name) in spellings]:
            return self._first(sorted(found, key=wanted.__ne__), spellings - {"train"})
        if wanted == "train" and self.own_split and self.only_split():
            return self.own_split  # `datasets` calls any lone file "train"
        raise UserError(
            f"{self.name} has no split {wanted!r}. Its splits: {listing(self.splits)}. "
            "Name one with --split or --eval-split."
        )

    def _first(self, names: Sequence[str], marks: Collection[str], *, is_all_that_is_read: bool = False) -> str:
        """The first of `names`. Its rivals are the others, and the rows that a column gives one of `marks`."""
        first, *others = names

        def rivals() -> Splits:
            by_column = self.marked() if marks else {}
            named = {f"the rows marked {mark!r}": by_column[mark] for mark in marks if mark in by_column}
            return {f"the split {name!r}": self.splits[name] for name in others} | named

        if others or marks or is_all_that_is_read:
            self.check(Choice(first, self.splits[first], rivals, is_all_that_is_read))
        return first


def in_memory(table: pa.Table) -> Dataset:
    # Without a fingerprint of ours, `datasets` would hash every image to make one.
    return Dataset(InMemoryTable(table), fingerprint=uuid.uuid4().hex)
