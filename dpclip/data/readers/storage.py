"""Where rows that hold their images are kept: in memory, or in the cache, with each distinct image once."""

import hashlib
import io
import json
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
import xxhash
from datasets import Dataset
from filelock import FileLock

from dpclip.data.readers.text import opened
from dpclip.data.table import REFERENCE, Pack, Table, in_memory
from dpclip.utils.errors import UNREADABLE, UserError, explaining
from dpclip.utils.files import atomic_write, flush, hold, make_private_folder, remove_unless_held, stamp
from dpclip.utils.hub import UNFINISHED

Batches = Callable[["Packer"], Iterable[pa.RecordBatch]]  # gives the rows, each batch packed
Part = Callable[["Packer", Path], Iterable[pa.RecordBatch]]  # and may download to that file, which outlives a crash
FORMAT_VERSION = 3  # in each copy's name
MEMORY_LIMIT = 1 << 30  # larger tables are kept in the cache, where there is one
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_END_OF_STREAM = b"\xff" * 4 + bytes(4)
_ROWS_A_CHUNK = 8192
_BYTES_A_CHUNK = 16 << 20
_MADE_AT = 1_000_000_000  # a fixed time, so that a run does not take the same copy, made again, for a change


def holds_bytes(kind: pa.DataType) -> bool:
    """Say whether a column of this type is packed. Any column of bytes may be named as the images, so all are."""
    return kind in _BINARY or (pa.types.is_struct(kind) and any(f.name == "bytes" and f.type in _BINARY for f in kind))


class Packer:
    """Writes each distinct value of bytes to a `Pack`'s file once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._references: dict[bytes, bytes] = {}
        self._latest = (b"", b"")  # an image's rows are mostly neighbours, and comparing is quicker than hashing

    def pack(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the batch with references in place of its bytes."""
        columns = [self._column(column) if holds_bytes(column.type) else column for column in batch.columns]
        return pa.record_batch(columns, schema=batch.schema)

    def adopt(self, batches: Iterable[pa.RecordBatch]) -> bool:
        """Go on after `batches`, which an earlier process packed into this file, unless their images are damaged."""
        found: dict[bytes, bytes] = {}
        for column in (column for batch in batches for column in batch.columns if holds_bytes(column.type)):
            cells = column if column.type in _BINARY else column.field("bytes")
            found |= {cell[:32]: cell for cell in cells.to_pylist() if cell and cell[:32] not in self._references}
        end = self._file.tell()
        for digest, _, size in sorted(map(REFERENCE.unpack, found.values()), key=lambda fields: fields[1]):
            if hashlib.sha256(self._file.read(size)).digest() != digest:
                self._file.seek(end)
                return False
        self._references |= found
        return True

    def _column(self, cells: pa.Array) -> pa.Array:
        if cells.type in _BINARY:
            return pa.array([data and self._reference(data) for data in cells.to_pylist()], cells.type)
        fields = list(cells.type)
        parts = [
            self._column(cells.field(place)) if field.name == "bytes" else cells.field(place)
            for place, field in enumerate(fields)
        ]
        return pa.StructArray.from_arrays(parts, fields=fields, mask=cells.is_null())

    def _reference(self, data: bytes) -> bytes:
        if data != self._latest[0]:
            digest = hashlib.sha256(data).digest()
            if digest not in self._references:
                self._references[digest] = REFERENCE.pack(digest, self._file.tell(), len(data))
                with explaining(OSError, "Cannot copy the images", "Free some space, or give another --cache-dir."):
                    self._file.write(data)  # or the reader would blame its source
            self._latest = data, self._references[digest]
        return self._latest[1]


def cache_for(size: int, cache_dir: Path | None) -> Path | None:
    """Return the folder to copy local files of that size to, or None if they are to stay in memory."""
    return cache_dir if size > MEMORY_LIMIT else None


