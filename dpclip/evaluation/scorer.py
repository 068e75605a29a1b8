"""A run's scores: exact ones before and after tuning, and the noisy ones that choose a blend or go on the card."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.assessment import Assessment, assess
from dpclip.evaluation.private import MAIN_SCORES, ScoredUnits, main_task, public_tasks
from dpclip.evaluation.private_run import embed_sample, private_embedder
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.models.tuning import Blend, Tuning
from dpclip.privacy.events import Gaussian
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import GALLERY_UNITS, release_count, release_scores
from dpclip.runs.accounts import scores_are_apart
from dpclip.runs.folder import RunFolder, read_own, write_own
from dpclip.runs.recovery import held_out_events, held_out_ledger
from dpclip.utils.errors import UNREADABLE, UserError, refuse
from dpclip.utils.processes import World
from dpclip.utils.signals import holding_signals

logger = logging.getLogger(__name__)
BLENDS = (0.0, 0.0625, 0.25, 0.5, 1.0)


class Scorer:
    """Exact scores of `tuning` on `data`, in float32. They are as private as that. Every process makes each call."""

    before: Embeddings
    after: Embeddings

    def __init__(self, tuning: Tuning, data: EvalSet, config: DPConfig, world: World) -> None:
        self._tuning, self.data, self._config, self._world = tuning, data, replace(config, views=0), world
        self._below_head: Embeddings | None = None
        self._at_own_size: Embeddings | None = None

    def _embedder(self, tuning: Tuning) -> Embedder:
        config, world = self._config, self._world
        cached = config if config.cache and config.cache_dir and not tuning.is_merged else None
        at_once = config.micro_batch_size
        return Embedder(tuning, world, at_once, cached, workers=config.workers, long_text=config.long_text)

    def embeddings(self) -> Embeddings:
        """Embed the data by the model as it stands. Where only the head trains, the towers run once."""
        tuning = self._tuning
        if tuning.tower_parameters or not (tuning.head_maps and self._below_head):
            self._below_head = self.data.embed(self._embedder(tuning))
        return self._below_head.mapped(tuning.apply_head) if tuning.head_maps else self._below_head

    def embed_base(self) -> None:
        """Embed the data before training, and refuse it if it cannot be scored."""
        self.before = self.embeddings()
        self._world.on_main(lambda: self.data.require_scorable(self.before))
        if self._config.own_size and (unresized := self._tuning.encoder.at_own_size):
            unresized.model.to(self._world.device)
            images = self.data.embed_images(self._embedder(Tuning(unresized)))
            self._at_own_size = Embeddings(*images, self.before.texts)
            unresized.model.cpu()

    def assess(self) -> Assessment:
        """Return the tuned model's scores beside the base's."""
        self.after = self.embeddings()
        return assess(self.data, self.after, self.before, self._at_own_size, self._world)


def saved_stages(folder: RunFolder, run_id: str) -> dict[str, Any]:
    """Return what a run has released of its "count", "choice" and "scores", and their "events"."""
    with suppress(*UNREADABLE):
        return dict(read_own(folder.scores, run_id)["stages"])
    return {}


def blend_of(config: DPConfig, stages: Mapping[str, Any]) -> float | None:
    """Return the run's blend, if it has one. A choice that was never made, or was lost, leaves the tuned model."""
    return stages.get("choice", 1.0) if isinstance(config.blend, str) else config.blend


