"""A table's rows as keys, images, captions and labels."""

import copy
import hashlib
import sys
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, repeat
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Dataset
from PIL import Image

from dpclip.config import Lines
from dpclip.config.data import SourceSettings, TrainingDataSettings
from dpclip.data import independence, labels, survey
from dpclip.data.captions import Captions, not_utf8
from dpclip.data.columns import choose_columns
from dpclip.data.images import Unreadable, load
from dpclip.data.images.files import ImageFiles, image_parts
from dpclip.data.keys import Key, key_text
from dpclip.data.reachability import MappedFiles, WatchedImages
from dpclip.data.table import Table, unmapped
from dpclip.errors import UserError, listing

_ROWS_A_BATCH = 256


class Records:
    """What a row means depends on the header, the flags and that row, and on nothing else.

    Data that is not trained on, such as evaluation or public data, passes `needs_unit_column=False`.
    """

    def __init__(self, table: Table, config: SourceSettings, *, needs_unit_column: bool = True) -> None:
        table = self._table = table.resolved(config)
        if not len(table.rows):
            raise UserError("The data has no rows. Check the source and its split.")
        _require_no_view(table.rows)
        columns = self.columns = choose_columns(table, config, needs_unit_column=needs_unit_column)
        self.uses_labels = config.caption_column is None and bool(
            config.label_column or (columns.label and not columns.caption)
        )
        self.templates = labels.read_templates(config.templates)
        self._named_classes = labels.read_class_names(config.labels) if config.labels else None
        self._table_rows: Sequence[int] = range(len(table.rows))
        self._mapped = MappedFiles(table.rows)
        self._images = self._column(columns.image)
        self.files = ImageFiles.of(table, config.image_root)
        self.unit_keys, self.image_keys = self._read_keys()
        self._watched = WatchedImages(self.files, [known for _, known in self.image_keys if isinstance(known, str)])
        survey.probe(self)
        if not config.image_root:
            independence.require_one_root(self, table)
        if needs_unit_column and isinstance(config, TrainingDataSettings):
            independence.require_independent_units(self, table)

    def __len__(self) -> int:
        return len(self._table_rows)

    def subset(self, rows: Sequence[int]) -> "Records":
        """These rows, given in rising order and numbered afresh. The table is shared, not copied."""
        part = copy.copy(self)
        vars(part).pop("captions", None)
        part._table_rows = [self._table_rows[row] for row in rows]
        part.unit_keys, part.image_keys = [self.unit_keys[row] for row in rows], [self.image_keys[row] for row in rows]
        return part

    def require_reachable(self) -> None:
        """Raises `UserError` if the storage has gone or changed. It is quick, and blind to who was sampled."""
        self._mapped.require_unchanged()
        self._watched.require_readable()

    def place(self, row: int) -> str:
        """Where the data's owner finds the row, such as "line 7 of 'scans.csv'"."""
        return self._table.place(self._table_rows[row])

    def image_name(self, row: int) -> str | None:
        _, known = self.image_keys[row]
        return self._image_parts(row)[1] if isinstance(known, bytes) else known

    def image(self, row: int) -> Image.Image | None:
        """None if it is missing, unreadable or oversized."""
        try:
            return self.load_image(row)
        except Unreadable:
            return None

    def load_image(self, row: int, least_side: int | None = None) -> Image.Image:
        """Raises `Unreadable`, which says why."""
        _, known = self.image_keys[row]
        source = self.files.find(known) if isinstance(known, str) else self._image_parts(row)[0]
        if source is None:
            raise Unreadable(survey.NOT_FOUND if known and self.files.roots else "empty, or too large to hold")
        return load(source, least_side=least_side)

    def image_digest(self, row: int) -> bytes | None:
        """The hash of the image's bytes as they are now. None if its file cannot be read."""
        _, known = self.image_keys[row]
        return self.files.digest(known) if isinstance(known, str) else known

    def image_digests(self) -> list[bytes | None]:
        """Each row's `image_digest`, with one look at each file."""
        digest = cache(self.files.digest)
        return [digest(known) if isinstance(known, str) else known for _, known in self.image_keys]

    @property
    def distinct_images(self) -> set[Key]:
        """By the hash of the bytes, or else by path, whatever their units."""
        return {image for _, image in self.image_keys if image}

    @cached_property
    def captions(self) -> Sequence[Lines]:
        """Each row's captions, less the blank ones."""
        if self.columns.caption is None:
            raise self.columns.missing("caption", "--caption-column (or --label-column, for class labels)")
        texts = self._column(self.columns.caption)[:]
        return Captions(self.columns.caption, (unmapped(texts) if self._mapped else texts).column(0), self._table_rows)

    def training_texts(self) -> tuple[Sequence[Lines], list[int | None] | None]:
        """Each row's captions, or else the prompts for its public class, and then also each row's class."""
        if not self.uses_labels:
            return self.captions, None
        names, classes = self.classes(from_rows_if_unnamed=False)
        prompts = [labels.prompts(name, self.templates) for name in names]
        return [() if label is None else prompts[label] for label in classes], classes

    @property
    def declares_classes(self) -> bool:
        """`datasets` makes an image folder's `ClassLabel` from its folder names, which are private."""
        rows = self._table.rows
        return isinstance(rows.features.get(self.columns.label), ClassLabel) and rows.info.builder_name != "imagefolder"

    def classes(self, *, from_rows_if_unnamed: bool) -> tuple[Lines, list[int | None]]:
        """The class names, and each row's place among them. Names collected from rows are private."""
        if self.columns.label is None:
            raise self.columns.missing("label", "--label-column")
        feature, values = self._table.rows.features[self.columns.label], self._label_values(self.columns.label)
        declared = tuple(feature.names) if self.declares_classes else None
        names = self._named_classes or declared
        if names is None and from_rows_if_unnamed:
            names = tuple(sorted({value.strip() for value in values if isinstance(value, str)} - {""}))
        if not names:
            raise UserError(
                f"Column {self.columns.label!r} declares no class names, and a list collected from the rows "
                "would be private. List the classes in a file, one a line, and pass it with --labels."
            )
        places = labels.class_indices(values, names, declared)
        if all(place is None for place in places):
            raise UserError(
                f"No value in column {self.columns.label!r} is one of the classes. Text must match a line "
                "of --labels exactly, and integers count its lines from 0, unless those are numbers too."
            )
        return names, places

    def label_names(self) -> list[str | None]:
        """Each row's label as text, for scoring only: a column without class names stands for itself."""
        if self.columns.label is None or self._named_classes or self.declares_classes:
            names, places = self.classes(from_rows_if_unnamed=False)
            return [None if place is None else names[place] for place in places]
        return [key_text(value) or None for value in self._label_values(self.columns.label)]

    def _label_values(self, column: str) -> list[Any]:
        feature, values = self._table.rows.features[column], list(self._cells(column))
        if self.declares_classes or not isinstance(feature, ClassLabel):
            return values
        return [None if value is None or value < 0 else feature.names[value] for value in values]

    def _column(self, name: str) -> Dataset:
        self._mapped.require_unchanged()
        return self._table.rows.select_columns([name]).with_format("arrow")

    def _cells(self, name: str) -> Iterator[Any]:
        cells = chain.from_iterable(map(self._values, self._column(name).iter(_ROWS_A_BATCH)))
        kept = self._table_rows if isinstance(self._table_rows, range) else set(self._table_rows)
        try:
            yield from (cell for row, cell in enumerate(cells) if row in kept)
        except UnicodeError as error:
            raise not_utf8(name) from error

    def _values(self, batch: pa.Table) -> list[Any]:
        self._mapped.require_unchanged()
        return batch.column(0).to_pylist()

    def _image_parts(self, row: int) -> tuple[bytes | None, str | None]:
        self._mapped.require_unchanged()
        return image_parts(self._images[self._table_rows[row]].column(0)[0].as_py())

    def _read_keys(self) -> tuple[list[Key], list[tuple[Key, str | bytes | None]]]:
        """Each row's unit (the key column, else the path, else the bytes' hash), and its image within the unit.

        An embedded image keeps only its file's name, which unlike images may share, so its hash counts too.
        """
        column = self.columns.key
        ids = map(sys.intern, map(key_text, self._cells(column))) if column else repeat(None)
        unit_keys: list[Key] = []
        image_keys: list[tuple[Key, str | bytes | None]] = []
        for (data, path), given in zip(map(image_parts, self._cells(self.columns.image)), ids, strict=False):
            digest = hashlib.sha256(data).digest() if data else None
            key = given if column else (path, digest) if path and digest else path or digest
            if not key:
                place = self.place(len(unit_keys))
                raise UserError(
                    f"{place[0].upper()}{place[1:]} has nothing in column {column or self.columns.image!r}, "
                    "so it belongs to no unit. Fill it in, or remove the row."
                )
            unit_keys.append(key)
            image_keys.append((key, digest or path))
        return unit_keys, image_keys


def _require_no_view(rows: Dataset) -> None:
    """A format only changes what the data set hands out. We read the table beneath, which holds all that it hides."""
    view = rows.format
    if view["type"] == "custom":
        raise UserError(
            "The dataset has a transform (with_transform or set_transform), which would be ignored: its rows would be "
            "read unchanged. Apply it beforehand, with dataset.with_format(None).map(...)."
        )
    if not view["output_all_columns"] and (hidden := [n for n in rows.column_names if n not in view["columns"]]):
        raise UserError(
            f"The dataset's format (with_format or set_format) hides {listing(hidden)}, which would be read anyway. "
            "Drop such columns with dataset.remove_columns(...), or show them with dataset.with_format(None)."
        )
