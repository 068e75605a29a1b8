"""What does each method gain over the base model, for each model, data set, N and ε?

Results are added to a JSON file, and a row that it has is not run again. So processes can share the work.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from dpclip import DPConfig
from dpclip.data.records import Records
from dpclip.evaluation.intervals import Floats
from dpclip.evaluation.metrics import Classification, Retrieval
from dpclip.evaluation.scorer import Scorer
from dpclip.models.loading import load_encoder
from dpclip.training import auto
from dpclip.training.datasets import load_data
from dpclip.training.engine import Engine
from dpclip.utils.launch import start_accelerator
from dpclip.utils.tables import table

MODELS = {"clip": ("timm/vit_base_patch32_clip_224.openai", None), "siglip": ("google/siglip-base-patch16-224", 112)}
RECALL_AT = {"products": 1, "aerial": 10}
_BEST_WITHOUT_PRIVACY = {"batch_size": 1024, "epochs": 20, "temperature": 0.03}
# Each row's settings, and its seeds.
ROWS: dict[str, tuple[dict[str, Any], int]] = {
    "auto": ({"method": "auto"}, 3),
    "moments": ({"method": "moments"}, 3),
    "moments, freeze image": ({"method": "moments", "freeze": "image"}, 3),
    "anchored": ({"method": "anchored"}, 3),
    "gcl, head": ({"method": "gcl", "tune": "head"}, 3),
    "batch, head": ({"method": "batch", "tune": "head"}, 1),
    "logit, head": ({"method": "logit", "tune": "head"}, 1),
    "nonprivate, head": ({"method": "nonprivate", "tune": "head"}, 1),
    "nonprivate, tuned head": ({"method": "nonprivate", "tune": "head", **_BEST_WITHOUT_PRIVACY}, 1),
    "anchored, lora+head": ({"method": "anchored", "tune": "lora+head", "last_layers": 2}, 1),
    "gcl, 12 steps": ({"method": "gcl", "steps": 12}, 1),
    "gcl": ({"method": "gcl"}, 1),
}
Scores = dict[str, Floats]  # in percent, with a number for each scored image, whose mean is the score


class Task:
    """A model and a data set, with the base model's scores."""

    def __init__(self, model: str, data: Path, split: str, cache: Path) -> None:
        (name, size), self.recall_at = MODELS[model], RECALL_AT.get(data.name, 1)
        self.config = DPConfig(model=name, image_size=size, own_size=False, cache_dir=str(cache), method="nonprivate")
        self.encoder, self.accelerator = load_encoder(name, image_size=size), start_accelerator()
        self.encoder.at_own_size = None
        self.records, scored = load_data(
            self.config, str(data / "train.parquet"), str(data / f"{split}.parquet"), cache
        )
        assert scored is not None
        self.scored = scored
        self.base = self.scores(self.engine(replace(self.config, tune="head"), self.records))

    def engine(self, config: DPConfig, records: Records) -> Engine:
        """Build an engine, on a copy of the model if its towers will train."""
        encoder = self.encoder if config.tune == "head" else deepcopy(self.encoder)
        return Engine(encoder, records, config, self.accelerator)

    def run(self, settings: dict[str, Any], units: int | None, epsilon: float | None, seed: int) -> Scores | None:
        """Train once on `units` that the seed picks, and return the scores, or None if the run is refused as small."""
        keys = list(dict.fromkeys(self.records.unit_keys))
        chosen = set(random.Random(seed).sample(keys, units or len(keys)))
        records = self.records.subset([row for row, key in enumerate(self.records.unit_keys) if key in chosen])
        settings = {"tune": "auto", "epsilon": epsilon, "insecure_seed": seed} | settings
        config = replace(self.config, **settings)
        config = replace(config, batch_size=config.batch_size and min(config.batch_size, len(chosen)))
        engine = self.engine(auto.resolved(config, self.encoder), records)
        if config.method == "auto" and any(auto.no_gain(engine.method)):
            return None
        engine.plan_for(engine.method.count.drawn(seed))
        with tempfile.TemporaryDirectory() as folder:
            mechanism = engine.method.mechanism(Path(folder, "ledger.json"), seed)
            engine.prepare(mechanism, Path(folder))
            engine.train(mechanism, title=config.method)
        return self.scores(engine)

    def scores(self, engine: Engine) -> Scores:
        """Score the engine's model. Recall and MRR are means of both directions; `search` is recall of images."""
        found: dict[str, list[Floats]] = {}
        embeddings = Scorer(engine.tuning, self.scored, engine.config, engine.world).embeddings()
        for outcome in self.scored.outcomes(embeddings):
            if isinstance(outcome, Retrieval):
                by_query = {"recall": outcome.ranks < self.recall_at, "mrr": 1 / (outcome.ranks + 1)}
                by_query |= {"search": by_query["recall"]} if outcome.side == "image" else {}
            else:
                assert isinstance(outcome, Classification)
                by_query = {"zeroshot": outcome.ranks < 1}
            for name, values in by_query.items():
                sums = np.bincount(outcome.images, values)
                found.setdefault(name, []).append(100 * sums * len(sums) / len(values))
        return {name: np.mean(directions, axis=0) for name, directions in found.items()}

    def summary(self, runs: list[Scores | None]) -> dict[str, Any]:
        """Return the mean gains, and their standard errors over the scored images. A refused run gains nothing."""
        gains = {name: np.mean([(run or self.base)[name] for run in runs], 0) - own for name, own in self.base.items()}
        found = {name: [own.mean(), own.std(ddof=1) / len(own) ** 0.5] for name, own in gains.items()}
        return {name: (np.round(pair, 2) + 0).tolist() for name, pair in found.items()} | {
            "seeds": len(runs),
            **({"refused": True} if None in runs else {}),
        }


