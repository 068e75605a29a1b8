"""What a comparison's trials share: the model, the data and one cache."""

import random
from collections.abc import Hashable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from accelerate import Accelerator

from dpclip.config import DPConfig
from dpclip.config.compare import CompareConfig
from dpclip.data.images import View
from dpclip.data.records import Records
from dpclip.methods.anchored.banks import kind_of_negatives, public_records
from dpclip.models.loading import load_encoder
from dpclip.release import lineage
from dpclip.training import identity
from dpclip.training.datasets import load_data
from dpclip.training.engine import Engine
from dpclip.utils.devices import world_of
from dpclip.utils.errors import UserError


class Bench:
    """`untrained` is an engine with the settings of one trial, `sample`."""

    def __init__(self, config: CompareConfig, sample: DPConfig, accelerator: Accelerator, scratch: Path) -> None:
        self._accelerator, self.scratch = accelerator, scratch
        self.encoder = load_encoder(config.model, image_size=config.image_size, how=config)
        self.encoder.at_own_size = None  # or each trial would copy it
        config = self.config = lineage.with_image_key(config, lineage.ancestors_of(self.encoder))
        if config.account is None:  # it states no ε, for people or for images
            config = replace(config, accept=(*config.accept, "person-key"))
        cache_dir, world = config.cache_folder or scratch, world_of(accelerator)
        base_run = lineage.run_of(self.encoder)
        records, eval_set = load_data(
            config, str(config.data), config.eval_data, cache_dir, world=world, base_run=base_run
        )
        if eval_set is None:
            raise UserError("A comparison needs scores. Give --eval-data or --eval-fraction.")
        self.records, self.eval_set = _some_units(records, config.units), eval_set
        self._views: dict[Hashable, tuple[View, ...]] = {}  # one set for all runs, so that it is encoded once
        self.untrained = self.engine(sample)
        fingerprints = identity.fingerprints(self.untrained)
        identity.require_one_run(self.untrained, sample, fingerprints)
        self.identity = fingerprints | identity.fixed_settings(config) | self._other_data()

    def _other_data(self) -> dict[str, str]:
        scored, found = self.eval_set, {"negatives": kind_of_negatives(self.config)}
        if found["negatives"] == "public":
            public = public_records(self.config, self.scratch)
            found["negatives"] = identity.digest([*public.training_texts()[0], *public.image_digests()])
        return found | {"scored": identity.digest([*scored.contents(), *scored.records.image_digests()])}

    def engine(self, config: DPConfig, records: Records | None = None) -> Engine:
        encoder = self.encoder if config.tune == "head" else deepcopy(self.encoder)  # head leaves the model alone
        engine = Engine(encoder, records or self.records, config, self._accelerator, self.scratch)
        if config.views and engine.units.fixed_views is not None:
            engine.units.fixed_views = self._views
        return engine


def _some_units(records: Records, count: int | None) -> Records:
    if count is None:
        return records
    keys = list(dict.fromkeys(records.unit_keys))
    if count > len(keys):
        raise UserError(f"--units is {count}, but the data has {len(keys)}. Use fewer, or leave it out.")
    chosen = set(random.Random(0).sample(keys, count))
    return records.subset([row for row, key in enumerate(records.unit_keys) if key in chosen])
