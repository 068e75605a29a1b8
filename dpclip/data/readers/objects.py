"""Data that was made in Python: a `DataFrame`, a list of dicts, or a folder that `save_to_disk` wrote."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
from PIL import Image

from dpclip.data.names import DOWNLOAD_STATUS, folded, split_named_in
from dpclip.data.readers.fields import Fields, tabulate
from dpclip.data.readers.text import reading
from dpclip.data.table import Source, Table, in_memory
from dpclip.utils.errors import UserError


def read(rows: pd.DataFrame | list[Any]) -> Table:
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


def is_saved_dataset(folder: Path) -> bool:
    """Say whether `save_to_disk` wrote this folder."""
    one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return one_split or (folder / "dataset_dict.json").is_file()


def open_saved(folder: Path) -> Source:
    """Open a `save_to_disk` folder. It is mapped where it lies, with no copy."""
    with reading(folder, "a saved data set", "Save it again"):
        saved = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
        own_split = (split_named_in(folder.name) or "train") if isinstance(saved, datasets.Dataset) else None
        splits = {own_split: saved} if own_split else saved
        for rows in splits.values():
            rows.data.validate(full=True)  # a damaged offset would point outside the file
    roots = (folder, folder.absolute().parent)
    return Source(str(folder), {str(split): partial(Table, rows, roots) for split, rows in splits.items()}, own_split)
