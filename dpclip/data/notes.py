"""What start-up found out and is slow to find again. A note that is missing or damaged only costs that time."""

from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_digest

from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder, private_part

_FORMAT = "notes-v1"
_CHECKSUM_SIZE = 16


class Notes:
    """As private as the data. Nothing is written until `save`, so a run that is refused leaves none."""

    def __init__(self, cache_dir: Path | None = None) -> None:
        self._folder = cache_dir and private_part(cache_dir) / _FORMAT
        self._unsaved: dict[str, bytes] = {}

    def get(self, name: str) -> bytes | None:
        with suppress(OSError):
            stored = (self._folder / name).read_bytes() if self._folder else b""
            if stored[:_CHECKSUM_SIZE] == xxh3_128_digest(note := stored[_CHECKSUM_SIZE:]):
                return note
        return None

    def put(self, name: str, note: bytes) -> None:
        self._unsaved[name] = note

    def save(self) -> None:
        with suppress(OSError, UserError):
            while self._folder and self._unsaved:
                name, note = self._unsaved.popitem()
                make_private_folder(self._folder.parent)
                (make_private_folder(self._folder) / name).write_bytes(xxh3_128_digest(note) + note)
