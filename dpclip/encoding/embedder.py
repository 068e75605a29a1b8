"""Embeddings of a whole data set, with no gradient: for scores, prototypes and search."""

import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from functools import reduce
from pathlib import Path

import torch

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.data.units import Pair
from dpclip.encoding.cache import FrozenLayers, enough_rows, frozen_layers
from dpclip.encoding.pairs import PairEncoder
from dpclip.encoding.pixels import Decoder, PixelFeed
from dpclip.gradients.objective import SIDES
from dpclip.models.tuning import Tuning
from dpclip.utils.devices import default_micro_batch, default_workers, exact_float32
from dpclip.utils.processes import World


class Embedder:
    """Embeds images and texts, before any head, as float32 on the CPU. Every process makes the same calls.

    Args:
        tuning: The model.
        world: The processes, which share the work.
        at_once: The inputs in one pass, or None for the device's default.
        cached: With these settings, frozen layers run as in training: in fixed shapes, and through their cache.
        run_cache: A folder for the cache, if `cached` names none.
        batch_invariant: With `cached`, the towers that train run so too, and no bit depends on the other inputs.
            The embedder is then valid until their weights change.
        workers: The processes that decode images, or None for the device's default.
        long_text: As `--long-text`.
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
        self.tuning, self._world = tuning, world
        self._split = tuning.encoder.splitter(long_text)
        self._at_once = at_once or default_micro_batch(world.device)
        self._workers = default_workers(world.device) if workers is None else workers
        self._frozen = {side: FrozenLayers(0, most_rows=enough_rows(tuning.encoder, side)) for side in SIDES}
        self._whole_towers: dict[str, FrozenLayers] = {}
        self._untried = set() if tuning.trained else set(tuning.encoder.sides)  # a run has found its own short cuts
        if cached:
            self._find_shortcuts(tuning.encoder.sides)
            self._frozen = frozen_layers(tuning, cached, False, run_cache, self._at_once)
            if batch_invariant:
                self._whole_towers = frozen_layers(tuning, cached, False, run_cache, self._at_once, frozen_towers=True)

    def images(self, records: Records, rows: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the embeddings of these rows' images, and whether each is readable. One that is not gets NaN."""
        decoder = Decoder(records, self.tuning.encoder.image_processor)
        workers = min(self._workers, math.ceil(len(rows) / self._at_once / self._world.size))
        with closing(PixelFeed(decoder, workers, self._world.device.type == "cuda")) as feed:
            embeddings = self._embed(feed, "image", [Pair(0, row, "", 0) for row in rows])
        unreadable = self._world.gather(torch.tensor(list(feed.unreadable_rows), dtype=torch.long))
        return embeddings, ~torch.isin(torch.tensor(rows, dtype=torch.long), unreadable)

    def texts(self, records: Records, texts: Sequence[str]) -> torch.Tensor:
        """Return the texts' embeddings. That of a long text is the mean over its windows."""
        windows = list(map(self._split, texts))
        pairs = [Pair(0, 0, window, 0) for own in windows for window in own]
        rows = self._embed(PixelFeed(Decoder(records, None)), "text", pairs)
        if len(pairs) == len(texts):
            return rows
        # Row by row, since a reduction's bits may follow where its input lies in memory.
        return torch.stack([reduce(torch.add, own) / len(own) for own in rows.split(list(map(len, windows)))])

    def _find_shortcuts(self, sides: Sequence[str]) -> None:
        with exact_float32(self._world.device):
            self.tuning.find_shortcuts(self._untried.intersection(sides))
        self._untried.difference_update(sides)

    def _embed(self, feed: PixelFeed, side: str, pairs: Sequence[Pair]) -> torch.Tensor:
        self._find_shortcuts([side])
        encoder = PairEncoder(self.tuning, feed, self._frozen, nullcontext, self._at_once)
        if self._whole_towers:
            encoder = encoder.frozen_towers(self._whole_towers)
        with exact_float32(self._world.device):
            return encoder.embed_all(pairs, [side], self._world, f"Encoding {side}s")[side].cpu()
