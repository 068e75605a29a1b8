"""A frozen encoder's embeddings, through the cache that training uses."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch.nn import functional

from dpclip.config import DPConfig, EvalConfig, Lines
from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.data.units import Pair
from dpclip.device import default_micro_batch, exact_float32
from dpclip.distributed import World
from dpclip.models.cache import content_key, frozen_layers
from dpclip.models.encoder import Encoder
from dpclip.models.pairs import PairEncoder
from dpclip.models.pixels import Decoder, PixelFeed
from dpclip.models.tuning import Tuning


class Embedder:
    """Embeddings are float32, on the CPU, and NaN for an unreadable image. Every process makes the same calls."""

    def __init__(self, encoder: Encoder, config: EvalConfig, world: World) -> None:
        encoder.model.to(world.device)
        self._tuning = Tuning(encoder)
        self.fingerprint = content_key(self._tuning.base_fingerprint, encoder.image_processor.to_json_string()).hex()
        self._world, self._at_once = world, config.micro_batch_size or default_micro_batch(world.device)
        self._frozen = frozen_layers(self._tuning, DPConfig(cache_dir=config.cache_dir), False, at_once=self._at_once)

    def images(self, records: Records, rows: Sequence[int]) -> torch.Tensor:
        return self._survey(records, "image", [Pair(0, row, "", 0) for row in rows])

    def classes(self, records: Records, names: Lines) -> torch.Tensor | None:
        """The direction of each class's prompts, as zero-shot classification has it. None with no text tower."""
        if not self._tuning.encoder.has_text:
            return None
        texts = [Pair(0, 0, text, 0) for name in names for text in prompts(name, records.templates)]
        by_class = functional.normalize(self._survey(records, "text", texts), dim=1).unflatten(0, (len(names), -1))
        return functional.normalize(by_class.mean(1), dim=1)

    def _survey(self, records: Records, side: str, pairs: Sequence[Pair]) -> torch.Tensor:
        feed = PixelFeed(Decoder(records, self._tuning.encoder.image_processor))
        encoder = PairEncoder(self._tuning, feed, self._frozen, nullcontext, self._at_once)
        with exact_float32(self._world.device):
            return encoder.survey(pairs, [side], self._world, f"Encoding {side}s")[side].cpu()
