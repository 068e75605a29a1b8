"""How accurate are dpclip's scores? Run this on public data.

`exact` compares them with those of CLIP_benchmark's own functions, and exits with 1 if one differs. It needs
`pip install --no-deps clip_benchmark`. `noisy` compares private recall@1 with the exact one, over many draws.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset
from transformers import AutoModel, AutoProcessor
from workloads import SIGLIP

from dpclip.config import EvalConfig
from dpclip.evaluation import evaluate_model
from dpclip.utils.tables import percent, table

_TEMPLATES = ["a photo of a {c}.", "a {c}, up close."]
_DIRECTIONS = ["image_retrieval_recall@1", "text_retrieval_recall@1"]


class _StockModel:
    """Plain transformers, behind the interface that CLIP_benchmark expects."""

    def __init__(self, name: str) -> None:
        self._model = AutoModel.from_pretrained(name).eval()
        self._processor = AutoProcessor.from_pretrained(name)

    def tokenize(self, texts: list[str]) -> Any:
        lowered = [text.lower() for text in texts]
        return self._processor(text=lowered, padding="max_length", truncation=True, return_tensors="pt")

    def pixels(self, images: Sequence[Any]) -> torch.Tensor:
        return self._processor(images=[image.convert("RGB") for image in images], return_tensors="pt")["pixel_values"]

    def encode_text(self, tokens: Any) -> torch.Tensor:
        return self._model.get_text_features(**tokens, return_dict=True).pooler_output

    def encode_image(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output


class _Batches(list[tuple[torch.Tensor, Any]]):
    dataset: Any  # CLIP_benchmark reads the classes from here


def _clip_benchmark_scores(name: str, rows: Dataset) -> dict[str, float]:
    from clip_benchmark.metrics import zeroshot_classification, zeroshot_retrieval

    label = next(column for column, feature in rows.features.items() if isinstance(feature, ClassLabel))
    classes = rows.features[label].names
    model = _StockModel(name)
    batches = [batch | {"image": model.pixels(batch["image"])} for batch in rows.iter(16)]
    pairs = [(batch["image"], [[caption] for caption in batch["caption"]]) for batch in batches]
    labelled = _Batches((batch["image"], torch.tensor(batch[label])) for batch in batches)
    labelled.dataset = SimpleNamespace(classes=classes)
    # It calls float on an array, which numpy now refuses.
    zeroshot_classification.float = lambda value: float(np.asarray(value).item())
    scores = zeroshot_retrieval.evaluate(model, pairs, model.tokenize, "cpu", amp=False, recall_k_list=[1, 5, 10])
    return scores | zeroshot_classification.evaluate(model, labelled, model.tokenize, classes, _TEMPLATES, "cpu", False)


def exact(model: str, data: str, count: int) -> None:
    """Print both programs' scores on the first `count` rows, which must have distinct images."""
    expected = _clip_benchmark_scores(model, Dataset.from_parquet(data, keep_in_memory=True).select(range(count)))
    config = EvalConfig(model=model, data=data, eval_limit=count, templates=tuple(_TEMPLATES), long_text="cut")
    found = evaluate_model("retrieval", config)["metrics"] | evaluate_model("zeroshot", config)["metrics"]
    expected = {name: value for name, value in expected.items() if found[name] is not None}  # acc5 needs five classes
    rows = [[name, f"{found[name]:.6f}", f"{value:.6f}"] for name, value in expected.items()]
    print(table(["score", "dpclip", "CLIP_benchmark"], rows))
    if not all(abs(found[name] - value) <= 1e-6 for name, value in expected.items()):
        sys.exit(1)


def noisy(config: EvalConfig, epsilon: float, draws: int) -> None:
    """Print the bias and the error of private recall@1, and how often its interval holds the exact score."""
    truth = evaluate_model("retrieval", config)["metrics"]
    truth["mean_recall@1"] = fmean(truth[name] for name in _DIRECTIONS)
    releases = [evaluate_model("retrieval", replace(config, epsilon=epsilon)) for _ in range(draws)]
    rows = []
    for name in ["mean_recall@1", *_DIRECTIONS]:
        errors = [release["metrics"][name] - truth[name] for release in releases]
        intervals = [release["intervals"][name] for release in releases]
        covered = fmean(low <= truth[name] <= high for low, high in intervals)
        figures = truth[name], fmean(errors), math.sqrt(fmean(error**2 for error in errors)), covered
        rows.append([name, *map(percent, figures)])
    print(table(["score (%)", "exact", "bias", "root mean square error", "coverage"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("exact", "noisy"))
    parser.add_argument("--model", default=SIGLIP)
    parser.add_argument("--data", required=True, help="a Parquet file with image, caption and, for exact, a ClassLabel")
    parser.add_argument("--rows", type=int, default=200, help="for exact")
    parser.add_argument("--image-size", type=int, default=112, help="for noisy")
    parser.add_argument("--epsilon", type=float, default=1.0, help="for noisy")
    parser.add_argument("--draws", type=int, default=200, help="for noisy")
    options = parser.parse_args()
    if options.measure == "exact":
        exact(options.model, options.data, options.rows)
        return
    with tempfile.TemporaryDirectory() as cache:
        config = EvalConfig(model=options.model, data=options.data, image_size=options.image_size, cache_dir=cache)
        noisy(config, options.epsilon, options.draws)


if __name__ == "__main__":
    main()
