"""Signs that the units are not the people whom the owner means to protect. They refuse, and never change a unit."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from dpclip.data.keys import PLACEHOLDERS, normalised
from dpclip.data.names import folded
from dpclip.data.records import Records
from dpclip.data.table import Places
from dpclip.utils.errors import listing
from dpclip.utils.refusals import Refusal

STOCK_IMAGES = 0.01  # the share of images that ordinary data repeats by accident, as COCO does
_MOST_COPIES = 4  # of one such image
_PEOPLE = (
    "patient|subject|person|customer|client|user|participant|member|employee|student|donor|owner|individual|seller|"
    "author|buyer|shopper|reviewer|uploader|photographer|guest|visitor"
)
_ROLES = "speaker|child|driver|pupil|candidate|applicant|resident|passenger|player|worker|volunteer|tenant"
_ID = r"s?id|identifier|uid|uuid|guid|no\.?|nr\.?|num|number|#|name|code|key|ref|hash"
_PERSON_COLUMN = re.compile(
    rf"(anon|anonymi[sz]ed|hashed|pseudo)?({_PEOPLE}|pat|pt|cust|account|identity)({_ID})?"
    r"|mrn|ssn|pid|nhs(no|number)|medicalrecord(no|number)|email(address)?|(full|last|sur)name"
    rf"|[\w.]*({_PEOPLE}|{_ROLES})(id|identifier|uid|uuid|number|key|hash|email)"
)
# These may count rows, and are a sign only where a value repeats.
_GROUP_COLUMN = re.compile(
    r"u?id|(case|study|exam|encounter|visit|admission|accession|household|family)(id|uid|number)"
)
_FOLDERS_OF_PEOPLE = re.compile(rf"(?<![^/\\])((?:{_PEOPLE})s|people)[/\\][^/\\]+[/\\]", re.I)
_PERSON_IN_PATH = re.compile(rf"(?<![a-z])((?:{_PEOPLE}|pat|sub|pid|mrn)(?:[ _-]?id)?[ _=-]?|p(?=\d{{5}}))\d+", re.I)
# A mark in a file's name, and the pattern that gives all versions of a photo one key.
_VERSIONS = {
    r"\.rf\.[0-9a-zA-Z]+\.": r"([^/]+)\.rf\.",
    r"[_-]aug(mented)?[_-]?\d*\.": r"([^/]+?)(?:[_-]aug(?:mented)?[_-]?\d*)?\.\w+$",
}
_SCIENTIFIC = re.compile(r"[0-9]([.,][0-9]+[eE]\+?|[eE]\+)[0-9]+")
_SPREADSHEET_DIGITS = 15  # it writes zeros for the rest
_LARGEST_EXACT = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}
_EXAMPLES = 5


def key_refusals(records: Records) -> Iterator[Refusal]:
    """Every sign that one person or one photo is in several units, or several people in one."""
    yield from _person_in_columns(records)
    if not records.columns.unit:
        yield from _person_out_of_reach(records)
    names = [name or "" for name in records.image_names]
    yield from _person_in_paths(records, names)
    yield from _versions(records, names)
    yield from misspelt_keys(records)
    yield from _shared_images(records)
    yield from _shared_ids(records)


def _covered(records: Records) -> str:
    unit = records.columns.unit
    return f"ε would cover {f'each {unit!r}' if unit else 'single images'}, not people"


def person_columns(records: Records) -> list[str]:
    return [name for name in records.columns.header if _PERSON_COLUMN.fullmatch(folded(name))]


def _person_in_columns(records: Records) -> Iterator[Refusal]:
    columns = records.columns
    for name in (name for name in columns.header if name not in (columns.key, columns.image)):
        is_person = _PERSON_COLUMN.fullmatch(folded(name))
        is_id = _GROUP_COLUMN.fullmatch(folded(name)) and not columns.unit
        if (is_person and not columns.unit) or ((is_person or is_id) and _spans_units(records.keys_in(name), records)):
            yield Refusal(
                "person-key",
                f"Column {name!r} looks like a person's id, but {_covered(records)}. "
                f"To cover each person, give --unit-column {shlex.quote(name)}.",
            )


def _person_out_of_reach(records: Records) -> Iterator[Refusal]:
    """Where no flag could name it: within a column, or in the names of tables and shards."""
    table, remedy = records.table, "Make it a column of its own, and name that with --unit-column."
    inner = {(column.name, field) for column in table.rows.data.schema for field in _field_names(column.type)}
    found = [
        f"{field!r} within column {name!r}"
        for name, field in sorted(inner | table.inner_fields)
        if _PERSON_COLUMN.fullmatch(folded(field))
    ]
    files = table.place.files if isinstance(table.place, Places) else []
    people = {match[0] for file in files for match in _PERSON_IN_PATH.finditer(Path(file).name) if len(match[1]) > 1}
    for what in [*found, *([f"{min(people)!r} in a file's name"] if len(people) > 1 else [])]:
        yield Refusal("person-key", f"{what} looks like a person's id, but {_covered(records)}. {remedy}")


def _field_names(kind: pa.DataType) -> Iterator[str]:
    for field in kind if pa.types.is_struct(kind) else ():
        yield field.name
        yield from _field_names(field.type)


def _person_in_paths(records: Records, names: Sequence[str]) -> Iterator[Refusal]:
    distinct = dict.fromkeys(names)
    numbered = dict.fromkeys(prefix for name in distinct for prefix in _PERSON_IN_PATH.findall(name))
    folders = dict.fromkeys(folder for name in distinct for folder in _FOLDERS_OF_PEOPLE.findall(name))
    # A folder above all the data has one value, a bare p may number products, and subjects/ may hold topics.
    patterns = {rf"({re.escape(prefix)}\d+)": len(prefix) > 1 for prefix in numbered}
    for pattern, is_clear in (patterns | {rf"{folder}[/\\]([^/\\]+)[/\\]": False for folder in folders}).items():
        keys = records.keys_by(pattern)
        is_telling = len(set(keys)) > 1 and is_clear and not records.columns.unit
        if is_telling or (len(set(keys)) > 1 and _spans_units(keys, records)):
            yield Refusal(
                "person-key",
                f"{next(filter(None, keys))!r} in the image's path looks like a person's id, but {_covered(records)}. "
                f"To cover each person, give --unit-pattern {shlex.quote(pattern)}.",
            )


def _versions(records: Records, names: Sequence[str]) -> Iterator[Refusal]:
    for mark, pattern in _VERSIONS.items():
        marked = next(filter(re.compile(mark).search, names), None)
        if marked and _spans_units(records.keys_by(pattern), records):
            yield Refusal(
                "augmented-copies",
                f"Names such as {marked!r} show versions of one photo in several units, so ε would cover no photo as a "
                f"whole. Give --unit-pattern {shlex.quote(pattern)}, or keep one version of each.",
            )


def _spans_units(values: Sequence[str], records: Records) -> bool:
    """Whether one of the rows' `values` is in two units."""
    pairs = {(value, key) for value, key in zip(values, records.unit_keys, strict=False) if value}
    return len(pairs) > len({value for value, _ in pairs})


