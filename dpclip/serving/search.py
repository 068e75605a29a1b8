"""`dpclip search`: an exact search of a file that `dpclip embed` wrote."""

import heapq
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import parquet
from torch.nn import functional

from dpclip.config.model import pinned_loading
from dpclip.config.serving import SearchConfig
from dpclip.data.images import Unreadable, load
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder
from dpclip.serving.file_format import ARE_PRIVATE, FORMAT_VERSION, METADATA_KEY, ROWS_AT_ONCE
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.tables import printable, table

_FAULTS = (OSError, pa.ArrowException, KeyError, TypeError, ValueError)
_LONGEST_TEXT = 80


@dataclass(frozen=True)
class Found:
    """What `search` found, the best first, as text or JSON."""

    results: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return {"results": self.results, "note": ARE_PRIVATE}

    def __str__(self) -> str:
        rows = []
        for result in self.results:
            caption, image = (printable(result[name] or "")[:_LONGEST_TEXT] for name in ("caption", "image"))
            rows.append([caption, image, str(result["row"]), f"{result['score']:.4f}"])
        return f"{table(['caption', 'image', 'row', 'cosine'], rows)}\n\n{ARE_PRIVATE}"


def search(file: str, config: SearchConfig) -> Found:
    """Find the rows nearest to a text or an image, holding one batch of the file at a time.

    Args:
        file: As `embed` wrote it.
        config: The query, and how many results to give.

    Returns:
        The rows with the highest cosine similarity.
    """
    unreadable = _FAULTS, f"Cannot read {file} as embeddings", "Give a file as `dpclip embed` wrote it."
    with explaining(*unreadable):
        stored = parquet.ParquetFile(Path(file).expanduser())
        about = json.loads(stored.schema_arrow.metadata[METADATA_KEY])
        if about["format_version"] > FORMAT_VERSION:
            raise UserError(f"{file} is from a later dpclip. Upgrade to read it.")
        name, size, fingerprints = config.model or about["model"], about["image_size"], about["fingerprint"]
    how = pinned_loading(config, name, about | {"allow_bin": False})  # a file, which may be anyone's, cannot allow that
    encoder = load_encoder(name, image_size=size, any_kind=config.text is None, how=how)
    if encoder.fingerprints() != fingerprints:
        raise UserError(f"{name} is not the model that wrote {file}. Name that one with --model, or embed again.")
    query = _query(encoder, config)
    with explaining(*unreadable):
        return Found(heapq.nlargest(config.top_k, _best(stored, query, config.top_k), key=lambda own: own["score"]))


@torch.no_grad()
def _query(encoder: Encoder, config: SearchConfig) -> NDArray[np.float32]:
    if config.text is not None:
        embedding = encoder.embed("text", encoder.text_inputs([config.text]))
    else:
        with explaining((OSError, Unreadable), f"Cannot read --image {config.image}", "Give an image file."):
            image = load(Path(str(config.image)).expanduser().read_bytes())
        embedding = encoder.embed("image", encoder.image_inputs([image]))
    return functional.normalize(embedding, dim=1)[0].numpy()


def _best(stored: parquet.ParquetFile, query: NDArray[np.float32], count: int) -> Iterator[dict[str, Any]]:
    for batch in stored.iter_batches(ROWS_AT_ONCE):
        scores = batch["embedding"].flatten().to_numpy().reshape(len(batch), len(query)) @ query
        best = np.argsort(-scores, kind="stable")[:count]
        rows = batch.select(["id", "row", "image", "caption"]).take(best).to_pylist()
        yield from (row | {"score": float(score)} for row, score in zip(rows, scores[best], strict=True))
