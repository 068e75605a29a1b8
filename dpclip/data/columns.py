"""Which column is which. The choice rests on the header and the flags, never on a row.

JSON records have no header, so one record can add a column or spell it first. A choice that this could sway is refused.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa
from datasets import ClassLabel, Image

from dpclip.config import Lines
from dpclip.config.data import SourceSettings, UnitSettings
from dpclip.data import names
from dpclip.data.captions import TEXT_FIELDS
from dpclip.data.names import CLASS_INDEX, by_name, folded
from dpclip.data.table import Table
from dpclip.utils.errors import UserError, listing

ID_NAMES = ("image_id", "id", "_id", "uuid", "sku", "asin", "doc_id", "item_id", "product_id", "handle")  # of an item
_NUMBERED_CAPTION = re.compile(r"(caption|text|sentence|description)[0-9]{1,2}")
_LISTED_IMAGES = re.compile(r"images|.+filenames?")  # the second as in the `imagefolder` loader


@dataclass(frozen=True)
class Columns:
    """The names of a table's columns, by their role."""

    header: Lines
    image: str
    captions: Lines
    label: str | None
    coco_id: str | None
    unit: str | None  # the column of --unit-column or, with a `pattern`, its description
    pattern: str | None = None

    @property
    def caption(self) -> str | None:
        return self.captions[0] if self.captions else None

    @property
    def key(self) -> str | None:
        """Where the units' keys are, or None if the image itself is the key."""
        return None if self.unit == self.image else self.unit or self.coco_id


def choose_columns(table: Table, config: SourceSettings, *, needs_unit_column: bool) -> Columns:
    """Find each column by its flag, else by its type, else by its name. Only that of the images is always needed."""
    header = tuple(table.rows.column_names)
    image = image_column(table, config)
    label = _choose(table, config.label_column, "--label-column", names.LABEL_COLUMNS, ClassLabel)
    captions = _caption_columns(table, config, label)
    if image is None:
        raise column_error(header, "Found no image column", "--image-column")
    _require_type(table, image, _holds_images, "images", "--image-column")
    for name in captions:
        _require_type(table, name, _holds_captions, "text or lists of text", "--caption-column")
        if name in table.respelt and folded(name) == "txt":
            raise UserError(
                f"The rows spell {name!r} in several ways, and only 'txt' holds one caption a line. Spell them alike."
            )
    if label and not _holds_labels(kind := type_of(table, label)):
        if config.label_column or (config.labels and pa.types.is_struct(kind)):
            raise column_error(header, f"Column {label!r} holds {kind}, not class names or indices", "--label-column")
        label = None

    units, unit = config.as_a(UnitSettings), None
    if units.unit_column and (needs_unit_column or by_name(header, [units.unit_column])):
        unit = named_column(header, units.unit_column, "--unit-column")
    has_unit = unit or units.unit_pattern
    ids = by_name(header, names.COCO_ID_COLUMNS)
    coco_id = _first(table, ids[:1] if has_unit else ids, "--unit-column")
    columns = Columns(header, image, tuple(captions), label, coco_id, unit)
    if columns.key:
        _require_type(table, columns.key, lambda kind: not pa.types.is_nested(kind), "one key a row", "--unit-column")
    uses_label = config.labels or config.label_column or not captions
    table.require_undisputed(image, *captions, columns.key, label if uses_label else None)
    if not has_unit and coco_id in table.partial_columns:
        raise column_error(header, f"Only some rows have {coco_id!r}, so it cannot be the key", "--unit-column")
    return columns


def image_column(table: Table, config: SourceSettings) -> str | None:
    """Return the column of images, if there is one."""
    others = sorted(filter(_LISTED_IMAGES.fullmatch, map(folded, table.rows.column_names)))
    return _choose(table, config.image_column, "--image-column", [*names.IMAGE_COLUMNS, *others], Image)


