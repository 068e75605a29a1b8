"""The public numbers that fix a run's guarantee before any row is read: its sampling, clip, sensitivity and noise."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import torch

from dpclip.privacy.accounting import Room, Spent, checked_delta, compose, least_noise
from dpclip.privacy.events import Event, Gaussian, PlanError, PoissonGaussian, Steps
from dpclip.privacy.randomness import RandomStream, Units, independent_groups
from dpclip.privacy.scores import stage_events
from dpclip.privacy.selective import Selection

USEFUL_SIGNAL = 1200.0  # with a lower `Plan.signal`, the benchmark's product photos gain nothing
_SCORES_SHARE = 0.15  # of a budget that pays for both training and scores
_MEAN_SHARE = 0.1  # of a tower's part of the sketch; its second moment gets the rest
_LEAST_TEMPERATURE = 0.05  # below it, the square of the noise overflows float32
_HUGE_NOISE = 1e5  # at which the steps themselves cost next to nothing
_LARGEST_EPSILON = 1000.0  # that a noise can be found for


class SelectionTooCostly(PlanError):
    """The test of selective release would alone spend more than the budget."""


def clip_weights(norms: torch.Tensor, clip_norm: float) -> torch.Tensor:
    """Return the factor that scales each term's gradient to a norm of at most `clip_norm`.

    Args:
        norms: Each term's gradient norm, of shape (terms,).
        clip_norm: The clipping norm C.

    Returns:
        min(1, C / norm), and 0 where a norm is not finite. Leave such a term out by selection, since 0 × NaN is NaN.
    """
    weights = torch.where(norms > clip_norm, clip_norm / norms, 1.0)
    return torch.where(norms.isfinite(), weights, 0.0)


@dataclass(frozen=True)
class Plan(ABC):
    """The numbers of a run of DP-SGD. A subclass says what a term is, and states the sensitivity that follows.

    A step samples each unit with probability q, makes terms of the sample, clips each term's gradient to C, and
    releases (their sum + Gaussian noise) / `divisor`.

    Guarantee:
        Adding or removing one unit moves the clipped sum by at most `sensitivity`, in L2 norm. The noise has the
        standard deviation σ × `sensitivity`, so each step is charged as `PoissonGaussian(q, σ)`, or with a `selection`
        as its `SelectiveGaussian`. After the last step, each of the `score_stages` is one `Gaussian` event.
    """

    units: int  # N, which must be public
    batch_size: int  # expected: q = batch_size / N
    steps: int
    clip_norm: float  # C
    noise_multiplier: float  # σ
    delta: float
    _: KW_ONLY
    selection: Selection | None = None
    score_stages: tuple[str, ...] = ()  # of `scores.STAGE_WEIGHTS`
    scores_apart: bool = False  # the scores are on held-out units, which are in no step
    room: Room | None = None  # what an account has reserved for the events
    scores_room: Room | None = None  # what it has reserved for scores that are apart
    allows: Callable[[Sequence[Event]], bool] | None = field(default=None, compare=False)  # a further limit on events

    def __post_init__(self) -> None:
        if not 1 <= self.batch_size <= self.units or self.steps < 1:
            raise PlanError(f"A plan needs at least one step, and a batch of 1 to {self.units} units.")
        checked_delta(self.units, self.delta)
        if not (0 < self.clip_norm < math.inf and 0 <= self.noise_multiplier < math.inf):
            raise PlanError("A plan needs a finite clip above 0 and finite noise of 0 or more.")

    @classmethod
    def create(
        cls,
        *,
        units: int,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        **fields: Any,
    ) -> Self:
        """Return a plan with the given noise or, without one, the least noise that meets `epsilon` and its `room`.

        Args:
            units: N.
            epsilon: What all of the events may spend, after the count's share.
            noise_multiplier: σ, in place of a search for it.
            delta: By default min(1e-5, N^−1.1).
            **fields: The plan's other fields.
        """
        noise = _HUGE_NOISE if noise_multiplier is None else noise_multiplier
        plan = cls(units=units, noise_multiplier=noise, delta=checked_delta(units, delta), **fields)
        if noise_multiplier is not None:
            return plan
        if plan.selection and not plan.affords(plan.events(plan.steps), epsilon):
            budget = "its share" if epsilon is None else f"ε = {epsilon:g}"
            raise SelectionTooCostly(
                f"Selective release alone would spend more than {budget}, whatever the noise. "
                "Lower --batch-size or the number of steps, raise --selective-noise, or drop --selective-release."
            )

        def events_at(tried: float) -> list[Event]:
            return replace(plan, noise_multiplier=tried).events(plan.steps)

        return replace(plan, noise_multiplier=least_noise(epsilon, plan.delta, events_at, plan.room))

    def affords(self, events: Sequence[Event], epsilon: float | None) -> bool:
        """Return whether the events fit in the plan's room and any further limit, and cost at most `epsilon`."""
        fits = (self.room is None or self.room.holds(events)) and (self.allows is None or self.allows(events))
        return fits and (epsilon is None or compose(events, self.delta).epsilon <= epsilon)

    @property
    @abstractmethod
    def sensitivity(self) -> float:
        """The most that adding or removing one unit can move the clipped sum."""

    @abstractmethod
    def terms(self, sample: Units, coins: RandomStream) -> list[Units]:
        """Split a sampled batch into terms, and return the units of each."""

    @property
    def divisor(self) -> int:
        return self.batch_size

    @property
    def sketch_events(self) -> tuple[Gaussian, ...]:
        """The events of one sketch."""
        return ()

    @property
    def phase_starts(self) -> list[int]:
        """How many steps come before each phase, which begins with a sketch."""
        return [0]

    @property
    def sampling_rate(self) -> float:
        return self.batch_size / self.units

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on each coordinate of the clipped sum."""
        return self.sensitivity * self.noise_multiplier

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        """Return the `clip_weights` of terms with these gradient norms."""
        return clip_weights(norms, self.clip_norm)

    def event(self, steps: int) -> Steps:
        """Return what this many steps are charged as."""
        plain = PoissonGaussian(self.sampling_rate, self.noise_multiplier, steps)
        return self.selection.event(plain) if self.selection else plain

    def events(self, steps: int) -> list[Event]:
        """Return all that is charged by the end of this many steps: sketches, steps and, after the last, scores."""
        phases_begun = max(1, bisect_left(self.phase_starts, steps))
        return [*self.sketch_events * phases_begun, self.event(steps), *self.final_events * (steps >= self.steps)]

    @cached_property
    def score_events(self) -> dict[str, Gaussian]:
        """Each stage's event. They take 15% of the budget or, apart, their room or an ε as large as the rest."""
        if not (self.score_stages and self.noise_multiplier):
            return {}
        if self.scores_apart:
            epsilon = None if self.scores_room else self.spent_after(self.steps).epsilon
            return plan_scores(self.score_stages, epsilon, self.delta, self.scores_room)
        ratio = _SCORES_SHARE / (1 - _SCORES_SHARE)
        return stage_events(self.score_stages, self.noise_for(ratio))

    def noise_for(self, ratio: float) -> float:
        """Return the noise of a release that costs `ratio` times what the steps do, counted in 1/σ²."""
        return self.noise_multiplier / self.sampling_rate / (self.steps * ratio) ** 0.5

    @property
    def final_events(self) -> tuple[Gaussian, ...]:
        """The score events that compose with the steps."""
        return () if self.scores_apart else tuple(self.score_events.values())

    def spent_after(self, steps: int) -> Spent:
        """Return the ε of the `events` up to this step, without the count's."""
        return compose(self.events(steps), self.delta)

    @cached_property
    def signal(self) -> float:
        """N over the noise of one Gaussian release that would cost as much as the training does."""
        epsilon = compose([*self.sketch_events * len(self.phase_starts), self.event(self.steps)], self.delta).epsilon
        if not 0 < epsilon < _LARGEST_EPSILON:
            return math.inf if epsilon else self.units / _HUGE_NOISE
        return self.units / least_noise(epsilon, self.delta, lambda noise: [Gaussian(noise)])

    def describe(self) -> dict[str, Any]:
        """Return the plan's fields of a privacy statement."""
        always = {"units": self.units, "groups": None, "clip_norm": self.clip_norm, "sensitivity": self.sensitivity}
        return always | ({"selective_release": True} if self.selection else {})


