"""The layers below the first trainable one, computed once for each distinct input.

Many terms may share one such state, and would all repeat its rounding error. So its bits follow from its input alone,
in any precision: every pass has one shape, and the device is tried first.
"""

import hashlib
import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import torch

from dpclip.config import DPConfig
from dpclip.data.keys import first_places
from dpclip.gradients.shapes import alike, filled
from dpclip.models import towers
from dpclip.models.encoder import Inputs
from dpclip.models.fingerprints import fingerprint
from dpclip.models.made_up import WORDS, made_up_inputs
from dpclip.models.state_store import StateStore
from dpclip.models.tuning import Tuning
from dpclip.utils.devices import default_micro_batch, exact_float32
from dpclip.version import __version__

Item = TypeVar("Item")
Compute = Callable[[Sequence[int]], Sequence[torch.Tensor]]  # the states of the inputs at these places
KindOf = Callable[[int], Hashable]  # inputs of one kind may share a pass
logger = logging.getLogger(__name__)
_MODELS_KEPT_FREE = 8  # two checkpoints of weights and AdamW's moments, and the export
SHARE_FOR_LAYERS = 0.8  # of --cache-limit; the rest is kept for whole embeddings, which save far more a byte


def content_key(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def pieces(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class FrozenLayers:
    """The first `depth` layers of a tower, or with a depth of None all of it.

    Unless the device is `steady`, an input's bits depend on its place in a pass, and so each input goes alone.
    """

    def __init__(self, depth: int | None, store: StateStore | None = None, *, steady: bool = True) -> None:
        self.depth, self.store, self.steady = depth, store, steady
        # Never stored: the cause may pass, and the owner of an unreadable image has to hear of it.
        self.unusable: dict[bytes, torch.Tensor] = {}

    def refresh(self) -> None:
        self.unusable.clear()
        if self.store is not None:
            self.store.refresh()

    def states(
        self, keys: Sequence[bytes], compute: Compute, at_once: int, kind_of: KindOf = lambda _: None
    ) -> list[torch.Tensor]:
        """One matrix for each key. `compute` gets the places of `at_once` inputs of one kind that are not stored."""
        places = first_places(keys)
        known = {key: self._stored(key) for key in places}
        found = {key: state for key, state in known.items() if state is not None}
        for missing in self.passes([place for key, place in places.items() if key not in found], at_once, kind_of):
            found |= self.encode(keys, missing, compute)
        return [found[key] for key in keys]

    def stacked(self, keys: Sequence[bytes]) -> torch.Tensor | None:
        """All of their rows in one matrix, if all are stored."""
        return self.store.get(*keys) if self.store is not None else None

    def missing(self, keys: Sequence[bytes]) -> list[int]:
        lacking = (self.store.lacking(keys) if self.store is not None else set(keys)) - self.unusable.keys()
        return [place for key, place in first_places(keys).items() if key in lacking] if lacking else []

    def passes(self, places: Sequence[int], at_once: int, kind_of: KindOf = lambda _: None) -> list[list[int]]:
        size = at_once if self.steady else 1
        return [filled(some, size) for kind in alike(places, kind_of) for some in pieces(kind, size)]

    @torch.no_grad()
    def encode(self, keys: Sequence[bytes], places: Sequence[int], compute: Compute) -> dict[bytes, torch.Tensor]:
        """One of `passes`, which is stored too."""
        computed = dict(zip((keys[place] for place in places), compute(places), strict=True))
        if self.store is not None:
            states = list(computed.values())
            on_host = dict(zip(computed, torch.cat(states).cpu().split(list(map(len, states))), strict=True))
            for key in [key for key, state in on_host.items() if not state.isfinite().all()]:
                self.unusable[key] = torch.tensor(torch.nan).expand(on_host.pop(key).shape)
            self.store.put(on_host)
        return computed

    def _stored(self, key: bytes) -> torch.Tensor | None:
        return self.unusable.get(key) if self.store is None or key in self.unusable else self.store.get(key)


def tower_states(tuning: Tuning, side: str, depth: int | None, inputs: Inputs) -> Sequence[torch.Tensor]:
    """Of one pass, with a matrix for each input."""
    if depth is not None:
        return towers.lower_states(tuning.encoder, side, depth, inputs)
    with tuning.economising(side, inputs if side == "text" else None):
        return tuning.encoder.embed(side, inputs).split(1)


@torch.no_grad()
def _try_device(tuning: Tuning, side: str, depth: int | None, rows: int, bf16: bool) -> tuple[bool, str]:
    """Made-up inputs go through two passes of each kind, in different places.

    Gives whether they kept their bits, and a hash of those bits, which tells these kernels and hooks from others.
    """
    encoder, states = tuning.encoder, partial(tower_states, tuning, side, depth)
    every = (made_up_inputs(encoder, side, rows + 1, words) for words in (WORDS if side == "text" else [0]))
    steady, bits = True, ""
    with exact_float32(encoder.device), torch.autocast(encoder.device.type, torch.bfloat16, enabled=bf16):
        for inputs in {side == "text" and encoder.text_kind(some): some for some in every}.values():
            passes = ({name: x[some] for name, x in inputs.items()} for some in (slice(-1), slice(1, None)))
            first, second = map(states, passes)
            steady = steady and all(map(torch.equal, first[1:], second[:-1]))
            bits += fingerprint([steady, rows], (("", state.float()) for state in first))
    return steady, bits


def frozen_layers(
    tuning: Tuning,
    config: DPConfig,
    bf16: bool,
    run_cache: Path | None = None,
    at_once: int | None = None,
    *,
    at_rest: bool = False,
) -> dict[str, FrozenLayers]:
    """For each side, and passes of `at_once` pairs.

    `run_cache` is for what is not kept in `--cache-dir`, and goes when the run ends. With `at_rest`, this gives the
    towers that train, whole and as they stand now.
    """
    encoder = tuning.encoder
    keep_free = _MODELS_KEPT_FREE * sum(parameter.nbytes for parameter in encoder.model.parameters())
    libraries = (__version__, *map(version, ("transformers", "torch", "pillow")))
    users_own = tuning.state.items() if tuning.users_adapter else ()  # dpclip's own is never in a frozen layer
    adapters = fingerprint([], (named for named in users_own if not named[1].requires_grad))
    shared, pairs = config.cache_folder or run_cache, at_once or default_micro_batch(encoder.device)
    if at_rest:  # only lora+head reads them twice, and only while its adapter is zero can other runs use them
        adapters = fingerprint([], tuning.in_towers.items())
        is_changed = any(tensor.any() for tensor in tuning.in_towers.values())
        shared = None if not config.trains_head else run_cache if is_changed else shared
    folders = {"image": shared, "text": shared}
    if config.views:  # drawn in secret: once a run for `head`, and otherwise every step
        folders["image"] = run_cache if config.tune == "head" else None
        if config.tune != "head" and tuning.frozen_depth["image"] != 0 and config.cache and not at_rest:
            logger.info("--views makes new images every step, so the frozen layers are cached for text only.")

    def build(side: str) -> FrozenLayers:
        depth, folder = None if at_rest else tuning.frozen_depth[side], folders[side] if config.cache else None
        # With no cache, equal captions still share a state, and whole embeddings may enter a sketch.
        if depth == 0 or side not in encoder.sides or (folder is None and side == "image" and depth is not None):
            return FrozenLayers(depth)
        trial = (side, depth, pairs * (1 + config.views if side == "image" else 1), bf16)
        # A caption's key is its tokens, which covers the tokenizer.
        images = encoder.image_processor
        preprocessing = (type(images).__name__, images.to_json_string()) if side == "image" else ()
        name = content_key(trial, tuning.base_fingerprint[side], adapters, preprocessing, libraries)
        name = name if encoder.saved_eos is None else content_key(name, "pooled at the end token")
        if (state := content_key(name, _try_device(tuning, side, depth, 1, bf16))) not in encoder.trials:  # new hooks
            encoder.trials[state] = _try_device(tuning, *trial)
        steady, bits = encoder.trials[state]
        limit = config.cache_limit * 1e9 * (1 if depth is None else SHARE_FOR_LAYERS)
        store = StateStore(folder, content_key(name, bits).hex()[:32], keep_free, limit) if folder else None
        return FrozenLayers(depth, store, steady=steady)

    return {side: build(side) for side in folders if not (at_rest and tuning.frozen_depth[side] is None)}
