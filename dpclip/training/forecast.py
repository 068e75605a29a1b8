"""What the owner is told before a run: its plan, its likely gain, and the time, disk and memory that it takes."""

import logging
import math
from functools import partial

import torch

from dpclip.config import DPConfig
from dpclip.config.data import defined_unit
from dpclip.data.units import Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients.tape import Tape
from dpclip.methods import METHODS, Method
from dpclip.methods.base import PrivateMethod
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder
from dpclip.models.shortcuts import Shortcuts, replacing
from dpclip.models.synthetic import synthetic_inputs
from dpclip.training import auto
from dpclip.training.optimizer import signal_share
from dpclip.training.planning import FLOAT_BYTES, size
from dpclip.training.timing import Tower, duration, estimate_seconds, least_seconds
from dpclip.utils.launch import start_accelerator

logger = logging.getLogger(__name__)
_TIMED_INPUTS = 4
_LEAST_PASSES_TO_TIME_WELL = 1000  # of one input through a tower; timing well takes 16
_LONG_SECONDS = 600
_LEAST_USEFUL = 1 / 3  # of an ample signal
_USUAL_CAPTION = "a " * 12


def too_small(method: Method, has_text: bool = True) -> str | None:
    """Return a warning if noise will leave the model much as it was."""
    if isinstance(method, PrivateMethod) and not method.takes_steps:
        needed = auto.units_to_gain(method)
    else:
        needed = method.units * _LEAST_USEFUL / signal_share(method, of_head=method.config.trains_head)
    if needed <= method.units:
        return None
    better = "moments" if has_text else "gcl"
    remedy = f"Try --method {better}, more units, or a higher --epsilon."
    remedy = auto.enough(needed) if method.config.method == better else remedy
    return f"{method.units:,} units are too few for this budget and these settings, so expect little gain. {remedy}"


def announce_plan(method: Method, weights: int, peak_rate: float, bf16: bool) -> None:
    """Log what a run will do, once its count is published. It trains so many `weights`."""
    config, precision = method.config, "bf16" if bf16 else "fp32"
    noun = "units" if defined_unit(config) else "images"
    if method.takes_steps:
        work = f"{method.steps} steps of {method.batch_size} {noun}; --tune {config.tune} ({weights:,} weights)"
        logger.info("Training: %s, %s at rate %.3g, in %s.", config.method, work, peak_rate, precision)
    else:
        logger.info("Training: %s, which embeds the %s once, in %s, and sets the head.", config.method, noun, precision)
    if config.tune == "lora+head":
        logger.info("The adapter trains in the first %d steps, and then the head.", len(method.tower_steps))
    plan, noise = method.describe(), "a noise multiplier of %(noise_multiplier).4g. The published N is %(units)d."
    if method.payment:
        logger.info("Privacy: " + noise, plan)
    elif plan["epsilon"] is not None and config.insecure_seed is None:
        logger.info("Privacy: ε = %(epsilon)s at δ = %(delta).3g, by " + noise, plan)


def forecast(config: DPConfig, *, units: int, scored_images: int, captions_each: int) -> None:
    """Announce the time for data of a known size that has not been downloaded yet."""
    accelerator = start_accelerator()
    if accelerator.device.type == "cpu" and not config.resume:
        auto.check_settings(config)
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
    images: int | None = None,
) -> None:
    """On a CPU, say how long the run will take.

    `scored` counts the images and texts of the evaluation, and `texts` and `images` those of the training data.
    """
    if encoder.device.type != "cpu":
        return
    seconds = timed_seconds(encoder, config, method, scored, texts, images, in_a_hurry=True) / processes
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


def timed_seconds(
    encoder: Encoder,
    config: DPConfig,
    method: Method,
    scored: tuple[int, int],
    texts: int | None,
    images: int | None,
    *,
    in_a_hurry: bool = False,
) -> float:
    """Time the model's towers and return `estimate_seconds`. `in_a_hurry`, a short run is timed roughly, and high."""
    depths = {side: len(encoder.blocks(side)) or 1 for side in encoder.sides}
    estimate = partial(estimate_seconds, method=method, scored=scored, texts=texts, images=images)
    passes = estimate({side: Tower(1.0, depth) for side, depth in depths.items()})
    seconds_each = partial(_seconds_each, roughly=in_a_hurry and passes < _LEAST_PASSES_TO_TIME_WELL)
    seconds = estimate({side: Tower(seconds_each(encoder, side), depth) for side, depth in depths.items()})
    if config.own_size and encoder.at_own_size and scored[0]:
        seconds += scored[0] * seconds_each(encoder.at_own_size, "image")
    return seconds


@torch.no_grad()
def _seconds_each(encoder: Encoder, side: str, *, roughly: bool) -> float:
    rows = (1 if roughly else _TIMED_INPUTS) * encoder.batch_multiplier
    inputs = synthetic_inputs(encoder, side, rows)
    shortcuts = Shortcuts(encoder, side, set(encoder.model.modules()), skips_tokens=False)
    shortcuts.kept = None if roughly else {}  # as in a run, the weights are joined once
    with replacing(shortcuts.forwards(Tape(), None, fixed_shapes=True)):
        return least_seconds(partial(encoder.embed, side, inputs), 1 if roughly else 2) / rows


def skip_what_does_not_fit(pairs: PairEncoder, units: Units, method: Method) -> None:
    """Turn off the cache of a tower that would not fit whole. One miss costs a whole pass, so a part saves nothing."""
    drawn, promised = method.steps * method.batch_size * method.config.pairs_per_unit, 0.0
    for side, layers in pairs.frozen.items():
        if layers.store is None or not layers.store.is_growing:
            continue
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
        return FLOAT_BYTES * encoder.width
    config = encoder.tower(side).config
    if side == "text":
        tokens = encoder.lengths(encoder.tokenised([_USUAL_CAPTION]))[0]
    elif encoder.family.masks_patches:
        tokens = encoder.image_processor.max_num_patches
    else:
        tokens = math.prod(encoder.input_size) // config.patch_size**2
    return FLOAT_BYTES * tokens * config.hidden_size
