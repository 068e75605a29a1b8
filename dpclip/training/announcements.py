"""What the data's owner sees in the terminal: the data, and the plan, before the first step."""

import logging
import math
from itertools import islice

from dpclip.config import DPConfig
from dpclip.config.data import defined_unit
from dpclip.data import row_checks
from dpclip.data.checks import missing_text_warning
from dpclip.data.hashing import StartupCache, unreadable_images
from dpclip.data.records import Records
from dpclip.training.advice import far_count, too_small
from dpclip.training.engine import Engine
from dpclip.utils.processes import World

logger = logging.getLogger(__name__)
_UNREADABLE_LISTED = 100


def announce_plan(engine: Engine, config: DPConfig, notes: StartupCache | None = None) -> None:
    """Before anything is spent. Also tries every image, and raises `UserError` if most are unreadable.

    All processes call it.
    """
    method, records = engine.method, engine.units.records
    columns, text, units = records.columns, engine.units.partners, len(engine.units)
    if columns.unit:
        logger.info(
            "Data: %d units by %r, from %d rows with images in %r and %s; at most %d of a unit's pairs a step.",
            *(units, columns.unit, len(records), columns.image, text, config.pairs_per_unit),
        )
    else:
        key = repr(columns.key) if columns.key else f"their {config.image_key or 'bytes'}"
        logger.info("Data: %d images in %r, told apart by %s, with %s.", units, columns.image, key, text)
    if not math.isfinite(method.epsilon_after(method.steps)) or config.insecure_seed is not None:
        logger.warning("This run will have NO privacy guarantee.")
    for caution in filter(None, [missing_text_warning(records, engine.units.texts), far_count(method.count, units)]):
        logger.warning("%s", caution)
    announce_unreadable(records, engine.world, notes)
    if shortfall := too_small(method, engine.tuning.encoder.has_text):
        logger.warning("%s", shortfall)


def announce_steps(engine: Engine, config: DPConfig) -> None:
    """Once the count is known."""
    method, noun = engine.method, "units" if defined_unit(config) else "images"
    precision = "bf16" if engine.bf16 else "fp32"
    if method.takes_steps:
        logger.info(
            "Training: %s, %d steps of %d %s; --tune %s (%s weights) at rate %.3g, in %s.",
            *(config.method, method.steps, method.batch_size, noun, config.tune, f"{engine.parameter_count:,}"),
            *(engine.peak_rate, precision),
        )
    else:
        logger.info("Training: %s, which embeds the %s once, in %s, and sets the head.", config.method, noun, precision)
    if config.tune == "lora+head":
        logger.info("The adapter trains in the first %d steps, and then the head.", len(method.tower_steps))
    plan = method.describe()
    if method.payment:
        logger.info("Privacy: a noise multiplier of %(noise_multiplier).4g. The published N is %(units)d.", plan)
    elif plan["epsilon"] is not None and config.insecure_seed is None:
        logger.info(
            "Privacy: ε = %(epsilon)s at δ = %(delta).3g, by a noise multiplier of %(noise_multiplier).4g. "
            "The published N is %(units)d.",
            plan,
        )


def announce_unreadable(records: Records, world: World, notes: StartupCache | None = None) -> None:
    rows = row_checks.first_rows(records)
    faults = unreadable_images(records, rows, notes or StartupCache(), world)
    world.on_main(lambda: row_checks.require_mostly_readable(records, faults, len(rows)))
    if faults:
        lines = [row_checks.describe(records, row, fault) for row, fault in islice(faults.items(), _UNREADABLE_LISTED)]
        if len(faults) > len(lines):
            lines.append("and more, which `dpclip inspect` lists")
        logger.warning(
            "%d of %d images are unreadable. Each is left out, and its unit still counts in N:\n  %s",
            *(len(faults), len(rows), "\n  ".join(lines)),
        )
