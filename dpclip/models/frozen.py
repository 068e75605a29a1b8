"""The layers below the first trainable one, computed once for each distinct input."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import torch

from dpclip import __version__
from dpclip.config import DPConfig
from dpclip.models.state_store import StateStore
from dpclip.models.tuning import Tuning

Item = TypeVar("Item")
logger = logging.getLogger(__name__)
_MODELS_KEPT_FREE = 8  # two checkpoints of weights and AdamW's moments, and the export


def content_key(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def pieces(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class FrozenLayers:
    """The first `depth` layers of a tower, or with a depth of None all of it.

    Their output is a function of one input alone, so sharing it between pairs and runs couples nothing.
    """

    def __init__(self, depth: int | None, store: StateStore | None = None) -> None:
        self.depth, self.store = depth, store

    def states(
        self, keys: Sequence[bytes], compute: Callable[[Sequence[int]], Sequence[torch.Tensor]], at_once: int
    ) -> list[torch.Tensor]:
        """One matrix for each key. `compute` gets the first places of up to `at_once` keys that are not stored."""
        first_places = {key: place for place, key in reversed(list(enumerate(keys)))}
        stored = {key: self.store.get(key) for key in first_places} if self.store else {}
        found = {key: state for key, state in stored.items() if state is not None}
        for missing in pieces(sorted(place for key, place in first_places.items() if key not in found), at_once):
            with torch.no_grad():
                computed = dict(zip((keys[place] for place in missing), compute(missing), strict=True))
            if self.store:
                states = list(computed.values())
                on_host = dict(zip(computed, torch.cat(states).cpu().split(list(map(len, states))), strict=True))
                # An unreadable image is not kept: the cause may pass, and its owner has to hear of it.
                self.store.put({key: state for key, state in on_host.items() if state.isfinite().all()})
            found |= computed
        return [found[key] for key in keys]


def frozen_layers(
    tuning: Tuning, config: DPConfig, bf16: bool, run_cache: Path | None = None
) -> dict[str, FrozenLayers]:
    """For each side. `run_cache` is for what is not kept in `--cache-dir`, and goes when the run ends."""
    encoder = tuning.encoder
    keep_free = _MODELS_KEPT_FREE * sum(parameter.nbytes for parameter in encoder.model.parameters())
    libraries = (__version__, *map(version, ("transformers", "torch", "pillow")))
    shared = config.cache_folder or run_cache
    folders = {"image": shared, "text": shared}
    if config.views:  # drawn in secret: once a run for `head`, and otherwise every step
        folders["image"] = run_cache if config.tune == "head" else None
        if config.tune != "head" and tuning.frozen_depth("image") != 0 and config.cache:
            logger.info("--views makes new images every step, so the frozen layers are cached for text only.")

    def build(side: str) -> FrozenLayers:
        depth, folder = tuning.frozen_depth(side), folders[side]
        if depth == 0 or folder is None or not config.cache:
            return FrozenLayers(depth)
        # A caption's key is its tokens, which covers the tokenizer.
        images = encoder.processor.image_processor
        preprocessing = (type(images).__name__, images.to_json_string()) if side == "image" else ()
        namespace = content_key(side, depth, tuning.base_fingerprint[side], preprocessing, bf16, libraries)
        return FrozenLayers(depth, StateStore(folder, namespace.hex()[:32], keep_free))

    return {side: build(side) for side in folders}