def _caption_columns(table: Table, config: SourceSettings, label: str | None) -> list[str]:
    """Those that the flag names, else a usual one, else (with no public classes) all numbered ones or a lesser one."""
    header, flag = table.rows.column_names, "--caption-column"
    numbered = [name for name in header if _NUMBERED_CAPTION.fullmatch(folded(name))]
    lesser = [name for name in by_name(header, names.LESSER_CAPTION_COLUMNS) if _may_hold_captions(table, name)]
    if table.class_file and not (config.labels or config.label_column):
        # The list of classes comes with this column. It names the labels, and takes the place of lesser captions.
        rivals = [name for name in by_name(header, names.LABEL_COLUMNS) if name != CLASS_INDEX]
        if not (config.caption_column or by_name(header, names.CAPTION_COLUMNS)):
            rivals += numbered + lesser
        _require_no_rival(table, [CLASS_INDEX], rivals, f"{flag} or --label-column")
    if config.caption_column:
        return list(dict.fromkeys(named_column(header, name, flag) for name in _listed(config.caption_column, table)))

    lists_classes = config.labels or table.class_file
    has_classes = lists_classes or config.label_column or (label and isinstance(table.rows.features[label], ClassLabel))
    rivals = [label] if label and lists_classes and not config.label_column else []
    rivals += numbered if has_classes else numbered + lesser
    if usual := _choose(table, None, flag, names.CAPTION_COLUMNS, rivals=rivals):
        return [usual]
    if has_classes:
        return []
    if numbered:
        _require_no_rival(table, numbered, lesser, flag)
        return sorted(numbered, key=lambda name: (len(folded(name)), folded(name)))
    found = _choose(table, None, flag, lesser)
    return [found] if found else []


def _choose(
    table: Table,
    given: str | None,
    flag: str,
    usual: Sequence[str],
    feature: type | None = None,
    rivals: Sequence[str] = (),
) -> str | None:
    header = table.rows.column_names
    if given is not None:
        return named_column(header, given, flag)
    typed = [name for name, own in table.rows.features.items() if isinstance(own, feature)] if feature else []
    candidates = typed if len(typed) == 1 else by_name(header, usual)
    _require_no_rival(table, candidates[:1], [*candidates[1:], *rivals], flag)
    return _first(table, candidates, flag)


def _require_no_rival(table: Table, chosen: Sequence[str], rivals: Sequence[str], flag: str) -> None:
    """One record's extra field must not decide how all the others are read."""
    if chosen and rivals and table.partial_columns.issuperset(chosen):
        fault = f"Only some rows have {chosen[0]!r}, and {rivals[0]!r} may be meant"
        raise column_error(table.rows.column_names, fault, flag)


def _first(table: Table, candidates: Sequence[str], flag: str) -> str | None:
    """The usual spelling ranks higher, and the header has the first record's spelling."""
    if len(candidates) > 1 and (respelt := [name for name in candidates if name in table.respelt]):
        fault = f"The rows spell {respelt[0]!r} in several ways, and any of {listing(candidates)} may be meant"
        raise column_error(table.rows.column_names, fault, flag)
    return candidates[0] if candidates else None


def _listed(given: str | Lines, table: Table) -> Sequence[str]:
    """A text with commas names several columns, unless the header has it whole."""
    if not isinstance(given, str):
        return given
    header, parts = table.rows.column_names, given.split(",")
    whole = by_name(header, [given])
    if len(parts) > 1 and table.partial_columns.intersection(whole) and all(by_name(header, [part]) for part in parts):
        raise UserError(f"Only some rows have {given!r}, which may also name several columns. Rename that field.")
    return [given] if whole else parts


def named_column(header: Sequence[str], given: str, flag: str) -> str:
    """Return the column that the user gave with `flag`, in the header's spelling. Refuse none, or several."""
    matches = [given] if given in header else by_name(header, [given])
    if len(matches) != 1:
        raise column_error(header, f"There is {'more than one' if matches else 'no'} column {given!r}", flag)
    return matches[0]


def column_error(header: Sequence[str], fault: str, flag: str) -> UserError:
    """Return an error that lists the columns, and asks for the right one."""
    return UserError(f"{fault}. The columns are: {listing(header)}. Name the right one with {flag}.")


def type_of(table: Table, column: str) -> pa.DataType:
    """Return a column's Arrow type."""
    return table.rows.data.schema.field(column).type


def _require_type(table: Table, column: str, fits: Callable[[pa.DataType], bool], what: str, flag: str) -> None:
    if not fits(kind := type_of(table, column)):
        raise column_error(table.rows.column_names, f"Column {column!r} holds {kind}, not {what}", flag)


def is_list(kind: pa.DataType) -> bool:
    """Return whether a type is any of Arrow's lists."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    """Return whether a type is any of Arrow's strings."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name in ("bytes", "path") for field in kind)
    return is_text(kind) or kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _holds_captions(kind: pa.DataType) -> bool:
    if is_list(kind) and pa.types.is_struct(kind.value_type):  # such as the turns of a conversation
        return any(field.name in TEXT_FIELDS for field in kind.value_type)
    return is_text(kind.value_type if is_list(kind) else kind)


def _may_hold_captions(table: Table, column: str) -> bool:
    return _holds_captions(kind := type_of(table, column)) or pa.types.is_struct(kind)


def _holds_labels(kind: pa.DataType) -> bool:
    kind = kind.value_type if is_list(kind) else kind
    return is_text(kind) or pa.types.is_integer(kind)
