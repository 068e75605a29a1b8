"""How long a run will take on a CPU, from timing the model on made-up inputs."""

import logging
import math
import operator
import timeit
from functools import partial

import torch

from dpclip.config import DPConfig
from dpclip.data.units import VIEWS_A_PAIR
from dpclip.methods import METHODS, Method
from dpclip.methods.moments.closed_form import MAX_TEXTS_PER_IMAGE
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder
from dpclip.models.synthetic import synthetic_inputs
from dpclip.training import auto
from dpclip.training.preflight import check_settings
from dpclip.utils.devices import start_accelerator

logger = logging.getLogger(__name__)
_TIMED_INPUTS = 4
_LONG_SECONDS = 600


def forecast(config: DPConfig, *, units: int, scored_images: int, captions_each: int) -> None:
    """Announce the time for data of a known size that has not been downloaded yet."""
    accelerator = start_accelerator()
    if accelerator.device.type == "cpu" and not config.resume:
        check_settings(config)
        images = min(scored_images, config.eval_limit or scored_images)
        encoder = load_encoder(config.model, image_size=config.image_size, how=config)
        config = auto.resolved(config, encoder)
        method = METHODS[config.method](config, units)
        scored = images, images * captions_each
        announce_cpu_time(encoder, config, method, scored, accelerator.num_processes, units * captions_each)


def announce_cpu_time(
    encoder: Encoder,
    config: DPConfig,
    method: Method,
    scored: tuple[int, int],
    processes: int = 1,
    texts: int | None = None,
) -> None:
    """On a CPU, say how long the run will take.

    `scored` counts the images and texts of the evaluation, and `texts` the distinct ones of the training data.
    """
    if encoder.device.type != "cpu":
        return
    forward = {side: _seconds_each(encoder, side) for side in encoder.sides}
    seconds = estimate_seconds(encoder, config, method, scored, forward, texts)
    if config.own_size and encoder.at_own_size and scored[0]:
        seconds += scored[0] * _seconds_each(encoder.at_own_size, "image")
    seconds /= processes
    logger.info("On this CPU the run will take roughly %s.", duration(seconds))
    if seconds > _LONG_SECONDS:
        flags = " ".join(_cheaper_flags(encoder, config, method, scored[0]))
        logger.info("To try less: %sa smaller --data. For the whole run, use a GPU.", flags and f"{flags}, or ")


def _cheaper_flags(encoder: Encoder, config: DPConfig, method: Method, scored_images: int) -> list[str]:
    saves_time = {
        "--tune head": encoder.has_text and config.tune != "head",
        "--image-size 112": encoder.has_text and (config.image_size or math.inf) > 112,
        "--last-layers 1": not encoder.has_text and config.last_layers != 1,
        "--batch-size 256": method.takes_steps and method.batch_size > 256,
        "--steps 4": method.steps > 4,
        "--eval-limit 200": scored_images > 200,
    }
    return [flag for flag, saves in saves_time.items() if saves]


def estimate_seconds(
    encoder: Encoder,
    config: DPConfig,
    method: Method,
    scored: tuple[int, int],
    forward: dict[str, float],
    texts: int | None = None,
) -> float:
    """From `forward`, each tower's seconds for one input. A backward pass takes about as long, or twice."""
    pairs, tower_pairs = method.steps * method.batch_size, len(method.tower_steps) * method.batch_size
    backward = (2 if config.tune == "full" else 1) + config.gradient_checkpointing
    total: float = (1 if config.tune == "head" else 2) * sum(map(operator.mul, scored, forward.values()))
    images = (1 if encoder.has_text else VIEWS_A_PAIR) + config.views
    for side, seconds in forward.items():
        inputs, depth = images if side == "image" else 1, len(encoder.blocks(side)) or 1
        trained = min(1, (config.last_layers or depth) / depth) if side in config.trained_towers else 0
        cached = config.cache and (inputs == 1 or config.tune == "head")
        distinct = texts if side == "text" and texts else method.units
        drawn = pairs if method.takes_steps or side == "image" else min(distinct, MAX_TEXTS_PER_IMAGE * pairs)
        total += seconds * inputs * (1 - trained) * (min(drawn, distinct) if cached else drawn)
        total += seconds * inputs * trained * tower_pairs * method.passes_per_pair * (1 + backward)
        frozen_towers = pairs - tower_pairs  # encoded once before the adapter trains, and once after
        total += seconds * inputs * trained * (min(frozen_towers, 2 * distinct) if cached else frozen_towers)
    return total


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return "a minute"


@torch.no_grad()
def _seconds_each(encoder: Encoder, side: str) -> float:
    rows = _TIMED_INPUTS * encoder.batch_multiplier
    embed = partial(encoder.embed, side, synthetic_inputs(encoder, side, rows))
    return min(timeit.repeat(embed, number=1, repeat=2)) / rows  # the first call also pages the weights in
