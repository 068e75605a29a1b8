"""Tables from records that name their own fields, and so have no header: JSON, dicts, and files beside an image.

Every such record goes through `tabulate`, and every value through `_cell`, which is all that looks into nested ones.
"""

import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import datasets
import pandas as pd
import pyarrow as pa
from PIL import Image
from pyarrow import compute

from dpclip.data.captions import TEXT_FIELDS, text_of
from dpclip.data.names import DOWNLOAD_STATUS, folded
from dpclip.data.readers.text import MAX_CELL, MAX_LINE, Text, long_cell, storable
from dpclip.data.table import Table, in_memory
from dpclip.utils.errors import UserError, first_line
from dpclip.utils.files import refuse_repeated_keys

Fields = dict[str, Any]
SIDECAR_SUFFIXES = (".txt", ".cls", ".json")
MAX_FIELDS = 1000
_ROWS_A_BATCH = 8192
_ABSENT = object()
_TEXT_FIELDS = frozenset(TEXT_FIELDS)
_TEXTS = pa.list_(pa.string())
_NESTED = pa.struct({"nested JSON": pa.null()})  # fits no role, so choosing such a column is refused
# Numbers stay text: a float would round a long id into another person's.
_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=refuse_repeated_keys, strict=False
)


def parse_object(text: str, place: str) -> Fields:
    """Return the JSON object in `text`, with its numbers as text. A refusal names `place`."""
    try:
        fields = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        fault = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise UserError(f"Cannot read {place} as JSON ({fault}). It must be one whole object, {{...}}.") from error
    if not isinstance(fields, dict):
        raise UserError(f'Cannot read {place}: it must be a JSON object, such as {{"caption": "a cat"}}.')
    if len(text) > MAX_CELL:
        require_short_cells(fields.values(), place)
    return fields


def require_short_cells(cells: Iterable[Any], place: str) -> None:
    """Refuse a text or a list that is longer than `MAX_CELL`."""
    if any(isinstance(cell, str | list) and len(str(cell)) > MAX_CELL for cell in cells):
        raise long_cell(place)


def sidecar_fields(file: IO[bytes], name: str, reader: Text) -> Fields:
    """Return the fields of a file beside an image: `txt` or `cls` with its text, or those of its JSON object."""
    suffix = name.rpartition(".")[2].lower()
    most = MAX_LINE if suffix == "json" else MAX_CELL
    data = file.read(4 * most + 1)  # a character takes at most four bytes
    if len(data) > 4 * most or len(text := "\n".join(line for _, line in reader.lines(io.BytesIO(data), name))) > most:
        raise UserError(f"{name!r} is longer than the limit of {most:,} characters. Shorten it.")
    if suffix != "json":
        return {suffix: text}
    fields = parse_object(text, repr(name))
    return {field: value for field, value in fields.items() if folded(field) not in ("image", "txt", "cls")}


def tabulate(records: Iterable[Mapping[str, Any]]) -> Table:
    """Return records as columns of text or lists of text, noting those that some records lack or spell otherwise."""
    spellings: dict[str, str] = {}  # the first of each folded name
    columns: dict[str, str] = {}  # for each field as it is spelt
    counts: Counter[str] = Counter()
    inner: set[tuple[str, str]] = set()
    batches = []
    records = iter(records)
    while batch := list(islice(records, _ROWS_A_BATCH)):
        cells: dict[str, list[Any]] = {}
        for row, record in enumerate(batch):
            for field, value in record.items():
                if field not in columns:
                    columns[field] = spellings.setdefault(folded(field), storable(field.strip()))
                    if len(spellings) > MAX_FIELDS:
                        raise UserError(f"The records have more than {MAX_FIELDS:,} fields. Remove the unused ones.")
                if (name := columns[field]) not in cells:
                    cells[name] = [_ABSENT] * len(batch)
                if cells[name][row] is not _ABSENT:
                    raise UserError(f"A record has two fields that are both spelt like {name!r}. Rename one.")
                cells[name][row] = value
                if type(value) is dict and len(inner) < MAX_FIELDS:
                    inner.update((name, key) for key in _keys_within(value))
        counts.update({name: len(batch) - values.count(_ABSENT) for name, values in cells.items()})
        if status := cells.get(spellings.get(DOWNLOAD_STATUS, DOWNLOAD_STATUS)):
            # No flag names this column, so an object in it could not be refused. It must not hide the others' marks.
            status[:] = [None if isinstance(_cell(value), dict) else value for value in status]
        batches.append((len(batch), {name: _array(values) for name, values in cells.items()}))
    table = pa.table({name: _joined([arrays.get(name, pa.nulls(size)) for size, arrays in batches]) for name in counts})
    partial_columns = frozenset(name for name, count in counts.items() if count < len(table))
    respelt = frozenset(name for field, name in columns.items() if storable(field.strip()) != name)
    return Table(in_memory(table), partial_columns=partial_columns, respelt=respelt, inner_fields=frozenset(inner))


