"""Columns that say which rows to read: a row's split, and whether img2dataset could download it."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa
from datasets import ClassLabel
from numpy.typing import NDArray
from pyarrow import compute

from dpclip.config.data import SourceSettings
from dpclip.data.columns import by_name, named_column
from dpclip.data.keys import key_text
from dpclip.data.names import DOWNLOAD_STATUS, SPLIT_COLUMNS, canonical_split, split_of_value
from dpclip.data.table import Source, Splits, Table
from dpclip.utils.errors import UserError, listing

logger = logging.getLogger(__name__)
_NO_COLUMN, _FAILURES = "none", ("failed_to_download", "failed_to_resize")


def by_marks(source: Source, config: SourceSettings, *, to_train: bool) -> Source:
    """The source, with the splits that the main table's column makes. Other files and sheets take precedence.

    Which other splits there are never changes a table's rows: where it would, the table is refused.
    """
    only = source.only_split()
    main = only or (source.own_split and source.find(source.own_split)) or source.fitting_split()

    @cache
    def read(split: str) -> Table:
        return _downloaded(source.splits[split]().resolved(config))

    def among_others(split: str) -> Table:
        if canonical_split(split) == "train":
            return _splits_of(read(split), config).get("train", read(split))
        _require_one_split(split, read(split), config)
        return read(split)

    def marked() -> Splits:
        found = _splits_of(read(main), config) if main else {}
        kept = [split for split, table in found.items() if to_train or table.selected or len(found) == 1]
        return {split: partial(found.__getitem__, split) for split in kept}

    splits = {split: partial(among_others, split) for split in source.splits}
    others = Source(source.name, {split: own for split, own in splits.items() if split != main})
    if others.held_out_split() or (config.split and others.has(config.split)) or not (found := marked()):
        return replace(source, splits=splits, marked=marked)
    kept = {} if source.own_split else others.splits  # a workbook has its main sheet under two names
    return Source(source.name, {**found, **kept}, marked=lambda: {x: found[x] for x in found if x in kept})


def _downloaded(table: Table) -> Table:
    if not (columns := by_name(table.rows.column_names, [DOWNLOAD_STATUS])):
        return table
    kept = np.ones(len(table.rows), bool)
    for cells in table.rows.select_columns(columns).with_format("arrow")[:].to_pydict().values():
        kept &= np.array([not any(map(_FAILURES.__contains__, x if isinstance(x, list) else [x])) for x in cells], bool)
    if failed := len(kept) - int(kept.sum()):
        logger.warning("%d rows are left out, as their `status` says that the download failed.", failed)
    return replace(table, selected=np.flatnonzero(kept).tolist()) if failed else table


def _marks(table: Table, column: str) -> tuple[NDArray[np.int64], NDArray[np.int64], list[str]]:
    """The rows that count, each one's place among the column's distinct values, and those values as text."""
    cells, feature = table.rows.select_columns([column]).with_format("arrow")[:].column(0), table.rows.features[column]
    cells = cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
    values = compute.unique(cells)
    rows = np.arange(len(cells)) if table.selected is None else np.array(table.selected, int)
    places, texts = compute.index_in(cells, values).to_numpy()[rows], list(map(key_text, values.to_pylist()))
    if isinstance(feature, ClassLabel):
        texts = [feature.names[int(text)] if text.isdecimal() else "" for text in texts]
    return rows, places, texts


def _split_marked(text: str, config: SourceSettings) -> str | None:
    """None for a blank, and for an unusual name that no flag confirms."""
    wanted = {canonical_split(name) for name in (config.split, getattr(config, "eval_split", None)) if name}
    is_confirmed = text and (config.split_column or canonical_split(text) in wanted)
    return split_of_value(text) or (canonical_split(text) if is_confirmed else None)


def _require_one_split(split: str, table: Table, config: SourceSettings) -> None:
    """Alone, this table would be divided by its column. A second file must not join the parts."""
    header, schema = table.rows.column_names, table.rows.data.schema
    named = by_name(header, [config.split_column]) if config.split_column else []
    for column in () if config.split_column == _NO_COLUMN else named or by_name(header, SPLIT_COLUMNS):
        if not pa.types.is_nested(schema.field(column).type):
            _, places, texts = _marks(table, column)
            names = {_split_marked(texts[place], config) for place in np.unique(places).tolist()}
            if len(found := sorted(filter(None, names))) > 1:
                raise UserError(
                    f"The split {split!r} has rows of {listing(found[:10])}, by its column {column!r}. "
                    f"Give that table alone, with no --split. To read every row, give --split-column {_NO_COLUMN}."
                )


def _splits_of(table: Table, config: SourceSettings) -> dict[str, Table]:
    """Empty if it has no such column. There is always a `train`, so that no other split is trained on unasked."""
    if (column := _split_column(table, config)) is None:
        return {}
    if pa.types.is_nested(table.rows.data.schema.field(column).type):
        raise UserError(f"Column {column!r} holds no names of splits. Name another with --split-column, or give none.")
    rows, places, texts = _marks(table, column)
    names = [_split_marked(text, config) or "" for text in texts]
    for place in np.unique(places).tolist():
        if not names[place]:
            raise UserError(
                f"Column {column!r} seems to give each row's split, but has {texts[place][:40]!r} at "
                f"{table.place(int(rows[places == place][0]))}. Fill in train, val or test. For other names, confirm "
                "the column with --split-column, and give --split and --eval-split. To read every row, give "
                f"--split-column {_NO_COLUMN}."
            )
    splits, numbers = np.unique([*names, "train"], return_inverse=True)
    order = np.argsort(of_rows := numbers[places], kind="stable")
    parts = np.split(rows[order], np.bincount(of_rows, minlength=len(splits)).cumsum()[:-1])
    found = {
        split: part.tolist()
        for split, part in zip(splits.tolist(), parts, strict=True)
        if len(part) or split == "train"
    }
    tables = {split: replace(table, selected=own) for split, own in found.items()}
    others = sorted(found.keys() - {"train"})
    return tables | {"train": replace(tables["train"], if_empty=_no_training_rows(column, others))}


def _split_column(table: Table, config: SourceSettings) -> str | None:
    header = table.rows.column_names
    if config.split_column == _NO_COLUMN:
        return None
    if config.split_column and (by_name(header, [config.split_column]) or not getattr(config, "eval_data", None)):
        return named_column(header, config.split_column, "--split-column")
    if len(found := by_name(header, SPLIT_COLUMNS)) > 1:
        raise UserError(f"Any of {listing(found)} may give each row's split. Name one with --split-column.")
    return found[0] if found else None


def _no_training_rows(column: str, others: Iterable[str]) -> str:
    return (
        f"No row is marked train in column {column!r}, which has {listing(list(others)[:10])}. Name one with --split, "
        f"or read every row with --split-column {_NO_COLUMN}."
    )
