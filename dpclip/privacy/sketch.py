"""Anchored negatives: a private Gaussian fit (a sketch) of a tower's embeddings, and the mechanism that charges it."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from dpclip.privacy.events import Event, PlanError
from dpclip.privacy.mechanism import ClippingMechanism
from dpclip.privacy.plan import UnitPlan
from dpclip.privacy.randomness import RandomStream, Units, poisson_sample

MOST_SKETCHED_UNITS = 65_536  # expected; bounds a sketch's time and memory, and its noise is small by then
_ROWS_AT_ONCE = 4096
_LEAST_SPREAD = 0.02  # the floor on a variance that noise has made seem smaller, or negative
_EDGE_MARGIN = 1.7  # × width^(-2/3): how far the largest eigenvalue of pure noise may wander past its limit


@dataclass(frozen=True)
class Sketch:
    """A Gaussian fit of embeddings of length 1: each is `mean` plus an offset."""

    mean: torch.Tensor  # (width,)
    axes: torch.Tensor  # (width, width): the principal axes of the offsets' directions, as columns
    variances: torch.Tensor  # (width,): along each axis, with those that noise hides set to one level
    measured: torch.Tensor  # (width,): the same as measured; noise makes some negative

    @property
    def spread(self) -> torch.Tensor:
        """The mean squared length of an offset."""
        return (1 - self.mean.square().sum()).clamp(min=_LEAST_SPREAD)

    @property
    def second_moment(self) -> torch.Tensor:
        return torch.outer(self.mean, self.mean) + self.spread * (self.axes * self.variances) @ self.axes.T

    @property
    def unbiased_second_moment(self) -> torch.Tensor:
        """A far noisier `second_moment`, which is right on average along the axes that noise hides."""
        return torch.outer(self.mean, self.mean) + self.spread * (self.axes * self.measured) @ self.axes.T

    @property
    def entry_noise(self) -> float:
        """The rough noise on an entry of `unbiased_second_moment`, from how far an eigenvalue fell below zero."""
        return float(self.spread * (-self.measured.min()).clamp(min=0)) / math.sqrt(2 * len(self.mean))

    def draw(self, count: int, random: RandomStream) -> torch.Tensor:
        """Return `count` made-up embeddings. This reads no private data, so it costs nothing."""
        normal = self.mean.new_zeros(count, len(self.mean))
        random.add_gaussian_(normal, 1.0)
        offsets = (normal * self.variances.sqrt()) @ self.axes.T
        return functional.normalize(self.mean + self.spread.sqrt() * offsets, dim=1)


def embedding_sum(embeddings: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """Return Σ over the units of the mean of their rows, each at length 1. `owners` gives each row's unit."""
    total = embeddings.new_zeros(embeddings.shape[1], dtype=torch.float64)
    for directions, weights in _usable(embeddings, owners):
        total += weights @ directions
    return total


