"""How long a run takes: the passes that its method makes, at the speed of a model's towers."""

import operator
import timeit
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from dpclip.gradients.linear import JoinedLinear, Linear
from dpclip.gradients.tape import Tape
from dpclip.methods import Method

_TIMED_TOKENS = {"cpu": 512, "cuda": 16_384}  # enough to keep the device busy
_PRODUCTS_SHARE = 0.8  # of a pass's time


class Tower(NamedTuple):
    """One side of a model."""

    seconds: float  # of one input's forward pass
    depth: int


def estimate_seconds(
    towers: Mapping[str, Tower], method: Method, scored: tuple[int, int], texts: int | None, images: int | None
) -> float:
    """Return the time of a run's passes in one process. A backward one takes as long as a forward one, or twice that.

    Args:
        towers: The model, by side.
        method: The run's method.
        scored: The numbers of images and of texts in the evaluation.
        texts, images: The numbers of distinct ones in the training data, if they are not one a unit.
    """
    config = method.config
    counts = {"image": images or method.units, "text": texts or method.units}
    batch = method.batch_size * min(config.pairs_per_unit, max(1, counts["image"] / method.units))
    pairs, tower_pairs = method.steps * batch, len(method.tower_steps) * batch
    texts_each = 1 if method.takes_steps else min(method.texts_per_image, max(1, counts["text"] / counts["image"]))
    backward = (2 if config.tune == "full" else 1) + config.gradient_checkpointing
    scoring: float = sum(map(operator.mul, scored, (tower.seconds for tower in towers.values())))
    total = (1 if config.tune == "head" else 2) * scoring
    views = (1 if "text" in towers else 2) + config.views  # with no text, a pair is two views
    for side, (seconds, depth) in towers.items():
        inputs = views if side == "image" else 1
        trained = min(1, (config.last_layers or depth) / depth) if side in config.trained_towers else 0
        cached = config.cache and (inputs == 1 or config.tune == "head")
        distinct, drawn = counts[side], pairs * (texts_each if side == "text" else 1)
        total += seconds * inputs * (1 - trained) * (min(drawn, distinct) if cached else drawn)
        total += seconds * inputs * trained * tower_pairs * method.passes_per_pair * (1 + backward)
        frozen_towers = pairs - tower_pairs  # encoded once before the adapter trains, and once after
        total += seconds * inputs * trained * (min(frozen_towers, 2 * distinct) if cached else frozen_towers)
    return total


@torch.no_grad()
def seconds_a_token(width: int, depth: int, device: torch.device, dtype: torch.dtype) -> float:
    """Return a token's time in a transformer that is not at hand, from that of one product of its MLP."""
    weight, tokens = torch.ones(4 * width, width, device=device), _TIMED_TOKENS[device.type]
    product = JoinedLinear([Linear(weight, None, weight[:0], weight[:, :0])], dtype)
    inputs, tape = torch.ones(tokens, width, device=device, dtype=dtype), Tape()
    seconds = least_seconds(lambda: product(inputs, tape)[0], 3) / tokens
    return 3 * depth * seconds / _PRODUCTS_SHARE  # a block has 12 × width² weights


def least_seconds(compute: Callable[[], torch.Tensor], tries: int) -> float:
    """Time `compute`, whose first try may page weights in. Reading a value waits for a GPU."""
    return min(timeit.repeat(lambda: compute()[0].cpu(), number=1, repeat=tries))


def duration(seconds: float) -> str:
    """Return a time in words."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return "a minute"
