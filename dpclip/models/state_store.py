"""Float32 matrices by key, in files that any number of processes may share.

Each writer appends to a pair of files of its own, so nothing is locked. An entry carries a checksum, so one
that a crash or a full disk cut short is simply missing. The files are not mapped: one that was cut in mid-run would
then end the process with SIGBUS.
"""

import logging
import math
import shutil
import struct
import uuid
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from io import FileIO
from pathlib import Path

import torch
from xxhash import xxh3_64_intdigest

from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder

logger = logging.getLogger(__name__)
_FORMAT = "states-v2"  # the bits of a v1 entry depended on the inputs that shared its pass
_ENTRY = struct.Struct("<32sQIIQ")  # key, offset, rows, width, checksum
_MOST_HELD = 1 << 29  # bytes of whole embeddings, which stay in memory once read


class StateStore:
    """Keys are 32 bytes. Writing stops for good when less than `keep_free` bytes of the disk would be left, or when
    all the stores in `cache_dir` would pass `limit` bytes.
    """

    def __init__(self, cache_dir: Path, namespace: str, keep_free: int = 0, limit: float = math.inf) -> None:
        self._cache_dir, self._folder = cache_dir, cache_dir / _FORMAT / namespace
        self._keep_free, self._limit = keep_free, limit
        self._own_file: Path | None = self._folder / f"{uuid.uuid4().hex}.data"
        self._places: dict[bytes, tuple[str, int, int, int, int]] = {}
        self._held: dict[bytes, bytes] = {}
        self._indexed_bytes: dict[Path, int] = {}
        self._open_files: dict[str, FileIO] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def lacking(self, keys: Iterable[bytes]) -> set[bytes]:
        return {key for key in keys if key not in self._places}

    @property
    def entries(self) -> int:
        return len(self._places)

    @property
    def room(self) -> float:
        """The bytes that it may still take."""
        used, folder = 0, next(filter(Path.exists, self._folder.absolute().parents))
        for file in self._folder.parent.glob("*/*.data"):
            with suppress(OSError):  # deleted meanwhile
                used += file.stat().st_size
        return min(self._limit - used, shutil.disk_usage(folder).free - self._keep_free)

    @property
    def is_growing(self) -> bool:
        return self._own_file is not None

    def refresh(self) -> None:
        """Take in what other processes have added."""
        for index in self._folder.glob("*.index"):
            try:
                self._read_index(index)
            except OSError:  # deleted meanwhile, which must not end a run
                continue

    def get(self, *keys: bytes) -> torch.Tensor | None:
        """Their rows in one matrix. None if any is missing."""
        held = self._held.get
        parts = [held(key) or self._read(key) for key in keys]
        if not all(parts):
            return None
        return torch.frombuffer(bytearray().join(parts), dtype=torch.float32).view(-1, self._places[keys[0]][3])

    def put(self, matrices: Mapping[bytes, torch.Tensor]) -> None:
        if self._own_file is None or not matrices:
            return
        try:
            self._append(self._own_file, matrices)
        except (OSError, UserError) as error:
            logger.warning("The cache in %s stops growing, so the run is slower: %s", self._cache_dir, error)
            self._own_file = None

    def forget(self) -> None:
        """Free the memory of what was read."""
        self._held.clear()

    def seal(self) -> None:
        """Write no more."""
        self._own_file = None

    def _append(self, file: Path, matrices: Mapping[bytes, torch.Tensor]) -> None:
        if not file.exists():
            make_private_folder(self._cache_dir)
            self._folder.mkdir(parents=True, exist_ok=True)
        if 4 * sum(map(torch.numel, matrices.values())) > self.room:
            raise OSError("it has reached --cache-limit, or the rest of the disk is kept for checkpoints.")
        entries = bytearray()
        with file.open("ab") as data_file:
            for key, matrix in matrices.items():
                data, (rows, width) = matrix.float().cpu().numpy().tobytes(), matrix.shape
                entries += _ENTRY.pack(key, data_file.tell(), rows, width, _checksum(key, data, width))
                data_file.write(data)
        with file.with_suffix(".index").open("ab") as index_file:
            index_file.write(entries)
        self._read_index(file.with_suffix(".index"))

    def _read_index(self, index: Path) -> None:
        known, file = self._indexed_bytes.get(index, 0), index.with_suffix(".data")
        with index.open("rb") as index_file:
            index_file.seek(known)
            entries = index_file.read()
        entries, size = entries[: len(entries) - len(entries) % _ENTRY.size], file.stat().st_size
        name = str(file)  # a path is slow to hash
        for key, offset, rows, width, checksum in _ENTRY.iter_unpack(entries):
            if 0 < 4 * rows * width <= size - offset:  # a damaged entry could ask for any amount of memory
                self._places[key] = (name, offset, rows, width, checksum)
        self._indexed_bytes[index] = known + len(entries)

    def _read(self, key: bytes) -> bytes:
        """Empty if the entry is missing or damaged."""
        if key not in self._places:
            return b""
        file, offset, rows, width, checksum = self._places[key]
        data = b""
        with suppress(OSError):
            if (stream := self._open_files.get(file)) is None:
                stream = self._open_files[file] = FileIO(file)
                weakref.finalize(self, stream.close)
            stream.seek(offset)
            data = stream.read(4 * rows * width)
        if len(data) != 4 * rows * width or _checksum(key, data, width) != checksum:
            del self._places[key]
            return b""
        if rows == 1 and len(self._held) * len(data) < _MOST_HELD:
            self._held[key] = data
        return data


def _checksum(key: bytes, data: bytes, width: int) -> int:
    return xxh3_64_intdigest(data, seed=xxh3_64_intdigest(key, seed=width))
