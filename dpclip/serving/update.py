"""One update of an index, which may be new: what to embed, what stays, and writing it."""

import tempfile
from collections import Counter
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpclip.config.serving import EmbedConfig
from dpclip.data.columns import ID_NAMES, is_text, named_column
from dpclip.data.keys import first_places
from dpclip.data.names import by_name
from dpclip.data.records import Records
from dpclip.serving import index_file, items
from dpclip.serving.index import about_of
from dpclip.serving.index_file import ARE_PRIVATE, ORIGIN, OWN_COLUMNS, IndexFile, Vectors
from dpclip.serving.kept import columns_named, kept_cells, kept_names, parsed
from dpclip.serving.model import Model
from dpclip.serving.replacing import Flags, are_replaced
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.files import nameless_draft, stamp

_TOLERANCE = 1e-4  # of an embedding's length, and of the cosine of two that count as one


@dataclass(frozen=True)
class Embedded:
    """What `build_index` wrote.

    Attributes:
        output: The index's path.
        side: "image" or "text".
        rows: All of its rows.
        width: The length of an embedding.
        left_out: The data's items that were unreadable.
        embedded: The distinct images or texts that went through the model.
        replaced: The earlier rows that gave way to another image or text.
        not_in_data: The earlier rows that this data lacks.
        pruned: Whether those were removed.
    """

    output: str
    side: str
    rows: int
    width: int
    left_out: int
    embedded: int
    replaced: int
    not_in_data: int
    pruned: bool

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"note": ARE_PRIVATE}

    def __str__(self) -> str:
        text = f"Wrote {self.rows} {self.side} embeddings of width {self.width} to {self.output}."
        text += f" {self.embedded} had to be computed." if self.embedded != self.rows else ""
        text += f" {self.left_out} were unreadable and left out." if self.left_out else ""
        text += f" {self.replaced} earlier ones were replaced." if self.replaced else ""
        if self.not_in_data:
            fate = "were removed" if self.pruned else "stay in the index; --prune removes them"
            text += f"\n{self.not_in_data} earlier rows are not in this data, and {fate}."
        return f"{text}\n{ARE_PRIVATE}"


def state_of(path: Path) -> bytes | None:
    """Return what changes when the file does, or None if there is none."""
    return stamp(path) if path.exists() else None


