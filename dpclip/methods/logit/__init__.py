"""Logit-DP (Kong, Muñoz Medina and Ribero, arXiv 2310.03104). `gradients/pairwise.py` has its sum."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from dpclip.config import BudgetConfig, DPConfig
from dpclip.methods.base import PrivateMethod
from dpclip.privacy.plan import LogitPlan
from dpclip.utils.errors import UserError

if TYPE_CHECKING:
    from dpclip.data.units import Units
    from dpclip.encoding.pairs import PairEncoder
    from dpclip.methods.base.contrastive import ContrastiveObjective


class LogitClipping(PrivateMethod):
    """The gradient of each of a batch's cosines is clipped, and the loss's own weights recombine them."""

    clips_cosines = True
    takes_selective_release = False

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        refusal = "The bound of --method logit does not cover {}, or use --method gcl."
        if config.pairs_per_unit != 1:
            raise UserError(refusal.format("several pairs of one unit. Drop --pairs-per-unit"))
        if config.views:
            raise UserError(refusal.format("extra views. Drop --views"))
        if config.loss != "infonce":
            raise UserError(refusal.format("the sigmoid loss. Drop --loss"))

    def default_batch_size(self) -> int:
        return 1024 if self.config.tune == "head" else 32  # a step's cost grows with its square

    @property
    def max_units_per_step(self) -> int:
        return self.config.batch_size or self.default_batch_size()

    @property
    def passes_per_pair(self) -> float:
        return 1 if self.config.tune == "head" else self.batch_size + 1

    def create_plan(self, **sizes_and_budget: Any) -> LogitPlan:
        config = self.config
        return LogitPlan.create(temperature=config.fixed_temperature, spread_out=config.spread_out, **sizes_and_budget)

    def objective(
        self, pairs: "PairEncoder", config: DPConfig, units: "Units", scratch: Path | None
    ) -> "ContrastiveObjective":
        from dpclip.methods.logit.objective import LogitObjective

        return LogitObjective(pairs, config, cast(LogitPlan, self.plan))
