"""Keys. Rows with equal keys are one unit, and a row's key follows from that row alone."""

import hashlib
import os
import re
import string
import time
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dpclip.data.cells import items_of, parsed
from dpclip.data.images.files import ImageFiles
from dpclip.utils.files import stamp

Value = TypeVar("Value", bound=Hashable)
Key = str | bytes | tuple[str, bytes]  # an id or a path, the hash of an image, or a name with that hash
SETTLED_NS = 2 * 10**9  # some file systems keep times no finer, so a second write within this could go unseen
# Each starts with a set of characters, which `re` searches for several times as fast as for a look-behind.
_PUNCTUATION = re.compile(r"[\W_](?:(?<![0-9].)[\W_]*|[\W_]*(?![0-9]))", re.DOTALL)  # 1-23 is not 12-3
_THOUSANDS_AND_ACCENTS = re.compile(r"[,\u0300-\u036f](?:(?<!,)|(?=[0-9]{3}(?![0-9])))")
_PADDING = re.compile(r"[0.,](?:(?<=0)(?<![0-9]0)0*(?=[0-9])|(?<!0)0+$)")
_SEPARATORS = (string.punctuation + string.whitespace).encode()  # bytes lose them four times as fast as text


def key_text(value: object) -> str:
    """Return a cell as a key, or "" if it has none. 17, 17.0 and " 17" are one key."""
    is_nan = value != value
    return "" if value is None or is_nan else unicodedata.normalize("NFC", str(value).strip().removesuffix(".0"))


def keys_in_cell(cell: object) -> list[str]:
    """Return the distinct keys in a cell, which may list several."""
    return list(filter(None, dict.fromkeys(map(key_text, items_of(parsed(cell))))))


def normalised(key: str) -> str:
    """Return a key without leading zeros, case, accents and punctuation. It is for checks, and never makes a unit.

    Runs and accounts store its hash, so it must never change.
    """
    if "," in key or not key.isascii():
        key = unicodedata.normalize("NFC", _THOUSANDS_AND_ACCENTS.sub("", unicodedata.normalize("NFKD", key)))
    key = _PADDING.sub("", key.casefold())
    return key if key.isalnum() else _PUNCTUATION.sub("", key)


def spellings(key: str) -> tuple[str, str]:
    """Return a key `normalised`, and as it would be had it lost its separators. Accounts store their hashes too."""
    key = key[2:-1] if key.startswith("b'") else key  # from a binary column
    usual = normalised(key)
    if key.isalnum():
        return usual, usual
    return usual, _PADDING.sub("", key.casefold().encode(errors="replace").translate(None, _SEPARATORS).decode())


def is_held_out(key: Key, fraction: float, purpose: bytes = b"held out") -> bool:
    """Return whether a key's hash is in the lowest `fraction` of all. Each `purpose` has a hash of its own."""
    parts = key if isinstance(key, tuple) else (key,)
    data = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return int.from_bytes(hashlib.sha256(purpose + b":" + data).digest()[:8]) < fraction * 2**64


def digest(values: Iterable[object]) -> str:
    """Return the SHA-256 of the values' `repr`. Runs store it, so it must never change."""
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(repr(value).encode() + b"\n")
    return hashed.hexdigest()


def first_places(values: Iterable[Value]) -> dict[Value, int]:
    """Return where each distinct value first appears, in that order."""
    places: dict[Value, int] = {}
    for place, value in enumerate(values):
        places.setdefault(value, place)
    return places


def number_units(keys: Sequence[Key]) -> NDArray[np.int64]:
    """Return each row's unit, counted from 0 in order of first appearance."""
    numbers: dict[Key, int] = {}
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64, len(keys))


class FileState(NamedTuple):
    """A file as it was at one moment."""

    file: str
    stamp: bytes  # changes when the file does
    is_settled: bool  # old enough that any later write changes the stamp


class FileDigests:
    """The SHA-256 of image files, which is their default key. A file is read again only once it has changed."""

    def __init__(self, files: ImageFiles) -> None:
        self._files = files
        self.by_stamp: dict[bytes, bytes] = {}
        self.at_start: dict[str, bytes | None] = {}  # by path, so that all checks of one start-up see the same

    def state(self, path: str) -> FileState | None:
        """Return the state of the file that a row's `path` names, or None if there is none."""
        if file := self._files.locate(path):
            with suppress(OSError):
                status = os.stat(file)  # noqa: PTH116
                return FileState(file, stamp(file, status), abs(time.time_ns() - status.st_ctime_ns) >= SETTLED_NS)
        return None

    def of(self, state: FileState | None) -> bytes | None:
        """Return the digest of the file in `state`, or None if it cannot be read."""
        if state and state.stamp not in self.by_stamp:
            with suppress(OSError), open(state.file, "rb", buffering=0) as stream:  # noqa: PTH123
                self.by_stamp[state.stamp] = hashlib.file_digest(stream, "sha256").digest()
        return self.by_stamp.get(state.stamp) if state else None

    def now(self, path: str) -> bytes | None:
        """Return the digest of the file at `path` as it is now."""
        return self.of(self.state(path))
