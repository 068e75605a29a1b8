"""Each distinct image of a table, once. Its cells then hold a reference in place of the bytes."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from dpclip.data.readers.text import opened
from dpclip.utils.errors import explaining

_REFERENCE = struct.Struct("<32sQQ")  # SHA-256, offset, size
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def holds_bytes(kind: pa.DataType) -> bool:
    """Any such column may be named as the images, so all are packed."""
    return kind in _BINARY or (pa.types.is_struct(kind) and any(f.name == "bytes" and f.type in _BINARY for f in kind))


def digest_in(reference: bytes) -> bytes:
    return reference[:32]


@dataclass(frozen=True)
class Pack:
    """The bytes that references point into. An offset depends on other rows, so a reference is never a key."""

    contents: bytes | Path

    def read(self, reference: bytes) -> bytes:
        _, offset, size = _REFERENCE.unpack(reference)
        if isinstance(self.contents, bytes):
            return self.contents[offset : offset + size]
        with opened(self.contents) as file:  # anew, since threads and forked workers would share its position
            file.seek(offset)
            return file.read(size)

    def unpacked(self, cell: Any) -> Any:
        """A cell of a packed column, as the source has it."""
        if isinstance(cell, dict):
            return cell | {"bytes": self.unpacked(cell["bytes"])}
        return cell and self.read(cell)


class Packer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._references: dict[bytes, bytes] = {}
        self._latest = (b"", b"")  # an image's rows are mostly neighbours, and comparing is quicker than hashing

    def packed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = [self._column(column) if holds_bytes(column.type) else column for column in batch.columns]
        return pa.record_batch(columns, schema=batch.schema)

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
                self._references[digest] = _REFERENCE.pack(digest, self._file.tell(), len(data))
                with explaining(OSError, "Cannot copy the images", "Free some space, or give another --cache-dir."):
                    self._file.write(data)  # or the reader would blame its source
            self._latest = data, self._references[digest]
        return self._latest[1]