def outer_product_sum(embeddings: torch.Tensor, owners: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """Return the same sum of c ⊗ c, where c is a row's direction from `mean`, which must be released or public."""
    total = mean.new_zeros(len(mean), len(mean), dtype=torch.float64)
    for directions, weights in _usable(embeddings, owners):
        offsets = functional.normalize(directions - mean, dim=1)
        total += (offsets.T * weights) @ offsets
    return total


def _usable(embeddings: torch.Tensor, owners: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields, in pieces, the finite rows at length 1 and each one's weight in its unit's mean."""
    finite = embeddings.isfinite().all(1).nonzero()[:, 0]
    counts = owners[finite].bincount().double()
    for rows in finite.split(_ROWS_AT_ONCE):
        yield functional.normalize(embeddings[rows].double(), dim=1), 1 / counts[owners[rows]]


def release(
    embeddings: torch.Tensor, owners: torch.Tensor, units: float, noise_stds: tuple[float, float], noise: RandomStream
) -> Sketch:
    """Return a private sketch of one tower's embeddings.

    Args:
        embeddings: Of shape (rows, width). Rows that are not finite are left out.
        owners: Each row's unit.
        units: The public divisor.
        noise_stds: For `embedding_sum`, and then for `outer_product_sum` about the noisy mean.
        noise: The stream that draws it.

    Guarantee:
        Adding or removing a unit moves each of the two sums by at most 1 in L2 norm. The caller charges a `Gaussian`
        event for each of `noise_stds` first. The fit reads nothing but the noisy sums.
    """
    total = embedding_sum(embeddings, owners)
    noise.add_gaussian_(total, noise_stds[0])
    mean = total / max(units, float(total.norm()))  # no mean of directions is longer than 1
    products = outer_product_sum(embeddings, owners, mean)
    noise.add_gaussian_(products, noise_stds[1])
    floor = noise_stds[1] * math.sqrt(2 * len(mean)) / units
    return _fit(mean, (products + products.T) / (2 * units), floor)


def fit_public(embeddings: torch.Tensor) -> Sketch:
    """Return the exact sketch of public embeddings."""
    owners = torch.arange(len(embeddings), device=embeddings.device)
    mean = embedding_sum(embeddings, owners) / len(embeddings)
    return _fit(mean, outer_product_sum(embeddings, owners, mean) / len(embeddings), 0.0)


def _fit(mean: torch.Tensor, shape: torch.Tensor, floor: float) -> Sketch:
    """Undoes the noise's effect: it alone gives eigenvalues up to `floor`, and lifts a larger λ to λ + floor² / 4λ."""
    values, axes = torch.linalg.eigh(shape)
    measured = values.float()
    resolved = values > floor * (1 + _EDGE_MARGIN * len(values) ** (-2 / 3))
    values = torch.where(resolved, (values + (values.square() - floor**2).clamp(min=0).sqrt()) / 2, 0.0)
    leftover = (1 - values.sum()).clamp(min=_LEAST_SPREAD) / (~resolved).sum().clamp(min=1)
    values = torch.where(resolved, values, leftover)
    return Sketch(mean.float(), axes.float().contiguous(), (values / values.sum()).float(), measured)


class AnchoredMechanism(ClippingMechanism):
    """A `ClippingMechanism` that also releases a sketch of each tower before each phase.

    Args:
        negatives: Where the negatives come from, for the statement.
        has_sketch: Whether a resumed run still has its last sketch.

    Guarantee:
        As for `ClippingMechanism`, with the plan's `sketch_events` charged before each sketch is released. A renewal
        that is lost in a crash is not repeated. A run that has no sketch left takes the next planned one early, or
        else pays for one more and gives up steps, so that the total stays within the plan's ε.
    """

    plan: UnitPlan

    def __init__(
        self,
        plan: UnitPlan,
        ledger_path: Path,
        insecure_seed: int | None = None,
        *,
        resume: bool = False,
        population: int | None = None,
        negatives: str = "sketch",
        has_sketch: bool = False,
    ) -> None:
        super().__init__(plan, ledger_path, insecure_seed, resume=resume, population=population)
        self._negatives, self._has_sketch = negatives, has_sketch
        self._steps_given_up = 0
        if plan.sketch_events and not self._sketches_charged and (has_sketch or self.steps_charged):
            raise PlanError(f"{ledger_path} lacks the charge for this run's sketch. Restore the latest ledger.")
        if (sketches := self._sketches_charged + self.needs_sketch) > len(plan.phase_starts):
            self._give_up_steps(sketches)

    def _give_up_steps(self, sketches: int) -> None:
        """Keeps the total within the plan's ε although there are more sketches than planned."""
        plan = self.plan
        others = [*plan.sketch_events * sketches, *plan.final_events]
        target = plan.spent_after(plan.steps).epsilon
        affordable = bisect_right(
            range(1, plan.steps + 1), False, key=lambda steps: not plan.affords([*others, plan.event(steps)], target)
        )
        if self.needs_sketch and affordable <= self.steps_charged:
            raise PlanError(
                "This run's sketch is missing, and what is left of its ε cannot pay for another. Restore "
                "private/sketch.safetensors, or take the last checkpoint with `dpclip export`."
            )
        self._steps_given_up = plan.steps - max(affordable, self.steps_charged)

    @property
    def steps_charged(self) -> int:
        return super().steps_charged + self._steps_given_up

    @property
    def _sketches_charged(self) -> int:
        own = self.plan.sketch_events
        return math.ceil(sum(event in own for event in self.ledger.events) / len(own)) if own else 0

    @property
    def needs_sketch(self) -> bool:
        """Whether a sketch is due before the next step. This follows from the plan and the ledger, never the data."""
        plan, steps = self.plan, self.steps_charged
        is_due = not self._has_sketch or self._sketches_charged < bisect_right(plan.phase_starts, steps)
        return bool(plan.sketch_events) and steps < plan.steps and is_due

    def units_to_sketch(self) -> Units:
        """Return all units, or a Poisson sample of about 65,536. The charge claims no credit for this sampling."""
        return poisson_sample(self._population, MOST_SKETCHED_UNITS / self.plan.units, self._coins)

    def release_sketches(self, embeddings: Mapping[str, torch.Tensor], owners: torch.Tensor) -> dict[str, Sketch]:
        """Charge and return each tower's sketch, from its `embeddings` of `units_to_sketch` and each row's unit."""
        events = self.plan.sketch_events
        if not self.needs_sketch or 2 * len(embeddings) != len(events):
            raise RuntimeError("The plan pays for one sketch of each of its towers a phase, and no other.")
        self.ledger.charge(*events)
        self._has_sketch = True
        units = min(self.plan.units, MOST_SKETCHED_UNITS)
        stds = [event.noise_multiplier for event in events]
        return {
            side: release(rows, owners, units, (stds[2 * place], stds[2 * place + 1]), self._noise)
            for place, (side, rows) in enumerate(embeddings.items())
        }

    def _uncharged(self) -> list[Event]:
        sketches = max(len(self.plan.phase_starts) - self._sketches_charged, self.needs_sketch)
        return [*self.plan.sketch_events * sketches, *super()._uncharged()]

    def statement(self) -> dict[str, Any]:
        return super().statement() | {"negatives": self._negatives}
