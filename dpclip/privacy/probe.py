"""A linear classifier on fixed embeddings, by DP-SGD with every unit in every step."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from .accounting import Room, checked_delta, least_noise
from .clipping import clip_weights
from .events import Gaussian, PoissonGaussian
from .prototypes import Drawn
from .randomness import RandomStream

BIAS_INPUT = 0.1
_SIDE_SHARE = 0.05  # of the budget, counted in 1/σ², for the centre and again for the class sizes
_LOGITS_AT_ONCE = 1 << 22
_CLIP, _MOMENTUM = 0.5, 0.9
_LOGIT_NOISE = 1.1  # the std that all steps' noise leaves in a logit, which sets the rate
_MOST_RATE, _LEAST_STEPS, _MOST_STEPS = 30.0, 40, 400


@dataclass(frozen=True)
class Examples:
    """The usable rows. The `weights` of one unit's add up to 1."""

    vectors: torch.Tensor  # (rows, width), of length 1, in float64
    targets: torch.Tensor  # (rows, classes), true for each of a row's labels
    weights: torch.Tensor

    @classmethod
    def of_rows(cls, embeddings: torch.Tensor, owners: Sequence[int], targets: torch.Tensor) -> "Examples":
        usable = embeddings.isfinite().all(1)
        kept = [owner for owner, is_usable in zip(owners, usable.tolist(), strict=True) if is_usable]
        rows_of = Counter(kept)
        weights = torch.tensor([1 / rows_of[owner] for owner in kept], dtype=torch.float64)
        return cls(functional.normalize(embeddings[usable].double(), dim=1), targets[usable], weights)

    @property
    def class_sizes(self) -> torch.Tensor:
        """Private. A row with k labels adds its weight ÷ √k to each, so a unit adds a vector no longer than 1."""
        rows, labels = self.targets.nonzero().T
        shares = self.weights[rows] / rows.bincount()[rows].double().sqrt()
        return shares.new_zeros(self.targets.shape[1]).index_add_(0, labels, shares)


def inputs_of(vectors: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """Each vector's direction from the centre, and then a constant for the bias. No row is longer than 1."""
    directions = functional.normalize(vectors - centre, dim=1) * math.sqrt(1 - BIAS_INPUT**2)
    return functional.pad(directions, (0, 1), value=BIAS_INPUT)


@dataclass(frozen=True, eq=False)
class ProbePlan:
    """The sum of all units, the class sizes, and then `steps` sums of clipped gradients, each with Gaussian noise.

    Guarantee:
        A row's part of each sum has a norm of at most its weight, and a unit's weights add up to 1. A row's part
        depends on that row and on earlier releases alone. So each sum has sensitivity 1.
    """

    units: int
    delta: float
    noise_multiplier: float  # of the one Gaussian release that costs what all of these do
    start: torch.Tensor  # (classes, width), and public
    multi_label: bool = False

    @classmethod
    def create(
        cls,
        units: int,
        delta: float | None,
        epsilon: float | None,
        noise_multiplier: float | None,
        start: torch.Tensor,
        *,
        multi_label: bool = False,
        room: Room | None = None,
    ) -> "ProbePlan":
        """With the given noise or, failing that, the least noise that meets both `epsilon` and `room`."""
        plan = cls(units, checked_delta(units, delta), noise_multiplier or 0.0, start, multi_label)
        if noise_multiplier is not None:
            return plan
        least = least_noise(epsilon, plan.delta, lambda noise: replace(plan, noise_multiplier=noise).events, room)
        return replace(plan, noise_multiplier=least)

    @property
    def summed_rate(self) -> float:
        """Over all steps."""
        wanted = _LOGIT_NOISE * self.units / self.noise_multiplier if self.noise_multiplier else math.inf
        return min(wanted, _MOST_RATE * _MOST_STEPS)

    @property
    def steps(self) -> int:
        return max(_LEAST_STEPS, math.ceil(self.summed_rate / _MOST_RATE))

    @property
    def events(self) -> tuple[Gaussian, Gaussian, PoissonGaussian]:
        side, steps = Gaussian(self.noise_multiplier / math.sqrt(_SIDE_SHARE)), self.steps
        return side, side, PoissonGaussian(1.0, self.noise_multiplier * math.sqrt(steps / (1 - 2 * _SIDE_SHARE)), steps)

    def draw(self, examples: Examples, random: RandomStream) -> Drawn:
        """The weights that `inputs_of` meets, as (classes, width + 1)."""
        of_centre, of_sizes, of_steps = (event.noise_multiplier for event in self.events)

        def noisy_mean(total: torch.Tensor, std: float) -> torch.Tensor:
            random.add_gaussian_(total, std)
            return total / self.units

        centre = noisy_mean(examples.weights @ examples.vectors, of_centre)
        shares = noisy_mean(examples.class_sizes, of_sizes).clamp(min=max(1.0, of_sizes) / self.units)
        # Training adds each class's log odds, and the release leaves them out, so it treats all classes alike.
        offsets = shares.clamp(max=0.99).logit() if self.multi_label else shares.log()
        inputs, weights = inputs_of(examples.vectors, centre), functional.pad(self.start.double(), (0, 1))
        velocity = torch.zeros_like(weights)
        for _ in range(self.steps):
            velocity.lerp_(noisy_mean(self.clipped_sum(examples, inputs, weights, offsets), of_steps), 1 - _MOMENTUM)
            weights -= self.summed_rate / self.steps * velocity
        return Drawn(weights, centre)

    def clipped_sum(
        self, examples: Examples, inputs: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        """Over the clip. A row's gradient is its error times its input, so its norm is at most the error's."""
        total, size = torch.zeros_like(weights), max(1, _LOGITS_AT_ONCE // len(weights))
        for some, targets, shares in zip(
            *(x.split(size) for x in (inputs, examples.targets, examples.weights)), strict=True
        ):
            logits = some @ weights.T + offsets
            errors = (logits.sigmoid() if self.multi_label else logits.softmax(1)) - targets.double()
            total.addmm_(errors.T * (shares * clip_weights(errors.norm(dim=1), _CLIP) / _CLIP), some)
        return total

    def describe(self) -> dict[str, Any]:
        return {"sensitivity": 1.0, "multi_label": self.multi_label}
