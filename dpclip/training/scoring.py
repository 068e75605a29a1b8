"""Scoring a model while it is being tuned."""

from contextlib import nullcontext
from dataclasses import replace

from dpclip.device import exact_float32
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.models.frozen import frozen_layers
from dpclip.models.pairs import PairEncoder
from dpclip.models.pixels import Decoder, PixelFeed
from dpclip.training.engine import Engine


class Scorer:
    """Always in float32. With --cache-dir, the frozen layers come from the cache."""

    def __init__(self, engine: Engine, data: EvalSet) -> None:
        self._engine, self.data = engine, data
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
        if tuning.is_merged or not (engine.config.cache and engine.config.cache_dir and engine.pairing.has_text):
            return self.data.embed(tuning.encoder, engine.micro_batch, engine.world)
        feed = PixelFeed(Decoder(self.data.records, tuning.encoder.processor.image_processor))
        frozen = frozen_layers(tuning, replace(engine.config, views=0), bf16=False, at_once=engine.micro_batch)
        pairs = PairEncoder(tuning, feed, frozen, nullcontext, engine.micro_batch)
        with exact_float32(engine.world.device):  # training may read what this stores
            return self.data.embed_by(pairs, engine.world)
