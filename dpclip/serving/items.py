"""The rows that a source gives an index, each with its origin, and how they update an earlier index."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import compress, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from dpclip.data.columns import is_text
from dpclip.data.keys import first_places, key_text
from dpclip.data.records import Records
from dpclip.data.stages import in_threads, stage
from dpclip.serving.index_file import ORIGIN
from dpclip.utils.errors import explaining

Item = tuple[int, str | None]  # a row, and a caption of it
# `digest` is the hash of what was embedded, `place` that of where the image lies, and `stamp` that of its file's state.
_ORIGIN = pa.struct([(name, pa.string()) for name in ("digest", "place", "stamp")])
_RETYPED = "Give it the earlier type, or embed into a new file."


def items_of(records: Records, side: str, kept: Mapping[str, pa.ChunkedArray], limit: int | None) -> list[Item]:
    """Return each caption, or each distinct image. Rows that share an image and differ in a kept cell all count."""
    items: Iterable[Item]
    if side == "text":
        items = ((row, caption) for row in range(len(records)) for caption in records.captions[row])
    else:
        cells = (map(repr, column.to_pylist()) for column in kept.values())
        rows = first_places(zip(records.image_keys, *cells, strict=True)).values()
        items = ((row, next(iter(records.captions[row]), None) if records.columns.caption else None) for row in rows)
    return list(islice(items, limit))


def rows_of(
    records: Records, side: str, items: Sequence[Item], kept: Mapping[str, pa.ChunkedArray], old: pa.Table
) -> pa.Table:
    """Return the items' columns, but for `id` and their vectors. A file that `old` has unchanged is not read again."""
    rows = [row for row, _ in items]
    if side == "image":
        stamped = zip(origins(old, "stamp"), origins(old, "digest"), strict=True)
        records.digests.by_stamp.update((bytes.fromhex(a), bytes.fromhex(b)) for a, b in stamped if a and b)

    def origin(item: Item) -> tuple[str | None, str, str | None]:
        _, image = records.image_keys[item[0]]
        state = records.digests.state(image) if isinstance(image, str) else None
        place = _hash(str(Path(state.file).absolute()) if state else repr((records.image_name(item[0]), image)))
        if side == "text":
            return _hash(item[1] or ""), place, None
        digest = records.digests.of(state) if isinstance(image, str) else image
        return digest.hex() if digest else None, place, state.stamp.hex() if state and state.is_settled else None

    columns = {
        "row": pa.array(map(records.source_row, rows), pa.int64()),
        "image": pa.array(map(records.image_name, rows), pa.string()),
        "caption": pa.array((caption for _, caption in items), pa.string()),
    }
    columns |= {name: cells.take(pa.array(rows, pa.int64())) for name, cells in kept.items()}
    found = stage(in_threads(origin, items), f"Hashing {side}s", len(items))
    return pa.table(columns | {ORIGIN: pa.array(found, _ORIGIN)})


def _hash(text: str) -> str:
    return xxh3_128_hexdigest(text.encode(errors="backslashreplace"))


def origins(rows: pa.Table, part: str) -> list[str | None]:
    """Return one part of each row's origin. The rows of a version 1 index have none."""
    if ORIGIN not in rows.column_names:
        return [None] * len(rows)
    return rows[ORIGIN].flatten()[_ORIGIN.get_field_index(part)].to_pylist()


def joined(old: pa.Table, new: pa.Table) -> pa.Table:
    """Return the rows of both. A column that is text in one of them is text in all rows."""
    for name in set(old.column_names) & set(new.column_names):
        with explaining(pa.ArrowException, f"The column {name!r} has another type than in the index", _RETYPED):
            if is_text(old[name].type) != is_text(new[name].type):
                old, new = (_as_text(table, name) for table in (old, new))
            pa.concat_tables([old.select([name]), new.select([name])], promote_options="permissive")
    return pa.concat_tables([new[:0], old, new], promote_options="permissive")


def _as_text(rows: pa.Table, name: str) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, rows[name].cast(pa.large_string()))


def are_replaced(old: pa.Table, new: pa.Table, id_column: str | None) -> NDArray[np.bool_]:
    """Return which `old` rows the `new` ones take the place of. In doubt a row stays, since its data may be gone.

    A row with an id goes by that. Any other goes by where its image lies, or by its name and content together.
    Names and row numbers alone recur in unrelated data, so they count only where most of the index is in this data.
    """
    (old_ids, old_sure, old_weak), (new_ids, new_sure, new_weak) = (_keys(rows, id_column) for rows in (old, new))
    has_id, by_id = np.array(list(map(bool, old_ids)), bool), _among(old_ids, filter(None, new_ids))
    found = np.where(has_id, by_id, np.any([_among(a, b) for a, b in zip(old_sure, new_sure, strict=True)], axis=0))
    is_new = ~np.any([_among(b, a) for a, b in zip(old_sure, new_sure, strict=True)], axis=0)
    has_origin = np.array([place is not None for place in old_sure[0]], bool)
    may_be_weak = ~has_id & (~has_origin | (2 * found.sum() > len(old)))
    return found | (may_be_weak & _among(old_weak, compress(new_weak, is_new)))


def _keys(rows: pa.Table, id_column: str | None) -> tuple[list[str], list[list[Any]], list[Hashable]]:
    def cells(name: str | None) -> Iterable[str]:
        return map(key_text, rows[name].to_pylist()) if name in rows.column_names else repeat("", len(rows))

    names = list(cells("image"))
    contents = [(name, own) if name and own else None for name, own in zip(names, origins(rows, "digest"), strict=True)]
    weak = [name or place for name, place in zip(names, zip(cells("row"), cells("caption"), strict=True), strict=True)]
    return list(cells(id_column)), [origins(rows, "place"), contents], list(weak)


def _among(keys: Sequence[Hashable], others: Iterable[Hashable]) -> NDArray[np.bool_]:
    return np.fromiter(map((set(others) - {None}).__contains__, keys), bool, len(keys))
