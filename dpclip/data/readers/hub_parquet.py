"""A Hub data set in Parquet. `datasets` names its files, and would copy every row. They are read where they lie."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import DatasetBuilder, Features
from filelock import FileLock
from huggingface_hub import HfFileSystem
from pyarrow import parquet

from dpclip.data.packing import Packer
from dpclip.data.readers import storage
from dpclip.data.readers.parquet import are_alike, packed_batches
from dpclip.data.readers.text import reading
from dpclip.data.table import Table
from dpclip.utils import progress
from dpclip.utils.errors import UNREADABLE
from dpclip.utils.files import make_private_folder, write_json
from dpclip.utils.hub import fetching

FORMAT_VERSION = 1
SUFFIXES = {"parquet", "geoparquet", "gpq"}  # as `datasets` knows it
_BLOCKS: dict[str, Any] = {"block_size": 16 << 20, "cache_type": "blockcache", "cache_options": {"maxblocks": 8}}


@dataclass(frozen=True)
class Listing:
    """With this and the copies, a cache needs no network."""

    files: dict[str, list[str]]  # each split's, as addresses that name their commit
    features: dict[str, Any]
    is_declared: bool  # whether the features are the card's, and not the first file's

    @classmethod
    def of(cls, builder: DatasetBuilder) -> "Listing | None":
        """None unless the data set is just its Parquet files, in full."""
        config = builder.config
        if builder.name != "parquet" or config.columns or config.filters or config.on_bad_files != "error":
            return None
        files = {str(split): list(urls) for split, urls in config.data_files.items()}
        urls = [url for own in files.values() for url in own]
        if not urls or not all(url.startswith("hf://") and url.rpartition(".")[2] in SUFFIXES for url in urls):
            return None
        features = builder.info.features or Features.from_arrow_schema(_schema(urls[0]))
        return cls(files, features.to_dict(), builder.info.features is not None)

    @classmethod
    def load(cls, path: Path) -> "Listing | None":
        with suppress(*UNREADABLE):
            stored = json.loads(path.read_bytes())
            if stored.pop("format_version") == FORMAT_VERSION:
                return cls(**stored)
        return None

    def save(self, path: Path) -> None:
        with FileLock(make_private_folder(path.parent) / "lock"):
            write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})

    def read(self, repo_id: str, split: str, cache_dir: Path | None) -> Table:
        schema = Features.from_dict(self.features).arrow_schema
        batches = partial(_batches, repo_id, self.files[split], schema)
        if cache_dir is None:
            return storage.held(batches, schema)
        return storage.cached(batches, schema, json.dumps([self.files[split], self.features]), cache_dir)

    def has_one_header(self, cache_dir: Path | None) -> bool:
        """Otherwise the first file would decide how the others are read."""
        name = hashlib.sha256(json.dumps(self.files).encode()).hexdigest()[:32]
        passed = cache_dir and cache_dir / f"{name}.columns-checked"
        if self.is_declared or (passed and passed.exists()):
            return True
        is_alike = share_a_header([url for urls in self.files.values() for url in urls])
        if is_alike and passed:
            passed.touch()
        return is_alike


def share_a_header(urls: list[str]) -> bool:
    first, *others = map(_schema, urls)
    return all(are_alike(first, other) for other in others)


def _schema(url: str) -> pa.Schema:
    with HfFileSystem().open(url, "rb") as file:
        return parquet.read_schema(file)


def _batches(repo_id: str, urls: list[str], schema: pa.Schema, packer: Packer) -> Iterator[pa.RecordBatch]:
    with progress.bar(desc=f"Reading {repo_id}", total=len(urls), unit="file", leave=False, delay=2) as bar:
        for url in urls:
            with (
                fetching("data set", repo_id),
                reading(url, "Parquet", "Ask the data set's owners to mend it", faults=pa.ArrowException),
                HfFileSystem().open(url, "rb", **_BLOCKS) as file,
            ):
                yield from packed_batches(file, url, file.size, schema, packer)
            bar.update()
