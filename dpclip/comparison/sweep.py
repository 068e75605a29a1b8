"""Running a comparison's trials, over one cache."""

import json
import logging
import random
import tempfile
import uuid
from collections.abc import Hashable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from dpclip.comparison.scores import image_scores, score_name
from dpclip.comparison.summary import FORMAT_VERSION, Comparison
from dpclip.comparison.trials import PUBLIC_ALONE, Trial, trials
from dpclip.config import DPConfig
from dpclip.config.compare import CompareConfig
from dpclip.data.images import View
from dpclip.data.records import Records
from dpclip.device import start_accelerator, world_of
from dpclip.errors import UNREADABLE, UserError, explaining
from dpclip.files import make_private_folder, write_json
from dpclip.methods.anchored.banks import kind_of_negatives, public_records
from dpclip.models.loading import load_encoder
from dpclip.training import identity
from dpclip.training.datasets import load_data
from dpclip.training.engine import Engine
from dpclip.training.run_folder import RunFolder
from dpclip.training.scoring import Scorer

logger = logging.getLogger(__name__)
_WARNING = (
    "A sweep spends privacy. Its scores have no guarantee, and no ledger shows a choice that rests on them. "
    "Compare on public data, or treat the results as being as private as the data."
)


def compare(config: CompareConfig) -> Comparison:
    """Run the trials that `OUTPUT/private/comparison.json` lacks, and write the table and the plot beside it.

    Args:
        config: What the trials share, and what they vary. It must have `data`, `output` and data to score on.

    Example:
        config = CompareConfig(model="google/siglip-base-patch16-224", data="public/", output="runs/sweep")
        print(compare(config))
    """
    if config.data is None or config.output is None:
        raise UserError("Name the training data with --data, and a folder for the results with --output.")
    folder = RunFolder(config.output, uuid.uuid4().hex)
    private = folder.private
    config = replace(config, cache_dir=config.cache_dir or str(private / "cache"))
    wanted, accelerator = trials(config), start_accelerator()
    world = world_of(accelerator)
    logger.warning(_WARNING)
    with ExitStack() as cleanup:
        make_private_folder(private)
        world.on_main(lambda: _claim(folder, cleanup))
        cleanup.callback(folder.remove_scratch)
        sweep, path = _Sweep(config, accelerator, make_private_folder(folder.scratch)), private / "comparison.json"
        stored = world.on_main(lambda: _resume(path, sweep.identity, sweep.base))
        for number, trial in enumerate(wanted, start=1):
            if not any(trial.name.items() <= run.items() for run in stored["runs"]):
                stored["runs"].append(trial.name | sweep.run(trial))
                world.on_main(lambda: _write(path, stored))
                logger.info("%d of %d: %s", number, len(wanted), stored["runs"][-1])
        runs = [run for trial in wanted for run in stored["runs"] if trial.name.items() <= run.items()]
        comparison = Comparison(stored["score"], stored["base"], runs, private)
        world.on_main(lambda: _publish(comparison))
    return comparison


class _Sweep:
    def __init__(self, config: CompareConfig, accelerator: Accelerator, scratch: Path) -> None:
        self._config, self._accelerator, self._scratch = config, accelerator, scratch
        self._encoder = load_encoder(config.model, image_size=config.image_size)
        records, eval_set = load_data(config, str(config.data), config.eval_data, config.cache_folder or scratch)
        if eval_set is None:
            raise UserError("A comparison needs scores. Give --eval-data or --eval-fraction.")
        self._records, self._eval_set = _some_units(records, config.units), eval_set
        self._views: dict[Hashable, tuple[View, ...]] = {}  # one set for all runs, so that it is encoded once
        first = trials(config)[-1].config
        untrained = self._engine(first, self._records)
        fingerprints = identity.fingerprints(untrained)
        identity.require_one_run(untrained, first, fingerprints)
        self.identity = fingerprints | identity.fixed_settings(config) | self._other_data()
        embeddings = Scorer(untrained, eval_set, first).embeddings()
        self._base_scores = image_scores(eval_set, embeddings)
        self.base = {"score": score_name(eval_set, embeddings), "base": float(self._base_scores.mean())}

    def _other_data(self) -> dict[str, str]:
        scored, found = self._eval_set, {"negatives": kind_of_negatives(self._config)}
        if found["negatives"] == "public":
            public = public_records(self._config, self._scratch)
            found["negatives"] = identity.digest([*public.training_texts()[0], *public.image_digests()])
        return found | {"scored": identity.digest([*scored.contents(), *scored.records.image_digests()])}

    def _engine(self, config: DPConfig, records: Records) -> Engine:
        encoder = self._encoder if config.tune == "head" else deepcopy(self._encoder)  # head leaves the model alone
        engine = Engine(encoder, records, config, self._accelerator, self._scratch)
        if config.views and engine.units.fixed_views is not None:
            engine.units.fixed_views = self._views
        return engine

    def run(self, trial: Trial) -> dict[str, float]:
        records = public_records(self._config, self._scratch) if trial.label == PUBLIC_ALONE else self._records
        engine = self._engine(trial.config, records)
        engine.plan_for(engine.method.count.drawn(trial.config.insecure_seed))
        engine.peak_rate *= trial.rate_factor
        with ExitStack() as cleanup:
            cleanup.callback(engine.feed.close)
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._scratch)))
            seed = trial.config.insecure_seed
            mechanism = engine.method.mechanism(folder / "ledger.json", seed) if engine.world.is_main else None
            engine.prepare(mechanism, folder)
            engine.train(mechanism, title=trial.label)
        scores = image_scores(self._eval_set, Scorer(engine, self._eval_set, trial.config).embeddings())
        error = (scores - self._base_scores).std().nan_to_num() / len(scores) ** 0.5
        return engine.world.on_main(lambda: {"score": float(scores.mean()), "paired_error": float(error)})


def _some_units(records: Records, count: int | None) -> Records:
    if count is None:
        return records
    keys = list(dict.fromkeys(records.unit_keys))
    if count > len(keys):
        raise UserError(f"--units is {count}, but the data has {len(keys)}. Use fewer, or leave it out.")
    chosen = set(random.Random(0).sample(keys, count))
    return records.subset([row for row, key in enumerate(records.unit_keys) if key in chosen])


def _claim(folder: RunFolder, cleanup: ExitStack) -> None:
    cleanup.callback(folder.lock().release)
    folder.remove_leftovers()


def _resume(path: Path, own_identity: dict[str, object], base: dict[str, object]) -> dict[str, Any]:
    if not path.exists():
        return {"format_version": FORMAT_VERSION, "identity": own_identity, **base, "runs": []}
    with explaining(UNREADABLE, f"Cannot read {path}", "Restore it, or choose another --output."):
        stored = json.loads(path.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} is from a later dpclip. Upgrade to go on with it.")
        changed = identity.differences(stored["identity"], own_identity)
        stored["runs"] = [dict(run) for run in stored["runs"]]
    if changed:
        raise UserError(
            f"{path} is of another comparison. These differ: {'; '.join(changed)}. Choose another --output."
        )
    return stored


def _write(path: Path, stored: dict[str, Any]) -> None:
    with explaining(OSError, f"Cannot write {path}", "Free some space, and repeat the command."):
        write_json(path, stored)


def _publish(comparison: Comparison) -> None:
    (comparison.folder / "comparison.md").write_text(f"{comparison.table()}\n\n{_WARNING}\n", encoding="utf-8")
    comparison.save_plot(comparison.folder / "comparison.png")
