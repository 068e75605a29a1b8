"""Local Parquet files, read without a network request or the default cache of `datasets`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from dpclip.data.limits import require_modest_expansion
from dpclip.data.storage import stored
from dpclip.data.table import Table
from dpclip.errors import UserError, first_line

SUFFIXES = (".parquet", ".parq", ".pq")
MEMORY_LIMIT = 1 << 30  # larger tables are memory-mapped from the cache, where there is one


def read(files: Sequence[Path], image_roots: tuple[Path, ...], cache_dir: Path | None) -> Table:
    with _blaming(files[0]):
        schema = parquet.read_schema(files[0])
    is_large = sum(map(_expanded_size, files)) > MEMORY_LIMIT
    return Table(stored(_batches(files, schema), schema, files, cache_dir if is_large else None), image_roots)


def _expanded_size(file: Path) -> int:
    with _blaming(file):
        metadata = parquet.read_metadata(file)
    size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    require_modest_expansion(file, file.stat().st_size, size)
    return size


def _batches(files: Sequence[Path], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for file in files:
        with _blaming(file), parquet.ParquetFile(file) as reader:
            if not reader.schema_arrow.equals(schema):
                raise UserError(f"{file} and {files[0]} differ in their columns. Name matching files only.")
            yield from reader.iter_batches(batch_size=256)


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {file} as Parquet ({first_line(error)}). Export it again.") from error