def identity_of(files: Sequence[Path]) -> str:
    """Return a text that changes when any of the files does."""
    return repr([(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files])


def store(
    batches: Batches, schema: pa.Schema, identity: str, cache_dir: Path | None, source: Sequence[Path] | str = ()
) -> Table:
    """Return the rows of `batches` as a table: mapped from `cache_dir` or, without one, in memory.

    The cache has one copy for each `identity`. The first process to ask makes it, the others wait, and `batches` is
    not called while that copy is sound. Outdated copies of `source`, which is local files or the name of a remote
    split, are removed unless a process still has their table.
    """
    if cache_dir is None:
        memory = io.BytesIO()
        table = pa.Table.from_batches(_chunks(batches(Packer(memory))), schema)
        return Table(in_memory(table), pack=Pack(memory.getvalue(), _packed_columns(schema)))
    return _cached(partial(_write_copy, batches), schema, identity, cache_dir, source)


def store_in_parts(parts: Sequence[Part], schema: pa.Schema, identity: str, cache_dir: Path, source: str) -> Table:
    """As `store`, for a download: the parts that were done before an error or a kill are not called again."""
    return _cached(partial(_write_parts, parts), schema, identity, cache_dir, source)


def _packed_columns(schema: pa.Schema) -> frozenset[str]:
    return frozenset(field.name for field in schema if holds_bytes(field.type))


def _cached(
    write: Callable[[pa.Schema, Path, Path], None],
    schema: pa.Schema,
    identity: str,
    cache_dir: Path,
    source: Sequence[Path] | str,
) -> Table:
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    rows = make_private_folder(cache_dir) / f"{name}.v{FORMAT_VERSION}.arrow"
    images = cache_dir / f"{name}-images.v{FORMAT_VERSION}.pack"
    with (
        explaining(OSError, f"Cannot copy the data to {cache_dir}", "Free some space, or give another --cache-dir."),
        FileLock(rows.with_suffix(".lock")),
    ):
        note, pack = cache_dir / f"{name}.source", Pack(images, _packed_columns(schema))
        weakref.finalize(pack, os.close, hold(note))
        state = source if isinstance(source, str) else {str(file.resolve()): file.stat().st_ctime_ns for file in source}
        if state and not note.stat().st_size:
            note.write_text(json.dumps(state), "ascii")
        for other in set(cache_dir.glob("*.source")) - {note}:  # first, so that two never need room
            with suppress(*UNREADABLE):  # as when another process has that copy's lock
                if _is_outdated(other, state):
                    with FileLock(other.with_suffix(f".v{FORMAT_VERSION}.lock"), blocking=False):
                        if remove_unless_held(other):
                            _remove_copy(other)
                            shutil.rmtree(other.with_suffix(f".v{FORMAT_VERSION}{UNFINISHED}"), ignore_errors=True)
        if not (_is_intact(rows) and _is_intact(images, trust_stamp=True)):
            _remove_copy(note)
            write(schema, rows, images)
        shutil.rmtree(rows.with_suffix(UNFINISHED), ignore_errors=True)
        return Table(Dataset.from_file(str(rows)), pack=pack)


def _is_outdated(note: Path, new: dict[str, int] | str) -> bool:
    """Say whether the copy that `note` describes has given way to that of `new`: a name, or its files' ctimes."""
    old = json.loads(note.read_bytes())
    if isinstance(old, str) or isinstance(new, str):
        return bool(old == new)
    made = note.stat().st_mtime_ns  # a file that is older was left out of that copy on purpose
    if old.keys() <= new.keys() and all(new[name] > made for name in new.keys() - old.keys()):
        return True
    folders = {Path(name).parent for name in new}  # elsewhere, a missing file may be on a drive that is away
    near = (file for file in map(Path, old) if file.parent in folders or file.is_relative_to(note.parent.resolve()))
    return any(not file.exists() or file.stat().st_ctime_ns != old[str(file)] for file in near)


def _remove_copy(note: Path) -> None:
    for file in note.parent.glob(f"{note.stem}*"):  # of any version
        if file.suffix not in (".lock", ".source", UNFINISHED):
            file.unlink()


def _write_copy(batches: Batches, schema: pa.Schema, rows: Path, images: Path) -> None:
    with atomic_write(images) as draft, draft.open("wb") as file:
        _write_rows(_chunks(batches(Packer(file))), schema, rows)
    _seal(images, _checksum(images))


def _write_parts(parts: Sequence[Part], schema: pa.Schema, rows: Path, images: Path) -> None:
    """Keep each part's rows in a file of its own until all are there. Their images go straight into the one pack."""
    folder = make_private_folder(rows.with_suffix(UNFINISHED))
    own_rows, draft = [folder / f"{place}.arrow" for place in range(len(parts))], folder / "images"
    draft.touch()
    with draft.open("r+b") as file:
        packer, done = Packer(file), 0
        while done < len(parts) and _is_intact(own_rows[done]) and packer.adopt(_batches_in(own_rows[done])):
            done += 1
        file.truncate()
        for part, own in zip(parts[done:], own_rows[done:], strict=True):
            _write_rows(_chunks(part(packer, own.with_suffix(".download"))), schema, own)
            file.flush()
            own.with_suffix(".download").unlink(missing_ok=True)
    flush(draft)
    _write_rows(_chunks(batch for own in own_rows for batch in _batches_in(own)), schema, rows)
    checksum = _checksum(draft)  # first: it takes long, and only the draft can be resumed
    _seal(draft.replace(images), checksum)


def _write_rows(batches: Iterable[pa.RecordBatch], schema: pa.Schema, rows: Path) -> None:
    with atomic_write(rows) as draft, pa.ipc.new_stream(str(draft), schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    _seal(rows, _checksum(rows))


def _batches_in(rows: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(rows)) as file:
        yield from pa.ipc.open_stream(file)


def _seal(file: Path, checksum: str) -> None:
    os.utime(file, (_MADE_AT, _MADE_AT))
    _save_checksum(file, checksum)


def _chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Join small batches. Readers take few rows at a time, and packed rows are quicker to use in longer runs."""
    waiting, rows, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        rows += len(batch)
        size += batch.get_total_buffer_size()
        if rows >= _ROWS_A_CHUNK or size >= _BYTES_A_CHUNK:
            yield from _joined(waiting)
            waiting, rows, size = [], 0, 0
    yield from _joined(waiting)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    with suppress(pa.ArrowInvalid):  # the categories of two files may be too many for one column's type
        return batches and [pa.concat_batches(batches)]
    return batches


def require_intact(rows: Dataset) -> None:
    """Refuse a copy of the `datasets` library's that has changed since its first use. It never checks its own."""
    for file in (Path(entry["filename"]) for entry in rows.cache_files):
        with FileLock(file.with_suffix(".lock")):
            if not file.with_suffix(".checksum").exists():
                _save_checksum(file, _checksum(file))
            elif not _is_intact(file):
                raise UserError(f"The cached copy in {file.parent} is damaged. Delete that folder, to make it again.")


def _is_intact(file: Path, *, trust_stamp: bool = False) -> bool:
    """Compare a file with its saved checksum. `trust_stamp` spares reading one that was not touched."""
    with suppress(OSError):
        checksum, _, saved_stamp = file.with_suffix(".checksum").read_text("ascii", "replace").partition(" ")
        if trust_stamp and saved_stamp == stamp(file.resolve()).hex():
            return True
        if checksum == _checksum(file):
            if trust_stamp:  # it was only moved or copied
                _save_checksum(file, checksum)
            return True
    return False


def _save_checksum(file: Path, checksum: str) -> None:
    file.with_suffix(".checksum").write_text(f"{checksum} {stamp(file.resolve()).hex()}", "ascii")


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


class MappedFiles:
    """The files that a table is mapped from, if any. Touching a part that was cut off would kill the process."""

    def __init__(self, table: Table) -> None:
        self._states = {file: state for file in table.mapped_files if (state := _size_and_time(file))}
        for file, (size, _) in self._states.items():
            with opened(file) as stream:  # Arrow takes a cut between two batches for the end
                stream.seek(max(0, size - len(_END_OF_STREAM)))
                if stream.read() != _END_OF_STREAM:
                    raise UserError(
                        f"{str(file)!r} ends early, so rows are missing. "
                        "Save or copy the data set again or, if this is a cache, delete its folder."
                    )
        if table.pack and isinstance(images := table.pack.contents, Path):
            self._states[images] = _size_and_time(images) or (0, 0)

    def require_unchanged(self) -> None:
        """Refuse to go on if a file's size or time has changed since the table was opened."""
        for file, state in self._states.items():
            if _size_and_time(file) != state:
                raise UserError(
                    f"{str(file)!r}, which holds the data's rows, was cut, replaced or removed while in use. "
                    "Check its drive, and keep other programs from changing it."
                )


def _size_and_time(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
