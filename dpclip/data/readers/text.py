"""Bytes to text, one line at a time, so that one line's encoding never changes another's."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from dpclip.data.readers.refusals import MAX_LINE, opened
from dpclip.errors import UserError

Line = tuple[int, str]  # its number from 1, and its text with no line ending


def file_lines(path: Path) -> Iterator[Line]:
    with opened(path) as file:
        yield from lines(file, str(path))


def lines(file: IO[bytes], name: str) -> Iterator[Line]:
    """UTF-16 if the file starts so. Otherwise each line is UTF-8 or, failing that, Windows-1252."""
    encoding = _encoding(file.read(2))
    file.seek(0)
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    number = 0
    try:
        with io.TextIOWrapper(file, encoding, errors) as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE + 1), ""), 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_LINE:
                    raise UserError(
                        f"Line {number} of {name!r} is longer than the limit of {MAX_LINE:,} characters. Shorten it."
                    )
                if "\0" in line:
                    raise UserError(f"Line {number} of {name!r} is not text: it has a NUL byte. Save it as UTF-8.")
                yield number, line if line.isascii() else _mended(line, encoding)
    except UnicodeError as error:
        raise UserError(
            f"{name!r} is not text in UTF-8, UTF-16 or Windows-1252, near line {max(number, 1)}. Save it as UTF-8."
        ) from error


def _encoding(start: bytes) -> str:
    if start == codecs.BOM_UTF16_LE or start[1:] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if start == codecs.BOM_UTF16_BE or start[:1] == b"\0" else "utf-8"


def _mended(line: str, encoding: str) -> str:
    line = line.removeprefix("\ufeff")  # files that were joined have one mark each
    try:
        line.encode()
    except UnicodeError:
        if encoding != "utf-8":
            raise
        return line.encode(errors="surrogateescape").decode("cp1252")
    return line


def storable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
