"""A run's training and evaluation data."""

import logging
from functools import partial
from pathlib import Path

from dpclip.config import DPConfig
from dpclip.data.checks import data_refusals, drop_trained_units, training_text_refusals
from dpclip.data.hashing import StartupCache, hash_files
from dpclip.data.records import Records
from dpclip.data.sources import Data
from dpclip.data.splits import read_splits
from dpclip.evaluation.probe import ProbeSet
from dpclip.evaluation.tasks import EvalSet, tasks_of
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World
from dpclip.utils.refusals import refuse

logger = logging.getLogger(__name__)


def load_data(
    config: DPConfig,
    train_data: Data,
    eval_data: Data | None,
    cache_dir: Path,
    has_text: bool = True,
    *,
    notes: StartupCache | None = None,
    world: World | None = None,
    base_run: Path | None = None,
) -> tuple[Records, EvalSet | None]:
    """Read the data, and refuse what is unsafe. With no `eval_data`, a part of `train_data` may be held out.

    The processes of a `world` share the hashing of image files, and must all call this. `base_run` is the private
    folder of the run that made the base model.
    """
    hasher = partial(hash_files, notes=notes or StartupCache(), world=world) if world else None
    records, held_out = read_splits(config, train_data, eval_data, cache_dir, hasher)
    if hasher and held_out is None and config.eval_fraction is None:  # another node's copy may have a held-out split
        hasher(records.digests, [])
    found = list(data_refusals(records, held_out, config, cache_dir, base_run))
    if has_text:
        found += training_text_refusals(records, records.training_texts()[0], config)
    refuse(found, config.accept)
    if held_out is None and config.by:
        raise UserError("--by groups the held-out data, and there is none. Give --eval-data or --eval-fraction.")
    if held_out is None:
        logger.warning(
            "The data has no held-out split, so there will be no scores. Give --eval-data or --eval-fraction for them."
        )
        return records, None
    held_out = drop_trained_units(records, held_out)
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
