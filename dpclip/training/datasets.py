"""A run's training and evaluation data."""

import logging
from pathlib import Path

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.data.sources import Data
from dpclip.data.splits import check_overlap, read_splits
from dpclip.evaluation.tasks import EvalSet
from dpclip.training.pairings import WITH_TEXT, Pairing

logger = logging.getLogger(__name__)


def load_data(
    config: DPConfig, train_data: Data, eval_data: Data | None, cache_dir: Path, pairing: Pairing = WITH_TEXT
) -> tuple[Records, EvalSet | None]:
    """With no `eval_data`, the scores come from `eval_fraction`, or from a held-out split if there is one."""
    records, held_out = read_splits(config, train_data, eval_data, cache_dir)
    if held_out is None:
        logger.warning(
            "The data has no held-out split, so there will be no scores. Give --eval-data or --eval-fraction for them."
        )
        return records, None
    if overlap := check_overlap(records, held_out, public=config.eval_public):
        logger.warning("%s", overlap)
    return records, pairing.eval_set(held_out, config)
