"""Scoring a model while it is being tuned."""

from contextlib import nullcontext
from dataclasses import replace

from dpclip.config import DPConfig
from dpclip.device import exact_float32
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.models.cache import frozen_layers
from dpclip.models.pairs import PairEncoder
from dpclip.models.pixels import Decoder, PixelFeed
from dpclip.training.engine import Engine


class Scorer:
    """Always in float32. With --cache-dir, the frozen layers come from the cache."""

    def __init__(self, engine: Engine, data: EvalSet, config: DPConfig) -> None:
        self._engine, self.data, self._config = engine, data, replace(config, views=0)
        self._below_maps: Embeddings | None = None

    def embeddings(self) -> Embeddings:
        """By the model as it stands. Every process calls it."""
        tuning = self._engine.tuning
        if not tuning.head_maps:
            return self._encode()
        self._below_maps = self._below_maps or self._encode()
        return self._below_maps.mapped(tuning.through_head)

    def _encode(self) -> Embeddings:
        engine, tuning = self._engine, self._engine.tuning
        if tuning.is_merged or not (self._config.cache and self._config.cache_dir and tuning.encoder.has_text):
            return self.data.embed(tuning.encoder, engine.micro_batch, engine.world)
        feed = PixelFeed(Decoder(self.data.records, tuning.encoder.image_processor))
        frozen = frozen_layers(tuning, self._config, bf16=False, at_once=engine.micro_batch)
        pairs = PairEncoder(tuning, feed, frozen, nullcontext, engine.micro_batch)
        with exact_float32(engine.world.device):  # training may read what this stores
            return self.data.embed_by(pairs, engine.world)
