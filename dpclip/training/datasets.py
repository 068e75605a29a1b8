"""A run's training and held-out data: reading it, and what its owner is told of it."""

import logging
from functools import partial
from itertools import islice
from pathlib import Path

from dpclip.config import DPConfig
from dpclip.data import row_checks
from dpclip.data.checks import data_refusals
from dpclip.data.hashing import StartupCache, hash_files, unreadable_images
from dpclip.data.overlap import drop_trained_units
from dpclip.data.pair_checks import missing_text_warning, training_text_refusals
from dpclip.data.records import Records
from dpclip.data.sources import Data
from dpclip.data.splits import read_splits
from dpclip.data.units import Units
from dpclip.evaluation.probe import ProbeSet
from dpclip.evaluation.tasks import EvalSet, tasks_of
from dpclip.privacy.count import Count
from dpclip.runs.job import Job
from dpclip.utils.errors import UserError, refuse
from dpclip.utils.processes import World

logger = logging.getLogger(__name__)
_UNREADABLE_LISTED = 100
_FAR = 0.2  # of the number of units


def load_data(
    config: DPConfig,
    train_data: Data,
    eval_data: Data | None,
    cache_dir: Path | None,
    has_text: bool = True,
    notes: StartupCache | None = None,
    world: World | None = None,
    job: Job | None = None,
    base_run: Path | None = None,
) -> tuple[Records, EvalSet | None]:
    """Read the data, and refuse what is unsafe. Every process calls it.

    Args:
        config: The run's settings.
        train_data, eval_data: The sources. With no `eval_data`, a part of `train_data` may be held out.
        cache_dir: A private folder for copies. Without it, they stay in memory.
        has_text: Whether the model has a text tower.
        notes: Keeps the digests of image files between runs.
        world: The processes, which share the hashing of those files.
        job: Leaves out the units that cannot pay for it. It needs a `world`.
        base_run: The private folder of the run that made the base model.

    Returns:
        The training data, and the held-out data if any can be scored.
    """
    hasher = partial(hash_files, notes=notes or StartupCache(), world=world) if world else None
    records, held_out = read_splits(config, train_data, eval_data, cache_dir, hasher)
    if hasher and held_out is None and config.eval_fraction is None:  # another node's copy may have a held-out split
        hasher(records.digests, [])
    found = list(data_refusals(records, held_out, config, cache_dir, base_run))
    if has_text:
        found += training_text_refusals(records, records.training_texts()[0], config)
    refuse(found, config.accept)
    held_out = held_out and drop_trained_units(records, held_out)
    if job and world:
        given, (records, held_out) = records, job.admit(records, held_out, world)
        if has_text and records is not given:
            refuse(training_text_refusals(records, records.training_texts()[0], config), config.accept)
    if held_out is None and config.by:
        raise UserError("--by groups the held-out data, and there is none. Give --eval-data or --eval-fraction.")
    if held_out is None:
        logger.warning(
            "The data has no held-out split, so the run will have no scores. Give --eval-data or --eval-fraction."
        )
        return records, None
    return records, (_eval_set if has_text else _probe_set)(held_out, config)


def _eval_set(held_out: Records, config: DPConfig) -> EvalSet:
    # `datasets` makes a ClassLabel from the folders or values of every split, the private one included.
    present_only = config.eval_public and not config.labels
    tasks = tasks_of(held_out, config)
    return EvalSet(held_out, tasks, config.eval_limit, present_classes_only=present_only, by=config.by)


def _probe_set(held_out: Records, config: DPConfig) -> EvalSet | None:
    """The probes are fitted within `held_out`: fitted on training data, their scores could never be public."""
    if not (config.label_column or config.labels or _has_two_classes(held_out)):
        logger.warning("The held-out data has no labels of two classes, and so no scores. See --label-column.")
        return None
    return ProbeSet(held_out, config.eval_limit, config.by)


def _has_two_classes(records: Records) -> bool:
    """Unlabelled images often have a label by accident: their one folder's name, or -1."""
    try:
        return len(set(records.label_names()) - {None}) > 1
    except UserError:
        return False


def announce_data(
    units: Units, count: Count, config: DPConfig, world: World, notes: StartupCache | None = None
) -> None:
    """Log what the training data holds, and `announce_unreadable`. `count` is the planned one."""
    records, columns = units.records, units.records.columns
    if columns.unit:
        rows = f"{len(records)} rows with images in {columns.image!r} and {units.partners}"
        most = f"at most {config.pairs_per_unit} of a unit's pairs a step"
        logger.info("Data: %d units by %r, from %s; %s.", len(units), columns.unit, rows, most)
    else:
        key = repr(columns.key) if columns.key else f"their {config.image_key or 'bytes'}"
        logger.info("Data: %d images in %r, told apart by %s, with %s.", len(units), columns.image, key, units.partners)
    for warning in filter(None, [missing_text_warning(records, units.texts), far_count(count, len(units))]):
        logger.warning("%s", warning)
    announce_unreadable(records, world, notes)


def announce_unreadable(records: Records, world: World, notes: StartupCache | None = None) -> None:
    """Try every image, list those that fail, and refuse the data if most do. Every process calls it."""
    rows = row_checks.first_rows(records)
    faults = unreadable_images(records, rows, notes or StartupCache(), world)
    world.on_main(lambda: row_checks.require_mostly_readable(records, faults, len(rows)))
    refuse(row_checks.burned_in_refusals(records, faults), records.accepted)
    if faults := row_checks.unreadable_among(faults):
        lines = [row_checks.describe(records, row, fault) for row, fault in islice(faults.items(), _UNREADABLE_LISTED)]
        if len(faults) > len(lines):
            lines.append("and more, which `dpclip inspect` lists")
        effect = "Each is left out, and its unit still counts in N"
        logger.warning("%d of %d images are unreadable. %s:\n  %s", len(faults), len(rows), effect, "\n  ".join(lines))


def far_count(planned: Count, units: int) -> str | None:
    """Return a warning, for the terminal alone, if N will be far from the exact number of `units`."""
    if abs(planned.units - units) > _FAR * units:
        return (
            f"--declared-units is {planned.units:,}, which is far from the {units:,} units that the data has. "
            "ε holds, but batches will be larger or smaller than planned, by the same factor."
        )
    if planned.noise_std > _FAR * units:
        return (
            f"N is published with noise of about ±{planned.noise_std:.0f}, which is much for {units:,} units. "
            "--declared-units takes a figure that does not depend on who is in the data, at no cost."
        )
    return None
