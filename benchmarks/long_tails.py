"""Long-tailed classification tasks, as embeddings."""

from dataclasses import dataclass
from pathlib import Path

import fashion_mnist
import numpy as np
import torch
from datasets import Dataset

from dpclip import PrototypeConfig
from dpclip.data.sources import Data
from dpclip.encoding.embedder import Embedder
from dpclip.privacy.prototypes import Examples, Members
from dpclip.prototypes.sources import read_sources
from dpclip.prototypes.variants import embed_candidates, embed_classes

LARGEST_CLASS, TEST_CLASS = 2000, 200


@dataclass(frozen=True)
class Task:
    units: int
    members: Members
    examples: Examples
    texts: torch.Tensor
    candidates: torch.Tensor
    test_images: torch.Tensor
    test_labels: torch.Tensor


def embed(embedder: Embedder, config: PrototypeConfig, train: Data, test: Data, candidates: Data) -> Task:
    """Read and encoded as `dpclip prototypes` does it."""
    sources = read_sources(config, train, test, candidates, config.cache_folder)
    private, held_out = sources.private, sources.held_out
    texts = embed_classes(embedder, private.records, sources.classes)
    assert held_out is not None and sources.candidates is not None and texts is not None
    rows = embedder.images(private.records, private.rows)[0]
    return Task(
        sources.units,
        Members.of_rows(rows, sources.owners, private.labels.tolist(), len(sources.classes)),
        Examples.of_rows(rows, sources.owners, private.targets),
        texts,
        embed_candidates(embedder, sources.candidates),
        embedder.images(held_out.records, held_out.rows)[0],
        held_out.labels,
    )


def fashion(folder: Path, ratio: int) -> tuple[Dataset, Dataset]:
    """Class sizes fall exponentially in the order of the labels, and the test set is balanced."""
    last = len(fashion_mnist.CLASSES) - 1
    sizes = [round(LARGEST_CLASS * ratio ** (-label / last)) for label in range(last + 1)]
    return _first_of_each(folder, "train", sizes), _first_of_each(folder, "test", [TEST_CLASS] * len(sizes))


def _first_of_each(folder: Path, split: str, sizes: list[int]) -> Dataset:
    images, labels = fashion_mnist.read_split(folder, split)
    rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:size] for label, size in enumerate(sizes)]))
    return fashion_mnist.as_dataset(images[rows], labels[rows])