@dataclass(frozen=True, kw_only=True)
class GroupPlan(Plan):
    """The plan of `gcl` (Li et al., arXiv 2604.26467) and, with K = 1, of `batch`: a term is one of K groups.

    K is the divisor.

    Guarantee:
        Each sampled unit draws its own group, so adding or removing a unit changes one group and no other. That
        group's clipped gradient goes from one vector of norm at most C to another: the sensitivity is 2C.
    """

    group_size: int  # expected

    @property
    def groups(self) -> int:
        return max(1, round(self.batch_size / self.group_size))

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
    """Plain DP-SGD, for a loss in which no private unit is another's negative: a term is one unit.

    Guarantee:
        Adding or removing a unit adds or removes one vector of norm at most C: the sensitivity is C. Before the first
        step, and at each of the `renewals`, each of the `sketched_towers` is charged two `Gaussian` events of
        sensitivity 1, a tenth for its mean and the rest for its second moment. All of those together take
        `sketch_share` of the budget, counted in 1/σ², where the steps count as steps × (q/σ)².
    """

    sketched_towers: int = 0
    sketch_share: float = 0.0
    renewals: tuple[int, ...] = ()  # how many steps come before each further sketch

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sketched_towers and not 0 < self.sketch_share < 1:
            raise PlanError("A sketch needs a share of the budget between 0 and 1.")
        if not all(start < end for start, end in pairwise([*self.phase_starts, self.steps])):
            raise PlanError("A plan needs at least one step after each sketch.")

    @property
    def sensitivity(self) -> float:
        return self.clip_norm

    def terms(self, sample: Units, coins: RandomStream) -> list[Units]:
        return list(sample[:, None])

    @property
    def phase_starts(self) -> list[int]:
        return [0, *self.renewals]

    @property
    def sketch_events(self) -> tuple[Gaussian, ...]:
        if not self.sketched_towers:
            return ()
        ratio = self.sketch_share / (1 - self.sketch_share) / (self.sketched_towers * len(self.phase_starts))
        # This rounds differently from `noise_for`, and a resumed run's events must equal its ledger's to the last bit.
        whole = self.noise_multiplier / (self.sampling_rate * math.sqrt(self.steps * ratio))
        of_a_tower = tuple(Gaussian(whole / math.sqrt(part)) for part in (_MEAN_SHARE, 1 - _MEAN_SHARE))
        return of_a_tower * self.sketched_towers


