"""Where rows that hold their images are kept: in memory, or mapped from files that must stay as they are."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import xxhash
from datasets import Dataset
from filelock import FileLock

from dpclip.data.packing import Pack, Packer
from dpclip.data.readers.text import opened
from dpclip.data.table import Table, in_memory
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.files import atomic_write, make_private_folder, stamp

FORMAT_VERSION = 3  # in each copy's name
MEMORY_LIMIT = 1 << 30  # larger tables are kept in the cache, where there is one
_END_OF_STREAM = b"\xff" * 4 + bytes(4)
_ROWS_A_CHUNK, _BYTES_A_CHUNK = 8192, 16 << 20
_MADE_AT = 1_000_000_000  # a fixed time, so that a run does not take the same copy, made again, for a change
Batches = Callable[[Packer], Iterable[pa.RecordBatch]]  # gives the rows, each batch packed


def stored(
    batches: Batches, schema: pa.Schema, files: Sequence[Path], size: int, cache_dir: Path | None, variant: str = ""
) -> Table:
    """`batches` come from `files`, and are not read if the cache has a sound copy of those as they now are.

    A reader that comes to give other rows for the same files names a new `variant`.
    """
    if cache_dir is None or size <= MEMORY_LIMIT:
        return held(batches, schema)
    states = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return cached(batches, schema, repr(states) + variant, cache_dir)


def held(batches: Batches, schema: pa.Schema) -> Table:
    images = io.BytesIO()
    rows = pa.Table.from_batches(_chunks(batches(Packer(images))), schema)
    return Table(in_memory(rows), pack=Pack(images.getvalue()))


def cached(batches: Batches, schema: pa.Schema, identity: str, cache_dir: Path) -> Table:
    """One copy for each `identity`. The first process to ask makes it, and the others wait."""
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    rows = make_private_folder(cache_dir) / f"{name}.v{FORMAT_VERSION}.arrow"
    images = cache_dir / f"{name}-images.v{FORMAT_VERSION}.pack"
    with (
        explaining(OSError, f"Cannot copy the data to {cache_dir}", "Free some space, or give another --cache-dir."),
        FileLock(rows.with_suffix(".lock")),
    ):
        if not (is_intact(rows) and is_intact(images, trusting_stamp=True)):
            for old in cache_dir.glob(f"{name}*"):  # of any version; first, so that two never need room
                if old.suffix != ".lock":
                    old.unlink()
            with (
                atomic_write(rows) as rows_draft,
                atomic_write(images) as images_draft,
                images_draft.open("wb") as file,
                pa.ipc.new_stream(str(rows_draft), schema) as writer,
            ):
                for chunk in _chunks(batches(Packer(file))):
                    writer.write_batch(chunk)
            for made in (images, rows):
                os.utime(made, (_MADE_AT, _MADE_AT))
                seal(made)
        return Table(Dataset.from_file(str(rows)), pack=Pack(images))


def _chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Readers take few rows at a time, since images are large. Packed rows are quicker to use in longer runs."""
    waiting, rows, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= _ROWS_A_CHUNK or size >= _BYTES_A_CHUNK:
            yield from _joined(waiting)
            waiting, rows, size = [], 0, 0
    yield from _joined(waiting)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    with suppress(pa.ArrowInvalid):  # the categories of two files may be too many for one column's type
        return batches and [pa.concat_batches(batches)]
    return batches


def seal_of(file: Path) -> Path:
    return file.with_suffix(".checksum")


def seal(file: Path, checksum: bytes | None = None) -> None:
    seal_of(file).write_bytes((checksum or _checksum(file)) + b" " + _stamp(file))


def is_intact(file: Path, *, trusting_stamp: bool = False) -> bool:
    """Whether it has the bytes that it was sealed with. `trusting_stamp` spares reading one that was not touched."""
    with suppress(OSError):
        checksum, _, sealed_stamp = seal_of(file).read_bytes().partition(b" ")
        if trusting_stamp and sealed_stamp == _stamp(file):
            return True
        if checksum == _checksum(file):
            if trusting_stamp:  # it was only moved or copied
                seal(file, checksum)
            return True
    return False


def _stamp(file: Path) -> bytes:
    return stamp(file.resolve()).hex().encode()


def _checksum(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest().encode()


class MappedFiles:
    """The files that a data set is mapped from. Touching a part that was cut off would kill the process."""

    def __init__(self, table: Table) -> None:
        files = (Path(entry["filename"]) for entry in table.rows.cache_files)
        self._states = {file: state for file in files if (state := _state(file))}
        for file, (size, _) in self._states.items():
            with opened(file) as stream:  # Arrow takes a cut between two batches for the end
                stream.seek(max(0, size - len(_END_OF_STREAM)))
                if stream.read() != _END_OF_STREAM:
                    raise UserError(
                        f"{str(file)!r} ends early, so rows are missing. "
                        "Save or copy the data set again or, if this is a cache, delete its folder."
                    )
        if table.pack and isinstance(images := table.pack.contents, Path):
            self._states[images] = _state(images) or (0, 0)

    def __bool__(self) -> bool:
        return bool(self._states)

    def require_unchanged(self) -> None:
        for file, state in self._states.items():
            if _state(file) != state:
                raise UserError(
                    f"{str(file)!r}, which holds the data's rows, was cut, replaced or removed while in use. "
                    "Check its drive, and keep other programs from changing it."
                )


def _state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
