"""Local Parquet files, read without a network request or the default cache of `datasets`."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from datasets import Dataset
from pyarrow import parquet

from dpclip.data.table import SPLIT_WORDS, Source, Table, canonical_split, in_memory
from dpclip.errors import UserError, first_line
from dpclip.files import make_private_folder

SUFFIXES = (".parquet", ".parq", ".pq")
MEMORY_LIMIT = 1 << 30  # larger tables are memory-mapped from the cache, where there is one
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])")


def files_below(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES and path.is_file())
    return sorted(p for p in found if not any(part.startswith(".") for part in p.relative_to(folder).parts))


def _split_named_in(name: str) -> str | None:
    words = _SPLIT_WORD.findall(name.lower())
    return canonical_split(words[-1]) if words else None


def open_files(name: str, files: Sequence[Path], cache_dir: Path | None) -> Source:
    split = _split_named_in(Path(name).name) or "train"
    return Source(name, {split: partial(_read, files, (), cache_dir)}, own_split=split)


def open_folder(folder: Path, files: Sequence[Path], cache_dir: Path | None) -> Source:
    """Splits follow the names, as on the Hub: `data/train-00000-of-00002.parquet` or `train/0.parquet`."""
    named = {file: _split_named_in(str(file.relative_to(folder))) for file in files}
    splits: dict[str, list[Path]] = {}
    for file, split in named.items():
        splits.setdefault(split or (file.stem if any(named.values()) else "train"), []).append(file)
    return Source(str(folder), {split: partial(_read, group, (folder,), cache_dir) for split, group in splits.items()})


def _read(files: Sequence[Path], image_roots: tuple[Path, ...], cache_dir: Path | None) -> Table:
    if len({file.parent for file in files}) == 1:  # else one file's rows could find another's images
        image_roots = (files[0].parent, *image_roots)
    with _blaming(files[0]):
        schema = parquet.read_schema(files[0])
    batches = _batches(files, schema)
    if cache_dir is None or sum(file.stat().st_size for file in files) <= MEMORY_LIMIT:
        return Table(in_memory(pa.Table.from_batches(batches, schema)), image_roots)
    mapped = make_private_folder(cache_dir) / f"{_fingerprint(files)}.arrow"
    if not mapped.exists():
        with TemporaryDirectory(dir=cache_dir) as scratch:
            draft = Path(scratch, mapped.name)
            with pa.ipc.new_stream(str(draft), schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            draft.replace(mapped)
    return Table(Dataset.from_file(str(mapped)), image_roots)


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


def _fingerprint(files: Sequence[Path]) -> str:
    states = [(str(file.resolve()), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:32]
