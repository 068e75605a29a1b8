"""Embeddings of a whole data set, with no gradient: for scores and for prototypes."""

import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import reduce
from pathlib import Path

import torch

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.data.units import Pair
from dpclip.encoding.cache import FrozenLayers, frozen_layers
from dpclip.encoding.pairs import PairEncoder
from dpclip.encoding.pixels import Decoder, PixelFeed
from dpclip.models.tuning import Tuning
from dpclip.utils.devices import default_micro_batch, default_workers, exact_float32
from dpclip.utils.processes import World


class Embedder:
    """Embeddings are float32, on the CPU, and from before any head map. Every process makes the same calls.

    With `cached`, frozen layers run as in training: in fixed shapes, and through the cache that those settings name.
    If it is also `batch_invariant`, so do the towers that train, until their weights change: no bit then depends on company.
    """

    def __init__(
        self,
        tuning: Tuning,
        world: World,
        at_once: int | None,
        cached: DPConfig | None = None,
        run_cache: Path | None = None,
        *,
        batch_invariant: bool = False,
        workers: int | None = None,
        long_text: str = "windows",
    ) -> None:
        self._split = tuning.encoder.splitter(long_text)
        self.tuning, self._world, self._at_once = tuning, world, at_once or default_micro_batch(world.device)
        self._workers = default_workers(world.device) if workers is None else workers
        whole = {"image": FrozenLayers(0), "text": FrozenLayers(0)}
        if cached and not tuning.trained:  # or the bits would not be training's, and neither would the cache's entries
            tuning.find_unread_tokens()
        self._frozen = frozen_layers(tuning, cached, False, run_cache, self._at_once) if cached else whole
        self._at_rest: dict[str, FrozenLayers] = {}
        if cached and batch_invariant:
            self._at_rest = frozen_layers(tuning, cached, False, run_cache, self._at_once, frozen_towers=True)

    def images(self, records: Records, rows: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Also whether each is readable. The embedding of one that is not is NaN."""
        decoder, passes = Decoder(records, self.tuning.encoder.image_processor), len(rows) / self._at_once
        workers = min(self._workers, math.ceil(passes / self._world.size))
        with closing(PixelFeed(decoder, workers, self._world.device.type == "cuda")) as feed:
            embeddings = self._survey(feed, "image", [Pair(0, row, "", 0) for row in rows])
        unreadable = self._world.gather(torch.tensor(list(feed.unreadable_rows), dtype=torch.long))
        return embeddings, ~torch.isin(torch.tensor(rows, dtype=torch.long), unreadable)

    def texts(self, records: Records, texts: Sequence[str]) -> torch.Tensor:
        """A long text's is the mean of its windows'. The head is linear, so it may come before or after."""
        windows = list(map(self._split, texts))
        pairs = [Pair(0, 0, window, 0) for own in windows for window in own]
        rows = self._survey(PixelFeed(Decoder(records, None)), "text", pairs)
        if len(pairs) == len(texts):
            return rows
        # Row by row, since a reduction's bits may follow where its input lies in memory.
        return torch.stack([reduce(torch.add, own) / len(own) for own in rows.split(list(map(len, windows)))])

    def _survey(self, feed: PixelFeed, side: str, pairs: Sequence[Pair]) -> torch.Tensor:
        encoder = PairEncoder(self.tuning, feed, self._frozen, nullcontext, self._at_once)
        encoder = encoder.frozen_towers(self._at_rest) if self._at_rest else encoder
        with exact_float32(self._world.device):
            return encoder.survey(pairs, [side], self._world, f"Encoding {side}s")[side].cpu()
