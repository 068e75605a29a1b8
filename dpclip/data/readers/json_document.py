"""JSON files that are one document: an array of records, such arrays by split, or captions by image name.

They are streamed, so that a record past the limits is refused before the file fills memory.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpclip.data.names import is_image_name, split_of_value
from dpclip.data.readers.fields import DECODER, Fields, require_short_cells
from dpclip.data.readers.text import MAX_LINE, Text
from dpclip.utils.errors import UserError, first_line

_RECORD_LISTS = ("data", "annotations", "records", "items", "samples", "rows")
_OTHER_LISTS = ("licenses", "categories", "classes", "labels")
_SPACE, _COMMA = re.compile(r"\s*"), re.compile(r"\s*,\s*")


class IsCoco(UserError):
    pass


def is_known_list(key: str) -> bool:
    return key in ("images", *_RECORD_LISTS) or split_of_value(key) is not None


def records_in(path: Path, text: Text) -> Iterator[Fields]:
    """A record under a split's name gets that as its `split`. Raises `IsCoco` for a top-level list of `images`."""
    return _Document(text.pieces(path, 4 * MAX_LINE), repr(str(path))).records()


def no_records(name: str) -> UserError:
    return UserError(f"{name} has no list of records. Give an array of objects, or one object a line.")


class _Document:
    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self._pieces, self._name = pieces, name
        self._text, self._at, self._lines_before, self._has_more = "", 0, 0, True

    def records(self) -> Iterator[Fields]:
        if (first := self._peek()) not in ("[", "{"):
            raise self._fault(f"it starts with {first!r}, and not with '[' or '{{'" if first else "it is empty")
        yield from self._list_of_records() if first == "[" else self._members()
        if self._peek():
            raise self._fault("more follows its end")

    def _members(self) -> Iterator[Fields]:
        are_images, has_list = set[bool](), False
        for _ in self._items("{}"):
            if not isinstance(key := self._value(), str):
                raise self._fault("a key is not text")
            self._take(":")
            are_images.add(is_image := is_image_name(key))
            if len(are_images) > 1:  # or one key would decide what the others are
                raise UserError(f"Only some keys of {self._name} are image names, as at {key[:80]!r}. Make all so.")
            if is_image:
                value = self._value()
                yield (value if isinstance(value, dict) else {"caption": value}) | {"image": key}
            elif self._peek() != "[":
                self._value()
            elif key == "images":
                raise IsCoco(f"{self._name} is a COCO file, which cannot be joined with others. Name it alone.")
            elif key not in _OTHER_LISTS:
                split, has_list = {} if key in _RECORD_LISTS else {"split": key}, True
                yield from (record | split for record in self._list_of_records())
            else:
                for _ in self._items("[]"):
                    self._value()
        if are_images == {False} and not has_list:  # among several files, it would be left out in silence
            raise no_records(self._name)

    def _list_of_records(self) -> Iterator[Fields]:
        for _ in self._items("[]"):
            if not isinstance(record := self._value(), dict):
                raise self._fault('a list holds something other than objects, such as {"image": ..., "caption": ...}')
            if record:
                yield record

    def _items(self, brackets: str) -> Iterator[None]:
        """Stops before each one."""
        self._take(brackets[0])
        is_open = self._peek() != brackets[1]
        while is_open:
            yield
            comma = _COMMA.match(self._text, self._at)  # the usual case, at a fraction of the cost
            if is_open := bool(comma) or self._peek() == ",":
                self._at = comma.end() if comma else self._at + 1
        self._take(brackets[1])

    def _value(self) -> Any:
        if len(self._text) - self._at <= MAX_LINE or self._text[self._at].isspace():
            self._peek()
        try:
            value, end = DECODER.raw_decode(self._text, start := self._at)
        except (ValueError, RecursionError) as error:
            limit = f", or a record is past the limit of {MAX_LINE:,} characters" * self._has_more
            self._at = getattr(error, "pos", self._at)
            raise self._fault(getattr(error, "msg", first_line(error)) + limit) from error
        if end - start > MAX_LINE:
            raise self._fault(f"a record is past the limit of {MAX_LINE:,} characters")
        require_short_cells(value, end - start, self._name)
        self._at = end
        return value

    def _peek(self) -> str:
        """The next character that is no space, with a whole record's worth of text behind it."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at > MAX_LINE or not self._has_more:
                return self._text[self._at : self._at + 1]
            more = next(self._pieces, "")
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at, self._has_more = self._text[self._at :] + more, 0, len(more) == 4 * MAX_LINE

    def _take(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._fault(f"{mark!r} is missing")
        self._at += 1

    def _fault(self, cause: str) -> UserError:
        line = 1 + self._lines_before + self._text.count("\n", 0, self._at)
        return UserError(f"Cannot read {self._name} as JSON, at line {line}: {cause}. Mend it, or export it again.")
