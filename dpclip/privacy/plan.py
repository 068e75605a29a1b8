"""The public numbers that fix a run's guarantee, before any row is read."""

import math
from dataclasses import dataclass

import torch

from .accounting import Spent, calibrate, compose, default_delta
from .clipping import clip_weights
from .events import PlanError, PoissonGaussian


@dataclass(frozen=True)
class GroupPlan:
    """DP-GCL (Li et al., arXiv 2604.26467). One group is batch clipping.

    Each step samples units with probability q, deals each to one of K groups by its own draw, clips each
    group's gradient to C and releases (Σ clipped + N(0, (2Cσ)²)) / K.

    Given the other units' draws, one more unit changes one group, from a vector of norm at most C to
    another. So the sensitivity is 2C, and a step is the Poisson Gaussian event (q, σ).
    """

    units: int
    batch_size: int
    steps: int
    groups: int
    clip_norm: float
    noise_multiplier: float
    delta: float

    def __post_init__(self) -> None:
        _check_sizes(self.units, self.batch_size, self.steps, self.delta)
        if self.groups < 1 or not 0 < self.clip_norm < math.inf or not 0 <= self.noise_multiplier < math.inf:
            raise PlanError("A plan needs a group, a finite clip above 0 and finite noise of 0 or more.")

    @classmethod
    def create(
        cls,
        *,
        units: int,
        batch_size: int,
        steps: int,
        group_size: int,
        clip_norm: float,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
    ) -> "GroupPlan":
        """A plan with the given noise or, failing that, the least noise that meets `epsilon`."""
        delta = default_delta(units) if delta is None else delta
        _check_sizes(units, batch_size, steps, delta)
        if noise_multiplier is None:
            if epsilon is None:
                raise PlanError("A plan needs an ε or a noise multiplier.")
            noise_multiplier = calibrate(epsilon, delta, batch_size / units, steps)
        groups = max(1, round(batch_size / group_size))
        return cls(units, batch_size, steps, groups, clip_norm, noise_multiplier, delta)

    @property
    def sampling_rate(self) -> float:
        return self.batch_size / self.units

    @property
    def sensitivity(self) -> float:
        return 2 * self.clip_norm

    @property
    def noise_std(self) -> float:
        """Of the noise on each coordinate of the clipped sum."""
        return self.sensitivity * self.noise_multiplier

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        return clip_weights(norms, self.clip_norm)

    def event(self, steps: int) -> PoissonGaussian:
        return PoissonGaussian(self.sampling_rate, self.noise_multiplier, steps)

    def spent_after(self, steps: int) -> Spent:
        return compose([self.event(steps)], self.delta)


def _check_sizes(units: int, batch_size: int, steps: int, delta: float) -> None:
    if not 1 <= batch_size <= units or steps < 1:
        raise PlanError(f"A plan needs at least one step, and a batch of 1 to {units} units.")
    if not 0 < delta < 1 / units:
        raise PlanError(
            f"--delta must be above 0 and below 1/N = {1 / units:.3g}, but is {delta:g}. A δ that large "
            f"allows publishing whole records. Leave --delta out to get {default_delta(units):.3g}."
        )
