"""DP-GCL: negatives come from a small random group, whose gradient is clipped as a whole."""

from pathlib import Path
from typing import Any

import torch

from dpclip.config import BudgetConfig
from dpclip.errors import UserError
from dpclip.methods.base import Method
from dpclip.privacy.events import PlanError
from dpclip.privacy.mechanism import GroupMechanism
from dpclip.privacy.plan import GroupPlan


class GroupClipping(Method):
    def __init__(self, config: BudgetConfig, units: int) -> None:
        super().__init__(config, units)
        try:
            self.plan = GroupPlan.create(
                units=units,
                batch_size=self.batch_size,
                steps=self.steps,
                group_size=self.group_size(),
                clip_norm=config.clip_norm,
                epsilon=config.epsilon,
                noise_multiplier=config.noise_multiplier,
                delta=config.delta,
            )
        except PlanError as error:
            raise UserError(str(error)) from error

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        if config.epsilon is None and config.noise_multiplier is None:
            raise UserError("Set a privacy budget: --epsilon (8 is a usual start) or --noise-multiplier.")

    def group_size(self) -> int:
        return self.config.group_size

    def default_batch_size(self) -> int:
        # The noise is shared among the groups of a step, so batches must be large.
        return min(8192, max(1024, self.units // 32))

    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> GroupMechanism:
        return GroupMechanism(self.plan, ledger_path, insecure_seed, resume=resume)

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        return self.plan.weights(norms)

    def epsilon_after(self, steps: int) -> float:
        return self.plan.spent_after(steps).epsilon

    @property
    def release_noise(self) -> float:
        return self.plan.noise_std / self.plan.groups

    def describe(self) -> dict[str, Any]:
        names = (
            "delta",
            "noise_multiplier",
            "sampling_rate",
            "groups",
            "clip_norm",
            "sensitivity",
            "noise_std",
        )
        return super().describe() | {name: getattr(self.plan, name) for name in names}
