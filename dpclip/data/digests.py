"""The SHA-256 of image files. A file is read again only once its stamp has changed."""

import hashlib
import os
import time
from contextlib import suppress
from typing import NamedTuple

from dpclip.data.images.files import ImageFiles
from dpclip.utils.files import stamp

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
