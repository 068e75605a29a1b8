"""The disk and memory that a run takes: forecast for `plan`, and weighed against the cache's limit."""

import logging
import math
from dataclasses import dataclass
from typing import cast

from dpclip.config import PlanConfig
from dpclip.data.units import Units
from dpclip.encoding.cache import SHARE_FOR_LAYERS
from dpclip.encoding.pairs import PairEncoder
from dpclip.methods import Method
from dpclip.methods.moments.closed_form import MAX_TEXTS_PER_IMAGE
from dpclip.models.encoder import Encoder

logger = logging.getLogger(__name__)
_USUAL_CAPTION = "a " * 12
_FLOAT = 4
# SigLIP B/16
_WIDTH, _PATCH, _TEXT_TOKENS, _MODEL_BYTES = 768, 16, 64, 813e6
_MEMORY_A_ROW, _MEMORY_AN_ENTRY, _MEMORY_AT_START = 500, 350, 1.5e9


def skip_what_does_not_fit(pairs: PairEncoder, units: Units, method: Method) -> None:
    """A part of a cache saves nothing, since one miss costs a whole pass. A state has the same bits either way."""
    drawn, promised = method.steps * method.batch_size * getattr(method.config, "pairs_per_unit", 1), 0.0
    for side, layers in pairs.frozen.items():
        if layers.store is None or not layers.store.is_growing:
            continue
        layers.refresh()
        distinct = len(set(units.records.image_keys)) if side == "image" else units.distinct_texts
        lacking = max(0, min(distinct, drawn) - layers.store.entries)
        needed, room = lacking * _entry_bytes(pairs.tuning.encoder, side, layers.depth), layers.store.room - promised
        if needed <= max(0, room):
            promised += needed
            if needed > 1e9:
                logger.info("The cache of the frozen %s layers will take about %s.", side, size(needed))
            continue
        layers.store.seal()
        logger.warning(
            "The frozen %s layers are not cached, so the run is slower: they need about %s, and there is room for %s. "
            "Raise --cache-limit, or give --cache-dir on a larger disk.",
            *(side, size(needed), size(max(0, room))),
        )


def _entry_bytes(encoder: Encoder, side: str, depth: int | None) -> int:
    if depth is None:
        return _FLOAT * encoder.width
    config = encoder.tower(side).config
    if side == "text":
        tokens = encoder.lengths(encoder.tokenised([_USUAL_CAPTION]))[0]
    elif encoder.family.masks_patches:
        tokens = encoder.image_processor.max_num_patches
    else:
        tokens = math.prod(encoder.input_size) // config.patch_size**2
    return _FLOAT * tokens * config.hidden_size


@dataclass(frozen=True)
class Footprint:
    """In bytes, on each node, for SigLIP B/16. The data's own copy, if it needs one, comes on top."""

    cache: int
    cache_skipped: int  # what does not fit --cache-limit
    run_folder: int
    memory: int  # of the host, for each process, besides a pass's activations

    def __str__(self) -> str:
        skipped = f" A further {size(self.cache_skipped)} of cache would pass --cache-limit, and is skipped."
        return (
            f"For SigLIP B/16: {size(self.cache)} of disk for the cache and {size(self.run_folder)} for the run, and "
            f"{size(self.memory)} of host memory a process, besides activations. "
            "Images inside a table or archive may be copied, once each."
        ) + (skipped if self.cache_skipped else "")


def forecast_footprint(method: Method) -> Footprint:
    config = cast(PlanConfig, method.config)
    images = config.images or method.units
    captions, drawn = config.captions or images, method.steps * method.batch_size
    counts = {
        "image": min(images, drawn),
        "text": min(captions, drawn if method.takes_steps else MAX_TEXTS_PER_IMAGE * drawn),
    }
    tokens = {"image": (config.image_size // _PATCH) ** 2, "text": _TEXT_TOKENS}
    wanted = [(side, side not in config.trained_towers) for side in counts]
    if config.tune == "lora+head":  # the image tower's embeddings, before and after its adapter trains
        wanted += [("image", True)] * 2
    cache = skipped = entries = 0
    for side, is_whole in wanted:
        needed = _FLOAT * _WIDTH * counts[side] * (1 if is_whole else tokens[side] * bool(config.last_layers))
        if cache + needed > config.cache_limit * 1e9 * (1 if is_whole else SHARE_FOR_LAYERS):
            skipped += needed
        elif needed:
            cache, entries = cache + needed, entries + counts[side]
    # Two checkpoints of the weights and AdamW's moments, and the export.
    run_folder = _MODEL_BYTES * (7 if config.tune == "full" else 1.1)
    run_folder += 0 if method.takes_steps else 2 * _FLOAT * _WIDTH * drawn  # the embeddings that moments reads again
    memory = _MEMORY_AT_START + _MEMORY_A_ROW * captions + _MEMORY_AN_ENTRY * entries
    return Footprint(cache, skipped, round(run_folder), round(memory))


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
