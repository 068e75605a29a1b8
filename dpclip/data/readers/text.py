"""Opening files and decoding their text, within limits that keep one file from filling memory."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from dpclip.data.names import BASE64_START
from dpclip.utils.errors import Faults, UserError, explaining

Line = tuple[int, str]  # its number from 1, and its text with no line ending
MAX_CELL = 100_000  # characters
MAX_LINE = 10_000_000  # characters, which may be an image in base64
MAX_EXPANSION = 100
_EXPANSION_ALLOWED_ANYWAY = 64 << 20
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # what `json.detect_encoding` answers for a byte-order mark
# UTF-16 decodes nearly any bytes. A row that was appended in another encoding loses its line feed to the block
# U+0A00, and would join the next row. Punjabi and Gujarati, which have that block, do not follow other scripts so.
_LOST_LINE_FEED = re.compile("[^\0-\xff\u0a00-\u0aff]{2}[\u0a00-\u0aff]")
# A strict decoder fails for a whole buffer, and so could not name the line.
codecs.register_error("dpclip.nul", lambda error: ("\0", error.end))


class Text:
    """Reads text files: as a byte-order mark says, else in `encoding`, else as UTF-8. No row has a say in it."""

    def __init__(self, encoding: str | None = None) -> None:
        self._encoding = encoding or "utf-8"

    def file_lines(self, path: Path) -> Iterator[Line]:
        """Yield the lines of a file, which may be compressed."""
        with _decompressed(path) as file:
            yield from self.lines(file, str(path))

    def lines(self, file: IO[bytes], name: str) -> Iterator[Line]:
        """Yield the lines of an open file, and refuse one that is too long or does not decode."""
        with self._decoded(file, name) as stream:
            is_utf16 = codecs.lookup(stream.encoding).name.startswith("utf-16")
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE + 1), ""), 1):
                line = line.removesuffix("\n")
                if "\0" in line or (is_utf16 and _LOST_LINE_FEED.search(line)):
                    raise _not_text(name, number, stream.encoding)
                if len(line) > MAX_LINE:
                    raise UserError(
                        f"Line {number} of {name!r} is past the limit of {MAX_LINE:,} characters. Shorten it."
                    )
                yield number, storable(line.removeprefix("\ufeff"))  # files that were joined have one mark each

    def pieces(self, path: Path, size: int = -1) -> Iterator[str]:
        """Yield a file's text in pieces of `size` characters, or whole. Its lines may be of any length."""
        with _decompressed(path) as file, self._decoded(file, str(path)) as stream:
            number = 1
            while piece := stream.read(size):
                if (fault := piece.find("\0")) >= 0:
                    raise _not_text(str(path), number + piece.count("\n", 0, fault), stream.encoding)
                number += piece.count("\n")
                yield piece

    @contextmanager
    def _decoded(self, file: IO[bytes], name: str) -> Iterator[io.TextIOWrapper]:
        mark = json.detect_encoding(file.read(4))
        file.seek(0)
        with io.TextIOWrapper(file, mark if mark in _MARKED else self._encoding, errors="dpclip.nul") as stream:
            try:
                yield stream
            except UnicodeError as error:  # `--encoding utf-16` needs a mark
                raise _not_text(name, 1, stream.encoding) from error


def _not_text(name: str, line: int, encoding: str) -> UserError:
    return UserError(
        f"Line {line} of {name!r} is not text in {encoding.removesuffix('-sig')}. Save the whole file as UTF-8, "
        "with no NUL characters. For --data and --eval-data, --encoding can name another encoding, such as cp1252, "
        "cp1251, gbk or utf-16-le."
    )


def not_utf8(column: str) -> UserError:
    """Return the error for a column whose text cannot be decoded."""
    return UserError(f"Column {column!r} holds text that is not UTF-8. Export it again.")


def storable(text: str) -> str:
    """Return `text` with any half of a surrogate pair escaped: JSON can spell one, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def uncompressed_name(name: str) -> str:
    """Return a file's name in lower case, less any `.gz`, `.bz2` or `.xz`."""
    stem, dot, suffix = name.lower().rpartition(".")
    return stem if dot + suffix in _DECOMPRESSORS else name.lower()


@contextmanager
def _decompressed(path: Path) -> Iterator[IO[bytes]]:
    """A compressed file is first read through, so that its size and its soundness are known before any row."""
    with opened(path) as file:
        if (decompress := _DECOMPRESSORS.get(path.suffix.lower())) is None:
            yield file
            return
        faults = (OSError, EOFError, zlib.error, lzma.LZMAError)
        with decompress(file) as stream:
            with reading(path, "a compressed file", "Copy or compress it again", faults):
                while stream.read(1 << 20):
                    require_modest_expansion(path, path.stat().st_size, stream.tell())
                stream.seek(0)
            yield stream


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading bytes, and turn an `OSError` into a message that names it."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path and its permissions.") from error


def reading(path: Path | str, form: str, remedy: str, faults: Faults = Exception) -> AbstractContextManager[None]:
    """Turn a library's `faults` into "Cannot read `path` as `form` (the cause). `remedy`."."""
    return explaining(faults, f"Cannot read {str(path)!r} as {form}", f"{remedy}.")


def require_short_cells(cells: Iterable[Any], place: str) -> None:
    """Refuse a text or a list that is longer than `MAX_CELL`, unless it holds an image."""
    texts = (str(cell) for cell in cells if isinstance(cell, str | list))
    if any(len(text) > MAX_CELL and not BASE64_START.search(text) for text in texts):
        raise UserError(f"A cell in {place} is longer than the limit of {MAX_CELL:,} characters. Shorten it.")


def max_expanded_size(archive_size: int) -> int:
    """Return how many bytes a compressed file of that size may hold."""
    return _EXPANSION_ALLOWED_ANYWAY + MAX_EXPANSION * archive_size


def require_modest_expansion(archive: Path | str, archive_size: int, expanded_size: int) -> None:
    """Refuse a compressed file that holds more than `max_expanded_size`."""
    if expanded_size > max_expanded_size(archive_size):
        raise UserError(
            f"{str(archive)!r} expands to more than the limit of {MAX_EXPANSION} times its size. "
            "Check where it came from. If it is sound, save it without compression."
        )
