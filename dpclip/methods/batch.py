"""Batch clipping (DP-CLIP, Huang et al., arXiv 2306.08173)."""

from typing import Any

from dpclip.methods.base import PrivateMethod
from dpclip.privacy.plan import GroupPlan


class BatchClipping(PrivateMethod):
    """The whole sample is one term. That is DP-GCL with one group, so the sensitivity is 2C here too."""

    units_per_term = None

    def create_plan(self, **sizes_and_budget: Any) -> GroupPlan:
        return GroupPlan.create(group_size=self.batch_size, **sizes_and_budget)
