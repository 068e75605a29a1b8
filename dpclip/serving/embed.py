"""`dpclip embed`: write a source's embeddings to a Parquet file."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from pyarrow import parquet
from torch.nn import functional

from dpclip.config.serving import EmbedConfig
from dpclip.data.keys import first_places
from dpclip.data.pair_checks import markup_refusals
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.encoding.embedder import Embedder
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.serving.file_format import ARE_PRIVATE, FORMAT_VERSION, METADATA_KEY, ROWS_AT_ONCE
from dpclip.utils.errors import UserError, explaining, refuse
from dpclip.utils.hub import is_hub_id
from dpclip.utils.launch import start_accelerator, world_of

logger = logging.getLogger(__name__)
Item = tuple[int, str | None]  # a row, and a caption of it


@dataclass(frozen=True)
class Embedded:
    """What `embed` wrote, as text or JSON."""

    output: str
    side: str
    rows: int
    width: int
    left_out: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"note": ARE_PRIVATE}

    def __str__(self) -> str:
        wrote = f"Wrote {self.rows} {self.side} embeddings of width {self.width} to {self.output}."
        left_out = f" {self.left_out} were unreadable and left out." if self.left_out else ""
        return f"{wrote}{left_out}\n{ARE_PRIVATE}"


def embed(config: EmbedConfig) -> Embedded:
    """Embed each distinct image, or each caption. Every process encodes a share, and the main one writes.

    Args:
        config: The model, the source and the new file.

    Returns:
        The file's path and size. It has mode 0600, and appears whole or not at all.
    """
    if config.data is None or config.output is None:
        raise UserError("Name a source with --data, and a new .parquet file with --output.")
    world = world_of(start_accelerator(spends=False))
    path = Path(config.output).expanduser()
    if os.path.lexists(path):
        raise UserError(f"{path} exists, and nothing is overwritten. Choose another --output.")
    encoder = load_encoder(config.model, image_size=config.image_size, any_kind=config.side == "image", how=config)
    encoder.model.to(world.device)
    source = open_source(config.data, config.cache_folder, config)
    split = source.training_split(config.split)
    if len(source.splits) > 1:
        logger.info("Embedding the split %r. --split names another.", split)
    records = Records(source.splits[split](), config)
    refuse(markup_refusals(records) if config.side == "text" else (), config.accept)
    embedder = Embedder(Tuning(encoder), world, config.micro_batch_size, long_text=config.long_text)
    schema = _schema(embedder.tuning, config)

    items = islice(_items(records, config.side), config.eval_limit)
    seen = written = 0
    with _new_parquet_file(path, schema) if world.is_main else nullcontext() as writer:
        while some := list(islice(items, ROWS_AT_ONCE)):
            batch = pa.table(_columns(records, embedder, config.side, some, written), schema=schema)
            if writer:
                writer.write_table(batch)
            seen += len(some)
            written += len(batch)
        if not written:
            raise UserError(f"The data has no usable {config.side}. Check its columns.")
    return Embedded(str(path), config.side, written, encoder.width, seen - written)


@contextmanager
def _new_parquet_file(path: Path, schema: pa.Schema) -> Iterator[parquet.ParquetWriter]:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with explaining(OSError, f"Cannot write {path}", "Choose another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600)
        try:
            with parquet.ParquetWriter(draft, schema) as writer:
                yield writer
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _schema(tuning: Tuning, config: EmbedConfig) -> pa.Schema:
    """Its metadata lets `search` find the model again, and know it."""
    encoder = tuning.encoder
    model = encoder.name if is_hub_id(encoder.name) or not encoder.name else str(Path(encoder.name).absolute())
    about = {
        "format_version": FORMAT_VERSION,
        "model": model or config.model,
        "revision": encoder.commit,
        "image_size": config.image_size,
        "side": config.side,
        "fingerprint": tuning.base_fingerprint,
    }
    columns = {"id": pa.int64(), "row": pa.int64(), "image": pa.string(), "caption": pa.string()}
    columns["embedding"] = pa.list_(pa.float32(), encoder.width)
    return pa.schema(columns, metadata={METADATA_KEY: json.dumps(about)})


def _items(records: Records, side: str) -> Iterator[Item]:
    if side == "text":
        return ((row, caption) for row in range(len(records)) for caption in records.captions[row])
    rows = first_places(records.image_keys).values()
    return ((row, next(iter(records.captions[row]), None) if records.columns.caption else None) for row in rows)


def _columns(records: Records, embedder: Embedder, side: str, items: Sequence[Item], first_id: int) -> dict[str, Any]:
    if side == "image":
        embeddings, _ = embedder.images(records, [row for row, _ in items])
    else:
        embeddings = embedder.texts(records, [caption or "" for _, caption in items])
    usable = torch.isfinite(embeddings).all(1)
    kept = [item for item, is_usable in zip(items, usable.tolist(), strict=True) if is_usable]
    vectors = functional.normalize(embeddings[usable], dim=1)
    return {
        "id": range(first_id, first_id + len(kept)),
        "row": [records.source_row(row) for row, _ in kept],
        "image": [records.image_name(row) for row, _ in kept],
        "caption": [caption for _, caption in kept],
        "embedding": pa.FixedSizeListArray.from_arrays(vectors.flatten().numpy(), vectors.shape[1]),
    }
