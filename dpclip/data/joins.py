"""--join and --on: columns from a second table.

A row gets only the rows that have its key. Those that are linked so must be one unit, which `row_checks` enforces.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from dpclip.data.columns import named_column
from dpclip.data.image_rows import TEXT_LISTS, one_row_an_item
from dpclip.data.keys import key_text, keys_in_cell
from dpclip.data.names import by_name
from dpclip.data.paths import with_paths
from dpclip.data.table import Table, taken
from dpclip.utils.errors import UserError, listing

_MOST_GROWTH = 100


def join(table: Table, other: Table, name: str, ours: str, theirs: str, *, is_public: bool = False) -> Table:
    """Return each row of `table` once for each row of `other` that has its key, with the columns of both.

    Args:
        table: The data. Each of its keys must have a match.
        other: The joined table, whose other rows are not read.
        name: What the user calls `other`.
        ours, theirs: The key's column or path in each. A cell may list several keys.
        is_public: Whether `other` belongs to no unit, so that several may share its rows.
    """
    (table, ours, left), (other, theirs, right) = map(_one_row_a_key, (table, other), (ours, theirs))
    # Quotes cannot tell a cell of several lines from rows between two stray quotes, but a row's key has a match.
    for side, keys in ((table, right), (other, left)):
        known = set(keys) if side.inner_lines else ()
        for fault in (fault for key, fault in side.inner_lines if key in known):
            raise UserError(fault)
    numbers, distinct = pd.factorize(np.concatenate([left, right]))
    our_numbers, their_numbers = np.split(numbers, [len(left)])
    counts = np.bincount(their_numbers[right != ""], minlength=len(distinct))[our_numbers]
    if not counts.all():
        unmatched = [key[:60] for key in dict.fromkeys(left[counts == 0])]
        raise UserError(
            f"{len(unmatched)} keys in {ours!r} have no match in {name!r}, such as {listing(unmatched[:5])}, the first "
            f"at {table.place(int(counts.argmin()))}. Its own start with {listing(key[:60] for key in right[:3])}. "
            "Spell them alike, add or remove those rows, or check --on and any --delimiter."
        )
    if counts.sum() > _MOST_GROWTH * len(numbers):
        raise UserError(
            f"The key {left[counts.argmax()][:60]!r} has {counts.max()} rows in {name!r}, so the join would be over "
            f"{_MOST_GROWTH} times as long as its tables. Check that --on names what links one row to another."
        )
    first, second = (pd.DataFrame({"key": own}).reset_index() for own in (our_numbers, their_numbers))
    pairs = first.merge(second, "left", "key")
    rows, their_rows = pairs.index_x.to_numpy(), pairs.index_y.to_numpy()
    joined = _with_their_columns(table.take(rows), other, their_rows, theirs)
    shared = [
        ("the key {!r} of --on", left[rows]),
        *((f"{what} of --on", own[their_rows]) for what, own in other.shared),
    ]
    shared = [*([] if is_public else shared), ("one row, whose key has several people", rows), *joined.shared]
    return replace(joined, shared=shared, image_roots=(*table.image_roots, *other.image_roots), inner_lines=())


def _one_row_a_key(table: Table, given: str) -> tuple[Table, str, np.ndarray]:
    """The table with a row for each key that a cell lists, the key's column, and each row's key."""
    table = with_paths(table, {given: given})
    cells = table.cells(column := named_column(table.rows.column_names, given, "--on"))
    keys = list(map(key_text, cells))
    if any(key[:1] == "[" for key in keys):
        lists = [keys_in_cell(cell) if key[:1] == "[" else [cell] for key, cell in zip(keys, cells, strict=True)]
        table = one_row_an_item(table, column, pa.array(lists, TEXT_LISTS), "the keys in one cell")
        keys = list(map(key_text, table.cells(column)))
    return table, column, np.array(keys, object)


def _with_their_columns(table: Table, other: Table, rows: np.ndarray, key: str) -> Table:
    """A column of both tables is also kept as `name (data)` and `name (joined)`, and has no role if they differ."""
    header = table.rows.column_names
    pack = table.pack if table.pack and table.pack.columns else other.pack
    columns, features, disputed = {}, {}, dict(table.disputed)
    for name in (name for name in other.rows.column_names if name != key or not by_name(header, [key])):
        cells = other.column(name)
        if other.pack_of(name) and (pack is table.pack or by_name(header, [name])):
            cells = pa.array(other.cells(name), cells.type)  # a table has one pack
        new = name
        if twins := by_name(header, [name]):
            if (twin := twins[0]) in table.partial_columns:  # so one record could take the place of their column
                raise UserError(f"Only some rows have {twin!r}, which the joined table has too. Rename one.")
            new = f"{twin} (joined)"
            ours, theirs = table.cells(twin), list(map(key_text, cells.to_pylist()))
            row = next((at for at, row in enumerate(rows.tolist()) if key_text(ours[at]) != theirs[row]), None)
            if row is not None:
                disputed[twin] = (
                    f"Both tables have {twin!r}, with {key_text(ours[row])[:60]!r} at {table.place(row)} and "
                    f"{theirs[rows[row]][:60]!r} at {other.place(rows[row])}. Mend one, or name '{twin} (data)' or "
                    f"{new!r}."
                )
            if not table.pack_of(twin):
                columns[f"{twin} (data)"] = table.column(twin)
                features[f"{twin} (data)"] = table.rows.features[twin]
        columns[new], features[new] = taken(cells, rows), other.rows.features[name]
    return replace(
        table.with_columns(columns, features),
        pack=pack,
        disputed=disputed,
        is_from_records=table.is_from_records or other.is_from_records,
        outer_fields=table.outer_fields | other.outer_fields,
        listed=table.listed | other.listed,
        partial_columns=table.partial_columns | other.partial_columns.intersection(columns),
        respelt=table.respelt | other.respelt,
    )
