"""A table's rows as keys and images. `Records` adds their texts, and refuses what cannot be used."""

import hashlib
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, groupby
from typing import Any, cast

import pyarrow as pa
from datasets import ClassLabel
from PIL import Image

from dpclip.config.data import SourceSettings, UnitSettings, defined_unit, image_key_of
from dpclip.data.captions import is_object
from dpclip.data.columns import choose_columns
from dpclip.data.images import Unreadable, load
from dpclip.data.images.files import Fit, ImageFiles, WatchedImages, image_parts, search_path
from dpclip.data.keys import FileDigests, Key, first_places, key_text, keys_in_cell
from dpclip.data.names import first_group
from dpclip.data.readers.storage import MappedFiles
from dpclip.data.readers.text import not_utf8
from dpclip.data.stages import in_threads, stage
from dpclip.data.table import REFERENCE, Table
from dpclip.utils.errors import UserError, listing

NOT_FOUND, EMPTY = "no such file", "empty, or too large to hold"
_ROWS_A_BATCH = 256
_OF_NO_BYTES = hashlib.sha256().digest()
Hasher = Callable[[FileDigests, list[str]], None]  # fills in `at_start` for these paths


class Rows:
    """The rows of a table that count, each with its unit's key and its image.

    Without `needs_unit_column`, rows may lack the unit that `config` names, and `missing_unit` says why.
    `hasher` hashes the image files, in place of doing so in this process alone.
    """

    def __init__(
        self, table: Table, config: SourceSettings, *, needs_unit_column: bool, hasher: Hasher | None = None
    ) -> None:
        self.table = table
        self.table_rows: Sequence[int] = range(len(table.rows)) if table.selected is None else table.selected
        if not self.table_rows:
            raise UserError(table.if_empty)
        self.columns = choose_columns(table, config, needs_unit_column=needs_unit_column)
        self._mapped = MappedFiles(table)
        self._pack = table.pack_of(self.columns.image)
        self._arrow = table.rows.with_format("arrow")
        roots = table.image_roots if table.holds_its_images else search_path(table.image_roots, config.image_root)
        self.files = ImageFiles(roots, table.image_subfolder, gave_root=bool(config.image_root))
        self.digests = FileDigests(self.files)
        unit = config if isinstance(config, UnitSettings) else UnitSettings(image_key="path")  # which needs no hashing
        # The numbers of a `ClassLabel` shift as people join. Runs from before --image-key went by them.
        self.has_numbered_keys = unit.image_key == "path" and bool(self._class_label(self.columns.key))
        self.missing_unit = ""
        if unit.unit_column and not self.columns.unit:
            self.missing_unit = f"There is no column {unit.unit_column!r} among {listing(self.columns.header)}."
        self.image_names, images = self._read_images()
        by_bytes = image_key_of(unit) == "bytes" and not self.columns.key
        paths = [image for image in images if isinstance(image, str)]
        if hasher:
            hasher(self.digests, paths)
        elif by_bytes:
            own = list(dict.fromkeys(paths))
            digests = stage(in_threads(self.digests.now, own), "Hashing images", len(own))
            self.digests.at_start.update(zip(own, digests, strict=True))
        self.unit_keys = self._read_keys(self._keys_in_paths(unit, needs_unit_column), images, by_bytes)
        self.image_keys = list(zip(self.unit_keys, images, strict=True))  # an image within its unit
        self._watched = WatchedImages(self.files, paths)

    def __len__(self) -> int:
        return len(self.table_rows)

    def image_paths(self) -> list[str]:
        """Return the paths of the rows whose image is a file."""
        return [known for _, known in self.image_keys if isinstance(known, str)]

    @cached_property
    def doubtful_paths(self) -> dict[str, Fit]:
        """What `ImageFiles.doubtful` says of these rows' paths."""
        return self.files.doubtful(self.image_paths())

    def require_reachable(self) -> None:
        """Refuse to go on if the storage has gone or changed. This is quick, and blind to who was sampled."""
        self._mapped.require_unchanged()
        self._watched.require_readable()

    def place(self, row: int) -> str:
        """Return where the data's owner finds the row, such as "line 7 of 'scans.csv'"."""
        return self.table.place(self.table_rows[row])

    def source_row(self, row: int) -> int:
        """Return a row's number in the source."""
        return self.table_rows[row] if self.table.origins is None else self.table.origins.item(self.table_rows[row])

    def row_at(self, table_row: int) -> int | None:
        """Return the number that a row of the whole table has here, or None if it is not among these."""
        row = bisect_left(self.table_rows, table_row)
        return row if row < len(self) and self.table_rows[row] == table_row else None

    def image_name(self, row: int) -> str | None:
        """Return the path or name of a row's image, if it has one."""
        return self.image_names[row]

    def image(self, row: int, least_side: int | None = None) -> Image.Image | None:
        """Return a row's image, or None if it is missing, unreadable or oversized."""
        try:
            return self.load_image(row, least_side)
        except Unreadable:
            return None

    def load_image(self, row: int, least_side: int | None = None) -> Image.Image:
        """Return a row's image, as `images.load` does, or raise `Unreadable`."""
        _, known = self.image_keys[row]
        source = self.files.locate(known) if isinstance(known, str) else self._image_bytes(row)
        if source is None:
            raise Unreadable(NOT_FOUND if known and self.files.roots else EMPTY)
        return load(source, least_side=least_side)

    def image_digest(self, row: int) -> bytes | None:
        """Return the hash of the image's bytes as they are now, or None if its file cannot be read."""
        _, known = self.image_keys[row]
        return self.digests.now(known) if isinstance(known, str) else known

    def image_digests(self) -> list[bytes | None]:
        """Return each row's `image_digest`, with one look at each file. In a run, that is the look at its start."""
        seen, now = self.digests.at_start, cache(self.digests.now)
        images = (known for _, known in self.image_keys)
        return [(seen.get(known) or now(known)) if isinstance(known, str) else known for known in images]

    def first_rows_of_images(self) -> dict[tuple[Key, bytes], int]:
        """Return the first row of each image in each unit, by the unit's key and the image's hash, less empty files."""
        rows = first_places(zip(self.unit_keys, self.image_digests(), strict=True))
        return {(key, image): row for (key, image), row in rows.items() if image and image != _OF_NO_BYTES}

    def keys_by(self, pattern: str) -> list[str]:
        """Return the first group of `pattern` in each image's path, or "" where it does not match."""
        matches = map(re.compile(pattern).search, (name or "" for name in self.image_names))
        return [sys.intern(key_text(first_group(found))) for found in matches]

    def _cells(self, name: str) -> Iterator[Any]:
        cells = self._stored_cells(name)
        return map(pack.unpack, cells) if (pack := self.table.pack_of(name)) else cells

    def _class_label(self, column: str | None) -> Any:
        feature = self.table.rows.features.get(column)
        feature = getattr(feature, "feature", feature)  # of a list's items
        return feature if isinstance(feature, ClassLabel) else None

    def cells_by_name(self, column: str) -> list[Any]:
        """The cells, with names in place of the indices of a `ClassLabel`."""
        if not (feature := self._class_label(column)):
            return list(self._cells(column))
        name_of = dict(enumerate(feature.names)).get
        return [list(map(name_of, cell)) if isinstance(cell, list) else name_of(cell) for cell in self._cells(column)]

    def _keys(self, column: str) -> Iterator[str]:
        is_named = self._class_label(column) and not self.has_numbered_keys
        return map(key_text, self.cells_by_name(column) if is_named else self._cells(column))

    def _stored_cells(self, name: str) -> Iterator[Any]:
        self._mapped.require_unchanged()
        cells = chain.from_iterable(self._values(batch, name) for batch in self._arrow.iter(_ROWS_A_BATCH))
        kept = self.table_rows if isinstance(self.table_rows, range) else set(self.table_rows)
        try:
            yield from (cell for row, cell in enumerate(cells) if row in kept)
        except UnicodeError as error:
            raise not_utf8(name) from error

    def _values(self, batch: pa.Table, name: str) -> list[Any]:
        self._mapped.require_unchanged()
        return batch.column(name).to_pylist()

    def _image_bytes(self, row: int) -> bytes | None:
        self._mapped.require_unchanged()
        if not self._pack:
            return image_parts(self._arrow[self.table_rows[row]].column(self.columns.image)[0].as_py())[0]
        reference, _ = image_parts(self._references[self.table_rows[row]].as_py())
        return reference and self._pack.read(reference)

    @cached_property
    def _references(self) -> pa.Array:
        """To the images in a pack. `datasets` is slow to look one up."""
        return self.table.column(self.columns.image).combine_chunks()

    def _read_images(self) -> tuple[list[str | None], list[str | bytes | None]]:
        """Return each row's path, and its image: the hash if it is embedded, and else the path."""
        names: list[str | None] = []
        images: list[str | bytes | None] = []
        for cell, repeats in groupby(stage(self._stored_cells(self.columns.image), "Listing images", len(self))):
            data, path = image_parts(cell)
            digest = data and (REFERENCE.unpack(data)[0] if self._pack else hashlib.sha256(data).digest())
            for _ in repeats:
                names.append(path)
                images.append(digest or path)
        return names, images

    def _keys_in_paths(self, unit: UnitSettings, is_needed: bool) -> list[str] | None:
        """Return each row's key by --unit-pattern, if that is given and finds them all."""
        if not (pattern := unit.unit_pattern):
            return None
        if all(keys := self.keys_by(pattern)):
            self.columns = replace(self.columns, unit=defined_unit(unit), pattern=pattern)
            return keys
        row = keys.index("")
        self.missing_unit = (
            f"--unit-pattern finds no key in the image's path {self.image_names[row]!r}, at {self.place(row)}, so that "
            "row belongs to no unit."
        )
        if is_needed:
            raise UserError(
                f"{self.missing_unit} Mend the pattern, whose first group is the key, or use --unit-column."
            )
        return None

    def _read_keys(self, in_paths: list[str] | None, images: list[str | bytes | None], by_bytes: bool) -> list[Key]:
        """Return each row's unit: its key in a column or its path, and else that of its image."""
        column = self.columns.key
        keys: list[Any]
        if column:
            keys = in_paths or list(map(sys.intern, self._keys(column)))
            for row in (row for row, key in enumerate(keys) if key[:1] in "[{" and key and not in_paths):
                keys[row] = self._only_key(keys[row], row)
        elif by_bytes:  # a file that cannot be read is still a unit, by its path
            keys = [(isinstance(image, str) and self.digests.at_start[image]) or image for image in images]
        else:  # an embedded image keeps only its file's name, which unlike images may share
            named = zip(self.image_names, images, strict=True)
            keys = [(name, image) if name and name != image else image for name, image in named]
        if not all(keys):
            place = self.place(next(row for row, key in enumerate(keys) if not key))
            raise UserError(
                f"{place[0].upper()}{place[1:]} has nothing in column {column or self.columns.image!r}, "
                f"so it belongs to no unit. Fill it in, {'' if column else 'give --unit-column, '}or remove the row."
            )
        if self.table.samples is not None and not column:
            samples = self.table.samples[self.table_rows].tolist()
            by_name = sorted(range(len(keys)), key=lambda row: self.image_names[row] or "")
            leaders = {samples[row]: keys[row] for row in reversed(by_name)}
            keys = list(map(leaders.get, samples))
        return cast(list[Key], keys)

    def _only_key(self, cell: str, row: int) -> str:
        keys = keys_in_cell(cell)
        if len(keys) > 1 or any(map(is_object, keys)):
            raise UserError(
                f"Column {self.columns.key!r} has {cell[:200]!r} at {self.place(row)}, and not one key. A row belongs "
                "to one unit: mend it, or give --unit-column the path to one field, as in patient.id."
            )
        return "".join(keys)
