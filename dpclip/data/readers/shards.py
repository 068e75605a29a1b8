"""WebDataset shards: tar files in which an image and the files beside it share a stem. Nothing is extracted."""

import gzip
import logging
import posixpath
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from datasets import concatenate_datasets

from dpclip.config.data import SourceSettings
from dpclip.data.names import CLASS_INDEX, is_image_name, is_litter
from dpclip.data.readers.fields import SIDECAR_SUFFIXES, Fields, sidecar_fields, tabulate
from dpclip.data.readers.samples import is_picture, sample_of, stem_of
from dpclip.data.readers.storage import stored
from dpclip.data.readers.text import Text, opened, require_modest_expansion, storable
from dpclip.data.table import Places, Table, sharing
from dpclip.utils.errors import UserError, first_line

logger = logging.getLogger(__name__)
_CLASS_FILE = "classnames.txt"
SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_IMAGE_BYTES = 256 << 20
_BYTES_A_BATCH = 32 << 20
_SCHEMA = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()})})
_FAULTS = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


def read(files: Sequence[Path], cache_dir: Path | None, config: SourceSettings) -> Table:
    index, size = _Index(Text(config.encoding)), sum(file.stat().st_size for file in files)
    texts = tabulate(fields for file in files for fields in index.add(file))
    if index.passed_over:
        logger.warning("%d masks and the like are left out, such as %r.", len(index.passed_over), index.passed_over[0])
    images = stored(lambda into: map(into.packed, _image_batches(files)), _SCHEMA, files, size, cache_dir, "pictures")
    rows = concatenate_datasets([images.rows, texts.rows], axis=1) if texts.rows.num_columns else images.rows
    beside = (folder / _CLASS_FILE for folder in files[0].absolute().parents[:2])  # as CLIP_benchmark has it
    is_by_index = CLASS_INDEX in texts.rows.column_names and (config.label_column or CLASS_INDEX).lower() == CLASS_INDEX
    class_file = next(filter(Path.is_file, beside), None) if is_by_index else None
    found = replace(texts, rows=rows, holds_its_images=True, place=index.places, class_file=class_file)
    return replace(found, shared=index.shared, samples=index.leaders, pack=images.pack)


class _Index:
    def __init__(self, text: Text) -> None:
        self._text, self.places = text, Places("image")
        self.shared: list[tuple[int, int, str]] = []
        self.leaders: list[int] = []  # for each row, its sample's first image by name
        self.passed_over: list[str] = []

    def add(self, shard: Path) -> Iterator[Fields]:
        """One for each picture, in their order. Its other files may lie anywhere in the shard."""
        names: list[str] = []
        beside: dict[str, Fields] = {}
        for name, _, file in _members(shard):
            if is_image_name(name):
                (names if is_picture(name) else self.passed_over).append(name)
            elif name.lower().endswith(SIDECAR_SUFFIXES):
                fields = sidecar_fields(file, f"{shard}/{name}", self._text)
                if fields.keys() & beside.setdefault(stem_of(name), {}).keys():
                    raise UserError(f"{str(shard)!r} holds {name!r} twice. Give each sample a name of its own.")
                beside[stem_of(name)] |= fields
        stems, start = list(map(stem_of, names)), len(self.leaders)
        samples = list(map(sample_of, stems))
        first = {samples[row]: start + row for row in sorted(range(len(names)), key=names.__getitem__, reverse=True)}
        self.leaders += map(first.__getitem__, samples)
        self.shared += sharing(enumerate(samples, start), "the files of one sample")
        self.places.start(repr(str(shard)))
        self.places.numbers.extend(range(1, len(names) + 1))
        return (beside.get(sample, {}) | beside.get(stem, {}) for sample, stem in zip(samples, stems, strict=True))


def _image_batches(shards: Sequence[Path]) -> Iterator[pa.RecordBatch]:
    for shard in shards:
        cells, held = [], 0
        for name, size, file in _members(shard):
            if is_image_name(name) and is_picture(name):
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
