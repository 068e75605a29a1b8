"""The captions in a cell: a text, a list, a list that was printed as text, or the answers of a conversation."""

import ast
import json
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate, chain, compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from dpclip.config import Lines
from dpclip.data.readers.text import storable
from dpclip.utils.errors import UserError

TEXT_FIELDS = ("value", "content", "raw", "caption", "text")  # of an object in a list of captions or turns
_ANSWERING = (None, "gpt", "assistant", "model")
_ROWS_A_BATCH = 4096
_IMAGE_TOKEN = "<image>"
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})\s*+,?\s*+)*+\]", re.DOTALL)  # numpy prints no commas


def text_of(item: Any) -> str | None:
    """Of one item of a list. In a conversation, only an answer describes the image."""
    if not isinstance(item, dict):
        return item if isinstance(item, str) else None
    if (item.get("from") or item.get("role")) not in _ANSWERING:
        return None
    for name in TEXT_FIELDS:  # quicker than a generator, and every turn comes here
        if (text := item.get(name)) is not None:
            text = " ".join(filter(None, map(text_of, text))) if isinstance(text, list) else text
            return text.replace(_IMAGE_TOKEN, "") if isinstance(text, str) else None
    return None


def _listed(text: str) -> list[str]:
    """JSON and Python both print lists so. Other text in brackets is a caption."""
    if text[:1] != "[" or not _PRINTED_LIST.fullmatch(text):
        return [text]
    return [storable(_unquoted(quoted)).strip() for quoted in _QUOTED.findall(text)]


def _unquoted(quoted: str) -> str:
    if "\\" in quoted:
        with suppress(ValueError):
            return json.loads(quoted, strict=False)
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(quoted)
    return quoted[1:-1]


class _Column:
    def __init__(self, name: str, column: pa.ChunkedArray) -> None:
        try:
            column.validate(full=True)  # now, and not in the middle of a run
        except pa.ArrowInvalid as error:
            raise not_utf8(name) from error
        self._chunks, self._one_a_line = column.chunks, name == "txt"  # as CLIP_benchmark's shards join them
        self._starts = list(accumulate(map(len, self._chunks), initial=0))  # Arrow's own look-up passes every chunk

    def plain_rows(self) -> NDArray[np.bool_]:
        """Rows whose cell, once stripped, is surely one caption: a text that starts with a letter or a digit."""
        if self._one_a_line or not (self._chunks and self._chunks[0].type in (pa.string(), pa.large_string())):
            return np.zeros(self._starts[-1], bool)
        return compute.match_substring_regex(pa.chunked_array(self._chunks), r"^[\pL\pN]").fill_null(False).to_numpy()

    def take(self, rows: NDArray[np.int64]) -> list[Any]:
        """Arrow's own `take` would first join all the chunks."""
        chunks, cells = np.searchsorted(self._starts, rows, "right") - 1, np.empty(len(rows), object)
        for chunk in np.unique(chunks).tolist():
            own = chunks == chunk
            cells[own] = self._chunks[chunk].take(rows[own] - self._starts[chunk]).to_numpy(zero_copy_only=False)
        return cells.tolist()

    def cell(self, row: int) -> Any:
        chunk = bisect_right(self._starts, row) - 1
        return self._chunks[chunk][row - self._starts[chunk]].as_py()

    def cells(self) -> Iterator[Any]:
        for chunk in self._chunks:
            for start in range(0, len(chunk), _ROWS_A_BATCH):
                yield from chunk.slice(start, _ROWS_A_BATCH).to_pylist()

    def texts(self, cell: Any) -> list[str]:
        if isinstance(cell, str) and not self._one_a_line:  # the usual case, which start-up meets for every row
            return list(filter(None, _listed(cell.strip())))
        texts = [text for item in ([cell] if isinstance(cell, str) else cell or ()) if (text := text_of(item))]
        if self._one_a_line:
            texts = [line for text in texts for line in text.splitlines()]
        return [caption for text in texts for caption in _listed(text.strip()) if caption]


