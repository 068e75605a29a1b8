"""dpclip's scores beside those of CLIP_benchmark's own functions, on the same model and data.

It needs `pip install --no-deps clip_benchmark`, and exits with 1 if a score differs.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from clip_benchmark.metrics import zeroshot_classification, zeroshot_retrieval
from datasets import ClassLabel, Dataset
from transformers import AutoModel, AutoProcessor

from dpclip.config import EvalConfig
from dpclip.evaluation import evaluate_model
from dpclip.utils.tables import table

_BATCH, _TEMPLATES, _TOLERANCE = 16, ["a photo of a {c}.", "a {c}, up close."], 1e-6


class Stock:
    """Plain transformers, behind the interface that CLIP_benchmark expects."""

    def __init__(self, name: str) -> None:
        self._model, self._processor = AutoModel.from_pretrained(name).eval(), AutoProcessor.from_pretrained(name)

    def tokenize(self, texts: list[str]) -> Any:
        lowered = [text.lower() for text in texts]
        return self._processor(text=lowered, padding="max_length", truncation=True, return_tensors="pt")

    def pixels(self, images: Sequence[Any]) -> torch.Tensor:
        return self._processor(images=[image.convert("RGB") for image in images], return_tensors="pt")["pixel_values"]

    def encode_text(self, tokens: Any) -> torch.Tensor:
        return self._model.get_text_features(**tokens, return_dict=True).pooler_output

    def encode_image(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output


class Batches(list[tuple[torch.Tensor, Any]]):
    dataset: Any


def theirs(name: str, rows: Dataset, label: str) -> dict[str, float]:
    model, classes = Stock(name), rows.features[label].names
    batches = [batch | {"image": model.pixels(batch["image"])} for batch in rows.iter(_BATCH)]
    pairs = [(batch["image"], [[caption] for caption in batch["caption"]]) for batch in batches]
    labelled = Batches((batch["image"], torch.tensor(batch[label])) for batch in batches)
    labelled.dataset = SimpleNamespace(classes=classes)
    zeroshot_classification.float = lambda count: count.item()  # it calls float on an array, which numpy now refuses
    scores = zeroshot_retrieval.evaluate(model, pairs, model.tokenize, "cpu", amp=False, recall_k_list=[1, 5, 10])
    return scores | zeroshot_classification.evaluate(model, labelled, model.tokenize, classes, _TEMPLATES, "cpu", False)


def ours(name: str, data: str, count: int) -> Iterator[tuple[str, float]]:
    config = EvalConfig(model=name, data=data, eval_limit=count, templates=tuple(_TEMPLATES), long_text="cut")
    for task in ("retrieval", "zeroshot"):
        yield from evaluate_model(task, config)["metrics"].items()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="a Parquet file with image, caption and a ClassLabel")
    parser.add_argument("--rows", type=int, default=200, help="the first so many, which must have distinct images")
    given = parser.parse_args()
    rows = Dataset.from_parquet(given.data, keep_in_memory=True).select(range(given.rows))
    label = next(name for name, feature in rows.features.items() if isinstance(feature, ClassLabel))
    expected, found = theirs(given.model, rows, label), dict(ours(given.model, given.data, given.rows))
    lines = [[name, f"{found[name]:.6f}", f"{value:.6f}"] for name, value in expected.items()]
    print(table(["score", "dpclip", "CLIP_benchmark"], lines))
    return int(any(not abs(found[name] - value) <= _TOLERANCE for name, value in expected.items()))


if __name__ == "__main__":
    sys.exit(main())
