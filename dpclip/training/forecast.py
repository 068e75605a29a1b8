"""How long a run will take on a CPU, from timing the model on made-up inputs."""

import logging
import time
from collections.abc import Callable

import torch
from PIL import Image

from dpclip.config import DPConfig
from dpclip.device import start_accelerator
from dpclip.methods import METHODS, Method
from dpclip.models.dual import DualEncoder
from dpclip.models.loading import load_encoder

logger = logging.getLogger(__name__)
_TIMED_INPUTS = 4
_LONG_SECONDS = 600


def forecast(config: DPConfig, *, units: int, scored_images: int, captions_each: int) -> None:
    """Announce the time for data of a known size that has not been downloaded yet."""
    accelerator = start_accelerator()
    if accelerator.device.type == "cpu":
        METHODS[config.method].check(config)
        images = min(scored_images, config.eval_limit or scored_images)
        encoder = load_encoder(config.model, image_size=config.image_size)
        announce_cpu_time(
            encoder,
            config,
            METHODS[config.method](config, units),
            (images, images * captions_each),
            accelerator.num_processes,
        )


def announce_cpu_time(
    encoder: DualEncoder, config: DPConfig, method: Method, scored: tuple[int, int], processes: int = 1
) -> None:
    """On a CPU, say how long the run will take. `scored` counts the images and texts of the evaluation."""
    if encoder.device.type != "cpu":
        return
    images = encoder.image_inputs([Image.new("RGB", (64, 64))] * _TIMED_INPUTS)
    texts = encoder.text_inputs(["grey"] * _TIMED_INPUTS)
    image_time = _seconds_each(lambda: encoder.embed_images(images))
    text_time = _seconds_each(lambda: encoder.embed_texts(texts))
    seconds = estimate_seconds(encoder, config, method, scored, {"image": image_time, "text": text_time}) / processes
    logger.info("On this CPU the run will take roughly %s.", duration(seconds))
    if seconds > _LONG_SECONDS:
        logger.info(
            "To try less: --tune head --image-size 112 --batch-size 256 --steps 4 --eval-limit 200, "
            "or a smaller --data. For the whole run, use a GPU."
        )


def estimate_seconds(
    encoder: DualEncoder, config: DPConfig, method: Method, scored: tuple[int, int], forward: dict[str, float]
) -> float:
    """From `forward`, each tower's seconds for one input. A backward pass takes about as long, or twice."""
    pairs, scoring = (
        method.steps * method.batch_size,
        scored[0] * forward["image"] + scored[1] * forward["text"],
    )
    a_pair = {"image": forward["image"] * (1 + config.views), "text": forward["text"]}
    if config.tune == "head":
        return scoring + (min(pairs, method.units) if config.cache else pairs) * sum(a_pair.values())
    depth = encoder.model.config.text_config.num_hidden_layers
    backward = (2 if config.tune == "full" else 1) + config.gradient_checkpointing
    total = 2 * scoring
    for side, seconds in a_pair.items():
        trained = 0 if side == config.freeze else min(1, (config.last_layers or depth) / depth)
        cached = config.cache and not (side == "image" and config.views)
        total += seconds * (1 - trained) * (min(pairs, method.units) if cached else pairs)
        total += seconds * trained * pairs * method.passes_a_pair * (1 + backward)
    return total


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return "a minute"


@torch.no_grad()
def _seconds_each(embed: Callable[[], object]) -> float:
    times = []
    for _ in range(2):  # the first call also pages the weights in
        started = time.perf_counter()
        embed()
        times.append(time.perf_counter() - started)
    return min(times) / _TIMED_INPUTS
