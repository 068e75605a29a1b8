"""What a run releases after its last step: the choice of a blend, and private scores."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.private import MAIN_SCORES, Sample, ScoredUnits, main_task, public_tasks
from dpclip.models.tuning import Blend
from dpclip.privacy.events import Gaussian
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import GALLERY_UNITS, Task, release_count, release_scores
from dpclip.training.engine import Engine
from dpclip.training.run_folder import RunFolder, read_own
from dpclip.utils.errors import UNREADABLE, UserError
from dpclip.utils.files import write_json
from dpclip.utils.processes import World
from dpclip.utils.refusals import refuse
from dpclip.utils.signals import holding_signals

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
BLENDS = (0.0, 0.0625, 0.25, 0.5, 1.0)


def saved_stages(folder: RunFolder, run_id: str) -> dict[str, Any]:
    """What each stage released, and their `events`."""
    with suppress(*UNREADABLE):
        return dict(read_own(folder.scores, FORMAT_VERSION, run_id)["stages"])
    return {}


def blend_of(config: DPConfig, stages: dict[str, Any]) -> float | None:
    """A choice that was never made, or was lost, leaves the tuned model."""
    return stages.get("choice", 1.0) if isinstance(config.blend, str) else config.blend


class Settlement:
    """Building one checks the data and spends nothing. It must come before training."""

    def __init__(self, engine: Engine, held_out: Records | None, config: DPConfig, folder: RunFolder) -> None:
        self._engine, self._config, self._folder = engine, config, folder
        self._random, self._stages = RandomStream("scores", config.insecure_seed), dict[str, Any]()
        self.blend = Blend(engine.tuning) if config.blend is not None or config.private_scores else None
        if self.blend and config.blend is not None:
            self.blend.require_linear()
        if config.blend == "auto" or config.private_scores:
            self._units = self._units_to_score(engine.units.records, held_out)

    def _units_to_score(self, training: Records, held_out: Records | None) -> ScoredUnits:
        config, is_private = self._config, bool(self._engine.method.score_events)
        if config.private_scores and not is_private:
            raise UserError("This run has no guarantee, so it has no private scores. Drop --private-scores.")
        if held_out is None and (config.private_scores or config.eval_public):
            flag = "--private-scores" if config.private_scores else "--blend auto with --eval-public"
            raise UserError(f"{flag} needs held-out data. Give --eval-data or --eval-fraction.")
        if training.uses_labels:  # or it would be scored on another task than it trains
            refuse(training.class_refusals(), config.accept)
        if held_out is None or (is_private and not config.private_scores):
            return ScoredUnits(training, public_tasks(training, config))
        if not is_private:
            return ScoredUnits(held_out, public_tasks(held_out, config), is_private=False)
        return ScoredUnits.held_out(held_out, public_tasks(held_out, config), training)

    def settle(self, ledger: Ledger | None, run_id: str) -> tuple[float | None, dict[str, Any] | None]:
        """In the main process. Leaves the model at its blend, and gives that and the scores.

        `ledger` pays for the plan's `score_events`. A stage is released once, however often the run is resumed.
        """
        config, units = self._config, self._engine.method.units
        self._ledger, self._run_id, self._stages = ledger, run_id, saved_stages(self._folder, run_id)
        if config.private_scores and self._is_due("count"):
            self._keep("count", lambda event: release_count(len(self._units), event, self._ledger, self._random))
        if config.blend == "auto" and self._is_due("choice"):
            self._choose(self._stages.get("count", units))
        blend = blend_of(config, self._stages)
        if config.private_scores and self._is_due("scores"):
            self._score(self._stages.get("count", units), 1.0 if blend is None else blend)
        if self.blend:
            self.blend.set(1.0 if blend is None else blend)
        return blend, self._stages.get("scores")

    def _choose(self, about: float) -> None:
        units = self._units
        task = main_task(units.tasks, self._engine.units.records)
        if not self._engine.method.score_events:  # the data is public, or nothing is protected
            about = len(units)
        sample = units.draw([task], about, self._config.eval_limit or GALLERY_UNITS, self._random)
        tasks = self._tasks(sample, BLENDS)

        def best(event: Gaussian | None) -> float:
            scores = release_scores(tasks, sample.galleries, event, self._ledger, self._random)
            hits = dict(zip(BLENDS, (own[MAIN_SCORES[task]].hits for own in scores), strict=True))
            return max(hits, key=hits.__getitem__)

        self._keep("choice", best)
        logger.info("--blend auto chose %g, of %s.", self._stages["choice"], ", ".join(f"{x:g}" for x in BLENDS))

    def _score(self, about: float, blend: float) -> None:
        sample = self._units.draw(self._units.tasks, about, self._config.eval_limit, self._random)
        tasks = self._tasks(sample, (0.0, blend))

        def published(event: Gaussian) -> dict[str, Any]:
            base, tuned = release_scores(tasks, sample.galleries, event, self._ledger, self._random)
            return {"dataset": None, **sample.published({"base": base, "tuned": tuned}), "event": event.to_json()}

        self._keep("scores", published)

    def _tasks(self, sample: Sample, blends: Sequence[float]) -> dict[str, Task]:
        """One process embeds all: which device got a unit would depend on the others."""
        engine, config, models = self._engine, replace(self._config, views=0), []
        assert self.blend is not None
        for share in blends:
            self.blend.set(share)
            settings = World(engine.world.device), engine.micro_batch, config, self._folder.layer_cache
            models.append(
                sample.embed(
                    Embedder(
                        engine.tuning,
                        *settings,
                        batch_invariant=True,
                        workers=config.workers,
                        long_text=config.long_text,
                    )
                )
            )
        sample.units.records.require_reachable()  # or the budget would go to empty units
        return sample.tasks(models)

    def _is_due(self, stage: str) -> bool:
        event = self._engine.method.score_events.get(stage)
        if event is None or self._ledger is None:
            return stage not in self._stages
        is_charged = event in self._ledger.events
        if stage in self._stages and not is_charged:  # an older ledger was restored
            self._ledger.charge(event)
        if is_charged and stage not in self._stages:
            logger.warning("The run has lost its noisy %s, which it released once and does not repeat.", stage)
        return not (is_charged or stage in self._stages)

    def _keep(self, stage: str, release: Callable[[Any], object]) -> None:
        with holding_signals():
            event = self._engine.method.score_events.get(stage)
            self._stages[stage] = release(event)
            self._stages.setdefault("events", []).extend([event.to_json()] if event else [])
            stored = {"format_version": FORMAT_VERSION, "run_id": self._run_id, "stages": self._stages}
            write_json(self._folder.scores, stored)