@dataclass
class Update:
    """The main process calls `start`, `add` and `finish`. All vectors wait in a file with no name, to spare memory."""

    config: EmbedConfig
    side: str
    model: Model
    path: Path
    before: bytes | None  # the `state_of` that path when `old` was opened
    old: IndexFile | None

    def start(self, records: Records, files: ExitStack) -> list[Any]:
        """Find the data's rows, and return what must be embedded: texts, or the rows of images."""
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._vectors = files.enter_context(tempfile.TemporaryFile(dir=self.path.resolve().parent))  # noqa: SIM115
        old = self.old.table() if self.old else pa.table({})
        stored = self._choose_columns(records, old)
        numbers = columns_named(records.columns.header, self.config.keep_numbers)
        types = {name: old[name].type for name in stored if not is_text(old[name].type) and old[name].type != pa.null()}
        types |= {name: pa.float64() for name, column in self._names.items() if column in numbers}
        kept = kept_cells(records, self._names, types)
        for name in (name for name in stored if name in types and is_text(old[name].type)):
            old = old.set_column(old.column_names.index(name), name, parsed(old[name], types[name], name))
        own = items.items_of(records, self.side, kept, self.config.eval_limit)
        new = items.rows_of(records, self.side, own, kept, old)
        # One of dpclip's own columns gives way to a newly kept one of its name.
        shared = [name for name in old.column_names if name in new.column_names]
        alike = [name for name in shared if (name in self._names) == (name in stored)]
        self._rows, self._old_count = items.joined(old.select(alike), new), len(old)
        self._are_usable: list[bool] = []
        for block in self.old.vectors() if self.old else ():
            self.add(block)

        digests = items.origins(self._rows, "digest")
        for damaged in (place for place, is_usable in enumerate(self._are_usable) if not is_usable):
            digests[damaged] = None
        firsts = first_places(digests)
        missing = [place for digest, place in firsts.items() if digest and place >= len(old)]
        slots = firsts | {digests[place]: slot for slot, place in enumerate(missing, len(old))} | {None: -1}
        self._slots = np.array([*range(len(old)), *map(slots.get, digests[len(old) :])], np.int64)  # in `_vectors`
        return [caption if self.side == "text" else row for row, caption in (own[at - len(old)] for at in missing)]

    def _choose_columns(self, records: Records, old: pa.Table) -> dict[str, str]:
        """Return the columns that the old index keeps, with any that its owner has added."""
        config, about = self.config, self.old.about if self.old else None
        names = about.keep if about else {}
        is_kept = [name for name in old.column_names if name in names or name not in (*OWN_COLUMNS, ORIGIN)]
        stored = {name: names.get(name, name) for name in is_kept}
        given = [*config.keep, *config.keep_numbers, *filter(None, [config.id_column])]
        self._names = kept_names(records, given, stored, config.prune)
        self._id = about.id_column if about else None
        if config.id_column:
            column = named_column(records.columns.header, config.id_column, "--id-column")
            self._id = next((name for name, own in self._names.items() if own == column), column)
        return stored

    def _writing(self) -> AbstractContextManager[None]:
        return explaining(OSError, f"Cannot write {self.path}", "Free some space, or choose another --output.")

    def add(self, vectors: Vectors) -> None:
        """Keep the next vectors."""
        with self._writing():
            self._vectors.write(np.ascontiguousarray(vectors).data)
            self._vectors.flush()
        self._are_usable += (abs(np.linalg.norm(vectors, axis=1) - 1) < _TOLERANCE).tolist()

    def finish(self) -> dict[str, Any]:
        """Write the index, and return the fields of `Embedded`."""
        count, width, prune = self._old_count, self.model.encoder.width, self.config.prune
        stays = np.array([*self._are_usable, False])[self._slots]
        if not stays[count:].any():
            raise UserError(f"The data has no usable {self.side}. Check its columns.")
        is_replaced = self._replaced(np.flatnonzero(stays[count:]) + count) if count else stays[:0]
        digests = items.origins(self._rows, "digest")
        replaced = Counter(compress(digests, is_replaced))
        for digest in {None, *compress(digests[count:], stays[count:])}:
            replaced.pop(digest, None)
        stays[:count] &= ~is_replaced
        counts = int((~stays[count:]).sum()), sum(self._are_usable[count:]), replaced.total(), int(stays[:count].sum())
        stays[:count] &= not prune
        rows, slots = self._rows.filter(stays), self._slots[stays]
        if "id" not in self._names:
            rows = rows.add_column(0, "id", pa.array(np.arange(len(rows))))

        about = about_of(self.model, self.side, keep=self._names, id_column=self._id)
        with self._writing(), nameless_draft(self.path.resolve()) as file:
            index_file.write(file, about, rows, width, lambda part: self._stored()[slots[part]])
            if state_of(self.path) != self.before:
                raise UserError(f"Something else wrote {self.path} meanwhile, and that stays. Repeat with --append.")
        return asdict(Embedded(str(self.path), self.side, len(rows), width, *counts, prune))

    def _stored(self) -> Vectors:
        """A mapping of its own each time, so that its pages leave memory again."""
        return np.memmap(self._vectors, np.float32, "r").reshape(-1, self.model.encoder.width)

    def _replaced(self, new: NDArray[np.intp]) -> Flags:
        """Return which old rows give way to the rows at the places `new`."""
        vectors, id_column = self._stored(), self._id or next(iter(by_name(list(self._names), ID_NAMES)), None)

        def are_alike(old: int, other: int) -> bool:
            return bool(vectors[old] @ vectors[self._slots[new[other]]] > 1 - _TOLERANCE)

        return are_replaced(self._rows[: self._old_count], self._rows.take(new), id_column, bool(self._id), are_alike)
