"""Image-only training on Fashion-MNIST at ε = 10, by probes, beside the untrained network and raw pixels.

The last 10,000 training images are held out, and choose each method's settings. The test images are scored once.
Finished runs are kept in --output, so a second call goes on from there.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import fashion_mnist
import torch
from PIL import Image
from safetensors.torch import load_model, save_model

from dpclip import DPConfig
from dpclip.config import SMALL_NETWORK
from dpclip.data.records import Records
from dpclip.data.table import Table
from dpclip.evaluation.probe import linear_probe, nearest_neighbours
from dpclip.models.loading import load_encoder
from dpclip.training.engine import Engine
from dpclip.utils.devices import start_accelerator
from dpclip.utils.tables import percent, table

Settings = dict[str, Any]  # of `DPConfig`, but `reach` is the learning rate × √steps, which carries over to more steps
Embed = Callable[[torch.Tensor], torch.Tensor]
EPSILON, SHORT_EPOCHS, EPOCHS = 10.0, 0.5, 3.0
HELD_OUT_SHARE = 1 / 6
START: dict[str, Settings] = {
    "gcl": {"batch_size": 512, "group_size": 8, "temperature": 0.2, "reach": 0.04},
    "batch": {"batch_size": 64, "temperature": 0.2, "reach": 0.02},
    "nonprivate": {"batch_size": 128, "temperature": 0.2, "reach": 0.04},
}
# Short runs try these factors in turn, each on the best settings so far.
MOVES = {
    "gcl": [("reach", 2.5), ("group_size", 2), ("temperature", 0.5), ("batch_size", 0.5), ("reach", 2)],
    "batch": [("reach", 2.5), ("batch_size", 0.25), ("temperature", 0.5), ("batch_size", 2), ("reach", 2)],
    "nonprivate": [("reach", 2.5), ("temperature", 0.5)],
}
LONG_REACHES = (1, 2)  # full-length runs try these factors on the winner's


class Experiment:
    def __init__(self, data: Path, output: Path) -> None:
        (images, labels), (test_images, test_labels) = (fashion_mnist.read_split(data, x) for x in ("train", "test"))
        self._held_out = round(len(images) * HELD_OUT_SHARE)
        self._images, self._labels, self._output = torch.tensor(images), torch.tensor(labels).long(), output
        self._test_images, self._test_labels = torch.tensor(test_images), torch.tensor(test_labels).long()
        self._start = load_encoder(SMALL_NETWORK, any_kind=True)
        # The processor treats each pixel alike, so a table of the 256 greys stands for it.
        greys = self._start.image_inputs([Image.new("RGB", (28, 28), (grey,) * 3) for grey in range(256)])
        self._inputs_of_grey = greys["pixel_values"][:, :, 0, 0]
        output.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _records(self) -> Records:
        rows = fashion_mnist.as_dataset(*(x[: -self._held_out].numpy() for x in (self._images, self._labels)))
        records = Records(Table(rows.remove_columns("label")), DPConfig())
        vars(records)["image"] = cache(records.image)  # decoded once for all of the runs
        return records

    def _kept(self, name: str, compute: Callable[[], Settings]) -> Settings:
        file = self._output / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(compute()))
        return json.loads(file.read_text())

    def run(self, method: str, settings: Settings, epochs: float, seed: int = 0) -> Settings:
        """Trains, and scores a probe fitted on as many training images as are held out."""
        name = "-".join([method, *(f"{value:g}" for value in (*settings.values(), epochs, seed))])

        def compute() -> Settings:
            facts = self._train(name, method, settings, epochs, seed)
            fitted, scored = slice(self._held_out), slice(-self._held_out, None)
            embed = self.network(name)
            logits = linear_probe(embed(self._images[fitted]), self._labels[fitted], embed(self._images[scored]))
            return facts | {"held_out": float((logits.argmax(1) == self._labels[scored]).double().mean())}

        result = {"name": name, "settings": settings} | self._kept(name, compute)
        print(json.dumps(result), flush=True)
        return result

    def _train(self, name: str, method: str, settings: Settings, epochs: float, seed: int) -> Settings:
        settings = dict(settings)
        steps = math.ceil(epochs * len(self._records) / settings["batch_size"])
        settings |= {"steps": steps, "learning_rate": settings.pop("reach") / math.sqrt(steps)}
        settings["declared_units"] = len(set(self._records.unit_keys))
        budget = None if method == "nonprivate" else EPSILON
        config = DPConfig(model=SMALL_NETWORK, method=method, epsilon=budget, insecure_seed=seed, **settings)
        engine = Engine(load_encoder(SMALL_NETWORK, any_kind=True), self._records, config, start_accelerator())
        started = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            mechanism = engine.method.mechanism(Path(folder, "ledger.json"), seed)
            for _ in range(steps):
                engine.step(mechanism)
        save_model(engine.tuning.encoder.model, str(self._output / f"{name}.safetensors"))
        plan = engine.method.describe()
        facts = {key: plan.get(key) for key in ("epsilon", "delta", "noise_multiplier", "steps")}
        return facts | {"learning_rate": config.learning_rate, "cpu_seconds": round(time.process_time() - started)}

    def search(self, method: str) -> Settings:
        best = self.run(method, START[method], SHORT_EPOCHS)
        for name, factor in MOVES[method]:
            value = best["settings"][name]
            moved = self.run(method, best["settings"] | {name: type(value)(value * factor)}, SHORT_EPOCHS)
            best = max(best, moved, key=lambda run: run["held_out"])
        return best["settings"]

    def tuned(self, method: str) -> Settings:
        """The best of the method's full-length runs."""
        settings = self.search(method)
        runs = [self.run(method, settings | {"reach": settings["reach"] * x}, EPOCHS) for x in LONG_REACHES]
        return max(runs, key=lambda run: run["held_out"])

    def network(self, run: str | None = None) -> Embed:
        encoder = load_encoder(SMALL_NETWORK, any_kind=True)
        if run:
            load_model(encoder.model, self._output / f"{run}.safetensors")

        @torch.no_grad()
        def embed(images: torch.Tensor) -> torch.Tensor:
            inputs = (self._inputs_of_grey[some.long()].movedim(-1, 1) for some in images.split(256))
            return torch.cat([encoder.embed("image", {"pixel_values": pixels}) for pixels in inputs])

        return embed

    def test(self, name: str, embed: Embed) -> dict[str, torch.Tensor]:
        """For each classifier, fitted on all of the training images, which test images it gets right."""

        def compute() -> Settings:
            features, queries = embed(self._images), embed(self._test_images)
            return {
                kind: (classifier(features, self._labels, queries).argmax(1) == self._test_labels).int().tolist()
                for kind, classifier in (("linear", linear_probe), ("k-NN", nearest_neighbours))
            }

        return {kind: torch.tensor(hits).double() for kind, hits in self._kept(f"test-{name}", compute).items()}


def gap(first: torch.Tensor, second: torch.Tensor) -> str:
    """In points, with the standard error of the paired difference."""
    spread, mean = torch.std_mean(100 * (first - second))
    return f"{mean:+.2f} ± {spread / math.sqrt(len(first)):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the four gzipped IDX files")
    parser.add_argument("--output", type=Path, default=Path("runs/image-only-benchmark"))
    experiment = Experiment(**vars(parser.parse_args()))
    chosen = {method: experiment.tuned(method)["name"] for method in START}
    hits = {method: experiment.test(run, experiment.network(run)) for method, run in chosen.items()}
    hits["untrained"] = experiment.test("untrained", experiment.network())
    hits["raw pixels"] = experiment.test("pixels", lambda images: images.flatten(1).float())
    rows = [
        [name, *(cell for kind, x in own.items() for cell in (percent(float(x.mean())), gap(hits["gcl"][kind], x)))]
        for name, own in hits.items()
    ]
    print("Chosen:", *chosen.values())
    print(table(["features", "linear probe (%)", "gcl's lead", "k-NN (%)", "gcl's lead"], rows))


if __name__ == "__main__":
    main()