@dataclass(frozen=True)
class LogitPlan(Plan):
    """Logit-DP (Kong, Muñoz Medina and Ribero, arXiv 2310.03104): the gradient of each cosine is clipped to B.

    The sum weighs each one by (its softmax probability − 1 for a true pair) / τ, over all pairs of sampled units.

    Guarantee:
        Let E = exp(2/τ). Adding a unit adds a row of weights of L1 norm at most 2, and moves each of the n other rows
        by at most 2E / (E + n), which is below 2E in all for any n. The spread-out regulariser gains terms of 4B, and
        its others shrink by 2B. So the sensitivity is B × (2 (1 + E) / τ + 6 × `spread_out`).
    """

    temperature: float
    spread_out: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (_LEAST_TEMPERATURE <= self.temperature < math.inf and 0 <= self.spread_out < math.inf):
            raise PlanError(
                f"Logit-DP needs a --temperature of {_LEAST_TEMPERATURE:g} or more, and no negative weight."
            )
        if self.selection:
            raise PlanError("Selective release is not analysed for Logit-DP, where a unit changes many clipped terms.")

    @property
    def sensitivity(self) -> float:
        moved_rows = math.exp(2 / self.temperature)
        return self.clip_norm * (2 * (1 + moved_rows) / self.temperature + 6 * self.spread_out)

    def terms(self, sample: Units, coins: RandomStream) -> list[Units]:
        return [sample] if len(sample) else []  # the whole sample is one softmax

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"temperature": self.temperature, "spread_out": self.spread_out}


def plan_scores(
    stages: Sequence[str], epsilon: float | None, delta: float, room: Room | None = None
) -> dict[str, Gaussian]:
    """Return each stage's event, with the least noise at which all together meet `epsilon` and `room`.

    Args:
        stages: Keys of `scores.STAGE_WEIGHTS`, each as many times as it will be released.
    """

    def events_at(noise: float) -> list[Gaussian]:
        return [stage_events(stages, noise)[stage] for stage in stages]

    return stage_events(stages, least_noise(epsilon, delta, events_at, room))


def usable_delta(units: int, delta: float | None) -> float | None:
    """Return `delta`, or None (the default) if it is too large for N. A run whose count is paid is never refused."""
    return delta if delta is None or delta < 1 / units else None
