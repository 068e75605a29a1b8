"""The public numbers that fix a run's guarantee, before any row is read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .accounting import Spent, compose, default_delta, least_noise
from .clipping import clip_weights
from .events import Event, Gaussian, PlanError, PoissonGaussian
from .randomness import RandomStream
from .sampling import Units, independent_groups

_MEAN_SHARE = 0.1  # of a tower's part of the sketch; its second moment gets the rest


class Plan(ABC):
    """Each step samples units with probability q, makes terms of them, clips each term's gradient to C, and
    releases (Σ clipped + N(0, (σ × sensitivity)²)) / divisor. That is the Poisson Gaussian event (q, σ).
    """

    units: int
    batch_size: int
    steps: int
    clip_norm: float
    noise_multiplier: float
    delta: float

    def __post_init__(self) -> None:
        _check_sizes(self.units, self.batch_size, self.steps, self.delta)
        if self.divisor < 1 or not 0 < self.clip_norm < math.inf or not 0 <= self.noise_multiplier < math.inf:
            raise PlanError("A plan needs a group, a finite clip above 0 and finite noise of 0 or more.")

    @property
    @abstractmethod
    def sensitivity(self) -> float: ...

    @property
    @abstractmethod
    def divisor(self) -> int: ...

    @abstractmethod
    def terms(self, sample: Units, coins: RandomStream) -> list[Units]: ...

    @property
    def sketch_events(self) -> tuple[Gaussian, ...]:
        """What is released before the first step."""
        return ()

    @property
    def sampling_rate(self) -> float:
        return self.batch_size / self.units

    @property
    def noise_std(self) -> float:
        """Of the noise on each coordinate of the clipped sum."""
        return self.sensitivity * self.noise_multiplier

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        return clip_weights(norms, self.clip_norm)

    def event(self, steps: int) -> PoissonGaussian:
        return PoissonGaussian(self.sampling_rate, self.noise_multiplier, steps)

    def spent_after(self, steps: int) -> Spent:
        return compose([*self.sketch_events, self.event(steps)], self.delta)

    def describe(self) -> dict[str, Any]:
        return {"units": self.units, "groups": None, "clip_norm": self.clip_norm, "sensitivity": self.sensitivity}


@dataclass(frozen=True)
class GroupPlan(Plan):
    """DP-GCL (Li et al., arXiv 2604.26467). One group is batch clipping.

    Each sampled unit joins one of K groups by its own draw, and the divisor is K. Given the other units' draws,
    one more unit changes one group, from a vector of norm at most C to another. So the sensitivity is 2C.
    """

    units: int
    batch_size: int
    steps: int
    groups: int
    clip_norm: float
    noise_multiplier: float
    delta: float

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
        delta, groups = default_delta(units) if delta is None else delta, max(1, round(batch_size / group_size))

        def plan_at(noise: float) -> GroupPlan:
            return cls(units, batch_size, steps, groups, clip_norm, noise, delta)

        return plan_at(_noise(plan_at, epsilon, noise_multiplier))

    @property
    def sensitivity(self) -> float:
        return 2 * self.clip_norm

    @property
    def divisor(self) -> int:
        return self.groups

    def terms(self, sample: Units, coins: RandomStream) -> list[Units]:
        return independent_groups(sample, self.groups, coins)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"groups": self.groups}


@dataclass(frozen=True)
class UnitPlan(Plan):
    """Plain DP-SGD, for a loss in which no private unit is another's negative.

    Each unit is a term, and the divisor is qN. One more unit adds one vector of norm at most C: the sensitivity.

    The embeddings of `sketched_towers` towers are sketched first, each by two Gaussian releases of sensitivity 1.
    These take `sketch_share` of the budget, counted in 1/σ², where the steps count as steps × (q/σ)².
    """

    units: int
    batch_size: int
    steps: int
    clip_norm: float
    noise_multiplier: float
    delta: float
    sketched_towers: int = 0
    sketch_share: float = 0.0

    @classmethod
    def create(
        cls,
        *,
        units: int,
        batch_size: int,
        steps: int,
        clip_norm: float,
        sketched_towers: int = 0,
        sketch_share: float = 0.0,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
    ) -> "UnitPlan":
        """A plan with the given noise or, failing that, the least noise at which sketch and steps meet `epsilon`."""
        delta = default_delta(units) if delta is None else delta
        if sketched_towers and not 0 < sketch_share < 1:
            raise PlanError("A sketch needs a share of the budget between 0 and 1.")

        def plan_at(noise: float) -> UnitPlan:
            return cls(units, batch_size, steps, clip_norm, noise, delta, sketched_towers, sketch_share)

        return plan_at(_noise(plan_at, epsilon, noise_multiplier))

    @property
    def sensitivity(self) -> float:
        return self.clip_norm

    @property
    def divisor(self) -> int:
        return self.batch_size

    def terms(self, sample: Units, coins: RandomStream) -> list[Units]:
        return list(sample[:, None])

    @property
    def sketch_events(self) -> tuple[Gaussian, ...]:
        """For each tower: of the sum of its embeddings, then of the sum of their outer products."""
        if not self.sketched_towers:
            return ()
        ratio = self.sketch_share / (1 - self.sketch_share) / self.sketched_towers
        whole = self.noise_multiplier / (self.sampling_rate * math.sqrt(self.steps * ratio))
        return (
            tuple(Gaussian(whole / math.sqrt(part)) for part in (_MEAN_SHARE, 1 - _MEAN_SHARE)) * self.sketched_towers
        )


def _noise(plan_at: Callable[[float], Plan], epsilon: float | None, noise_multiplier: float | None) -> float:
    if noise_multiplier is not None:
        return noise_multiplier
    if epsilon is None:
        raise PlanError("A plan needs an ε or a noise multiplier.")

    def events_at(noise: float) -> Sequence[Event]:
        plan = plan_at(noise)
        return [*plan.sketch_events, plan.event(plan.steps)]

    return least_noise(epsilon, plan_at(1.0).delta, events_at)


def _check_sizes(units: int, batch_size: int, steps: int, delta: float) -> None:
    if not 1 <= batch_size <= units or steps < 1:
        raise PlanError(f"A plan needs at least one step, and a batch of 1 to {units} units.")
    if not 0 < delta < 1 / units:
        raise PlanError(
            f"--delta must be above 0 and below 1/N = {1 / units:.3g}, but is {delta:g}. A δ that large "
            f"allows publishing whole records. Leave --delta out to get {default_delta(units):.3g}."
        )
