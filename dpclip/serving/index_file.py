"""The Parquet file of an index: its metadata, and writing and reading it a part at a time."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import parquet
from pydantic import TypeAdapter

from dpclip.data.names import INDEX_KEY
from dpclip.data.stages import in_threads
from dpclip.gradients.linear import frozen_product
from dpclip.utils.errors import UserError, explaining

FORMAT_VERSION = 2
ARE_PRIVATE = (
    "Embeddings of private data are private, whatever the model's ε: each one reveals its own input. "
    "Protect this file, and any index of it, like the data itself."
)
EMBEDDING, ORIGIN = "embedding", "origin"
OWN_COLUMNS = ("id", "row", "image", "caption")  # a kept column of the same name takes the place of each
ROWS_AT_ONCE, _ROWS_A_BLOCK = 4096, 1024  # in a row group, and in one product
_BYTES_A_READ = 1 << 20
_FAULTS = (OSError, pa.ArrowException, LookupError, TypeError, ValueError, AttributeError, OverflowError)
# Thrift: a data page, its two sizes, its number of values, and the encoding PLAIN.
_PLAIN_PAGE = re.compile(rb"\x15\x00(?:\x15[\x80-\xff]*[\x00-\x7f]){2}\x2c\x15([\x80-\xff]*[\x00-\x7f])\x15\x00")
Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class About:
    """What made an index. The fields with defaults are those that version 1 may lack."""

    model: str
    image_size: int | None
    side: Literal["image", "text"]
    fingerprint: dict[str, str]
    revision: str | None = None
    preprocessing: list[float] | None = None  # `Model.preprocessing` of that side
    long_text: Literal["windows", "cut"] | None = None
    keep: dict[str, str] = field(default_factory=dict)  # each kept column's name here, and in the data
    id_column: str | None = None  # as --id-column named it, by its name here


_ABOUT = TypeAdapter(About)


def write(file: IO[bytes], about: About, rows: pa.Table, width: int, vectors: Callable[[slice], Vectors]) -> None:
    """Write `rows` with their vectors. Those of a row group are one plain page, so that they need no decoding."""
    column = pa.field(EMBEDDING, pa.list_(pa.float32(), width))
    metadata = {INDEX_KEY: json.dumps({"format_version": FORMAT_VERSION} | asdict(about))}
    schema = rows.schema.append(column).with_metadata(metadata)
    options = {"compression": dict.fromkeys(rows.column_names, "snappy"), "data_page_size": 1 << 30}
    options |= dict.fromkeys(["use_dictionary", "write_statistics"], rows.column_names)
    with parquet.ParquetWriter(file, schema, data_page_version="1.0", **options) as writer:
        for start in range(0, len(rows), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            values = pa.FixedSizeListArray.from_arrays(vectors(part).ravel(), width)
            writer.write_table(rows[part].append_column(column, values))


class IndexFile:
    """An open index of any version. It reads the file as it was opened, even if that is replaced meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.explaining_damage():
            self._file = pa.OSFile(str(path))
            self._parquet = parquet.ParquetFile(self._file, buffer_size=_BYTES_A_READ, pre_buffer=False)
            schema = self._parquet.schema_arrow
            if INDEX_KEY not in (schema.metadata or {}):
                raise ValueError("it does not name the model that made it")
            stated = json.loads(schema.metadata[INDEX_KEY])
            if stated["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} is from a later dpclip. Upgrade to read it.")
            self.about = _ABOUT.validate_python(stated)
            self.width: int = schema.field(EMBEDDING).type.list_size
        self.columns = [name for name in schema.names if name != EMBEDDING]
        metadata = self._parquet.metadata
        self._groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        self._leaf = next(at for at, own in enumerate(self._parquet.schema) if own.path.startswith(f"{EMBEDDING}."))

    def __len__(self) -> int:
        return self._parquet.metadata.num_rows

    def close(self) -> None:
        self._file.close()

    def explaining_damage(self) -> AbstractContextManager[None]:
        """Return a context that blames this file for what goes wrong in reading it."""
        remedy = "Give a file as `dpclip embed` wrote it."
        return explaining(_FAULTS, f"Cannot read {self.path} as embeddings", remedy)

    def vectors(self) -> Iterator[Vectors]:
        """Yield all vectors in order, some at a time."""
        with self.explaining_damage():
            if spans := self._spans(_ROWS_A_BLOCK):
                yield from map(self._read, spans)
                return
            for group in range(len(self._groups)):
                for batch in self._batches(group, [EMBEDDING]):
                    yield np.array(batch[0].flatten(), np.float32).reshape(len(batch), self.width)

    def products(self, queries: Vectors) -> Iterator[Vectors]:
        """Yield the inner products of all vectors with `queries`, as (some rows, queries)."""
        with self.explaining_damage():
            # One query waits for memory, so each thread multiplies what it has just read into its cache.
            if len(queries) == 1 and (spans := self._spans(max(1, _BYTES_A_READ // 4 // self.width))):
                yield from in_threads(lambda span: self._read(span) @ queries.T, spans)
            else:
                weight = torch.tensor(queries)
                yield from (frozen_product(torch.from_numpy(block), weight).numpy() for block in self.vectors())

    def _read(self, span: tuple[int, int]) -> Vectors:
        size, offset = span
        if self._file.get_stream(offset, size).readinto(values := np.empty(size // 4, "<f4")) != size:
            raise OSError("it ends too soon")
        return values.reshape(-1, self.width)

    def _spans(self, rows: int) -> list[tuple[int, int]]:
        """Return the size and the offset of every so many vectors, or nothing if they need decoding."""
        spans, step = [], 4 * self.width * rows
        for group in self._groups:
            if (start := self._plain_values(group)) is None:
                return []
            end = start + 4 * self.width * group.num_rows
            spans += [(min(step, end - offset), offset) for offset in range(start, end, step)]
        return spans

    def _plain_values(self, group: Any) -> int | None:
        """Return where a row group's vectors lie in the file, unless another writer has packed or split them."""
        chunk, count = group.column(self._leaf), group.num_rows * self.width
        is_raw = chunk.compression == "UNCOMPRESSED" and chunk.physical_type == "FLOAT"
        if not (page := is_raw and _PLAIN_PAGE.match(self._file.read_at(32, chunk.data_page_offset))):
            return None
        in_first_page = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(page[1])) // 2
        if chunk.has_dictionary_page or in_first_page != count:
            return None
        return chunk.data_page_offset + chunk.total_compressed_size - 4 * count

    def _batches(self, group: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._parquet.iter_batches(_ROWS_A_BLOCK, [group], columns, use_threads=False)

    def table(self) -> pa.Table:
        """Return all rows, without their vectors."""
        with self.explaining_damage():
            return self._parquet.read(self.columns).select(self.columns).replace_schema_metadata()

    def rows_at(self, places: NDArray[np.int64]) -> dict[int, dict[str, Any]]:
        """Return these rows by their places, with the columns that are meant for the user."""
        wanted, columns = np.unique(places), [name for name in self.columns if name != ORIGIN]
        rows: dict[int, dict[str, Any]] = {}
        end = 0
        with self.explaining_damage():
            for number, group in enumerate(self._groups):
                start, end = end, end + group.num_rows
                own = wanted[slice(*wanted.searchsorted([start, end]))]
                for batch in self._batches(number, columns) if len(own) else ():
                    here, own = np.split(own, [own.searchsorted(start + len(batch))])
                    rows.update(zip(here.tolist(), batch.select(columns).take(here - start).to_pylist(), strict=True))
                    start += len(batch)
                    if not len(own):
                        break
        return rows
