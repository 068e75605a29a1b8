"""Which column is which. The choice rests on the header and the flags, never on a row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from datasets import ClassLabel, Image

from dpclip.config import Lines
from dpclip.config.data import SourceSettings
from dpclip.data.captions import TEXT_FIELDS
from dpclip.data.names import (
    CAPTION_COLUMNS,
    CLASS_INDEX,
    COCO_ID_COLUMNS,
    IMAGE_COLUMNS,
    LABEL_COLUMNS,
    LESSER_CAPTION_COLUMNS,
    folded,
)
from dpclip.data.table import Table
from dpclip.utils.errors import UserError, listing

_NUMBERED_CAPTION = re.compile(r"(caption|text|sentence|description)[0-9]{1,2}")


@dataclass(frozen=True)
class Columns:
    header: tuple[str, ...]
    image: str
    caption: str | None
    label: str | None
    coco_id: str | None
    unit: str | None = None  # a column or, with a `pattern`, its description
    captions: tuple[str, ...] = ()  # all such columns, of which `caption` is the first
    pattern: str | None = None

    @property
    def key(self) -> str | None:
        """None where the image itself is the key."""
        return None if self.unit == self.image else self.unit or self.coco_id

    def named(self, given: str, flag: str) -> str:
        return named_column(self.header, given, flag)

    def missing(self, what: str, flag: str) -> UserError:
        return _missing(self.header, f"Found no {what} column", flag)


def choose_columns(table: Table, config: SourceSettings, *, needs_unit_column: bool = True) -> Columns:
    rows = table.rows
    header, schema = tuple(rows.column_names), rows.data.schema

    among, named = partial(by_name, header), partial(named_column, header)

    def first_of(candidates: Sequence[str], flag: str) -> str | None:
        if len(candidates) > 1 and (respelt := [name for name in candidates if name in table.respelt]):
            # The usual spelling ranks higher, and it is the first record's that we have.
            fault = f"The rows spell {respelt[0]!r} in several ways, and any of {listing(candidates)} may be meant"
            raise _missing(header, fault, flag)
        return candidates[0] if candidates else None

    def choose(
        given: str | None, flag: str, usual: Sequence[str], feature: type | None = None, rivals: Sequence[str] = ()
    ) -> str | None:
        if given is not None:
            return named(given, flag)
        typed = [name for name in header if feature and isinstance(rows.features[name], feature)]
        candidates = typed if len(typed) == 1 else among(usual)
        if candidates and candidates[0] in table.patchy and (others := [*candidates[1:], *rivals]):
            # Otherwise one record's extra field would decide how all the others are read.
            raise _missing(header, f"Only some rows have {candidates[0]!r}, and {others[0]!r} may be meant", flag)
        return first_of(candidates, flag)

    image = choose(config.image_column, "--image-column", IMAGE_COLUMNS, Image)
    label = choose(config.label_column, "--label-column", LABEL_COLUMNS, ClassLabel)
    stand_ins = [label] if label and (config.labels or table.class_file) and not config.label_column else []
    numbered = [name for name in header if _NUMBERED_CAPTION.fullmatch(folded(name))]
    has_classes = (
        config.label_column
        or config.labels
        or table.class_file
        or (label and isinstance(rows.features[label], ClassLabel))
    )
    lesser = [x for x in among(LESSER_CAPTION_COLUMNS) if _may_hold_captions(schema.field(x).type)]
    if table.class_file and CLASS_INDEX in table.patchy and not (config.labels or config.label_column):
        # The list of classes comes with that column. It names the labels, and takes the place of lesser captions.
        displaced = [] if config.caption_column or among(CAPTION_COLUMNS) else [*numbered, *lesser]
        if rivals := [name for name in (*among(LABEL_COLUMNS), *displaced) if name != CLASS_INDEX]:
            fault = f"Only some rows have {CLASS_INDEX!r}, and {rivals[0]!r} may be meant"
            raise _missing(header, fault, "--caption-column or --label-column")
    lesser = [] if has_classes else lesser
    if config.caption_column:
        captions = list(dict.fromkeys(named(x, "--caption-column") for x in _listed(config.caption_column, table)))
    elif usual := choose(None, "--caption-column", CAPTION_COLUMNS, rivals=[*stand_ins, *numbered, *lesser]):
        captions = [usual]
    elif numbered and not has_classes:
        if lesser and set(numbered) <= table.patchy:
            raise _missing(
                header, f"Only some rows have {numbered[0]!r}, and {lesser[0]!r} may be meant", "--caption-column"
            )
        captions = sorted(numbered, key=lambda name: (len(folded(name)), folded(name)))
    else:
        captions = list(filter(None, [choose(None, "--caption-column", lesser)]))
    caption = captions[0] if captions else None
    if image is None:
        raise _missing(header, "Found no image column", "--image-column")
    if not _holds_images(schema.field(image).type):
        raise _missing(header, f"Column {image!r} holds {schema.field(image).type}, not images", "--image-column")
    for name in (name for name in captions if not _holds_captions(schema.field(name).type)):
        fault = f"Column {name!r} holds {schema.field(name).type}, not text or lists of text"
        raise _missing(header, fault, "--caption-column")
    for name in (name for name in captions if name in table.respelt and folded(name) == "txt"):
        raise UserError(
            f"The rows spell {name!r} in several ways, and only 'txt' holds one caption a line. Spell them alike."
        )
    if label and not _holds_labels(schema.field(label).type):
        if config.label_column or (
            (config.labels or table.class_file) and pa.types.is_struct(schema.field(label).type)
        ):
            fault = f"Column {label!r} holds {schema.field(label).type}, not class names or indices"
            raise _missing(header, fault, "--label-column")
        label = None
    given = getattr(config, "unit_column", None)  # only training has units
    unit = named(given, "--unit-column") if given and (needs_unit_column or among([given])) else None
    ids = among(COCO_ID_COLUMNS)
    has_unit = unit or getattr(config, "unit_pattern", None)
    coco_id = first_of(ids[:1] if has_unit else ids, "--unit-column")
    columns = Columns(header, image, caption, label, coco_id, unit, tuple(captions))
    if columns.key and pa.types.is_nested(kind := schema.field(columns.key).type):
        raise _missing(header, f"Column {columns.key!r} holds {kind}, not one key a row", "--unit-column")
    if not has_unit and columns.coco_id in table.patchy:
        raise _missing(header, f"Only some rows have {columns.coco_id!r}, so it cannot be the key", "--unit-column")
    return columns


def _listed(given: str | Lines, table: Table) -> Sequence[str]:
    """A text with commas names several columns, unless the header has it whole."""
    if not isinstance(given, str):
        return given
    header, parts = table.rows.column_names, given.split(",")
    whole = by_name(header, [given])
    if len(parts) > 1 and table.patchy.intersection(whole) and all(by_name(header, [part]) for part in parts):
        raise UserError(f"Only some rows have {given!r}, which may also name several columns. Rename that field.")
    return [given] if whole else parts


def by_name(header: Sequence[str], usual: Sequence[str]) -> list[str]:
    found = [name for wanted in usual for name in header if name.strip().lower() == wanted]
    return list(dict.fromkeys(found + [name for wanted in usual for name in header if folded(name) == folded(wanted)]))


def named_column(header: Sequence[str], given: str, flag: str) -> str:
    matches = [given] if given in header else by_name(header, [given])
    if len(matches) != 1:
        raise _missing(header, f"There is {'more than one' if matches else 'no'} column {given!r}", flag)
    return matches[0]


def _missing(header: Sequence[str], fault: str, flag: str) -> UserError:
    return UserError(f"{fault}. The columns are: {listing(header)}. Name the right one with {flag}.")


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool({"bytes", "path"} & {field.name for field in kind})
    return _is_text(kind) or kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _holds_captions(kind: pa.DataType) -> bool:
    if is_list(kind) and pa.types.is_struct(kind.value_type):  # such as the turns of a conversation
        return any(field.name in TEXT_FIELDS for field in kind.value_type)
    return _is_text(kind.value_type if is_list(kind) else kind)


def _may_hold_captions(kind: pa.DataType) -> bool:
    """One record can make a column of JSON nested. That must bring a refusal, and never another column."""
    return _holds_captions(kind) or pa.types.is_struct(kind)


def _holds_labels(kind: pa.DataType) -> bool:
    kind = kind.value_type if is_list(kind) else kind
    return _is_text(kind) or pa.types.is_integer(kind)
