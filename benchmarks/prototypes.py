"""Prototypes at their defaults, against zero-shot and tuned DP-SGD linear probes on the same embeddings."""

import argparse
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import long_tails
import torch
from long_tails import Task
from private_probe import Probe, tuned
from pyarrow import parquet
from torch.nn import functional

from dpclip import DPConfig, PrototypeConfig
from dpclip.data.sources import Data
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.metrics import Scores
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.prototypes import MeanPlan
from dpclip.privacy.randomness import RandomStream
from dpclip.prototypes.classifier import RAREST, Classifier, score
from dpclip.prototypes.variants import planned_count, variant_of
from dpclip.utils.devices import start_accelerator, world_of
from dpclip.utils.tables import table

TASKS = ("fashion-1", "fashion-10", "fashion-100", "products")
VARIANTS: dict[str, dict[str, Any]] = {
    "mean, no prior": {"variant": "mean", "prior": False},
    "mean, no prior, centre": {"variant": "mean", "prior": False, "centre": True},
    "mean": {"variant": "mean"},
    "mean, centre": {"variant": "mean", "centre": True},
    "public": {"variant": "public"},
    "public, top 5": {"variant": "public", "top_k": 5},
    "probe, as released": {"variant": "probe"},
}
PROBES = {
    "probe": Probe(),
    "probe, centred": Probe(centred=True),
    "probe, centred, balanced, from zero-shot": Probe(centred=True, balanced=True, text_scale=50.0),
}
_TUNING_SEEDS = range(1000, 1003)


def scores_of(task: Task, predictions: Iterable[Any]) -> list[Scores]:
    return [score(torch.as_tensor(each), task.test_labels, task.members.class_sizes) for each in predictions]


def percentages(scores: list[Scores], name: str = "balanced_accuracy") -> list[float]:
    return [100 * (each[name] or 0) for each in scores]


def prototype_scores(task: Task, config: PrototypeConfig, seeds: range) -> list[Scores]:
    private: Any = task.examples if config.variant == "probe" else task.members

    def predictions(seed: int) -> torch.Tensor:
        count = planned_count(config, task.units).drawn(seed)
        variant = variant_of(config, task.units, task.texts, task.candidates, count)
        drawn = variant.plan.draw(private, RandomStream("prototypes", seed))
        return variant.classifier(drawn).predict(task.test_images)

    return scores_of(task, map(predictions, seeds))


def probe_scores(task: Task, probe: Probe, epsilon: float, seeds: range) -> list[Scores]:
    """Tuned on the test set, at no charge, which favours the probe. Then scored on fresh seeds."""
    noise = MeanPlan.create(task.units, None, epsilon).noise_multiplier
    images, labels = task.members.vectors.float().numpy(), task.members.labels.numpy()
    texts, test_images = task.texts.numpy(), functional.normalize(task.test_images, dim=1).numpy()

    def run(probe: Probe, seeds: range) -> list[Scores]:
        return scores_of(task, probe.predictions(images, labels, texts, test_images, noise, seeds))

    best = tuned(probe, lambda probe: statistics.mean(percentages(run(probe, _TUNING_SEEDS))))
    print(f"At ε = {epsilon:g}, chose {best}", file=sys.stderr)
    return run(best, seeds)


def compare(task: Task, epsilon: float, seeds: range) -> Iterator[tuple[str, list[Scores]]]:
    yield "zero-shot", scores_of(task, [Classifier.of_texts(task.texts).predict(task.test_images)])
    for name, settings in VARIANTS.items():
        yield name, prototype_scores(task, PrototypeConfig(epsilon=epsilon, **settings), seeds)
    for name, probe in PROBES.items():
        yield name, probe_scores(task, probe, epsilon, seeds)
    exact = PrototypeConfig(variant="mean", noise_multiplier=0, prior=False)
    yield "class means, not private", prototype_scores(task, exact, range(1))


def cell(scores: list[Scores]) -> str:
    balanced = percentages(scores)
    error = f" ± {statistics.stdev(balanced) / len(balanced) ** 0.5:.1f}" if len(balanced) > 1 else ""
    return f"{statistics.mean(balanced):.1f}{error} ({statistics.mean(percentages(scores, RAREST)):.0f})"


def splits(name: str, options: argparse.Namespace) -> tuple[Data, Data]:
    if name == "products":
        return options.products / "train.parquet", options.products / "validation.parquet"
    return long_tails.fashion(options.fashion_mnist, ratio=int(name.partition("-")[2]))


def public_products(folder: Path) -> Data:
    """Without the few images that the other files have too, for which dpclip would refuse them all."""
    rows = {name: parquet.read_table(folder / f"{name}.parquet") for name in ("train", "validation", "public")}
    private = {image["bytes"] for name in ("train", "validation") for image in rows[name]["image"].to_pylist()}
    return [{"image": image["bytes"]} for image in rows["public"]["image"].to_pylist() if image["bytes"] not in private]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", type=Path, required=True, help="folder of train, validation and public.parquet")
    parser.add_argument("--fashion-mnist", type=Path, required=True, help="folder of its four IDX files")
    parser.add_argument("--cache-dir", required=True, help="the tasks share images, and each is encoded once")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1.0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--image-size", type=int, default=112)
    options = parser.parse_args()
    config = PrototypeConfig(epsilon=options.epsilon[0], cache_dir=options.cache_dir, accept=("class-names",))
    encoder = load_encoder(options.model, image_size=options.image_size)
    world, public = world_of(start_accelerator()), public_products(options.products)
    encoder.model.to(world.device)
    embedder = Embedder(Tuning(encoder), world, None, DPConfig(cache_dir=options.cache_dir))
    tasks = [long_tails.embed(embedder, config, *splits(name, options), public) for name in options.tasks]
    for epsilon in options.epsilon:
        columns = [dict(compare(task, epsilon, range(options.seeds))) for task in tasks]
        rows = [[name, *(cell(column[name]) for column in columns)] for name in columns[0]]
        print(table([f"ε = {epsilon:g}", *options.tasks], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
