"""What `dpclip plan` adds to a plan: advice, and the disk and memory that it takes. No model or data is needed."""

from dataclasses import dataclass
from typing import cast

from dpclip.config import BudgetConfig, PlanConfig
from dpclip.config.model import SHARE_FOR_LAYERS
from dpclip.methods import Method
from dpclip.training import auto

FLOAT_BYTES = 4
# SigLIP B/16
_WIDTH, _PATCH, _TEXT_TOKENS, _MODEL_BYTES = 768, 16, 64, 813e6
_MEMORY_A_ROW, _MEMORY_AN_ENTRY, _MEMORY_AT_START = 700, 350, 1.5e9


@dataclass(frozen=True)
class Advice:
    """What `--method auto` would choose and why, and its refusal if it has one."""

    settings: dict[str, object]  # by field of `DPConfig`
    reasons: list[str]
    too_small: str | None


def recommend(units: int, epsilon: float, delta: float | None) -> Advice:
    """Say what `--method auto` does with a pretrained dual encoder, so many `units` and this budget."""
    config = BudgetConfig(epsilon=epsilon, delta=delta)
    choices, refusal = auto.choices(config), next(auto.no_gain(auto.planned(config, units)), None)
    settings = {choice.name: choice.value for choice in choices}
    return Advice(settings, list(map(str, choices)), f"--method auto would stop. {refusal}" if refusal else None)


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
    """Return the disk and memory that the method of a `PlanConfig` takes."""
    config = cast(PlanConfig, method.config)
    images = config.images or method.units
    captions, drawn = config.captions or images, method.steps * method.batch_size
    counts = {
        "image": min(images, drawn),
        "text": min(captions, method.texts_per_image * drawn),
    }
    tokens = {"image": (config.image_size // _PATCH) ** 2, "text": _TEXT_TOKENS}
    wanted = [(side, side not in config.trained_towers) for side in counts]
    if config.tune == "lora+head":  # the image tower's embeddings, before and after its adapter trains
        wanted += [("image", True)] * 2
    cache = skipped = entries = 0
    for side, is_whole in wanted:
        needed = FLOAT_BYTES * _WIDTH * counts[side] * (1 if is_whole else tokens[side] * bool(config.last_layers))
        if cache + needed > config.cache_limit * 1e9 * (1 if is_whole else SHARE_FOR_LAYERS):
            skipped += needed
        elif needed:
            cache, entries = cache + needed, entries + counts[side]
    # Two checkpoints of the weights and AdamW's moments, and the export.
    run_folder = _MODEL_BYTES * (7 if config.tune == "full" else 1.1)
    run_folder += (
        0 if method.takes_steps else 2 * FLOAT_BYTES * _WIDTH * drawn
    )  # the embeddings that moments reads again
    memory = _MEMORY_AT_START + _MEMORY_A_ROW * captions + _MEMORY_AN_ENTRY * entries
    return Footprint(cache, skipped, round(run_folder), round(memory))


def size(count: float) -> str:
    """Return a size in words."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.3g} MB"
