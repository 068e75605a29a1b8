"""The captions in a table's cells, and the windows into which a long caption is split."""

import html
import re
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from html import entities
from itertools import filterfalse
from typing import Any

import nh3
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from dpclip.config import Lines
from dpclip.data.cells import PRINTED_LIST, as_cell, items_of, parsed
from dpclip.data.readers.text import not_utf8, storable
from dpclip.data.stages import stage

TEXT_FIELDS = ("value", "content", "raw", "caption", "text")  # of an object in a list of captions or turns
_ANSWERING_ROLES = (None, "gpt", "assistant", "model")
_ROWS_A_BATCH = 4096
_LISTS = pa.large_list(pa.large_string())
_BLOCKS = "p|div|br|hr|li|ul|ol|dl|dt|dd|h[1-6]|table|tbody|thead|tr|td|th|blockquote|pre|section|figure|body|html"
_INLINE = "a|b|i|u|em|strong|span|font|img|meta|link|style|script|iframe|sub|sup"
_START_OF_BLOCK = re.compile(rf"(?=</?(?:{_BLOCKS})\b)|(?-i:\\n)", re.IGNORECASE)  # WooCommerce spells out line breaks
# A closing tag, a known tag whose attributes have values, or a comment. `<image>` and `a<b` are text.
_TAG = re.compile(rf"<(?:/[a-z][\w:-]*>|(?:{_BLOCKS}|{_INLINE})(?:\s+[\w-]+=[^<>]{{0,2000}}+|\s*/?)>|!--)", re.I)
_HAS_TEXT = re.compile(r"""["']|^\[null(?:, null)*\]$""")
_OBJECT = re.compile(r"""[\[\s]*+\{\s*+(?:\}|u?["'][^"']*+["']\s*+:)|a:[0-9]+:\{""")
_ENTITY = re.compile(r"&(#[0-9]{2,6};|#[xX][0-9a-fA-F]+;|[A-Za-z0-9]{2,8};)")

MOST_CHARACTERS = 100_000
_SENTENCE_END = re.compile(r"(?<=[.!?;]\s)|(?<=[\n。！？；])")
_WORD = re.compile(r"\S+\s*|\s+")
_LONGEST_WORD = 1000  # characters; a longer one is halved without asking the tokenizer
_WORDS_CACHED = 1 << 18


def _texts_in(cell: Any, opened: Container[type]) -> list[str]:
    """Return a cell's texts: those of a list, and an object's own. Any other object stays as it is, to be refused."""
    value, texts = parsed(cell), list[str]()
    is_open = not isinstance(cell, str) or (type(value) in opened and _HAS_TEXT.search(cell))  # [0.5] is a caption
    if not (is_open or (value is not cell and PRINTED_LIST.fullmatch(cell.strip()))):
        return [cell]
    for item in items_of(value):
        if type(item) is str and item.lstrip()[:1] != "[":  # the usual case, at a fraction of the cost
            texts.append(item)
        elif not isinstance(item, dict):
            texts += () if item is None else _texts_in(as_cell(item), ())
        elif item.keys().isdisjoint(TEXT_FIELDS):
            texts.append(str(as_cell(item)))
        elif (item.get("from") or item.get("role")) in _ANSWERING_ROLES:  # in a conversation, only answers count
            name = next((name for name in TEXT_FIELDS if item.get(name) is not None), "text")
            own = [text.replace("<image>", "") for text in _texts_in([item.get(name)], ())]
            is_in_parts = name == "content" and isinstance(item[name], list)  # of which some are images
            texts += [" ".join(filterfalse(is_object, own))] if is_in_parts else own
    return texts


def is_object(text: str) -> bool:
    """Return whether a text starts as a serialised object does, in JSON, Python or PHP, even if it is cut short."""
    return bool(_OBJECT.match(text))


def has_tags(text: str) -> bool:
    """Return whether a caption holds HTML, XML or RTF."""
    return ("<" in text and bool(_TAG.search(text))) or text.startswith("{\\rtf")


