"""Scores with their 95% intervals. Units are drawn independently, and one unit's images are not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Places = NDArray[np.int64]
Mask = NDArray[np.bool_]
_NO_VARIANCE = 1e-18


@dataclass(frozen=True)
class Estimate:
    """A score between 0 and 1, and how many queries and units it is of."""

    value: float
    influence: Floats  # how far each unit moves it. Resampling the units varies it by the sum of their squares.
    queries: int
    units: int

    @property
    def interval(self) -> list[float]:
        """Wilson's interval, for as many independent trials as would have this variance (Korn and Graubard)."""
        if self.units < 2:
            return [0.0, 1.0]
        score = self.value
        variance = _variance(self.influence, self.units)
        trials = score * (1 - score) / variance if variance > _NO_VARIANCE and 0 < score < 1 else self.units
        pull = _quantile(self.units) ** 2 / trials
        reach = math.sqrt(pull * score * (1 - score) + pull**2 / 4)
        low, high = ((score + pull / 2 + sign * reach) / (1 + pull) for sign in (-1, 1))
        return [max(0.0, min(score, low)), min(1.0, max(score, high))]

    def minus(self, other: "Estimate") -> dict[str, float]:
        """Return the difference, paired by unit, with Student's interval."""
        value = self.value - other.value
        units = min(self.units, other.units)
        if units < 2:
            return {"value": value, "low": -1.0, "high": 1.0}
        # About one more disagreement, or a few units that all agree would look certain.
        variance = _variance(self.influence - other.influence, units) + 1 / (units * self.queries)
        reach = _quantile(units) * math.sqrt(variance)
        return {"value": value, "low": max(-1.0, value - reach), "high": min(1.0, value + reach)}


def _variance(influence: Floats, units: int) -> float:
    return float(influence @ influence) * units / (units - 1)


@cache
def _quantile(units: int) -> float:
    return float(scipy.special.stdtrit(units - 1, 0.975))  # of Student's t


def mean_of(estimates: Iterable[Estimate | None]) -> Estimate | None:
    """Return the mean of those that exist. It holds one at a time, as there may be thousands of classes."""
    value, influence = 0.0, np.zeros(1)
    count = queries = units = 0
    for one in filter(None, estimates):
        count += 1
        value += one.value
        influence = influence + one.influence
        queries = max(queries, one.queries)
        units = max(units, one.units)
    return Estimate(value / count, influence / count, queries, units) if count else None


@dataclass(frozen=True)
class Cohort:
    """The unit of every image, and the images whose queries count."""

    units: Places
    chosen: Mask

    @classmethod
    def of_all(cls, units: Places) -> "Cohort":
        """Return the cohort in which every image counts."""
        return cls(units, np.ones(len(units), dtype=bool))

    def within(self, images: Places) -> "Cohort":
        """Return the cohort in which only these images count."""
        chosen = np.zeros_like(self.chosen)
        chosen[images] = self.chosen[images]
        return Cohort(self.units, chosen)

    def count_units(self, images: Places) -> int:
        """Return how many units these images belong to."""
        return len(np.unique(self.units[images]))

    def estimate(self, value: float, images: Places, influence: Floats, units: int | None = None) -> Estimate:
        """Return a score's estimate from each query's image and influence. It rests on `units`, or on all of theirs."""
        by_unit = np.bincount(self.units[images], influence, minlength=len(self.units)).astype(np.float64)
        return Estimate(value, by_unit, len(images), units or self.count_units(images))

    def share(self, images: Places, hits: Mask | Floats) -> Estimate | None:
        """Return the share of hits, or the mean score, among the queries that count, or None if none does."""
        kept = self.chosen[images]
        if not kept.any():
            return None
        hits = hits[kept]
        value = float(hits.sum()) / len(hits)
        return self.estimate(value, images[kept], (hits - value) / len(hits))
