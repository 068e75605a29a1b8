"""What a planned run takes of time, disk and memory. No model or data is needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dpclip.config import PlanConfig
from dpclip.config.model import SHARE_FOR_LAYERS
from dpclip.methods import Method
from dpclip.training import auto
from dpclip.training.timing import Tower, estimate_seconds, seconds_a_token
from dpclip.utils.errors import UserError
from dpclip.utils.gpus import gpu_fault

FLOAT_BYTES = 4
_SECONDS_TO_START_AND_END = 25  # imports, loading, the trials and the export
_MEMORY_A_ROW, _MEMORY_AN_ENTRY, _MEMORY_OF_LIBRARIES = 700, 350, 0.7e9
_WIDTH, _DEPTH, _SIDE, _PATCH, _TEXT_TOKENS, _MODEL_BYTES = 768, 12, 224, 16, 64, 813e6  # of SigLIP B/16


class ModelSize(NamedTuple):
    """What decides a model's disk and memory."""

    name: str
    bytes: float
    width: int
    tokens: Mapping[str, int]  # of an input, by side


@dataclass(frozen=True)
class Outlook:
    """What is known of a run before it starts. All that follows from --data is private."""

    method: Method
    model: ModelSize
    images: int
    captions: int
    seconds_in_passes: float
    device: torch.device
    recommended: list[auto.Choice]
    base_scores: dict[str, Any] | None = None  # as from `dpclip eval`, and whether they are `held_out`

    @property
    def seconds(self) -> float:
        return self.seconds_in_passes + _SECONDS_TO_START_AND_END

    @property
    def has_text(self) -> bool:
        return "text" in self.model.tokens


def given_sizes(config: PlanConfig) -> tuple[int, int, int]:
    """Return the numbers of units, images and captions to train on, as the settings state them."""
    if (units := config.units or config.declared_units) is None:
        raise UserError("Give the number of units (images, or people) with --units, or the data with --data.")
    kept = 1 - (config.eval_fraction or 0) if config.units else 1
    sizes = units, config.images or units, config.captions or config.images or units
    units, images, captions = (max(1, round(kept * size)) for size in sizes)
    return units, images, captions


def without_model(
    method: Method, image_size: int | None, images: int, captions: int, scored: tuple[int, int] = (0, 0)
) -> Outlook:
    """Return the outlook of a run on SigLIP B/16, with so many images and texts `scored`."""
    tokens = {"image": ((image_size or _SIDE) // _PATCH) ** 2, "text": _TEXT_TOKENS}
    device = torch.device("cuda" if torch.cuda.is_available() and not gpu_fault() else "cpu")
    bf16 = method.config.precision in (("bf16", "auto") if device.type == "cuda" else ("bf16",))
    each = seconds_a_token(_WIDTH, _DEPTH, device, torch.bfloat16 if bf16 else torch.float32)
    towers = {side: Tower(count * each, _DEPTH) for side, count in tokens.items()}
    seconds = estimate_seconds(towers, method, scored, captions, images)
    model = ModelSize("SigLIP B/16", _MODEL_BYTES, _WIDTH, tokens)
    return Outlook(method, model, images, captions, seconds, device, auto.choices(PlanConfig()))


@dataclass(frozen=True)
class Footprint:
    """In bytes, on each node. The data's own copy, if it needs one, comes on top."""

    cache: int
    cache_skipped: int  # what does not fit --cache-limit
    run_folder: int
    memory: int  # of the host, for each process, besides a pass's activations


def forecast_footprint(outlook: Outlook) -> Footprint:
    """Return the disk and memory that a run takes."""
    method, model, config = outlook.method, outlook.model, outlook.method.config
    drawn, embedding = method.steps * method.batch_size, FLOAT_BYTES * model.width
    counts = {"image": min(outlook.images, drawn), "text": min(outlook.captions, method.texts_per_image * drawn)}
    wanted = [(side, side not in config.trained_towers) for side in model.tokens]
    if config.tune == "lora+head":  # the image tower's embeddings, before and after its adapter trains
        wanted += [("image", True)] * 2
    cache = skipped = entries = 0
    for side, is_whole in wanted:
        needed = embedding * counts[side] * (1 if is_whole else model.tokens[side] * bool(config.last_layers))
        if cache + needed > config.cache_limit * 1e9 * (1 if is_whole else SHARE_FOR_LAYERS):
            skipped += needed
        elif needed:
            cache, entries = cache + needed, entries + counts[side]
    # Two checkpoints of the weights and AdamW's moments, and the export.
    run_folder = model.bytes * (7 if config.tune == "full" else 1.1)
    run_folder += 0 if method.takes_steps else 2 * embedding * drawn  # moments reads these again
    memory = _MEMORY_OF_LIBRARIES + model.bytes + _MEMORY_A_ROW * outlook.captions + _MEMORY_AN_ENTRY * entries
    return Footprint(cache, skipped, round(run_folder), round(memory))


def size(count: float) -> str:
    """Return a size in words."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
