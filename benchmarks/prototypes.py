"""How accurate is each variant of `dpclip prototypes`, at its defaults, on long-tailed classes?

Fashion-MNIST is by Xiao, Rasul and Vollgraf of Zalando Research, under the MIT licence.
"""

import argparse
import gzip
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, Features
from datasets import Image as ImageFeature
from PIL import Image
from pyarrow import parquet
from workloads import SIGLIP

from dpclip import PrototypeConfig, build_prototypes
from dpclip.prototypes import PrototypeResult
from dpclip.utils.tables import table

TASKS = ("fashion-10", "fashion-100", "products")  # the number is the largest class's size over the smallest's
VARIANTS: dict[str, dict[str, Any]] = {
    "mean, no prior": {"variant": "mean", "prior": False},
    "mean, no prior, centre": {"variant": "mean", "prior": False, "centre": True},
    "mean": {"variant": "mean"},
    "mean, centre": {"variant": "mean", "centre": True},
    "public": {"variant": "public"},
    "public, top 5": {"variant": "public", "top_k": 5},
    "probe": {"variant": "probe"},
}
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
LARGEST_CLASS = 2000
TEST_CLASS = 200


def fashion(folder: Path, prefix: str, sizes: list[int]) -> Dataset:
    """Return the first images of each class, as many as `sizes` says, from the IDX files that start with `prefix`."""
    images = _read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
    labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
    rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:size] for label, size in enumerate(sizes)]))
    columns = {"image": [Image.fromarray(image) for image in images[rows]], "label": labels[rows].tolist()}
    return Dataset.from_dict(columns, Features(image=ImageFeature(), label=ClassLabel(names=CLASSES)))


def _read_idx(path: Path) -> np.ndarray:
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def splits(task: str, options: argparse.Namespace) -> tuple[Any, Any]:
    """Return a task's training and test data. Fashion-MNIST's class sizes fall exponentially with the label."""
    if task == "products":
        return str(options.products / "train.parquet"), str(options.products / "validation.parquet")
    ratio = int(task.removeprefix("fashion-"))
    sizes = [round(LARGEST_CLASS * ratio ** (-label / (len(CLASSES) - 1))) for label in range(len(CLASSES))]
    folder = options.fashion_mnist
    return fashion(folder, "train", sizes), fashion(folder, "t10k", [TEST_CLASS] * len(CLASSES))


def public_products(folder: Path) -> list[dict[str, bytes]]:
    """Return the public images, without the few that the other files have too, for which dpclip would refuse all."""

    def images(split: str) -> list[bytes]:
        return [image["bytes"] for image in parquet.read_table(folder / f"{split}.parquet")["image"].to_pylist()]

    private = {*images("train"), *images("validation")}
    return [{"image": image} for image in images("public") if image not in private]


def measure(config: PrototypeConfig, train: Any, test: Any, public: Any, seeds: int) -> dict[str, str]:
    """Return one task's column of the table."""

    def build(**settings: Any) -> PrototypeResult:
        candidates = public if settings["variant"] == "public" else None
        with tempfile.TemporaryDirectory() as output:
            return build_prototypes(None, replace(config, output=output, **settings), train, test, None, candidates)

    exact = build(variant="mean", prior=False, epsilon=None, noise_multiplier=0)
    column = {"zero-shot": _cell([exact.zero_shot])}
    for name, settings in VARIANTS.items():
        column[name] = _cell([build(insecure_seed=seed, **settings).metrics for seed in range(seeds)])
    return column | {"class means, not private": _cell([exact.metrics])}


def _cell(runs: list[Any]) -> str:
    """Format the balanced accuracy and its standard error, and then the accuracy on the rarest classes."""
    balanced = [100 * scores["balanced_accuracy"] for scores in runs]
    rarest = statistics.mean(100 * scores["rarest_quarter_accuracy"] for scores in runs)
    error = f" ± {statistics.stdev(balanced) / len(runs) ** 0.5:.1f}" if len(runs) > 1 else ""
    return f"{statistics.mean(balanced):.1f}{error} ({rarest:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", type=Path, required=True, help="folder of train, validation and public.parquet")
    parser.add_argument("--fashion-mnist", type=Path, help="folder of its four IDX files")
    parser.add_argument("--cache-dir", required=True, help="the runs share images, and each is encoded once")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--model", default=SIGLIP)
    parser.add_argument("--image-size", type=int, default=112)
    options = parser.parse_args()
    if options.fashion_mnist is None and options.tasks != ["products"]:
        parser.error("give --fashion-mnist, or --tasks products")
    config = PrototypeConfig(
        model=options.model,
        image_size=options.image_size,
        epsilon=options.epsilon,
        cache_dir=options.cache_dir,
        accept=("class-names",),
    )
    public = public_products(options.products)
    columns = [measure(config, *splits(task, options), public, options.seeds) for task in options.tasks]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(table([f"ε = {options.epsilon:g}", *options.tasks], rows))


if __name__ == "__main__":
    main()
