"""Start-up's two passes over every image: hashing and decoding. Processes share the work, and it is cached."""

import json
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
import torch
from xxhash import xxh3_64_digest, xxh3_128_digest, xxh3_128_hexdigest

from dpclip.data import row_checks
from dpclip.data.images import BURNED_IN
from dpclip.data.keys import FileDigests, FileState
from dpclip.data.records import Records
from dpclip.data.stages import in_threads, stage
from dpclip.utils.errors import UserError
from dpclip.utils.files import make_private_folder, private_subfolder
from dpclip.utils.processes import World
from dpclip.version import __version__

_FILES_A_ROUND = 16_384
_CHECKSUM_SIZE = 16
_CACHED = struct.Struct("16s32s")  # a file's stamp and its digest
_SHARED = struct.Struct("8s16s32s")  # the same, after the group of the process that read it


class StartupCache:
    """Named byte strings, each a private file that starts with its checksum. Losing one only costs time."""

    def __init__(self, cache_dir: Path | None = None) -> None:
        self._folder = cache_dir and private_subfolder(cache_dir) / "notes-v1"
        self.unsaved: dict[str, bytes] = {}  # so that a run that is refused leaves no file

    def read(self, name: str) -> bytes:
        """Return the entry, or nothing if it is missing or damaged."""
        with suppress(OSError):
            stored = (self._folder / name).read_bytes() if self._folder else b""
            if stored[:_CHECKSUM_SIZE] == xxh3_128_digest(entry := stored[_CHECKSUM_SIZE:]):
                return entry
        return b""

    def save(self) -> None:
        """Write the unsaved entries, as far as the disk allows."""
        with suppress(OSError, UserError):
            while self._folder and self.unsaved:
                name, entry = self.unsaved.popitem()
                make_private_folder(self._folder.parent)
                (make_private_folder(self._folder) / name).write_bytes(xxh3_128_digest(entry) + entry)


def hash_files(digests: FileDigests, paths: Sequence[str], *, notes: StartupCache, world: World) -> None:
    """Hash the image files at `paths` into `digests.at_start`, except those in `notes`. All processes must call it."""
    states = {path: digests.state(path) for path in stage(dict.fromkeys(paths), "Finding images")}
    files = list(filter(None, states.values()))
    name = _entry_name(files[0].file if files else "")
    digests.by_stamp.update(_CACHED.iter_unpack(notes.read(name)))
    unread = [file for file in files if file.stamp not in digests.by_stamp]
    most = int(world.gather(torch.tensor([len(unread)])).max())
    for start in stage(range(0, most, _FILES_A_ROUND), "Hashing images"):
        _hash_together(digests, unread[start : start + _FILES_A_ROUND], world)
    digests.at_start.update((path, digests.of(state)) for path, state in states.items())
    if unread:
        stamps = (file.stamp for file in files if file.is_settled and file.stamp in digests.by_stamp)
        notes.unsaved[name] = b"".join(stamp + digests.by_stamp[stamp] for stamp in stamps)


def _entry_name(first_file: str) -> str:
    """Nodes that each have the data on a disk of their own may share a cache folder, so the inode counts."""
    inode = os.stat(first_file).st_ino if os.path.exists(first_file) else 0  # noqa: PTH110, PTH116
    return f"files-{xxh3_128_hexdigest(os.fsencode(f'{inode} {first_file}'))}"


def _hash_together(digests: FileDigests, files: Sequence[FileState], world: World) -> None:
    """Only processes on one machine that see the very same files form a group, so a node with other data shows."""
    group = xxh3_64_digest(socket.gethostname().encode() + b"".join(file.stamp for file in files))
    groups = _gather_bytes(group, world)
    peers = [rank for rank in range(world.size) if groups[rank * len(group) :].startswith(group)]
    own = files[peers.index(world.rank) :: len(peers)]
    hashed = zip(own, in_threads(digests.of, own), strict=True)
    found = b"".join(group + file.stamp + digest for file, digest in hashed if digest)
    shared = _SHARED.iter_unpack(_gather_bytes(found, world))
    digests.by_stamp.update((stamp, digest) for their_group, stamp, digest in shared if their_group == group)


def _gather_bytes(own: bytes, world: World) -> bytes:
    return world.gather(torch.from_numpy(np.frombuffer(own, np.uint8).copy())).numpy().tobytes()


def unreadable_images(records: Records, rows: Sequence[int], notes: StartupCache, world: World) -> dict[int, str]:
    """Return each of `rows` whose image cannot be decoded, with the reason. All processes must call it.

    If `notes` has an entry for these same images, only those that failed are tried again.
    """
    digests = records.image_digests()
    tried = f"{__version__} {PIL.__version__} {BURNED_IN}".encode()
    tried += b"".join(digests[row] or bytes(32) for row in rows)
    name = f"unreadable-{xxh3_128_hexdigest(tried)}"
    failed = world.on_main(lambda: json.loads(notes.read(name) or "null"))  # as places among `rows`
    suspects = rows if failed is None else [rows[place] for place in failed]
    faults = row_checks.find_unreadable(records, suspects[world.share(len(suspects))])
    if world.size > 1:
        everyones = world.gather(torch.tensor(list(faults), dtype=torch.long)).tolist()
        faults = row_checks.find_unreadable(records, everyones)
    notes.unsaved[name] = json.dumps([place for place, row in enumerate(rows) if row in faults]).encode()
    return faults
