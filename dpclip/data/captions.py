"""Each row's captions. They stay in the table until asked for: as Python strings they would double its memory."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import pyarrow as pa

from dpclip.config import Lines
from dpclip.errors import UserError


class Captions(Sequence[Lines]):
    def __init__(self, name: str, column: pa.ChunkedArray, rows: Sequence[int]) -> None:
        try:
            column.validate(full=True)  # now, and not in the middle of a run
        except pa.ArrowInvalid as error:
            raise not_utf8(name) from error
        self._rows, self._chunks = rows, column.chunks
        self._starts = list(accumulate(map(len, self._chunks), initial=0))  # Arrow's own look-up passes every chunk
        self._one_a_line = name == "txt"  # as CLIP_benchmark's shards join them

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        """Less the blank ones."""
        if isinstance(row, slice):
            return [self[place] for place in range(len(self))[row]]
        place = self._rows[row]
        chunk = bisect_right(self._starts, place) - 1
        cell = self._chunks[chunk][place - self._starts[chunk]].as_py()
        texts = [cell] if isinstance(cell, str) else cell or ()
        if self._one_a_line:
            texts = [line for text in texts if text for line in text.splitlines()]
        return tuple([stripped for text in texts if text and (stripped := text.strip())])


def not_utf8(column: str) -> UserError:
    return UserError(f"Column {column!r} holds text that is not UTF-8. Export it again.")
