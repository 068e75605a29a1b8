"""Who takes part in a step, and in which group."""

import numpy as np
from numpy.typing import NDArray

from .randomness import RandomStream

Units = NDArray[np.int64]


def poisson_sample(units: int, rate: float, random: RandomStream) -> Units:
    """Each unit joins by its own coin, so the batch may have any size, zero included."""
    return np.flatnonzero(random.uniform(units) <= rate)


def independent_groups(sample: Units, groups: int, random: RandomStream) -> list[Units]:
    """Each unit draws its own group. Returns the groups that are not empty.

    Sizes vary, and must: capping or balancing them would let one unit move others between groups.
    """
    drawn = random.integers(len(sample), groups)
    order = np.argsort(drawn, kind="stable")
    starts = np.flatnonzero(np.diff(drawn[order])) + 1
    return np.split(sample[order], starts) if len(sample) else []
