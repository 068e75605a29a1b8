"""Private classifiers on fixed embeddings: prototypes (DPPL; Wahdany et al., arXiv 2406.08039) and a linear probe.

For prototypes, a unit brings one vector of length at most 1 to one class of a public label set. The other classes'
releases do not depend on it, so each class gets the whole budget, and all of them together cost what one does.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import gammaln
from torch.nn import functional

from dpclip.privacy.accounting import Room, checked_delta, least_noise
from dpclip.privacy.composition import Run, stated, total
from dpclip.privacy.count import Count, round_down
from dpclip.privacy.events import Exponential, Gaussian, PlanError, PoissonGaussian
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import clip_weights
from dpclip.privacy.randomness import RandomStream

_COSINES_AT_ONCE = 1 << 22
_CENTRE_NOISE = 3.0  # times that of the classes' sums, and so a tenth of the budget
_MEAN_KEPT = 0.4  # of the units' distance from their mean: the prior tells a class's size by what is kept
BIAS_INPUT = 0.1  # the constant input that gives a probe its bias
_SIDE_SHARE = 0.05  # of a probe's budget, counted in 1/σ², for the centre and again for the class sizes
_LOGITS_AT_ONCE = 1 << 22
_CLIP, _MOMENTUM = 0.5, 0.9
_LOGIT_NOISE = 1.1  # the std that all steps' noise leaves in a logit, which sets the learning rate
_MOST_RATE, _LEAST_STEPS, _MOST_STEPS = 30.0, 40, 400


@dataclass(frozen=True)
class Members:
    """The private input of prototypes: a vector and a class for each unit that has a usable row."""

    vectors: torch.Tensor  # (units, width), in float64
    labels: torch.Tensor
    classes: int

    @classmethod
    def of_rows(
        cls, embeddings: torch.Tensor, owners: Sequence[int], labels: Sequence[int | None], classes: int
    ) -> "Members":
        """Give each unit the commonest label of its usable rows, and the direction of the mean of those rows."""
        rows_of: dict[int, list[tuple[int, int]]] = {}
        finite = embeddings.isfinite().all(1).tolist()
        for row, (owner, label, usable) in enumerate(zip(owners, labels, finite, strict=True)):
            if usable and label is not None:
                rows_of.setdefault(owner, []).append((row, label))
        sums = torch.zeros(len(rows_of), embeddings.shape[1], dtype=torch.float64)
        chosen = []
        for place, rows in enumerate(rows_of.values()):
            [(commonest, _)] = Counter(label for _, label in rows).most_common(1)
            sums[place] = _directions(embeddings[[row for row, label in rows if label == commonest]]).sum(0)
            chosen.append(commonest)
        return cls(_directions(sums), torch.tensor(chosen, dtype=torch.long), classes)

    @property
    def origin(self) -> torch.Tensor:
        return self.vectors.new_zeros(self.vectors.shape[1])

    @property
    def class_sizes(self) -> torch.Tensor:
        """The exact counts, which are private."""
        return self.labels.bincount(minlength=self.classes)

    def by_class(self) -> Iterator[torch.Tensor]:
        """Yield each class's vectors. Empty classes come too: leaving one out would show that it is empty."""
        return (self.vectors[self.labels == label] for label in range(self.classes))


class Drawn(NamedTuple):
    """The noisy values that a plan releases."""

    by_class: torch.Tensor
    centre: torch.Tensor  # what was taken from each unit's vector first


@dataclass(frozen=True, eq=False)
class _GaussianPlan(ABC):
    units: int  # N
    delta: float
    noise_multiplier: float

    @classmethod
    def create(
        cls,
        units: int,
        delta: float | None,
        epsilon: float | None,
        noise_multiplier: float | None = None,
        *fields: Any,
        room: Room | None = None,
        **named_fields: Any,
    ) -> Self:
        """Return a plan with the given noise or, without one, the least noise that meets `epsilon` and `room`."""
        plan = cls(units, checked_delta(units, delta), noise_multiplier or 0.0, *fields, **named_fields)
        if noise_multiplier is not None:
            return plan
        least = least_noise(epsilon, plan.delta, lambda noise: replace(plan, noise_multiplier=noise).events, room)
        return replace(plan, noise_multiplier=least)

    @property
    @abstractmethod
    def events(self) -> tuple[Gaussian | PoissonGaussian, ...]:
        """What one `draw` is charged as."""