def wanted_rows(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any], int | None, float | None, int]]:
    """Yield each row's key within its task, its settings, N, ε and number of seeds."""
    for name, units, epsilon in product(options.rows, options.units, options.epsilons):
        settings, seeds = ROWS[name]
        budget = None if settings["method"] == "nonprivate" else epsilon
        key = f"{units or 'all'}/{'none' if budget is None else f'{budget:g}'}/{name}"
        yield key, settings | options.settings, units or None, budget, options.seeds or seeds


def stored(path: Path) -> dict[str, Any]:
    """Read the results so far."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def add(path: Path, key: str, value: object) -> None:
    """Add a row to the results, under a lock."""
    with FileLock(Path(tempfile.gettempdir(), "dpclip-utility.lock")):
        rows = sorted((stored(path) | {key: value}).items())
        path.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows) + "\n}\n")


def shown(results: dict[str, Any]) -> str:
    """Format the results as a table."""

    def cell(value: float | list[float] | None) -> str:
        return "" if value is None else f"{value[0]:+.1f} ± {value[1]:.1f}" if isinstance(value, list) else f"{value}"

    names = ("recall", "search", "mrr", "zeroshot", "seeds", "refused")
    rows = [[key, *(cell(row.get(name)) for name in names)] for key, row in results.items()]
    return table(["model/data/N/ε/row", *names], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, nargs="*", default=[], help="folders of train.parquet and SPLIT.parquet")
    parser.add_argument("--cache-dir", type=Path, default=Path("runs/cache"), help="each input is encoded once")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--split", default="validation", help="to score on; choose settings on `public`")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--units", type=int, nargs="+", default=[300, 1000, 0], help="0 is all")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1, 8])
    on_heads = [name for name, (own, _) in ROWS.items() if DPConfig(**own).tune in ("auto", "head")]
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=on_heads, help="default: those that train the head")
    parser.add_argument("--seeds", type=int, help="default: 3 where a run is short")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON for every row, with another --output")
    options = parser.parse_args()
    for model, data in product(options.models, options.data):
        task = Task(model, data, options.split, options.cache_dir)
        base = {name: round(own.mean(), 2) for name, own in task.base.items()}
        add(options.output, f"{model}/{data.name}/base", base)
        for row, settings, units, epsilon, seeds in wanted_rows(options):
            if (key := f"{model}/{data.name}/{row}") not in stored(options.output):
                runs = [task.run(settings, units, epsilon, seed) for seed in range(seeds)]
                add(options.output, key, task.summary(runs))
    print(shown(stored(options.output)))


if __name__ == "__main__":
    main()
