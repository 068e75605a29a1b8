"""Which rows of an index the rows of new data take the place of. In doubt a row stays, since its data may be gone."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpclip.data.keys import key_text
from dpclip.data.names import PLACEHOLDERS
from dpclip.serving.items import origins

Flags = NDArray[np.bool_]


class _Keys:
    """The ways to know each of some rows again. None is no key."""

    def __init__(self, rows: pa.Table, id_column: str | None) -> None:
        def cells(name: str | None) -> list[str]:
            return list(map(key_text, rows[name].to_pylist())) if name in rows.column_names else [""] * len(rows)

        names, digests = cells("image"), origins(rows, "digest")
        self.ids = [own if own and own.casefold() not in PLACEHOLDERS else None for own in cells(id_column)]
        self.places = origins(rows, "place")
        self.contents = [(name, own) if name and own else None for name, own in zip(names, digests, strict=True)]
        self.spots = list(zip(names, cells("row"), cells("caption"), strict=True))
        self.names: list[Hashable] = [name or spot for name, spot in zip(names, self.spots, strict=True)]

    def shares_an_image_with(self, other: "_Keys") -> Flags:
        return _among(self.places, other.places) | _among(self.contents, other.contents)

    def with_ids(self, keys: Sequence[Hashable]) -> list[Hashable]:
        return [(own, key) if own and key else None for own, key in zip(self.ids, keys, strict=True)]


def are_replaced(
    old_rows: pa.Table, new_rows: pa.Table, id_column: str | None, is_named: bool, are_alike: Callable[[int, int], bool]
) -> Flags:
    """Return whether each old row is replaced.

    Args:
        old_rows: The index.
        new_rows: The data.
        id_column: A row with an id is replaced only by one with that id.
        is_named: Whether the user named that column. If not, an id with several rows still goes image by image.
        are_alike: Tells whether an old and a new row have one embedding.
    """
    old, new = _Keys(old_rows, id_column), _Keys(new_rows, id_column)
    is_same = old.shares_an_image_with(new)
    sources = origins(old_rows, "source")
    if None in sources:  # version 1 has no origins
        places = {(name, spot[2]): at for at, (name, spot) in enumerate(zip(new.names, new.spots, strict=True))}
        for at in (at for at, source in enumerate(sources) if source is None):
            other = places.get((old.names[at], old.spots[at][2]))
            is_same[at] = other is not None and are_alike(at, other)

    # Names and row numbers recur in unrelated data. They count where most of a row's source is in the new data.
    sizes, found = Counter(sources), Counter(compress(sources, is_same))
    is_revised = np.array([2 * found[source] > sizes[source] for source in sources], bool)
    is_new = ~new.shares_an_image_with(old)
    is_same |= is_revised & _among(old.names, compress(new.names, is_new))

    repeated = set() if is_named else {own for ids in (old.ids, new.ids) for own, n in Counter(ids).items() if n > 1}
    by_id = _among(old.ids, new.ids) & ~_among(old.ids, repeated)
    by_id |= _among(old.with_ids(old.places), new.with_ids(new.places))
    by_id |= is_same & _among(old.with_ids(old.names), new.with_ids(new.names))
    return np.where(_among(old.ids, old.ids), by_id, is_same)


def _among(keys: Sequence[Hashable], others: Iterable[Hashable]) -> Flags:
    return np.fromiter(map((set(others) - {None}).__contains__, keys), bool, len(keys))