def misspelt_keys(records: Records, *beside: Records) -> Iterator[Refusal]:
    """Keys that split or merge people, also between these records and those `beside` them."""
    if (column := records.columns.key) is None:
        return
    keys = [str(key) for key in dict.fromkeys(records.unit_keys)]
    first_spelt = {normalised(str(key)): str(key) for other in beside for key in dict.fromkeys(other.unit_keys)}
    twins = [f"{first!r} and {key!r}" for key in keys if (first := first_spelt.setdefault(normalised(key), key)) != key]
    if twins:
        yield Refusal(
            "key-spelling",
            f"{len(twins)} keys in {column!r} differ from another only in leading zeros, punctuation, accents or case, "
            f"such as {', '.join(twins[:_EXAMPLES])}. One person under two keys has no guarantee. Spell them alike.",
        )
    if vague := [key for key in keys if key.casefold() in PLACEHOLDERS] + _rounded(records, column, keys):
        yield Refusal(
            "placeholder-key",
            f"Some keys in {column!r} look like missing values or rounded numbers: {listing(vague[:_EXAMPLES])}. "
            "Such a key may stand for several people, or for one who has another. Put the real keys there, as text.",
        )


def _rounded(records: Records, column: str, keys: Sequence[str]) -> list[str]:
    found, whole = list(filter(_SCIENTIFIC.fullmatch, keys)), list(filter(str.isdecimal, keys))
    long = [key for key in whole if len(key) > _SPREADSHEET_DIGITS]
    if not any(key[_SPREADSHEET_DIGITS:].strip("0") for key in long):
        found += long
    schema = records.table.rows.data.schema
    if column in schema.names and (limit := _LARGEST_EXACT.get(schema.field(column).type)):
        found += [key for key in whole if int(key) >= limit]
    return found


def _shared_images(records: Records) -> Iterator[Refusal]:
    first_rows = records.first_rows_of_images()
    copies = Counter(digest for _, digest in first_rows)
    if not (repeats := len(first_rows) - len(copies)):
        return
    [(commonest, most)] = copies.most_common(1)
    if records.columns.unit or most > _MOST_COPIES or repeats > STOCK_IMAGES * len(copies):
        first, second, *_ = (records.place(row) for (_, digest), row in first_rows.items() if digest == commonest)
        yield Refusal(
            "shared-image",
            f"{repeats} images repeat another under a different key, as at {first} and {second}. Either one person has "
            "two keys, or ε would not cover that image as a whole. Give its copies one key, or remove them.",
        )


def _shared_ids(records: Records) -> Iterator[Refusal]:
    if records.columns.unit or (column := records.columns.key) is None or records.table.samples:
        return
    first_rows = records.first_rows_of_images()
    if repeated := [key for key, images in Counter(key for key, _ in first_rows).items() if images > 1]:
        first, second, *_ = (records.place(row) for (key, _), row in first_rows.items() if key == repeated[0])
        yield Refusal(
            "shared-id",
            f"{len(repeated)} ids in {column!r} name several images, as at {first} and {second}, so ε would not hold "
            f"for one image. Give each image its own id or, if those belong together, give --unit-column {column}.",
        )
