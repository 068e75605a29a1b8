"""The user's own columns, which `--keep` carries into an index."""

import logging
from collections.abc import Mapping, Sequence
from typing import TypeAlias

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
from dpclip.utils.errors import UserError, explaining

logger = logging.getLogger(__name__)
Cells: TypeAlias = pa.ChunkedArray


def columns_named(header: Sequence[str], given: Sequence[str]) -> list[str]:
    """Return the columns that a flag names, in the header's spelling. Commas may part them too."""
    parts = (part for text in given for part in ([text] if text in header else map(str.strip, text.split(","))))
    return [named_column(header, part, "--keep") for part in parts]


def kept_names(records: Records, given: Sequence[str], stored: Mapping[str, str], prune: bool) -> dict[str, str]:
    """Return each kept column's name in the data, by its name in the index. `stored` has those of an earlier index."""
    header, names = records.columns.header, {}
    for name, column in stored.items():
        if column in header or by_name(header, [column]):
            names[name] = named_column(header, column, "--keep")
        elif prune:
            logger.warning("--prune removes the column %r, which this data lacks.", name)
        else:
            raise UserError(
                f"The index keeps the column {column!r}, which this data lacks. Add it. If this is the whole data, "
                "--prune removes it."
            )
    for name in (column for column in columns_named(header, given) if column not in names.values()):
        if name == records.columns.image and not is_text(type_of(records.table, name)):
            raise UserError(f"{name!r} holds the images themselves. Drop it from --keep: `row` leads back to it.")
        if name in (EMBEDDING, ORIGIN, SCORE):
            logger.info("The column %r is kept as 'kept_%s', since dpclip has one of that name.", name, name)
            names[f"kept_{name}"] = name
        elif {"image": records.columns.image, "caption": records.columns.caption}.get(name) != name:
            names[name] = name
    records.table.require_undisputed(*names.values())
    return names


def kept_cells(records: Records, names: Mapping[str, str], types: Mapping[str, pa.DataType]) -> dict[str, Cells]:
    """Return the kept columns, with a cell for each row. Text stays text, unless `types` has another type for it."""
    table, columns = records.table, {}
    for name, column in names.items():
        cells = pa.chunked_array([table.cells(column)]) if table.pack_of(column) else table.column(column)
        cells = cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
        cells = taken(cells, np.asarray(records.table_rows))
        if isinstance(getattr(feature := table.rows.features[column], "feature", feature), ClassLabel):
            cells = pa.chunked_array([records.cells_by_name(column)])  # the numbers shift as classes join
        columns[name] = cells if name not in types or not is_text(cells.type) else parsed(cells, types[name], column)
    return columns


def parsed(cells: Cells, kind: pa.DataType, column: str) -> Cells:
    """Return texts as values of another type, with none for a blank."""
    remedy = "Mend that cell, or leave it blank. For text, embed into a new file with --keep."
    with explaining(pa.ArrowException, f"The column {column!r} is to be stored as {kind}", remedy):
        texts = compute.utf8_trim_whitespace(cells)
        values = compute.if_else(compute.equal(texts, ""), None, texts).cast(kind)
        if pa.types.is_integer(kind):  # such as an id, in which 007 is not 7
            changed = texts.filter(compute.not_equal(values.cast(texts.type), texts))
            if len(changed):
                raise pa.ArrowInvalid(f"{changed[0].as_py()!r} would change")
        return values
