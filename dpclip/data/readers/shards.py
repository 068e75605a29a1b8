"""WebDataset shards: tar files in which an image and the files beside it share a stem. Nothing is extracted."""

import gzip
import logging
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from datasets import concatenate_datasets

from dpclip.config.data import SourceSettings
from dpclip.data.keys import first_places
from dpclip.data.names import CLASS_INDEX, MASK_WORDS, is_image_name, is_litter
from dpclip.data.readers import storage
from dpclip.data.readers.fields import SIDECAR_SUFFIXES, Fields, sidecar_fields, tabulate
from dpclip.data.readers.text import Text, opened, reading, require_modest_expansion, storable
from dpclip.data.stages import stage
from dpclip.data.table import Places, Table
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)
SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_IMAGE_BYTES = 256 << 20
_BYTES_A_BATCH = 32 << 20
_SCHEMA = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()})})
_NAMED_PART = re.compile(r"(?P<sample>.*[^/])\.[A-Za-z][A-Za-z_-]*[0-9]{0,2}")
_NUMBERED_PART = re.compile(r"(?P<sample>(.*/)?[^/.]+)\.[0-9]{1,2}")
_MASK = re.compile(rf"\.([a-z]+[_-])*({MASK_WORDS})([_-][a-z]+)*[_-]?[0-9]*$", re.IGNORECASE)
_FAULTS = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
_reading = partial(reading, form="a tar file", remedy="Copy or pack it again", faults=_FAULTS)


def read(files: Sequence[Path], cache_dir: Path | None, config: SourceSettings) -> Table:
    """Return one row for each picture in the shards. The images of large ones are copied to `cache_dir`."""
    index = _Index(Text(config.encoding))
    texts = tabulate(fields for file in files for fields in index.add(file))
    if index.masks:
        logger.warning("%d masks and the like are left out, such as %r.", len(index.masks), index.masks[0])
    images = storage.store(
        lambda packer: (packer.pack(batch) for file in stage(files, "Copying") for batch in _image_batches(file)),
        _SCHEMA,
        storage.identity_of(files) + "pictures",  # older copies hold the masks too
        storage.cache_for(sum(file.stat().st_size for file in files), cache_dir),
        files,
    )
    beside = (folder / "classnames.txt" for folder in files[0].absolute().parents[:2])  # as CLIP_benchmark has it
    is_by_index = CLASS_INDEX in texts.rows.column_names and (config.label_column or CLASS_INDEX).lower() == CLASS_INDEX
    samples = np.array(index.samples, np.int64)
    return replace(
        texts,
        rows=concatenate_datasets([images.rows, texts.rows], axis=1) if texts.rows.num_columns else images.rows,
        holds_its_images=True,
        place=index.places,
        class_file=next(filter(Path.is_file, beside), None) if is_by_index else None,
        parts=index.places.parts(files),
        shared=[("the files of one sample", samples)],
        samples=samples,
        pack=images.pack,
    )


class _Index:
    """Which files of the shards are one sample. Their names alone decide, so no file changes another's."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self.places = Places()
        self.samples: list[int] = []  # for each row, the first row of its sample
        self.masks: list[str] = []

    def add(self, shard: Path) -> Iterator[Fields]:
        """Return the fields of each picture in a shard, in their order. Its other files may lie anywhere in it."""
        names: list[str] = []
        beside: dict[str, Fields] = {}
        with _reading(shard):
            for name, _, file in _members(shard):
                if is_image_name(name):
                    (self.masks if _is_mask(name) else names).append(name)
                elif name.lower().endswith(SIDECAR_SUFFIXES):
                    fields = sidecar_fields(file, f"{shard}/{name}", self._text)
                    if fields.keys() & beside.setdefault(_stem(name), {}).keys():
                        raise UserError(f"{str(shard)!r} holds {name!r} twice. Give each sample a name of its own.")
                    beside[_stem(name)] |= fields
        stems = list(map(_stem, names))
        samples = list(map(_sample, stems))
        start, first = len(self.samples), first_places(samples)
        self.samples += (start + first[sample] for sample in samples)
        self.places.start(repr(str(shard)), "image")
        self.places.numbers.extend(range(1, len(names) + 1))
        return (beside.get(sample, {}) | beside.get(stem, {}) for sample, stem in zip(samples, stems, strict=True))


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _sample(stem: str) -> str:
    """`7.left` and `7.1` are parts of sample `7`. Dates and DICOM's dotted numbers are names of their own."""
    while found := _NAMED_PART.fullmatch(stem) or _NUMBERED_PART.fullmatch(stem):
        stem = found["sample"]
    return stem


def _is_mask(name: str) -> bool:
    """Whether an image's name says that it is a mask, a depth map or the like."""
    return bool(_MASK.search(_stem(name)))


def _image_batches(shard: Path) -> Iterator[pa.RecordBatch]:
    cells, held = [], 0
    with _reading(shard):
        for name, size, file in _members(shard):
            if is_image_name(name) and not _is_mask(name):
                cells.append({"bytes": file.read() if size <= MAX_IMAGE_BYTES else None, "path": storable(name)})
                held += size
                if held > _BYTES_A_BATCH:
                    yield pa.record_batch([cells], schema=_SCHEMA)
                    cells, held = [], 0
    if cells:
        yield pa.record_batch([cells], schema=_SCHEMA)


class _LimitedFile:
    """A shard's bytes, which stop before they expand too far: `tarfile` reads a header of any size."""

    def __init__(self, shard: Path, file: IO[bytes]) -> None:
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        self._file: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
        self.tell, self.seek, self.seekable = self._file.tell, self._file.seek, self._file.seekable
        self.require_room = partial(require_modest_expansion, shard, shard.stat().st_size)
        self.at_end_mark = False

    def read(self, size: int) -> bytes:
        """Return the next bytes, and note whether they are the mark at a tar file's end."""
        self.require_room(self.tell() + size)
        data = self._file.read(size)
        self.at_end_mark = data == bytes(tarfile.BLOCKSIZE)
        return data


def _members(shard: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Yield each file's name, size and contents."""
    with opened(shard) as file, _reading(shard):
        source: Any = _LimitedFile(shard, file)
        with tarfile.open(fileobj=source, mode="r:") as archive:
            total = 0
            for member in archive:
                total += member.size  # a sparse member is larger than its bytes
                source.require_room(total)
                name = posixpath.normpath(member.name)
                if is_litter(name):
                    continue
                if member.islnk() or member.issym():
                    raise UserError(f"{name!r} in {str(shard)!r} is a link. Pack the file itself (tar -h).")
                if member.isfile() and (content := archive.extractfile(member)):
                    yield name, member.size, content
        if not source.at_end_mark:  # tarfile takes a damaged or missing header for the end
            raise tarfile.ReadError("it ends early, or a header is damaged")
