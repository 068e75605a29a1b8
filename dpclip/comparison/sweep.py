"""Running a comparison's trials, over one model, one data set and one cache."""

import json
import logging
import random
import tempfile
from collections.abc import Hashable
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from dpclip.comparison.summary import FORMAT_VERSION, Comparison
from dpclip.comparison.trials import PUBLIC_ALONE, Trial
from dpclip.config import DPConfig
from dpclip.config.compare import CompareConfig
from dpclip.data.images import View
from dpclip.data.keys import digest
from dpclip.data.records import Records
from dpclip.evaluation.ranking import ONE_PROCESS, SelectedRows, first_hit_ranks, retrieval_ranks
from dpclip.evaluation.scorer import Scorer
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.methods.anchored.banks import kind_of_negatives, public_records
from dpclip.models.loading import load_encoder
from dpclip.release import lineage
from dpclip.runs.ancestors import ancestors_for, run_of, with_image_key
from dpclip.runs.fingerprints import differences, fixed_settings
from dpclip.runs.folder import RunFolder
from dpclip.runs.job import Job
from dpclip.training.datasets import load_data
from dpclip.training.engine import Engine
from dpclip.utils.errors import DATA_CODES, UNREADABLE, UserError, explaining
from dpclip.utils.files import write_json
from dpclip.utils.launch import world_of
from dpclip.utils.processes import World

logger = logging.getLogger(__name__)


class Sweep:
    """What the trials share, and `comparison.json`, from which they go on. Every process makes the same calls.

    Args:
        config: The sweep's settings.
        sample: Those of any one trial, for the engine `untrained`.
        accelerator: Has the device and the processes.
        folder: The sweep's, which the main process has locked.
    """

    def __init__(self, config: CompareConfig, sample: DPConfig, accelerator: Accelerator, folder: RunFolder) -> None:
        self._accelerator, self.folder, self.world = accelerator, folder, world_of(accelerator)
        self.encoder = load_encoder(config.model, image_size=config.image_size, how=config)
        self.encoder.at_own_size = None  # or each trial would copy it
        config = self.config = with_image_key(config, lineage.ancestors_of(self.encoder))
        if config.account is None:  # it states no ε, for people or for images
            config = replace(config, accept=(*config.accept, "person-key"))
        cache_dir, base_run = config.cache_folder or folder.scratch, run_of(self.encoder)
        self.job = Job("compare", config, ancestors_for(self.encoder, config), folder.root.absolute())
        self.job.id = _stored(folder).get("entry", self.job.id)
        records, eval_set = load_data(
            config, str(config.data), config.eval_data, cache_dir, world=self.world, job=self.job, base_run=base_run
        )
        if eval_set is None:
            raise UserError("A comparison needs scores. Give --eval-data or --eval-fraction.")
        self.records, self.eval_set = _some_units(records, config.units), eval_set
        self._views: dict[Hashable, tuple[View, ...]] = {}  # one set for all runs, so that it is encoded once
        self.untrained = self.engine(sample)
        inputs = self.untrained.fingerprints()
        self.untrained.require_one_run(inputs)
        inputs["scored"] = digest([*eval_set.contents(), *eval_set.records.image_digests()])
        inputs["negatives"] = kind_of_negatives(config)
        if inputs["negatives"] == "public":
            public = public_records(config, folder.scratch)
            inputs["negatives"] = digest([*public.training_texts()[0], *public.image_digests()])
        self.identity = inputs | fixed_settings(config)

    def engine(self, config: DPConfig, records: Records | None = None) -> Engine:
        """Return an engine for one trial, on the sweep's data or else on `records`."""
        encoder = self.encoder if config.tune == "head" else deepcopy(self.encoder)  # head leaves the model alone
        engine = Engine(encoder, records or self.records, config, self._accelerator, self.folder.scratch)
        if config.views and engine.units.fixed_views is not None:
            engine.units.fixed_views = self._views
        return engine

    def load(self, start: dict[str, object]) -> dict[str, Any]:
        """Return what is stored, or else a new sweep with the fields of `start`. Refuse another sweep's file."""
        if not (path := self.folder.comparison).exists():
            return {"format_version": FORMAT_VERSION, "identity": self.identity, **start, "runs": []}
        with explaining(UNREADABLE, f"Cannot read {path}", "Restore it, or choose another --output."):
            stored = json.loads(path.read_bytes())
            if stored["format_version"] != FORMAT_VERSION:
                raise UserError(f"{path} is from a later dpclip. Upgrade to go on with it.")
            earlier = fixed_settings(DPConfig(image_key="path")) | stored["identity"]  # it may be older than a setting
            changed = "; ".join(differences(earlier, self.identity))
            stored["runs"] = [dict(run) for run in stored["runs"]]
        if changed:
            raise UserError(f"{path} is of another comparison. These differ: {changed}. Choose another --output.")
        return stored

    def save(self, stored: dict[str, Any]) -> None:
        """Write what `load` gave, with the runs that were added since."""
        with explaining(OSError, f"Cannot write {self.folder.comparison}", "Free some space, and repeat the command."):
            write_json(self.folder.comparison, stored)

    def run_exactly(self, wanted: list[Trial]) -> Comparison:
        """Run those of the `wanted` trials that are not stored, with exact scores."""
        data, world = self.eval_set, self.world
        embeddings = self._embeddings(self.untrained)
        base_scores = image_scores(data, embeddings, world)
        name = "mean recall@1" if "retrieval" in data.links(embeddings) else "zero-shot accuracy"
        stored = world.on_main(lambda: self.load({"score": name, "base": float(base_scores.mean())}))
        for number, trial in enumerate(wanted, start=1):
            if not any(trial.name.items() <= run.items() for run in stored["runs"]):
                stored["runs"].append(trial.name | self._run(trial, base_scores))
                world.on_main(lambda: self.save(stored))
                logger.info("%d of %d: %s", number, len(wanted), stored["runs"][-1])
        runs = [run for trial in wanted for run in stored["runs"] if trial.name.items() <= run.items()]
        return Comparison(stored["score"], stored["base"], runs, self.folder.private)

    def _run(self, trial: Trial, base_scores: torch.Tensor) -> dict[str, float]:
        public = public_records(self.config, self.folder.scratch) if trial.label == PUBLIC_ALONE else None
        engine, seed = self.engine(trial.config, public), trial.config.insecure_seed
        engine.plan_for(engine.method.count.drawn(seed))
        with closing(engine.feed), tempfile.TemporaryDirectory(dir=self.folder.scratch) as own:
            mechanism = engine.method.mechanism(Path(own, "ledger.json"), seed) if self.world.is_main else None
            engine.prepare(mechanism, Path(own))
            engine.train(mechanism, title=trial.label)
        scores = image_scores(self.eval_set, self._embeddings(engine), self.world)
        error = (scores - base_scores).std().nan_to_num() / len(scores) ** 0.5
        return self.world.on_main(lambda: {"score": float(scores.mean()), "paired_error": float(error)})

    def _embeddings(self, engine: Engine) -> Embeddings:
        return Scorer(engine.tuning, self.eval_set, engine.config, self.world).embeddings()