@dataclass(frozen=True, eq=False)
class MeanPlan(_GaussianPlan):
    """Releases each class's sum of its units' vectors, with Gaussian noise.

    Guarantee:
        Adding or removing a unit moves one class's sum by at most 1 in L2 norm, so all the sums are one `Gaussian`
        event. If `centred`, the sum of all units comes first, as another of sensitivity 1, and a unit's vector is then
        its direction from a centre that follows from that release and N alone.
    """

    centred: bool = False
    sensitivity = 1.0

    @property
    def events(self) -> tuple[Gaussian, ...]:
        sums = Gaussian(self.noise_multiplier)
        return (Gaussian(_CENTRE_NOISE * self.noise_multiplier), sums) if self.centred else (sums,)

    @property
    def noise_std(self) -> float:
        return self.sensitivity * self.noise_multiplier

    def draw(self, members: Members, random: RandomStream) -> Drawn:
        """Return the noisy sums, as (classes, width)."""
        centre = self._centre(members, random) if self.centred else members.origin
        members = replace(members, vectors=_directions(members.vectors - centre))
        sums = torch.stack([vectors.sum(0) for vectors in members.by_class()])
        random.add_gaussian_(sums, self.noise_std)
        return Drawn(sums, centre)

    def _centre(self, members: Members, random: RandomStream) -> torch.Tensor:
        """Most of the way to the noisy mean, and less far the more of it is noise."""
        total = members.vectors.sum(0)
        std = self.sensitivity * self.events[0].noise_multiplier
        random.add_gaussian_(total, std)
        mean = total / self.units
        true_square = min(1.0, float(mean @ mean) - len(mean) * (std / self.units) ** 2)
        if true_square <= 0:
            return members.origin
        return mean * true_square / (mean @ mean) * max(0.0, 1 - _MEAN_KEPT * math.sqrt(1 / true_square - 1))

    def describe(self) -> dict[str, Any]:
        """Return the plan's fields of a privacy statement."""
        return {"sensitivity": self.sensitivity, "centred": self.centred}