def _keys_within(value: dict[Any, Any]) -> Iterator[str]:
    unread = [value]
    while unread:
        own = unread.pop()
        yield from map(str, own)
        unread += (cell for cell in own.values() if type(cell) is dict)


def _cell(value: Any) -> Any:
    """Return a value as text, None or a list of those. Anything else comes back as an empty dict."""
    if isinstance(value, str):
        return storable(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(item, dict) and not _TEXT_FIELDS.isdisjoint(item) for item in value):
        return [text and storable(text) for text in map(text_of, value)]
    if isinstance(value, list):
        return {} if any(isinstance(item, list | dict) for item in value) else list(map(_cell, value))
    if isinstance(value, dict):  # `datasets` writes an image so
        return _cell(value["path"]) if "path" in value and value.keys() <= {"bytes", "path"} else {}
    return None


def _array(values: list[Any]) -> pa.Array:
    if set(map(type, values)) == {str}:  # the usual case, at a fraction of the cost
        with suppress(UnicodeError):
            return pa.array(values, pa.string())
    cells = list(map(_cell, values))
    kinds = set(map(type, cells))
    if dict in kinds:
        return pa.nulls(len(cells), _NESTED)
    if list in kinds:
        return pa.array([[cell] if isinstance(cell, str) else cell for cell in cells], _TEXTS)
    return pa.array(cells, pa.string())


def _joined(arrays: list[pa.Array]) -> pa.ChunkedArray:
    """Join arrays in the widest of their types. One text and a list of one mean the same, so no row changes another."""
    kind = next(kind for kind in (_NESTED, _TEXTS, pa.string()) if any(array.type == kind for array in arrays))

    def widened(array: pa.Array) -> pa.Array:
        if array.type == kind:
            return array
        if kind == _TEXTS and array.type == pa.string():
            return pa.ListArray.from_arrays(range(len(array) + 1), array, mask=compute.is_null(array))
        return pa.nulls(len(array), kind)

    return pa.chunked_array(list(map(widened, arrays)), kind)


def tabulate_objects(rows: pd.DataFrame | list[Any]) -> Table:
    """Return a `DataFrame` or dicts as a table. `datasets` would take columns from one row, and types from all."""
    embedded: dict[str, dict[int, Any]] = {}  # by field and row

    def records(rows: Iterable[Any]) -> Iterator[Fields]:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise UserError(
                    f"Row {number} is a {type(row).__name__}. Give dicts, such as {{'image': ..., 'caption': ...}}."
                )
            fields = {str(name): value if type(value) is str else _plain(value) for name, value in row.items()}
            for name in [name for name, value in fields.items() if type(value) is dict and value.get("bytes")]:
                if folded(name) != DOWNLOAD_STATUS:  # which must stay text for the other rows
                    embedded.setdefault(name, {})[number] = fields[name]
                fields[name] = None
            yield fields

    table = tabulate(records(_rows_of(rows) if isinstance(rows, pd.DataFrame) else rows))
    columns = {name: table.rows.data.column(name) for name in table.rows.column_names}
    for name, images in embedded.items():
        if name not in columns or columns[name].type != pa.string():
            raise UserError(f"Column {name!r} has images, and is spelt in two ways or has lists too. Make it uniform.")
        cells = [images.get(row, {"path": path}) for row, path in enumerate(columns[name].to_pylist())]
        columns[name] = pa.array(cells, datasets.Image.pa_type)
    if isinstance(rows, pd.DataFrame):  # pandas gives every record the fields of any one, with gaps for their values
        table = replace(table, partial_columns=frozenset(name for name, column in columns.items() if column.null_count))
    return replace(table, rows=in_memory(pa.table(columns)))


def _rows_of(frame: pd.DataFrame) -> Iterator[dict[Any, Any]]:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame  # a named index may be the person
    if not frame.columns.is_unique:
        raise UserError("The DataFrame has two columns of one name. Rename one.")
    names = list(frame.columns)
    columns = (column.tolist() for _, column in frame.items())
    return (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))


def _plain(value: Any) -> Any:
    """Return a value as JSON would give it, with numbers as text, and an image as `datasets` stores it."""
    if isinstance(value, Image.Image | bytes):
        return getattr(value, "filename", "") or datasets.Image().encode_example(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict | bool):
        return value
    if pd.isna(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
