"""Ordinary fine-tuning, which shows what privacy costs."""

import logging
from pathlib import Path

from dpclip.config import BudgetConfig
from dpclip.methods.base import Method
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.mechanism import NoMechanism

logger = logging.getLogger(__name__)


class NonPrivate(Method):
    """Shuffled batches, each of which is one term, with no clip and no noise."""

    units_per_term = None

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        if config.has_budget:
            logger.warning("--method nonprivate adds no noise, so it ignores the privacy budget.")

    def default_batch_size(self) -> int:
        return 256

    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> NoMechanism:
        Ledger(ledger_path, resume=resume)  # it stays empty, and marks the run as started
        return NoMechanism(self.units, self.batch_size, insecure_seed)