class PrivateScorer:
    """--blend and --private-scores. Building one checks the data and spends nothing. It must come before training.

    Args:
        tuning: The model, still untrained.
        training, held_out: The run's data.
        config: The run's settings.
        folder: The run's folder.
        is_private: Whether the run's plan pays for noisy scores.
    """

    def __init__(
        self,
        tuning: Tuning,
        training: Records,
        held_out: Records | None,
        config: DPConfig,
        folder: RunFolder,
        is_private: bool,
    ) -> None:
        self._tuning, self._training, self._config, self._folder = tuning, training, config, folder
        self._random = RandomStream("scores", config.insecure_seed)
        self._blend = Blend(tuning) if config.blend is not None or config.private_scores else None
        if self._blend and config.blend is not None:
            self._blend.require_linear()
        if config.blend == "auto" or config.private_scores:
            self._units = _units_to_score(training, held_out, config, is_private)

    def set_blend(self, share: float | None) -> None:
        """Put the model at base + `share` × (tuned − base). None is the tuned model."""
        if self._blend:
            self._blend.set(1.0 if share is None else share)

    def release(
        self, events: Mapping[str, Gaussian], units: int, ledger: Ledger | None, run_id: str
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Release each stage once, however often the run is resumed, and leave the model at its blend.

        Args:
            events: What each stage costs. One that has none is exact.
            units: The run's published N.
            ledger: The run's, which only the main process has.
            run_id: The run's id.

        Returns:
            The fields that this adds to the run's statement, and the noisy scores.
        """
        config, random = self._config, self._random
        if ledger and scores_are_apart(config):
            ledger = held_out_ledger(self._folder, ledger)
        self._events, self._ledger, self._run_id = events, ledger, run_id
        stages = self._stages = saved_stages(self._folder, run_id)
        if config.private_scores and self._is_due("count"):
            self._keep("count", lambda event: release_count(len(self._units), event, ledger, random))
        if config.blend == "auto" and self._is_due("choice"):
            self._choose(stages.get("count", units) if events else len(self._units))
        blend = blend_of(config, stages)
        if config.private_scores and self._is_due("scores"):
            self._score(stages.get("count", units), 1.0 if blend is None else blend)
        self.set_blend(blend)

        stated: dict[str, Any] = {} if blend is None else {"blend": blend}
        if held_out := held_out_events(self._folder):
            stated["held_out_events"] = [event.to_json() for event in held_out]
        if "scores" in stages and "zeroshot" in stages["scores"]["n"]:
            stated["class_names_from"] = "--labels" if config.labels else "ClassLabel"
        return stated, stages.get("scores")

    def _choose(self, about: float) -> None:
        task, limit = main_task(self._units.tasks, self._training), self._config.eval_limit or GALLERY_UNITS
        sample, tasks = embed_sample(self._units, [task], about, limit, self._models(BLENDS), self._random)

        def best(event: Gaussian | None) -> float:
            scores = release_scores(tasks, sample.galleries, event, self._ledger, self._random)
            hits = [own[MAIN_SCORES[task]].hits for own in scores]
            return BLENDS[hits.index(max(hits))]

        self._keep("choice", best)
        logger.info("--blend auto chose %g, of %s.", self._stages["choice"], ", ".join(f"{x:g}" for x in BLENDS))

    def _score(self, about: float, blend: float) -> None:
        units, limit = self._units, self._config.eval_limit
        sample, tasks = embed_sample(units, units.tasks, about, limit, self._models((0.0, blend)), self._random)

        def published(event: Gaussian) -> dict[str, Any]:
            base, tuned = release_scores(tasks, sample.galleries, event, self._ledger, self._random)
            return {"dataset": None, **sample.published({"base": base, "tuned": tuned}), "event": event.to_json()}

        self._keep("scores", published)

    def _models(self, blends: Sequence[float]) -> Iterator[Embedder]:
        for share in blends:
            self.set_blend(share)
            yield private_embedder(self._tuning, self._config, self._folder.layer_cache)

    def _is_due(self, stage: str) -> bool:
        event, is_saved = self._events.get(stage), stage in self._stages
        if event is None or self._ledger is None:
            return not is_saved
        is_charged = event in self._ledger.events
        if is_saved and not is_charged:  # an older ledger was restored
            self._ledger.charge(event)
        if is_charged and not is_saved:
            logger.warning("The run has lost its noisy %s, which it released once and does not repeat.", stage)
        return not (is_charged or is_saved)

    def _keep(self, stage: str, release: Callable[[Any], object]) -> None:
        with holding_signals():
            event = self._events.get(stage)
            self._stages[stage] = release(event)
            self._stages.setdefault("events", []).extend([event.to_json()] if event else [])
            write_own(self._folder.scores, self._run_id, {"stages": self._stages})


def _units_to_score(training: Records, held_out: Records | None, config: DPConfig, is_private: bool) -> ScoredUnits:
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
