"""`dpclip embed`: a source's embeddings, as a Parquet file."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from pyarrow import parquet
from torch.nn import functional

from dpclip.config.commands import EmbedConfig
from dpclip.data.keys import first_places
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.encoding.embedder import Embedder
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.utils.devices import start_accelerator, world_of
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.hub import is_hub_id

logger = logging.getLogger(__name__)
FORMAT_VERSION, METADATA_KEY = 1, b"dpclip"
ARE_PRIVATE = (
    "Embeddings of private data are private, whatever the model's ε: each one reveals its own input. "
    "Protect this file, and any index of it, like the data itself."
)
_AT_ONCE = 8192
Item = tuple[int, str | None]  # a row, and a caption of it


@dataclass(frozen=True)
class Embedded:
    output: str
    side: str
    rows: int
    width: int
    left_out: int

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"note": ARE_PRIVATE}

    def __str__(self) -> str:
        left_out = f" {self.left_out} were unreadable and left out." if self.left_out else ""
        return (
            f"Wrote {self.rows} {self.side} embeddings of width {self.width} to {self.output}.{left_out}\n{ARE_PRIVATE}"
        )


def embed(config: EmbedConfig) -> Embedded:
    """Every process encodes a share, and the main one writes."""
    if config.data is None or config.output is None:
        raise UserError("Name a source with --data, and a new .parquet file with --output.")
    world, path = world_of(start_accelerator()), Path(config.output).expanduser()
    if os.path.lexists(path):
        raise UserError(f"{path} exists, and nothing is overwritten. Choose another --output.")
    encoder = load_encoder(config.model, image_size=config.image_size, any_kind=config.side == "image", how=config)
    encoder.model.to(world.device)
    source = open_source(config.data, config.cache_folder, config)
    split = source.training_split(config.split)
    if len(source.splits) > 1:
        logger.info("Embedding the split %r. --split names another.", split)
    records, embedder = (
        Records(source.splits[split](), config),
        Embedder(Tuning(encoder), world, config.micro_batch_size, long_text=config.long_text),
    )
    model = encoder.name if is_hub_id(encoder.name) or not encoder.name else str(Path(encoder.name).absolute())
    about: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": model or config.model,
        "revision": encoder.commit,
        "image_size": config.image_size,
    }
    about |= {"side": config.side, "fingerprint": embedder.tuning.base_fingerprint}
    schema = pa.schema(
        {"id": pa.int64(), "row": pa.int64(), "image": pa.string(), "caption": pa.string()}
        | {"embedding": pa.list_(pa.float32(), encoder.width)},
        metadata={METADATA_KEY: json.dumps(about)},
    )
    items, seen, written = islice(_items(records, config.side), config.eval_limit), 0, 0
    draft, unwritable = (
        path.with_name(f".{path.name}.{os.getpid()}"),
        (OSError, f"Cannot write {path}", "Choose another --output."),
    )
    with ExitStack() as stack:
        writers: list[parquet.ParquetWriter] = []  # the main process has one

        def on_disk(action: Callable[[], object]) -> None:
            def attempt() -> None:
                with explaining(*unwritable):
                    action()

            world.on_main(attempt)

        def start() -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.touch(0o600)
            stack.callback(draft.unlink, missing_ok=True)
            writers.append(stack.enter_context(parquet.ParquetWriter(draft, schema)))

        on_disk(start)
        while some := list(islice(items, _AT_ONCE)):
            batch = _batch(records, embedder, config.side, some, written, schema)
            seen, written = seen + len(some), written + len(batch)
            on_disk(lambda: writers[0].write_table(batch))  # noqa: B023 (it is called at once)
        if not written:
            raise UserError(f"The data has no usable {config.side}. Check its columns.")
        on_disk(lambda: writers[0].close())
        on_disk(lambda: draft.replace(path))
    return Embedded(str(path), config.side, written, encoder.width, seen - written)


def _items(records: Records, side: str) -> Iterator[Item]:
    if side == "text":
        return ((row, caption) for row in range(len(records)) for caption in records.captions[row])
    rows = first_places(records.image_keys).values()
    return ((row, next(iter(records.captions[row]), None) if records.columns.caption else None) for row in rows)


def _batch(
    records: Records, embedder: Embedder, side: str, items: Sequence[Item], start: int, schema: pa.Schema
) -> Any:
    if side == "image":
        embeddings = embedder.images(records, [row for row, _ in items])[0]
    else:
        embeddings = embedder.texts(records, [caption or "" for _, caption in items])
    usable = torch.isfinite(embeddings).all(1)
    kept = [item for item, is_usable in zip(items, usable.tolist(), strict=True) if is_usable]
    vectors = functional.normalize(embeddings[usable], dim=1)
    columns = {
        "id": range(start, start + len(kept)),
        "row": [records.table_row(row) for row, _ in kept],
        "image": [records.image_name(row) for row, _ in kept],
        "caption": [caption for _, caption in kept],
        "embedding": pa.FixedSizeListArray.from_arrays(vectors.flatten().numpy(), vectors.shape[1]),
    }
    return pa.table(columns, schema=schema)
