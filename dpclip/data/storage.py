"""Where rows that hold their images are kept: in memory, or mapped from a private cache."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from datasets import Dataset

from dpclip.data.table import in_memory
from dpclip.errors import UserError, first_line
from dpclip.files import make_private_folder

FORMAT_VERSION = 1  # in each copy's name


def stored(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[Path], cache_dir: Path | None
) -> Dataset:
    """`batches` come from `files`, and are not read if the cache has a copy of those as they now are."""
    if cache_dir is None:
        return in_memory(pa.Table.from_batches(batches, schema))
    states = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    fingerprint = hashlib.sha256(repr(states).encode()).hexdigest()[:32]
    mapped = make_private_folder(cache_dir) / f"{fingerprint}.v{FORMAT_VERSION}.arrow"
    try:
        if not mapped.exists():
            with TemporaryDirectory(dir=cache_dir) as scratch:
                draft = Path(scratch, mapped.name)
                with pa.ipc.new_stream(str(draft), schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
                draft.replace(mapped)
    except OSError as error:
        raise UserError(
            f"Cannot copy the data to {cache_dir} ({first_line(error)}). Free some space, or give another --cache-dir."
        ) from error
    return Dataset.from_file(str(mapped))
