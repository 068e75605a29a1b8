"""WebDataset shards: tar files in which an image and the files beside it share a stem. Nothing is extracted."""

import gzip
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from datasets import concatenate_datasets

from dpclip.data.names import is_image_name, is_litter
from dpclip.data.readers.fields import SIDECAR_SUFFIXES, Fields, sidecar_fields, tabulate
from dpclip.data.readers.refusals import opened, require_modest_expansion
from dpclip.data.readers.storage import stored
from dpclip.data.readers.text import storable
from dpclip.data.table import Places, Table, sharing
from dpclip.errors import UserError, first_line

SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_IMAGE_BYTES = 256 << 20
_BYTES_A_BATCH = 32 << 20
_SCHEMA = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()})})
_FAULTS = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


def read(files: Sequence[Path], cache_dir: Path | None) -> Table:
    places = Places("image")
    shared: list[tuple[int, int, str]] = []
    texts = tabulate(fields for file in files for fields in _samples(file, places, shared))
    rows = stored(_image_batches(files), _SCHEMA, files, sum(file.stat().st_size for file in files), cache_dir)
    if texts.rows.num_columns:
        rows = concatenate_datasets([rows, texts.rows], axis=1)
    return replace(texts, rows=rows, holds_its_images=True, place=places, shared=shared)


def _samples(shard: Path, places: Places, shared: list[tuple[int, int, str]]) -> Iterator[Fields]:
    """One for each image, in their order. Its other files may lie anywhere in the shard."""
    stems: list[str] = []
    beside: dict[str, Fields] = {}
    for name, _, file in _members(shard):
        stem, suffix = posixpath.splitext(name)
        if is_image_name(name):
            stems.append(stem)
        elif suffix.lower() in SIDECAR_SUFFIXES:
            fields = sidecar_fields(file, f"{shard}/{name}")
            if fields.keys() & beside.setdefault(stem, {}).keys():
                raise UserError(f"{str(shard)!r} holds {name!r} twice. Give each sample a name of its own.")
            beside[stem] |= fields
    uses = ((row, stem) for row, stem in enumerate(stems, len(places.numbers)) if stem in beside)
    shared += sharing(uses, "the files of one stem")
    places.start(repr(str(shard)))
    places.numbers.extend(range(1, len(stems) + 1))
    return (beside.get(stem, {}) for stem in stems)


def _image_batches(shards: Sequence[Path]) -> Iterator[pa.RecordBatch]:
    for shard in shards:
        cells, held = [], 0
        for name, size, file in _members(shard):
            if is_image_name(name):
                data = file.read() if size <= MAX_IMAGE_BYTES else None
                cells.append({"bytes": data, "path": storable(name)})
                if (held := held + size) > _BYTES_A_BATCH:
                    yield pa.record_batch([cells], schema=_SCHEMA)
                    cells, held = [], 0
        if cells:
            yield pa.record_batch([cells], schema=_SCHEMA)


class _Guarded:
    """A shard's bytes. It stops before they expand too far, and its faults name the shard."""

    def __init__(self, shard: Path, file: IO[bytes]) -> None:
        self._shard, self._size = shard, shard.stat().st_size
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        self._file: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
        self.tell, self.seekable = self._file.tell, self._file.seekable
        self.at_end_mark = False

    def require_room(self, end: int) -> None:
        require_modest_expansion(self._shard, self._size, end)

    def seek(self, position: int) -> None:
        self.require_room(position)
        self._file.seek(position)

    def read(self, size: int) -> bytes:
        self.require_room(self.tell() + size)
        try:
            data = self._file.read(size)
        except _FAULTS as error:
            raise _damaged(self._shard, first_line(error)) from error
        if len(data) < size:
            raise _damaged(self._shard, "it ends early")
        self.at_end_mark = data == bytes(tarfile.BLOCKSIZE)
        return data


def _members(shard: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with opened(shard) as file:
        source: Any = _Guarded(shard, file)
        try:
            with tarfile.open(fileobj=source, mode="r:") as archive:
                total = 0
                for member in archive:
                    source.require_room(total := total + member.size)  # a sparse member is larger than its bytes
                    name = posixpath.normpath(member.name)
                    if member.isfile() and not is_litter(name) and (content := archive.extractfile(member)):
                        yield name, member.size, content
                    elif (member.islnk() or member.issym()) and not is_litter(name):
                        raise UserError(f"{name!r} in {str(shard)!r} is a link. Pack the file itself (tar -h).")
        except _FAULTS as error:
            raise _damaged(shard, first_line(error)) from error
        if not source.at_end_mark:  # tarfile takes a damaged header for the end
            raise _damaged(shard, "a header is damaged")


def _damaged(shard: Path, fault: str) -> UserError:
    return UserError(f"Cannot read {str(shard)!r} as a tar file ({fault}). Copy or pack it again.")