def as_begun(config: CompareConfig, folder: RunFolder) -> CompareConfig:
    """Keep a stored sweep's rule for keys. One that stored none began with its data unchecked, and goes on so."""
    with suppress(*UNREADABLE):
        stored = _stored(folder)["identity"].get("--image-key")
        accept = config.accept if stored else DATA_CODES
        return replace(config, image_key=config.image_key or stored or "path", accept=accept)
    return config


def _stored(folder: RunFolder) -> dict[str, Any]:
    """Nothing if it cannot be read, which `Sweep.load` refuses."""
    with suppress(*UNREADABLE):
        return dict(json.loads(folder.comparison.read_bytes()))
    return {}


def image_scores(data: EvalSet, embeddings: Embeddings, world: World = ONE_PROCESS) -> torch.Tensor:
    """Return a score for each image. Their mean is recall@1 over both directions or, with no captions, accuracy."""
    links = data.links(embeddings)
    images, targets = links.get("retrieval") or links["zeroshot"]
    scored, owners = images.unique(return_inverse=True)

    def by_image(ranks: torch.Tensor) -> torch.Tensor:
        return owners.bincount((ranks < 1).double()) * len(scored) / len(owners)

    if "retrieval" not in links:
        queries, classes = SelectedRows(embeddings.images, images), data.class_embeddings(embeddings)
        return by_image(first_hit_ranks(queries, classes, targets, torch.arange(len(classes)), world))
    ranks = retrieval_ranks(SelectedRows(embeddings.texts, targets), embeddings.images, images, world)
    return (by_image(ranks["image"]) + (ranks["text"] < 1)) / 2


def _some_units(records: Records, count: int | None) -> Records:
    if count is None:
        return records
    keys = list(dict.fromkeys(records.unit_keys))
    if count > len(keys):
        raise UserError(f"--units is {count}, but the data has {len(keys)}. Use fewer, or leave it out.")
    chosen = set(random.Random(0).sample(keys, count))
    return records.subset([row for row, key in enumerate(records.unit_keys) if key in chosen])