class Captions(Sequence[Lines]):
    """Each row's, less the blank ones. They stay in the table until asked for: as strings they would double it."""

    def __init__(self, table: pa.Table, rows: Sequence[int]) -> None:
        self._rows, self._columns = rows, [_Column(name, table.column(name)) for name in table.column_names]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[place] for place in range(len(self))[row]]
        return tuple([text for column in self._columns for text in column.texts(column.cell(self._rows[row]))])

    def __iter__(self) -> Iterator[Lines]:
        """Quicker than asking for each row. The rows are in rising order."""
        wanted = bytearray(self._rows[-1] + 1 if self._rows else 0)
        for row in self._rows:
            wanted[row] = True
        texts = (map(column.texts, compress(column.cells(), wanted)) for column in self._columns)
        return map(tuple, map(chain, *texts))

    def counts(self) -> NDArray[np.int64]:
        counts = np.ones(len(self), np.int64)
        for row in np.flatnonzero(~self._is_plain).tolist():
            counts[row] = len(self[row])
        return counts

    def picked(self, rows: Sequence[int], places: Sequence[int]) -> list[str]:
        """For each of `rows`, its caption at that place."""
        is_plain, table_rows = self._is_plain[rows].tolist(), self._rows
        cells = iter(self._columns[0].take(np.array([table_rows[row] for row in compress(rows, is_plain)], np.int64)))
        chosen = zip(rows, places, is_plain, strict=True)
        return [next(cells).strip() if plain else self[row][place] for row, place, plain in chosen]

    @cached_property
    def _is_plain(self) -> NDArray[np.bool_]:
        return self._columns[0].plain_rows()[self._rows] if len(self._columns) == 1 else np.zeros(len(self), bool)


def not_utf8(column: str) -> UserError:
    return UserError(f"Column {column!r} holds text that is not UTF-8. Export it again.")


MOST_CHARACTERS = 100_000
_SENTENCE_END = re.compile(r"(?<=[.!?;]\s)|(?<=[\n。！？；])")
_WORD = re.compile(r"\S+\s*|\s+")
_LONGEST_WORD = 1000  # characters; a longer one is halved unseen, which spares the tokenizer
_WORDS_KEPT = 1 << 18


class Windows:
    """Tokens are counted word by word, since a data set has few distinct words and a tokenizer is slow."""

    def __init__(self, count_tokens: Callable[[str], int], room: int) -> None:
        self._tokens_of_word, self._room = lru_cache(_WORDS_KEPT)(count_tokens), room

    def __call__(self, text: str) -> Lines:
        """As many whole sentences to a window as fit. Only a longer sentence is split, between its words."""
        if len(text.encode()) < self._room or self._tokens(text := text[:MOST_CHARACTERS]) <= self._room:
            return (text,)
        windows, used = [""], 0
        for piece, tokens in self._pieces(_SENTENCE_END.split(text)):
            if used + tokens > self._room:
                windows.append("")
                used = 0
            windows[-1], used = windows[-1] + piece, used + tokens
        return tuple(" ".join(words) for window in windows if (words := window.split()))  # a line break can be a token

    def _pieces(self, parts: list[str]) -> Iterator[tuple[str, int]]:
        for part in parts:
            if (tokens := self._tokens(part)) <= self._room or len(part.strip()) == 1:
                yield part, tokens
            elif len(words := _WORD.findall(part)) > 1:
                yield from self._pieces(words)
            else:
                yield from self._pieces([part[: len(part) // 2], part[len(part) // 2 :]])

    def _tokens(self, text: str) -> int:
        return sum(
            self._tokens_of_word(word) if len(word) <= _LONGEST_WORD else self._room + 1 for word in text.split()
        )


def whole(text: str) -> Lines:
    """For --long-text cut, which leaves it to the tokenizer."""
    return (text,)
