"""DP-GCL (Li et al., arXiv 2604.26467): negatives come from a small random group, which is clipped as a whole."""

from typing import Any

from dpclip.methods.base import PrivateMethod
from dpclip.privacy.plan import GroupPlan


class GroupClipping(PrivateMethod):
    """A term is a group of about --group-size units."""

    # At a pretrained model's own, lower temperature, most pairs of a small group have no gradient, and one has it all.
    min_temperature = 1 / 30

    @property
    def units_per_term(self) -> int:
        return self.config.group_size

    def create_plan(self, **sizes_and_budget: Any) -> GroupPlan:
        return GroupPlan.create(group_size=self.config.group_size, **sizes_and_budget)
