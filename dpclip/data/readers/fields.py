"""Tables from records that name their own fields, and so have no header: JSON, dicts, and files beside an image.

Every such record goes through `tabulate`, which makes each value a text.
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

from dpclip.data.cells import DECODER, as_cell
from dpclip.data.names import DOWNLOAD_STATUS, folded
from dpclip.data.readers.text import MAX_CELL, MAX_LINE, Text, require_short_cells, storable
from dpclip.data.stages import stage
from dpclip.data.table import Table, in_memory
from dpclip.utils.errors import UserError, first_line

Fields = dict[str, Any]
SIDECAR_SUFFIXES = (".txt", ".cls", ".json")
MAX_FIELDS = 1000
_ROWS_A_BATCH = 8192
_ABSENT = object()


def parse_object(text: str, place: str) -> Fields:
    """Return the JSON object in `text`. A refusal names `place`."""
    try:
        fields = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        fault = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise UserError(f"Cannot read {place} as JSON ({fault}). It must be one whole object, {{...}}.") from error
    if not isinstance(fields, dict):
        raise UserError(f'Cannot read {place}: it must be a JSON object, such as {{"caption": "a cat"}}.')
    if len(text) > MAX_CELL:
        require_short_cells(fields.values(), place)
    return fields


def sidecar_fields(file: IO[bytes], name: str, reader: Text) -> Fields:
    """Return the fields of a file beside an image: `txt` or `cls` with its text, or those of its JSON object."""
    suffix = name[-4:].lower().lstrip(".") if name.lower().endswith(SIDECAR_SUFFIXES) else "txt"
    most = MAX_LINE if suffix == "json" else MAX_CELL
    data = file.read(4 * most + 1)  # a character takes at most four bytes
    if len(data) > 4 * most or len(text := "\n".join(line for _, line in reader.lines(io.BytesIO(data), name))) > most:
        raise UserError(f"{name!r} is longer than the limit of {most:,} characters. Shorten it.")
    if suffix != "json":
        return {suffix: text}
    fields = parse_object(text.strip().removeprefix("[").removesuffix("]"), repr(name))  # ExifTool writes a list of one
    return {field: value for field, value in fields.items() if folded(field) not in ("image", "txt", "cls")}


def tabulate(records: Iterable[Mapping[str, Any]]) -> Table:
    """Return records as columns of text, noting those that some records lack or spell otherwise."""
    spellings: dict[str, str] = {}  # the first of each folded name
    columns: dict[str, str] = {}  # for each field as it is spelt
    counts: Counter[str] = Counter()
    listed: set[str] = set()
    batches = []
    records = iter(stage(records, "Reading rows"))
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
        counts.update({name: len(batch) - values.count(_ABSENT) for name, values in cells.items()})
        listed.update(name for name, values in cells.items() if list in set(map(type, values)))
        batches.append((len(batch), {name: _array(values) for name, values in cells.items()}))
    chunks = {name: [arrays.get(name, pa.nulls(size, pa.string())) for size, arrays in batches] for name in counts}
    table = pa.table({name: pa.chunked_array(arrays) for name, arrays in chunks.items()})
    partial_columns = frozenset(name for name, count in counts.items() if count < len(table))
    respelt = frozenset(name for field, name in columns.items() if storable(field.strip()) != name)
    rows = Table(in_memory(table), is_from_records=True, listed=frozenset(listed))
    return replace(rows, partial_columns=partial_columns, respelt=respelt)


def _array(values: list[Any]) -> pa.Array:
    if set(map(type, values)) == {str}:  # the usual case, at a fraction of the cost
        with suppress(UnicodeError):
            return pa.array(values, pa.string())
    return pa.array([None if value is _ABSENT else as_cell(value) for value in values], pa.string())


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
        if name not in columns or name in table.listed:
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
