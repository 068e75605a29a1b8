"""The captions in a table's cells, and the windows into which a long caption is split."""

import ast
import json
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpclip.config import Lines
from dpclip.data.readers.text import storable
from dpclip.utils.errors import UserError

TEXT_FIELDS = ("value", "content", "raw", "caption", "text")  # of an object in a list of captions or turns
_ANSWERING_ROLES = (None, "gpt", "assistant", "model")
_ROWS_A_BATCH = 4096
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})\s*+,?\s*+)*+\]", re.DOTALL)  # numpy prints no commas

MOST_CHARACTERS = 100_000
_SENTENCE_END = re.compile(r"(?<=[.!?;]\s)|(?<=[\n。！？；])")
_WORD = re.compile(r"\S+\s*|\s+")
_LONGEST_WORD = 1000  # characters; a longer one is halved without asking the tokenizer
_WORDS_CACHED = 1 << 18


def text_of(item: Any) -> str | None:
    """Return the text of one item of a list of captions, if it has any. In a conversation, only answers have."""
    if not isinstance(item, dict):
        return item if isinstance(item, str) else None
    if (item.get("from") or item.get("role")) not in _ANSWERING_ROLES:
        return None
    for name in TEXT_FIELDS:
        if (text := item.get(name)) is not None:
            text = " ".join(filter(None, map(text_of, text))) if isinstance(text, list) else text
            return text.replace("<image>", "") if isinstance(text, str) else None
    return None


def _captions_in(cell: Any, column: str) -> Lines:
    if isinstance(cell, str) and column != "txt":
        return _captions_in_text(cell)
    items = [cell] if isinstance(cell, str) else cell or ()
    texts: Iterable[str] = filter(None, map(text_of, items))
    if column == "txt":  # one caption a line, as in CLIP_benchmark's shards
        texts = [line for text in texts for line in text.splitlines()]
    captions: list[str] = []
    for text in texts:
        captions += _captions_in_text(text)
    return tuple(captions)


def _captions_in_text(text: str) -> Lines:
    """A list of texts as JSON or Python prints it is those captions. Any other text is one."""
    text = text.strip()
    if text[:1] != "[" or not _PRINTED_LIST.fullmatch(text):
        return (text,) if text else ()
    return tuple(filter(None, (storable(_unquoted(quoted)).strip() for quoted in _QUOTED.findall(text))))


def _unquoted(quoted: str) -> str:
    if "\\" in quoted:
        with suppress(ValueError):
            return json.loads(quoted, strict=False)
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(quoted)
    return quoted[1:-1]


class Captions(Sequence[Lines]):
    """The captions in all columns of `table`, for each of `rows`. They stay in Arrow, since strings are far larger."""

    def __init__(self, table: pa.Table, rows: Sequence[int]) -> None:
        for name in table.column_names:
            try:
                table[name].validate(full=True)  # now, and not in the middle of a run
            except pa.ArrowInvalid as error:
                raise not_utf8(name) from error
        if any("string_view" in str(kind) for kind in table.schema.types):  # Arrow cannot `take` from this type
            table = pa.table(table.to_pydict())
        self._rows, self._names = np.asarray(rows, np.int64), table.column_names
        # Arrow's own look-up walks through all of a table's batches, and its `take` joins them.
        self._batches = [batch.columns for batch in table.to_batches()]
        self._starts = list(accumulate((len(columns[0]) for columns in self._batches), initial=0))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        table_row = self._rows.item(row)
        batch = bisect_right(self._starts, table_row) - 1
        captions: Lines = ()
        for name, column in zip(self._names, self._batches[batch], strict=True):
            captions += _captions_in(column[table_row - self._starts[batch]].as_py(), name)
        return captions

    def __iter__(self) -> Iterator[Lines]:
        for start in range(0, len(self), _ROWS_A_BATCH):
            yield from self.take(slice(start, start + _ROWS_A_BATCH))

    def take(self, rows: list[int] | slice) -> list[Lines]:
        """Return the captions of each of `rows`, much faster than one by one."""
        table_rows = self._rows[rows]
        batches = np.searchsorted(self._starts, table_rows, "right") - 1
        captions: list[Lines] = [()] * len(table_rows)
        for batch in np.unique(batches).tolist():
            places = np.flatnonzero(batches == batch)
            for name, column in zip(self._names, self._batches[batch], strict=True):
                cells = column.take(table_rows[places] - self._starts[batch]).to_pylist()
                for place, cell in zip(places.tolist(), cells, strict=True):
                    captions[place] += _captions_in(cell, name)
        return captions

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.fromiter(map(len, self), np.int64)


def count_texts(texts: Sequence[Lines]) -> NDArray[np.int64]:
    """Return the number of texts in each row."""
    return texts.counts if isinstance(texts, Captions) else np.fromiter(map(len, texts), np.int64)


def not_utf8(column: str) -> UserError:
    """Return the error for a column whose text cannot be decoded."""
    return UserError(f"Column {column!r} holds text that is not UTF-8. Export it again.")


class Windows:
    """Split a text into windows of at most `room` tokens. They follow from that text and the tokenizer alone.

    A window has as many whole sentences as fit. Only a sentence that is too long by itself is split between words.
    """

    def __init__(self, count_tokens: Callable[[str], int], room: int) -> None:
        self._tokens_of_word = lru_cache(_WORDS_CACHED)(count_tokens)  # a tokenizer is slow, and words repeat
        self._room = room

    def __call__(self, text: str) -> Lines:
        if len(text.encode()) < self._room:
            return (text,)
        text = text[:MOST_CHARACTERS]
        if self._tokens(text) <= self._room:
            return (text,)
        windows, used = [""], 0
        for piece, tokens in self._pieces(_SENTENCE_END.split(text)):
            if used + tokens > self._room:
                windows.append("")
                used = 0
            windows[-1] += piece
            used += tokens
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
        words = text.split()
        return sum(self._tokens_of_word(word) if len(word) <= _LONGEST_WORD else self._room + 1 for word in words)


def whole(text: str) -> Lines:
    """Return the text as its only window. This is `--long-text cut`, where the tokenizer cuts it."""
    return (text,)
