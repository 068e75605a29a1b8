"""DP-GCL: negatives come from a small random group, whose gradient is clipped as a whole."""

from typing import Any

from dpclip.methods.base import PrivateMethod
from dpclip.privacy.plan import GroupPlan


class GroupClipping(PrivateMethod):
    # At a pretrained model's own, most small groups are solved already, and one pair takes the others' clip.
    least_temperature = 1 / 30

    def create_plan(self, **sizes_and_budget: Any) -> GroupPlan:
        return GroupPlan.create(group_size=self.group_size(), **sizes_and_budget)

    @property
    def units_per_term(self) -> int | None:
        return self.config.group_size

    def group_size(self) -> int:
        return self.config.group_size
