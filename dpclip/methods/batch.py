"""Batch clipping (DP-CLIP, Huang et al., arXiv 2306.08173): DP-GCL with one group, so also 2C."""

from dpclip.methods.gcl import GroupClipping


class BatchClipping(GroupClipping):
    least_temperature, units_per_term = 0.0, None

    def group_size(self) -> int:
        return self.batch_size
