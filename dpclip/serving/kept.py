"""The user's own columns, which `--keep` carries into an index."""

import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
from datasets import ClassLabel
from pyarrow import compute

from dpclip.data.columns import is_text, named_column, type_of
from dpclip.data.names import by_name
from dpclip.data.records import Records
from dpclip.data.table import taken
from dpclip.serving.index import SCORE
from dpclip.serving.index_file import EMBEDDING, ORIGIN
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)
_NUMBER = r"^-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?$"


def kept_names(records: Records, given: Sequence[str], stored: Mapping[str, str]) -> dict[str, str]:
    """Return each kept column's name in the data, by its name in the index. `stored` has those of an earlier index."""
    header, names = records.columns.header, {}
    for name, column in stored.items():
        if not (column in header or by_name(header, [column])):
            raise UserError(
                f"The index keeps the column {column!r}, which this data lacks. Add it, or name the columns that "
                "stay with --prune --keep."
            )
        names[name] = named_column(header, column, "--keep")
    for text in given:
        for part in [text] if text in header else text.split(","):
            name = column = named_column(header, part.strip() if part not in header else part, "--keep")
            if name in (EMBEDDING, ORIGIN, SCORE):
                name = f"kept_{name}"
                logger.info("The column %r is kept as %r, since dpclip has one of that name.", column, name)
            if column == records.columns.image and not is_text(type_of(records.table, column)):
                raise UserError(f"{column!r} holds the images themselves. Drop it from --keep: `row` leads back to it.")
            is_there = {"image": records.columns.image, "caption": records.columns.caption}.get(name) == column
            if not is_there and column not in names.values():
                names[name] = column
    records.table.require_undisputed(*names.values())
    return names


def kept_cells(records: Records, names: Mapping[str, str], as_text: Collection[str]) -> dict[str, pa.ChunkedArray]:
    """Return the kept columns, with a cell for each row. Those in `as_text` are never read as numbers."""
    table, columns = records.table, {}
    for name, column in names.items():
        cells = table.column(column)
        if table.pack_of(column):
            cells = pa.chunked_array([table.cells(column)], cells.type)
        elif isinstance(getattr(feature := table.rows.features[column], "feature", feature), ClassLabel):
            columns[name] = pa.chunked_array([records.cells_by_name(column)])  # the numbers shift as classes join
            continue
        elif pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        cells = taken(cells, np.asarray(records.table_rows))
        columns[name] = _as_numbers(cells) if column in table.untyped and name not in as_text else cells
    return columns


def _as_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A CSV has no types, and a price should compare as a number. But `007` and over 15 digits are ids."""
    if not is_text(cells.type):
        return cells
    filled = compute.if_else(compute.equal(cells, ""), None, cells)
    if not compute.all(compute.match_substring_regex(filled, _NUMBER)).as_py():
        return cells
    return filled.cast(pa.float64() if compute.any(compute.match_substring(filled, ".")).as_py() else pa.int64())
