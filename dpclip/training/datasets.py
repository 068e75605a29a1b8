"""A run's training and evaluation data."""

import logging
from pathlib import Path

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.data.sources import Data, open_source
from dpclip.errors import UserError
from dpclip.evaluation.tasks import EvalSet

logger = logging.getLogger(__name__)


def load_data(
    config: DPConfig, train_data: Data, eval_data: Data | None, cache_dir: Path
) -> tuple[Records, EvalSet | None]:
    """With no `eval_data`, the scores come from a held-out split of the training source, if it has one."""
    source = open_source(train_data, cache_dir)
    split = source.training_split(config.split)
    records = Records(source.splits[split](), config)
    if eval_data is not None:
        source = open_source(eval_data, cache_dir)
        eval_split = source.evaluation_split(config.eval_split)
    else:
        wanted = config.eval_split or source.held_out_split()
        if wanted is None or (wanted == split and config.eval_split is None):
            logger.warning("The data has no held-out split, so there will be no scores. Give --eval-data for them.")
            return records, None
        eval_split = source.evaluation_split(wanted)
        if eval_split == split:
            raise UserError(f"--eval-split names the training split, {split!r}. Name another, or give --eval-data.")
    held_out = Records(source.splits[eval_split](), config)
    if config.eval_public and _overlap(held_out, records):
        raise UserError(
            "--eval-public is set, but the evaluation data shares images or keys with the private training "
            "data, so its scores cannot be published. Remove those images, or drop --eval-public."
        )
    # `datasets` makes a ClassLabel from the folders or values of every split, the private one included.
    present_only = config.eval_public and not config.labels
    return records, EvalSet(held_out, _tasks(held_out, config), config.eval_limit, present_classes_only=present_only)


def _overlap(first: Records, second: Records) -> bool:
    return bool(set(first.unit_keys) & set(second.unit_keys) or first.distinct_images & second.distinct_images)


def _tasks(records: Records, config: DPConfig) -> list[str]:
    tasks = ["retrieval"] if records.columns.caption else []
    if config.label_column or config.labels or records.declares_classes or (records.columns.label and not tasks):
        tasks.append("zeroshot")
    return tasks or ["retrieval"]  # which then says that there are no captions
