"""The rows that a source gives an index, each with its origin."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from dpclip.data.columns import is_text
from dpclip.data.keys import first_places
from dpclip.data.records import Records
from dpclip.data.stages import in_threads, stage
from dpclip.serving.index_file import ORIGIN
from dpclip.utils.errors import explaining

Item = tuple[int, str | None]  # a row, and a caption of it
# The hashes of what was embedded, of where its image lies, of that file's state, and of all the data that came with it.
_ORIGIN = pa.struct([(name, pa.string()) for name in ("digest", "place", "stamp", "source")])
_RETYPED = "Give it the earlier type, or embed into a new file."


def items_of(records: Records, side: str, kept: Mapping[str, pa.ChunkedArray], limit: int | None) -> list[Item]:
    """Return each caption, or each distinct image. Rows that share an image and differ in a kept cell all count."""
    items: Iterable[Item]
    if side == "text":
        items = ((row, caption) for row in range(len(records)) for caption in records.captions[row])
    else:
        cells = (map(repr, _listed(name, column)) for name, column in kept.items())
        rows = first_places(zip(records.image_keys, *cells, strict=True)).values()
        items = ((row, next(iter(records.captions[row]), None) if records.columns.caption else None) for row in rows)
    return list(islice(items, limit))


def _listed(name: str, cells: pa.ChunkedArray) -> list[Any]:
    with explaining((ValueError, OverflowError), f"Cannot read the column {name!r}", "Mend it, or do not keep it."):
        return cells.to_pylist()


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
    found = list(stage(in_threads(origin, items), f"Hashing {side}s", len(items)))
    source = _hash("".join(place for _, place, _ in found))
    return pa.table(columns | {ORIGIN: pa.array(((*own, source) for own in found), _ORIGIN)})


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
