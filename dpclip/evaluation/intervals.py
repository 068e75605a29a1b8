"""Scores with their sampling error. Units are drawn independently, and one unit's images are not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Floats = NDArray[np.float64]
Places = NDArray[np.int64]
Mask = NDArray[np.bool_]
_NO_VARIANCE = 1e-18


@dataclass(frozen=True)
class Estimate:
    """A score between 0 and 1.

    `influence` is how far each unit moves it. Resampling the units varies it by the sum of those squares.
    """

    value: float
    influence: Floats
    queries: int
    units: int

    @property
    def interval(self) -> list[float]:
        """Wilson's at 95%, for as many independent trials as would have this variance (Korn and Graubard)."""
        if self.units < 2:
            return [0.0, 1.0]
        score, variance = self.value, _variance(self.influence, self.units)
        trials = score * (1 - score) / variance if variance > _NO_VARIANCE and 0 < score < 1 else self.units
        pull = _quantile(self.units) ** 2 / trials
        centre, reach = score + pull / 2, math.sqrt(pull * score * (1 - score) + pull**2 / 4)
        return [
            max(0.0, min(score, (centre - reach) / (1 + pull))),
            min(1.0, max(score, (centre + reach) / (1 + pull))),
        ]

    def minus(self, other: "Estimate") -> dict[str, float]:
        """Paired by unit, with its 95% interval."""
        value, units = self.value - other.value, min(self.units, other.units)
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
    return float(stats.t.ppf(0.975, units - 1))


def mean_of(estimates: Iterable[Estimate | None]) -> Estimate | None:
    """Of those that exist."""
    total, count = None, 0
    for one in filter(None, estimates):
        sizes = max(one.queries, total.queries if total else 0), max(one.units, total.units if total else 0)
        total = Estimate(total.value + one.value, total.influence + one.influence, *sizes) if total else one
        count += 1
    return total and replace(total, value=total.value / count, influence=total.influence / count)


@dataclass(frozen=True)
class Cohort:
    """The images whose queries count, and the unit of every image."""

    units: Places
    chosen: Mask

    @classmethod
    def of_all(cls, units: Places) -> "Cohort":
        return cls(units, np.ones(len(units), dtype=bool))

    def within(self, images: Places) -> "Cohort":
        chosen = np.zeros_like(self.chosen)
        chosen[images] = self.chosen[images]
        return Cohort(self.units, chosen)

    def count_units(self, images: Places) -> int:
        return len(np.unique(self.units[images]))

    def estimate(self, value: float, images: Places, influence: Floats) -> Estimate:
        """From each query's image and influence."""
        by_unit = np.bincount(self.units[images], influence, minlength=len(self.units)).astype(np.float64)
        return Estimate(value, by_unit, len(images), self.count_units(images))

    def share(self, images: Places, hits: Mask) -> Estimate | None:
        images, hits = images[kept := self.chosen[images]], hits[kept]
        if not len(hits):
            return None
        value = int(hits.sum()) / len(hits)
        return self.estimate(value, images, (hits - value) / len(hits))
