"""Parquet files, read without a network request or the default cache of `datasets`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa
from datasets import Features
from datasets.table import table_cast
from pyarrow import parquet

from dpclip.data.names import DOWNLOAD_COLUMNS, IMAGE_COLUMNS, INDEX_KEY, folded
from dpclip.data.readers import storage
from dpclip.data.readers.text import max_expanded_size, reading, require_modest_expansion
from dpclip.data.stages import stage
from dpclip.data.table import Table
from dpclip.utils.errors import UserError, explaining

SUFFIXES = (".parquet", ".parq", ".pq")
_LEAST_ROWS, _MOST_ROWS = 8, 256  # decoded at a time
_BUFFER = 1 << 20  # without one, a row group's whole column is read at once
_reading = partial(reading, form="Parquet", remedy="Export it again", faults=(pa.ArrowException, OSError))


def read(files: Sequence[Path], image_roots: tuple[Path, ...], cache_dir: Path | None) -> Table:
    """Return the rows of local Parquet files as one table. Large ones are copied to `cache_dir`."""
    with _reading(files[0]):
        schema = parquet.read_schema(files[0])
    for field in schema:
        with explaining(
            (ValueError, TypeError), f"Cannot read the column {field.name!r}", "Cast it to text, or drop it."
        ):
            Features.from_arrow_schema(pa.schema([field]))
    parts, size = [], 0
    for file in files:
        with _reading(file):
            if not are_alike(parquet.read_schema(file), schema):
                raise UserError(f"{file} and {files[0]} differ in their columns or classes. Name matching files only.")
            metadata = parquet.read_metadata(file)
        parts.append((file, metadata.num_rows))
        size += sum(_group_sizes(metadata))

    def batches(packer: storage.Packer) -> Iterator[pa.RecordBatch]:
        for file in stage(files, "Reading files"):
            with _reading(file):
                yield from packed_batches(file, str(file), file.stat().st_size, schema, packer)

    table = storage.store(batches, schema, storage.identity_of(files), storage.cache_for(size, cache_dir), files)
    return replace(table, image_roots=image_roots, parts=parts)


def is_index(file: Path) -> bool:
    """Say whether this only describes a folder's images: img2dataset's table, or the output of `dpclip embed`."""
    if file.name.lower().endswith(SUFFIXES):
        with suppress(pa.ArrowException, OSError):  # reading it will say why
            schema = parquet.read_schema(file)
            has_images = set(map(folded, schema.names)) & set(map(folded, IMAGE_COLUMNS))
            return INDEX_KEY in (schema.metadata or {}) or (set(schema.names) >= DOWNLOAD_COLUMNS and not has_images)
    return False


def are_alike(first: pa.Schema, second: pa.Schema) -> bool:
    """Say whether two files have the same columns, down to the class names and `Image` types in their metadata."""
    if not first.equals(second):
        return False
    return first.metadata == second.metadata or Features.from_arrow_schema(first) == Features.from_arrow_schema(second)


def packed_batches(
    file: Path | IO[bytes], name: str, size: int, schema: pa.Schema, packer: storage.Packer
) -> Iterator[pa.RecordBatch]:
    """Yield a file's rows in `schema`, packed, and refuse a file that expands too far beyond its `size`."""
    with parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False) as reader:
        sizes = _group_sizes(reader.metadata)
        require_modest_expansion(name, size, sum(sizes))
        rows = max_expanded_size(size) // max([1, *sizes])  # each row may repeat a value as large as its whole group
        kept = 0  # the footer counts a repeated value once, so the limit also holds for what is really kept
        rows = min(max(rows, _LEAST_ROWS), _MOST_ROWS)
        batches = reader.iter_batches(rows, use_threads=False)
        for batch in stage(batches, "Reading rows", math.ceil(reader.metadata.num_rows / rows)):
            is_cast = not batch.schema.equals(schema)  # to the features on a Hub data set's card
            for packed in map(packer.pack, table_cast(pa.table(batch), schema).to_batches() if is_cast else [batch]):
                kept += _plain_size(packed)
                require_modest_expansion(name, size, kept)
                yield packed


def _plain_size(batch: pa.RecordBatch) -> int:
    """Each batch of a categorical column comes with all the categories, which are no expansion of its rows."""
    return sum((own.indices if pa.types.is_dictionary(own.type) else own).nbytes for own in batch.columns)


def _group_sizes(metadata: parquet.FileMetaData) -> list[int]:
    return [metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)]