@dataclass(frozen=True, eq=False)
class PublicPlan:
    """Each class draws `top_k` public candidates, by the exponential mechanism.

    Guarantee:
        Adding a unit raises each of one class's scores by 0 to 1 and lowers none, and so too the least score of any
        set. A set's chance is ∝ exp(ε × its least score). As all scores move the same way, that is ε-DP with δ = 0
        and no factor 2. All the classes together are one `Exponential(ε)` event.
    """

    units: int
    delta: float
    epsilon: float
    candidates: torch.Tensor  # (candidates, width)
    top_k: int
    cosine_range: tuple[float, float]  # the paper's d_min and d_max, less 1

    def __post_init__(self) -> None:
        low, high = self.cosine_range
        if not (-1 <= low < high <= 1 and self.candidates.isfinite().all()):
            raise PlanError("A plan needs finite candidates, and a range of cosines that rises within -1 to 1.")
        if not 1 <= self.top_k <= len(self.candidates):
            raise PlanError(
                f"--top-k is {self.top_k}, but --candidates has {len(self.candidates)} distinct readable images. "
                "Lower it, or give more candidates."
            )

    @classmethod
    def create(
        cls,
        units: int,
        delta: float | None,
        epsilon: float | None,
        candidates: torch.Tensor,
        top_k: int,
        cosine_range: tuple[float, float],
        room: Room | None = None,
    ) -> "PublicPlan":
        """Return a plan that spends as much as both `epsilon` and `room` allow."""
        epsilon = min(epsilon or math.inf, room.exponential_epsilon if room else math.inf)
        spendable = round_down(epsilon)
        if room and not room.holds([Exponential(spendable)]):
            spendable = round(spendable - 0.001, 3)
        if not spendable > 0:
            raise PlanError(f"An ε of {epsilon:g} is below the least that can be stated, 0.001. Raise --epsilon.")
        return cls(units, checked_delta(units, delta), spendable, candidates, top_k, cosine_range)

    @property
    def events(self) -> tuple[Exponential]:
        return (Exponential(self.epsilon),)

    def scores(self, vectors: torch.Tensor) -> NDArray[np.float64]:
        """Return each candidate's score for a class with these units: the sum of their votes, each from 0 to 1."""
        low, high = self.cosine_range
        candidates = _directions(self.candidates)
        pieces = vectors.split(max(1, _COSINES_AT_ONCE // len(candidates)))
        votes = (((some @ candidates.T).clamp(low, high) - low) / (high - low) for some in pieces)
        return np.sum([some.sum(0).numpy() for some in votes], axis=0)

    def draw(self, members: Members, random: RandomStream) -> Drawn:
        """Return the indices of each class's candidates, as (classes, top_k)."""
        chosen = [draw_top(self.scores(vectors), self.top_k, self.epsilon, random) for vectors in members.by_class()]
        return Drawn(torch.from_numpy(np.stack(chosen)), members.origin)

    def describe(self) -> dict[str, Any]:
        """Return the plan's fields of a privacy statement."""
        low, high = self.cosine_range
        return {"candidates": len(self.candidates), "top_k": self.top_k, "least_cosine": low, "greatest_cosine": high}


def draw_top(scores: NDArray[np.float64], count: int, epsilon: float, random: RandomStream) -> NDArray[np.int64]:
    """Return the indices of a set of `count` candidates, drawn with a chance ∝ exp(ε × its least score).

    The sets whose worst member has r better ones number C(r, count − 1). So draw r, by Gumbel-max, and then the rest.
    """
    ranked = np.argsort(-scores, kind="stable")
    better = np.arange(count - 1, len(scores))
    log_weights = gammaln(better + 1) - gammaln(better - count + 2) + epsilon * (scores[ranked[better]] - scores.max())
    with np.errstate(divide="ignore"):  # a uniform draw may be 1
        worst = better[np.argmax(log_weights - np.log(-np.log(random.uniform(len(better)))))]
    others = np.argsort(random.uniform(worst))[: count - 1]
    return np.sort(ranked[[*others, worst]])  # the order by score is private


@dataclass(frozen=True)
class Examples:
    """The private input of a probe: the usable rows. The `weights` of one unit's rows add up to 1."""

    vectors: torch.Tensor  # (rows, width), of length 1, in float64
    targets: torch.Tensor  # (rows, classes), true for each of a row's labels
    weights: torch.Tensor

    @classmethod
    def of_rows(cls, embeddings: torch.Tensor, owners: Sequence[int], targets: torch.Tensor) -> "Examples":
        """Keep the finite rows, and weigh each by one over its unit's number of them."""
        usable = embeddings.isfinite().all(1)
        kept = [owner for owner, is_usable in zip(owners, usable.tolist(), strict=True) if is_usable]
        rows_of = Counter(kept)
        weights = torch.tensor([1 / rows_of[owner] for owner in kept], dtype=torch.float64)
        return cls(_directions(embeddings[usable]), targets[usable], weights)

    @property
    def class_sizes(self) -> torch.Tensor:
        """Private. A row with k labels adds its weight ÷ √k to each, so a unit adds a vector no longer than 1."""
        rows, labels = self.targets.nonzero().T
        shares = self.weights[rows] / rows.bincount()[rows].double().sqrt()
        return shares.new_zeros(self.targets.shape[1]).index_add_(0, labels, shares)


def probe_inputs(vectors: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """Return each vector's direction from the centre, and a constant for the bias. No row is longer than 1."""
    directions = functional.normalize(vectors - centre, dim=1) * math.sqrt(1 - BIAS_INPUT**2)
    return functional.pad(directions, (0, 1), value=BIAS_INPUT)


@dataclass(frozen=True, eq=False)
class ProbePlan(_GaussianPlan):
    """Trains a linear classifier by DP-SGD, with every unit in every step.

    Guarantee:
        It releases the sum of all units and the class sizes, for 5% of the budget each, and then `steps` sums of
        clipped gradients. Together they cost one `Gaussian(noise_multiplier)`. A row's part of each sum depends on that
        row and on earlier releases alone, and its norm is at most the row's weight. So each sum has sensitivity 1.
    """

    start: torch.Tensor  # the first weights, as (classes, width), and public
    multi_label: bool = False

    @property
    def summed_rate(self) -> float:
        """The learning rate times the steps."""
        wanted = _LOGIT_NOISE * self.units / self.noise_multiplier if self.noise_multiplier else math.inf
        return min(wanted, _MOST_RATE * _MOST_STEPS)

    @property
    def steps(self) -> int:
        return max(_LEAST_STEPS, math.ceil(self.summed_rate / _MOST_RATE))

    @property
    def events(self) -> tuple[Gaussian, Gaussian, PoissonGaussian]:
        side = Gaussian(self.noise_multiplier / math.sqrt(_SIDE_SHARE))
        step_noise = self.noise_multiplier * math.sqrt(self.steps / (1 - 2 * _SIDE_SHARE))
        return side, side, PoissonGaussian(1.0, step_noise, self.steps)

    def draw(self, examples: Examples, random: RandomStream) -> Drawn:
        """Train, and return the weights for `probe_inputs`, as (classes, width + 1)."""
        of_centre, of_sizes, of_steps = (event.noise_multiplier for event in self.events)

        def noisy_mean(total: torch.Tensor, std: float) -> torch.Tensor:
            random.add_gaussian_(total, std)
            return total / self.units

        centre = noisy_mean(examples.weights @ examples.vectors, of_centre)
        shares = noisy_mean(examples.class_sizes, of_sizes).clamp(min=max(1.0, of_sizes) / self.units)
        # Training adds each class's log odds, and the release leaves them out, so it treats all classes alike.
        offsets = shares.clamp(max=0.99).logit() if self.multi_label else shares.log()
        inputs = probe_inputs(examples.vectors, centre)
        weights = functional.pad(self.start.double(), (0, 1))
        velocity = torch.zeros_like(weights)
        for _ in range(self.steps):
            velocity.lerp_(noisy_mean(self.clipped_sum(examples, inputs, weights, offsets), of_steps), 1 - _MOMENTUM)
            weights -= self.summed_rate / self.steps * velocity
        return Drawn(weights, centre)

    def clipped_sum(
        self, examples: Examples, inputs: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        """Return Σ weight × clipped gradient ÷ clip. A row's gradient is error ⊗ input, no longer than its error."""
        total = torch.zeros_like(weights)
        size = max(1, _LOGITS_AT_ONCE // len(weights))
        pieces = (part.split(size) for part in (inputs, examples.targets, examples.weights))
        for some, targets, shares in zip(*pieces, strict=True):
            logits = some @ weights.T + offsets
            errors = (logits.sigmoid() if self.multi_label else logits.softmax(1)) - targets.double()
            total.addmm_(errors.T * (shares * clip_weights(errors.norm(dim=1), _CLIP) / _CLIP), some)
        return total

    def describe(self) -> dict[str, Any]:
        """Return the plan's fields of a privacy statement."""
        return {"sensitivity": 1.0, "multi_label": self.multi_label}


ClassifierPlan = MeanPlan | PublicPlan | ProbePlan


def release(
    plan: ClassifierPlan, members: Any, ledger_path: Path, insecure_seed: int | None = None, *, counted: bool = False
) -> tuple[Drawn, dict[str, Any]]:
    """Charge a plan's events, and return its draw and a public privacy statement.

    Args:
        plan: What to release.
        members: Its private input: `Examples` for a probe, and otherwise `Members`.
        ledger_path: Where the charge is written.
        insecure_seed: Makes the draw repeatable, and voids the guarantee.
        counted: Whether the ledger exists already, with its count and no event.

    Guarantee:
        The draw is (ε, δ)-DP for adding or removing one unit, at the statement's figures, which include the count's ε.
        The plan's `events` are on disk before anything is drawn.
    """
    ledger = Ledger(ledger_path, resume=counted)
    count = ledger.count or Count(plan.units)
    if ledger.events or count.units != plan.units:
        raise PlanError(f"{ledger_path} is another release's. Choose another --output.")
    ledger.charge(*plan.events)
    released = plan.draw(members, RandomStream("prototypes", insecure_seed))
    events = [event.to_json() for event in ledger.events]
    statement = {"delta": plan.delta, "units": plan.units, "count": count.to_json(), **plan.describe()}
    guarantee = total([Run(insecure_seed is None, None, False, plan.delta, plan.events, count)])  # of this run alone
    return released, stated(guarantee) | statement | {"events": events}


def _directions(rows: torch.Tensor) -> torch.Tensor:
    return functional.normalize(rows.double(), dim=1)
