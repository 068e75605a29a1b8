"""Keys. Rows with equal keys are one unit, and each of these functions decides from one key alone."""

import hashlib
import os
import re
import time
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dpclip.data.images.files import ImageFiles
from dpclip.utils.files import stamp

Value = TypeVar("Value", bound=Hashable)
Key = str | bytes | tuple[str, bytes]  # an id or a path, the hash of an image, or a name with that hash
PLACEHOLDERS = frozenset(
    {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "(null)", "\\n", "nil", "none", "undefined"}
    | {"unknown", "unk", "missing", "not available", "tbd", "anonymous", "anon", "guest", "(blank)", "redacted"}
    | {"#value!", "#ref!", "#name?", "#div/0!", "#num!", "#null!", "#spill!", "#calc!"}
    | {"-", "--", "---", "—", ".", "?", "??", "???", "-1", "inf", "00000000-0000-0000-0000-000000000000"}
)
_PUNCTUATION = re.compile(r"(?<![0-9])[\W_]+|[\W_]+(?![0-9])")  # 1-23 is not 12-3
_THOUSANDS_AND_ACCENTS = re.compile(r",(?=[0-9]{3}(?![0-9]))|[\u0300-\u036f]")
_PADDING = re.compile(r"(?<![0-9])0+(?=[0-9])|[.,]0+$")


def key_text(value: object) -> str:
    """One spelling for 17, 17.0 and " 17", so that they are one unit. Empty if there is no key."""
    is_nan = value != value
    return "" if value is None or is_nan else unicodedata.normalize("NFC", str(value).strip().removesuffix(".0"))


def normalised(key: str) -> str:
    """What two spellings of one key have in common. It is for refusing them, and never makes a unit."""
    plain = unicodedata.normalize("NFC", _THOUSANDS_AND_ACCENTS.sub("", unicodedata.normalize("NFKD", key)))
    return _PUNCTUATION.sub("", _PADDING.sub("", plain.casefold()))


def is_held_out(key: Key, fraction: float, purpose: bytes = b"held out") -> bool:
    """The same in every run and on every machine. A larger fraction holds out the same units and more."""
    parts = key if isinstance(key, tuple) else (key,)
    data = b"\0".join(part.encode() if isinstance(part, str) else part for part in parts)
    return int.from_bytes(hashlib.sha256(purpose + b":" + data).digest()[:8]) < fraction * 2**64


def digest(values: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for value in values:
        hashed.update(repr(value).encode() + b"\n")
    return hashed.hexdigest()


def first_places(values: Iterable[Value]) -> dict[Value, int]:
    """Where each distinct value first appears, in that order."""
    places: dict[Value, int] = {}
    for place, value in enumerate(values):
        places.setdefault(value, place)
    return places


def number_units(keys: Sequence[Key]) -> NDArray[np.int64]:
    """Each row's unit, counted from 0 in order of first appearance."""
    numbers: dict[Key, int] = {}
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64, len(keys))


SETTLED_NS = 2 * 10**9  # some file systems keep times no finer, so a second write within this could go unseen


class Sighting(NamedTuple):
    file: str
    stamp: bytes
    is_settled: bool


class FileDigests:
    def __init__(self, files: ImageFiles) -> None:
        self._files = files
        self.by_stamp: dict[bytes, bytes] = {}
        self.at_start: dict[str, bytes | None] = {}  # by path, for all the checks of one start-up

    def sight(self, path: str) -> Sighting | None:
        if found := self._files.find(path):
            with suppress(OSError):
                status = os.stat(file := str(found))  # noqa: PTH116
                return Sighting(file, stamp(file, status), abs(time.time_ns() - status.st_ctime_ns) >= SETTLED_NS)
        return None

    def of(self, seen: Sighting | None) -> bytes | None:
        """None if the file cannot be read."""
        if seen and seen.stamp not in self.by_stamp:
            with suppress(OSError), open(seen.file, "rb", buffering=0) as stream:  # noqa: PTH123
                self.by_stamp[seen.stamp] = hashlib.file_digest(stream, "sha256").digest()
        return self.by_stamp.get(seen.stamp) if seen else None

    def now(self, path: str) -> bytes | None:
        return self.of(self.sight(path))