def has_entities(text: str) -> bool:
    """Return whether a caption spells a character as HTML does, such as `&amp;`."""
    return "&" in text and any(name[0] == "#" or name in entities.html5 for name in _ENTITY.findall(text))


def _without_html(text: str) -> str:
    """A table may hold its HTML escaped, so that the first pass only brings the tags out."""
    for _ in range(2):
        if has_tags(text) or has_entities(text):
            text = " ".join(html.unescape(nh3.clean(_START_OF_BLOCK.sub(" ", text), tags=set())).split())
    return text


class Captions(Sequence[Lines]):
    """The captions in all columns of `table`, for each of `rows`: parsed once, and kept in Arrow, which is compact.

    Unless they are taken `as_written`, a no-break space is a space, and a cell such as `{"text": ...}` gives its text.
    A list of objects also does if the table `is_from_records`, where it was no text.
    """

    def __init__(
        self,
        table: pa.Table,
        rows: Sequence[int],
        *,
        strips_html: bool = False,
        as_written: bool = False,
        is_from_records: bool = False,
    ) -> None:
        self._strips_html = strips_html
        self._space = "\xa0" if as_written else " "  # some tokenizers tell them apart
        self._opened = ([list] if is_from_records else []) if as_written else [list, dict]
        for name in table.column_names:
            try:
                table[name].validate(full=True)  # each batch of lists would go through all of its chunk's text
            except pa.ArrowInvalid as error:
                raise not_utf8(name) from error
        wanted, self._places = np.unique(np.asarray(rows, np.int64), return_inverse=True)
        parts, start = [pa.array([], _LISTS)], 0
        for batch in stage(table.to_batches(_ROWS_A_BATCH), "Reading captions"):
            own = (wanted[slice(*wanted.searchsorted([start, start + len(batch)]))] - start).tolist()
            parts.append(self._read(batch, own))
            start += len(batch)
        self._texts = pa.concat_arrays(parts)
        self.counts: NDArray[np.int64] = np.diff(self._texts.offsets)[self._places]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: Any) -> Any:
        return tuple(self._texts[self._places.item(row)].as_py())

    def __iter__(self) -> Iterator[Lines]:
        for start in range(0, len(self), _ROWS_A_BATCH):
            yield from self.take(slice(start, start + _ROWS_A_BATCH))

    def take(self, rows: list[int] | slice) -> list[Lines]:
        """Return the captions of each of `rows`, much faster than one by one."""
        return list(map(tuple, self._texts.take(self._places[rows]).to_pylist()))

    def rows_with(self, pattern: str) -> list[int]:
        """Return the rows in which a caption has a match of an RE2 `pattern`."""
        matches = compute.match_substring_regex(self._texts.values, pattern)
        return np.flatnonzero(np.isin(self._places, self._texts.value_parent_indices().filter(matches))).tolist()

    def _read(self, batch: pa.RecordBatch, rows: list[int]) -> pa.Array:
        captions: list[Lines] = [()] * len(rows)
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            cells = column.to_pylist() if rows else []
            captions = [own + self._captions_in(cells[row], name) for own, row in zip(captions, rows, strict=True)]
        return pa.array(captions, _LISTS)

    def _captions_in(self, cell: Any, column: str) -> Lines:
        if type(cell) is str and column != "txt" and not self._strips_html and (text := cell.strip())[:1] not in "[{":
            return (text.replace("\xa0", self._space),)  # the usual case, at a fraction of the cost
        if column == "txt":  # one caption a line, as in CLIP_benchmark's shards
            cell = [line for text in _texts_in(cell, self._opened) for line in text.splitlines()]
        texts = [storable(text).strip().replace("\xa0", self._space) for text in _texts_in(cell, self._opened)]
        return tuple(filter(None, map(_without_html, texts) if self._strips_html else texts))


def count_texts(texts: Sequence[Lines]) -> NDArray[np.int64]:
    """Return the number of texts in each row."""
    return texts.counts if isinstance(texts, Captions) else np.fromiter(map(len, texts), np.int64)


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
