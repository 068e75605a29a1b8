"""A table's rows with their captions and labels."""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import pyarrow as pa
from pyarrow import compute

from dpclip.config import Lines
from dpclip.config.data import DataSettings, SourceSettings
from dpclip.config.privacy import AcceptSettings, SpendingSettings
from dpclip.data import labels, row_checks
from dpclip.data.captions import Captions
from dpclip.data.columns import column_error, is_list, is_text, named_column, type_of
from dpclip.data.keys import key_text
from dpclip.data.paths import with_paths
from dpclip.data.rows import Hasher, Rows
from dpclip.data.table import Table
from dpclip.utils.errors import Refusal, UserError

logger = logging.getLogger(__name__)
_FIELD = re.compile(r"""["']([^"']{1,60})["']\s*:""")


class Records(Rows):
    """Rows with their captions and labels. What a row means depends only on the header, the flags and that row."""

    def __init__(
        self, table: Table, config: SourceSettings, *, needs_unit_column: bool = True, hasher: Hasher | None = None
    ) -> None:
        self.accepted = config.as_a(AcceptSettings).accept
        self.settings = config
        self.has_given_labels = bool(config.labels)
        # A loader may have made a source's own class names from everyone's folders or rows.
        spends = isinstance(config, DataSettings) or (isinstance(config, SpendingSettings) and config.has_budget)
        self._own_names_are_public = not spends or "class-names" in self.accepted
        self.templates = labels.read_templates(config.templates)
        class_list = config.labels or table.class_file
        self._listed_classes = labels.read_lines(class_list, "--labels") if class_list else ()
        if repeated := labels.repeated_names(self._listed_classes):
            logger.warning("--labels lists %r twice. They are two classes that no prompt tells apart.", repeated[0])
        super().__init__(table, config, needs_unit_column=needs_unit_column, hasher=hasher)
        prefers_labels = config.label_column or (self.columns.label and not self.columns.caption)
        self.uses_labels = bool(prefers_labels) and config.caption_column is None
        row_checks.probe_images(self)
        if not config.image_root:
            row_checks.require_one_root(self)
        if needs_unit_column and isinstance(config, DataSettings):
            row_checks.require_independent_units(self)
        row_checks.require_one_file_a_path(self, as_written_too=False)
        row_checks.require_own_files(self)

    def subset(self, rows: Sequence[int]) -> "Records":
        """Return these rows, given in rising order and numbered afresh. The table is shared, not copied."""
        part = copy.copy(self)
        for cached in ("captions", "has_several_labels"):
            vars(part).pop(cached, None)
        part.table_rows = [self.table_rows[row] for row in rows]
        part.unit_keys = [self.unit_keys[row] for row in rows]
        part.image_keys = [self.image_keys[row] for row in rows]
        part.image_names = [self.image_names[row] for row in rows]
        return part

    @cached_property
    def captions(self) -> Captions:
        """Each row's captions, less the blank ones."""
        if not self.columns.captions:
            flags = "--caption-column (or --label-column, for class labels)"
            raise column_error(self.columns.header, "Found no caption column", flags)
        self._mapped.require_unchanged()
        texts = self._arrow.select_columns(list(self.columns.captions))[:]
        how = {"strips_html": self.settings.strip_html, "as_written": "markup" in self.accepted}
        how["is_from_records"] = self.table.is_from_records
        own = Captions(texts, self.table_rows, **how)
        if not self.settings.fill_captions:
            return own
        return Captions(texts, [self.table_rows[row] for row in self._captioned_rows(own)], **how)

    def _captioned_rows(self, captions: Captions) -> list[int]:
        """For each row with an image and no caption, the nearest with one in its own unit: above, or else below."""
        has_caption = captions.counts.tolist()
        rows, latest = list(range(len(self))), {}
        for row in reversed(list(compress(rows, has_caption))):
            latest[self.unit_keys[row]] = row
        for row, (key, image) in enumerate(self.image_keys):
            if has_caption[row]:
                latest[key] = row
            elif image:
                rows[row] = latest.get(key, row)
        return rows

    def training_texts(self) -> tuple[Sequence[Lines], dict[str, str] | None]:
        """Return each row's captions and None, or else each row's prompts and the class of each prompt.

        A class is known by its first prompt, since two sources may number their classes differently.
        """
        if not self.uses_labels:
            return self.captions, None
        labelling = self.labelling(from_rows_if_unnamed=False)
        prompts = [labels.prompts(name, self.templates) for name in labelling.names]
        joined = {row: tuple(text for label in row or () for text in prompts[label]) for row in set(labelling.rows)}
        return [joined[row] for row in labelling.rows], {text: own[0] for own in prompts for text in own}

    @property
    def declares_classes(self) -> bool:
        """Whether the column's `ClassLabel` lists the classes. Where that may be private, --labels goes by name."""
        is_from_folders = self.table.rows.info.builder_name == "imagefolder"
        is_replaced = self.has_given_labels and not self._own_names_are_public
        return bool(self._class_label(self.columns.label)) and not (is_from_folders or is_replaced)

    @property
    def has_class_names(self) -> bool:
        """Whether the class names come from a list, and not from the rows."""
        return bool(self._listed_classes) or self.declares_classes

    @property
    def has_public_classes(self) -> bool:
        """Whether the user gave that list as public."""
        return self.has_class_names and (self.has_given_labels or self._own_names_are_public)

    def class_refusals(self) -> Iterator[Refusal]:
        """Yield a refusal if the class names may be private. It is for jobs that publish them, or use them all."""
        if self.has_class_names and not self.has_public_classes:
            yield Refusal(
                "class-names",
                f"The class names of {self.columns.label!r} would be taken as public, but a loader may have made them "
                "from private folder names or rows. List the public ones in a file, and pass it with --labels.",
            )

    @property
    def lists_labels(self) -> bool:
        """Whether the label column holds lists."""
        label = self.columns.label
        return label is not None and (label in self.table.listed or is_list(type_of(self.table, label)))

    @cached_property
    def has_several_labels(self) -> bool:
        """Whether the label column holds lists, or any cell names two classes."""
        return self.lists_labels or any(len(row or ()) > 1 for row in self.labelling(from_rows_if_unnamed=True).rows)

    def labelling(self, *, from_rows_if_unnamed: bool) -> labels.Labelling:
        """Return the class names and each row's classes. Names that are collected from the rows are private."""
        if (column := self.columns.label) is None:
            raise column_error(self.columns.header, "Found no label column", "--label-column")
        declared = tuple(self._class_label(column).names) if self.declares_classes else None
        cells = list(self._cells(column)) if self.declares_classes else self.cells_by_name(column)
        names = self._listed_classes or declared
        if names is None and from_rows_if_unnamed:
            names = labels.names_in(cells)
        if not names:
            raise UserError(
                f"Column {column!r} declares no class names, and a list collected from the rows "
                "would be private. List the classes in a file, one a line, and pass it with --labels."
            )
        labelling = labels.Labelling.of(cells, names, labels.matcher(names, declared))
        if not any(labelling.rows):
            message = (
                f"No value in column {column!r} is one of the classes. Text must match a line "
                "of --labels exactly, and integers count its lines from 0, unless those are numbers too."
            )
            if self._class_label(column) and not self._own_names_are_public:
                message += " To rename a public ClassLabel in order, give --accept class-names."
            raise UserError(message)
        return labelling

    def classes(self, *, from_rows_if_unnamed: bool) -> tuple[Lines, list[int | None]]:
        """Return the class names and each row's one class, which is None if it has none or several."""
        if self.lists_labels:
            raise UserError(
                f"Column {self.columns.label!r} holds lists, and this needs one class a row. "
                "Name another with --label-column."
            )
        labelling = self.labelling(from_rows_if_unnamed=from_rows_if_unnamed)
        return labelling.names, [row[0] if row and len(row) == 1 else None for row in labelling.rows]

    def label_names(self) -> list[str | None]:
        """Return each row's label as text, for exact scores only. Without class names, a cell stands for itself."""
        if self.columns.label is None or self.has_class_names or self.lists_labels:
            names, places = self.classes(from_rows_if_unnamed=False)
            return [None if place is None else names[place] for place in places]
        return [key_text(cell) or None for cell in self.cells_by_name(self.columns.label)]

    def keys_in(self, column: str) -> list[str]:
        """Return each row's cell in `column` as a key, or nothing if the column is nested."""
        return [] if pa.types.is_nested(type_of(self.table, column)) else list(self._keys(column))

    def cells_at(self, path: str) -> list[Any]:
        """Return what a path into nested fields gives for each row, or nothing if it leads into no column."""
        table = with_paths(self.table, {path: path}, may_be_empty=True)
        return list(map(table.cells(path).__getitem__, self.table_rows)) if path in table.rows.column_names else []

    def nested_cells(self, column: str) -> list[Any]:
        """Return cells that show which fields a column has within it: one for each set of names in its text."""
        kind = type_of(self.table, column)
        if not is_text(kind):
            return [_example(kind)]
        cells = self.table.column(column).cast(pa.large_string())
        objects = cells.filter(compute.match_substring_regex(cells, r"^[\s\[]*\{")).to_pylist()
        return list({frozenset(_FIELD.findall(cell)): cell for cell in objects}.values())

    def groups(self, column: str) -> list[Lines]:
        """Return each row's values in the column of --by, as text. Several labels put a row in several groups."""
        name = named_column(self.columns.header, column, "--by")
        kind = type_of(self.table, name)
        if pa.types.is_nested(kind.value_type if is_list(kind) else kind) or name == self.columns.image:
            raise UserError(f"Column {name!r} holds no names or numbers to group by. Give --by another.")
        place = labels.matcher(self._listed_classes, None) if name == self.columns.label else lambda _: None
        values = (labels.labels_in(cell, place) or [None] for cell in self.cells_by_name(name))
        return [tuple(dict.fromkeys(key_text(value) or "(blank)" for value in own)) for own in values]


def _example(kind: pa.DataType) -> Any:
    if pa.types.is_struct(kind):
        return {field.name: _example(field.type) for field in kind}
    return [_example(kind.value_type)] if is_list(kind) else None
