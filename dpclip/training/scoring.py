"""Scoring a model before and after it is tuned, on the held-out data and on the public set."""

from dataclasses import replace

from dpclip.config import DPConfig
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.assessment import Assessment, assess
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.models.tuning import Tuning
from dpclip.training.engine import Engine


class Scorer:
    """Always in float32. With --cache-dir, the frozen layers come from the cache. Every process makes each call."""

    before: Embeddings
    after: Embeddings

    def __init__(self, engine: Engine, data: EvalSet, config: DPConfig) -> None:
        self._engine, self.data = engine, data
        self._cached = replace(config, views=0) if config.cache and config.cache_dir else None
        self._below_maps: Embeddings | None = None
        self._at_own_size: Embeddings | None = None

    def _embedder(self, tuning: Tuning) -> Embedder:
        engine, cached = self._engine, None if tuning.is_merged else self._cached
        return Embedder(
            tuning,
            engine.world,
            engine.micro_batch,
            cached,
            workers=engine.config.workers,
            long_text=engine.config.long_text,
        )

    def embeddings(self) -> Embeddings:
        """By the model as it stands."""
        tuning = self._engine.tuning
        if tuning.tower_parameters or not (tuning.head_maps and self._below_maps):
            self._below_maps = self.data.embed(self._embedder(tuning))
        return self._below_maps.mapped(tuning.apply_head) if tuning.head_maps else self._below_maps

    def note_base(self) -> None:
        """Before training. Data that cannot be scored is refused now."""
        engine = self._engine
        self.before = self.embeddings()
        engine.world.on_main(lambda: self.data.require_scorable(self.before))
        if engine.config.own_size and (unresized := engine.tuning.encoder.at_own_size):
            unresized.model.to(engine.world.device)
            self._at_own_size = Embeddings(
                *self.data.embed_images(self._embedder(Tuning(unresized))), self.before.texts
            )
            unresized.model.cpu()

    def assess(self) -> Assessment:
        self.after = self.embeddings()
        return assess(self.data, self.after, self.before, self._at_own_size, self._engine.world)
