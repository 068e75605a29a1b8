"""Rows with their captions and labels, checked before anything uses them."""

import copy
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
from datasets import ClassLabel

from dpclip.config import Lines
from dpclip.config.data import DataSettings, SourceSettings
from dpclip.data import labels, row_checks
from dpclip.data.captions import Captions
from dpclip.data.columns import is_list
from dpclip.data.keys import key_text
from dpclip.data.rows import Hasher, Rows
from dpclip.data.table import Table
from dpclip.utils.errors import UserError
from dpclip.utils.refusals import Refusal

logger = logging.getLogger(__name__)


class Records(Rows):
    """What a row means depends on the header, the flags and that row, and on nothing else.

    Data that is not trained on, such as evaluation or public data, passes `needs_unit_column=False`.
    """

    def __init__(
        self, table: Table, config: SourceSettings, *, needs_unit_column: bool = True, hasher: Hasher | None = None
    ) -> None:
        table = table.resolved(config)
        self.accepted: Lines = getattr(config, "accept", ())
        self._has_own_labels = bool(config.labels)
        # A loader may have made a source's class names from everyone's folders or rows.
        spends = isinstance(config, DataSettings) or getattr(config, "has_budget", False)
        self._header_is_public = not spends or "class-names" in self.accepted
        self.templates, class_file = labels.read_templates(config.templates), config.labels or table.class_file
        self._named_classes = class_file and labels.read_lines(class_file, "--labels")
        if repeated := labels.repeated_names(self._named_classes or ()):
            logger.warning("--labels lists %r twice. They are two classes that no prompt tells apart.", repeated[0])
        super().__init__(table, config, needs_unit_column=needs_unit_column, hasher=hasher)
        self.uses_labels = config.caption_column is None and bool(
            config.label_column or (self.columns.label and not self.columns.caption)
        )
        row_checks.probe(self)
        if not config.image_root:
            row_checks.require_one_root(self)
        if needs_unit_column and isinstance(config, DataSettings):
            row_checks.require_independent_units(self)

    def subset(self, rows: Sequence[int]) -> "Records":
        """These rows, given in rising order and numbered afresh. The table is shared, not copied."""
        part = copy.copy(self)
        for cached in ("captions", "has_several_labels"):
            vars(part).pop(cached, None)
        part._table_rows = [self._table_rows[row] for row in rows]
        part.unit_keys, part.image_keys = [self.unit_keys[row] for row in rows], [self.image_keys[row] for row in rows]
        part.image_names = [self.image_names[row] for row in rows]
        return part

    @cached_property
    def captions(self) -> Sequence[Lines]:
        """Each row's captions, less the blank ones."""
        if self.columns.caption is None:
            raise self.columns.missing("caption", "--caption-column (or --label-column, for class labels)")
        texts = self._column(*self.columns.captions)[:]
        if self._mapped:  # a copy outlives the file
            texts = copy.deepcopy(texts.combine_chunks())
        return Captions(texts, self._table_rows)

    def training_texts(self) -> tuple[Sequence[Lines], dict[str, str] | None]:
        """Each row's captions, or else the prompts for its public classes, and then each prompt's class.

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
        """Whether the column's `ClassLabel` lists the classes. Where it may be private, --labels goes by name."""
        is_private = self.table.rows.info.builder_name == "imagefolder" or (
            self._has_own_labels and not self._header_is_public
        )
        return bool(self._class_label(self.columns.label)) and not is_private

    @property
    def has_class_names(self) -> bool:
        """Whether they come from a list, and not from the rows."""
        return bool(self._named_classes) or self.declares_classes

    @property
    def has_public_classes(self) -> bool:
        """Whether the user gave that list as public."""
        return self.has_class_names and (self._has_own_labels or self._header_is_public)

    def class_refusals(self) -> Iterator[Refusal]:
        """For whatever publishes the class names, or lets them all steer a release."""
        if self.has_class_names and not self.has_public_classes:
            yield Refusal(
                "class-names",
                f"The class names of {self.columns.label!r} would be taken as public, but a loader may have made them "
                "from private folder names or rows. List the public ones in a file, and pass it with --labels.",
            )

    @cached_property
    def has_several_labels(self) -> bool:
        """Whether the column holds lists, or any cell names two classes."""
        return self.lists_labels or any(len(row or ()) > 1 for row in self.labelling(from_rows_if_unnamed=True).rows)

    @property
    def lists_labels(self) -> bool:
        return self.columns.label is not None and is_list(self.table.rows.data.schema.field(self.columns.label).type)

    def labelling(self, *, from_rows_if_unnamed: bool) -> labels.Labelling:
        """The class names, and each row's places among them. Names collected from rows are private."""
        if self.columns.label is None:
            raise self.columns.missing("label", "--label-column")
        values = self._label_values(self.columns.label)
        declared = tuple(self._class_label(self.columns.label).names) if self.declares_classes else None
        names = self._named_classes or declared
        if names is None and from_rows_if_unnamed:
            found = (label for value in values for label in labels.labels_in(value, lambda _: None))
            names = tuple(sorted({label.strip() for label in found if isinstance(label, str)} - {""}))
        if not names:
            raise UserError(
                f"Column {self.columns.label!r} declares no class names, and a list collected from the rows "
                "would be private. List the classes in a file, one a line, and pass it with --labels."
            )
        labelling = labels.Labelling.of(values, names, labels.matcher(names, declared))
        if not any(labelling.rows):
            raise UserError(
                f"No value in column {self.columns.label!r} is one of the classes. Text must match a line "
                "of --labels exactly, and integers count its lines from 0, unless those are numbers too."
                + " To rename a public ClassLabel in order, give --accept class-names."
                * bool(self._class_label(self.columns.label) and not self._header_is_public)
            )
        return labelling

    def classes(self, *, from_rows_if_unnamed: bool) -> tuple[Lines, list[int | None]]:
        """The same, where a row needs one class. It has None if it names several."""
        if self.lists_labels:
            raise UserError(
                f"Column {self.columns.label!r} holds lists, and this needs one class a row. "
                "Name another with --label-column."
            )
        labelling = self.labelling(from_rows_if_unnamed=from_rows_if_unnamed)
        return labelling.names, [row[0] if row and len(row) == 1 else None for row in labelling.rows]

    def label_names(self) -> list[str | None]:
        """Each row's label as text, for scoring only: a column without class names stands for itself."""
        if self.columns.label is None or self.has_class_names or self.lists_labels:
            names, places = self.classes(from_rows_if_unnamed=False)
            return [None if place is None else names[place] for place in places]
        return [key_text(value) or None for value in self._label_values(self.columns.label)]

    def keys_in(self, column: str) -> list[str]:
        """Empty for a column of lists."""
        is_plain = not pa.types.is_nested(self.table.rows.data.schema.field(column).type)
        return list(map(key_text, self._cells(column))) if is_plain else []

    def groups(self, column: str) -> list[Lines]:
        """Each row's values in a column of --by, as text. A list puts its row in several groups."""
        name = self.columns.named(column, "--by")
        kind, feature = self.table.rows.data.schema.field(name).type, self._class_label(name)
        if pa.types.is_nested(kind.value_type if is_list(kind) else kind) or name == self.columns.image:
            raise UserError(f"Column {name!r} holds no names or numbers to group by. Give --by another.")
        cells = (cell if isinstance(cell, list) else [cell] for cell in self._named_cells(name, feature))
        return [tuple(key_text(value) or "(blank)" for value in cell or [None]) for cell in cells]

    def _class_label(self, column: str | None) -> Any:
        feature = self.table.rows.features.get(column)
        feature = getattr(feature, "feature", feature)  # of a list's items
        return feature if isinstance(feature, ClassLabel) else None

    def _label_values(self, column: str) -> list[Any]:
        return self._named_cells(column, None if self.declares_classes else self._class_label(column))

    def _named_cells(self, column: str, feature: ClassLabel | None) -> list[Any]:
        def named(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(named, value))
            return feature.names[value] if feature and value is not None and 0 <= value < len(feature.names) else None

        return list(map(named, self._cells(column)) if feature else self._cells(column))
