"""The two passes over every image: hashing its file, and trying to decode it. Processes share both, and note them."""

import json
import os
import socket
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
import torch
from xxhash import xxh3_64_digest, xxh3_128_digest, xxh3_128_hexdigest

from dpclip.data import row_checks
from dpclip.data.keys import FileDigests, Sighting
from dpclip.data.records import Records
from dpclip.utils import progress
from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder, private_subfolder
from dpclip.utils.processes import World
from dpclip.version import __version__

_FILES_A_ROUND, _THREADS = 16_384, 4
_NOTED = struct.Struct("16s32s")  # a file's stamp, and its digest
_TOLD = struct.Struct("8s16s32s")  # the same, after the view of the process that read it


def hash_files(digests: FileDigests, paths: Sequence[str], *, notes: "StartupCache", world: World) -> None:
    """Fill in `digests.at_start`. All processes call it, and each looks at its own files."""
    sightings = {path: digests.sight(path) for path in dict.fromkeys(paths)}
    files = list(filter(None, sightings.values()))
    name = _note_of(files)
    digests.by_stamp.update(_NOTED.iter_unpack(notes.get(name) or b""))
    unread = [file for file in files if file.stamp not in digests.by_stamp]
    most = int(world.gather(torch.tensor([len(unread)])).max())
    with progress.bar(desc="Hashing images", total=most, leave=False, delay=2, disable=not world.is_main) as bar:
        for start in range(0, most, _FILES_A_ROUND):
            _hash_together(digests, unread[start : start + _FILES_A_ROUND], world)
            bar.update(min(_FILES_A_ROUND, most - start))
    digests.at_start.update((path, digests.of(file)) for path, file in sightings.items())
    if unread:
        known = ((file.stamp, digests.by_stamp.get(file.stamp)) for file in files if file.is_settled)
        notes.put(name, b"".join(stamp + digest for stamp, digest in known if digest))


def _note_of(files: Sequence[Sighting]) -> str:
    """Nodes that each have the data on a disk of their own may share a cache folder, so the inode counts."""
    first = files[0].file if files else ""
    inode = os.stat(first).st_ino if os.path.exists(first) else 0  # noqa: PTH110, PTH116
    return f"files-{xxh3_128_hexdigest(os.fsencode(f'{inode} {first}'))}"


def _hash_together(digests: FileDigests, files: Sequence[Sighting], world: World) -> None:
    """Only processes on one machine that see the very same files share them, so a node with other data shows."""
    view = xxh3_64_digest(socket.gethostname().encode() + b"".join(file.stamp for file in files))
    views = _everyones(view, world)
    peers = [rank for rank in range(world.size) if views[rank * len(view) :].startswith(view)]
    own = files[peers.index(world.rank) :: len(peers)]
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(lambda part: list(map(digests.of, own[part::_THREADS])), range(_THREADS)))
    found = b"".join(view + file.stamp + digest for file in own if (digest := digests.by_stamp.get(file.stamp)))
    told = _TOLD.iter_unpack(_everyones(found, world))
    digests.by_stamp.update((stamp, digest) for theirs, stamp, digest in told if theirs == view)


def _everyones(own: bytes, world: World) -> bytes:
    return world.gather(torch.from_numpy(np.frombuffer(own, np.uint8).copy())).numpy().tobytes()


def unreadable_images(records: Records, rows: Sequence[int], notes: "StartupCache", world: World) -> row_checks.Faults:
    """Among `rows`. All processes call it. Of bytes that were tried before, only those that failed are tried again."""
    digests = records.image_digests()
    tried = f"{__version__} {PIL.__version__}".encode() + b"".join(digests[row] or bytes(32) for row in rows)
    name = f"unreadable-{xxh3_128_hexdigest(tried)}"
    failed = world.on_main(lambda: json.loads(notes.get(name) or "null"))  # as places among `rows`
    suspects = rows if failed is None else [rows[place] for place in failed]
    found_here = row_checks.find_unreadable(records, suspects[world.share(len(suspects))], shown=world.is_main)
    found = world.gather(torch.tensor(list(found_here), dtype=torch.long)).tolist()
    faults = row_checks.find_unreadable(records, found, shown=False) if world.size > 1 else found_here
    notes.put(name, json.dumps([place for place, row in enumerate(rows) if row in faults]).encode())
    return faults


_FORMAT = "notes-v1"
_CHECKSUM_SIZE = 16


class StartupCache:
    """As private as the data. Nothing is written until `save`, so a run that is refused leaves none."""

    def __init__(self, cache_dir: Path | None = None) -> None:
        self._folder = cache_dir and private_subfolder(cache_dir) / _FORMAT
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
