"""How well any membership test can tell that a unit was in the data.

A test that flags a share α of absent units flags at most δ(t) + eᵗ·α of present ones, for every t, where δ(t) is
the events' privacy profile. The least of these lines is far below what the one stated (ε, δ) allows.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dpclip.privacy.accounting import privacy_loss, split_pure
from dpclip.privacy.composition import Exposure, Guarantee
from dpclip.privacy.events import Event

Rates = NDArray[np.float64]
_EPSILON_ERROR, _DELTA_ERROR = 0.01, 1e-8  # of PRV's grid; the bound adds them back
_LINES = 2_000


def best_true_positive_rates(guarantee: Guarantee, false_positive_rates: Sequence[float]) -> list[float]:
    """Return an upper bound on any test's true-positive rate at each false-positive rate, for the most exposed unit."""
    rates = np.asarray(false_positive_rates, dtype=np.float64)
    return np.max([_bound(exposure, rates) for exposure in guarantee.exposures], axis=0).tolist()


def _bound(exposure: Exposure, rates: Rates) -> Rates:
    """The least of the bounds from the stated (ε, δ), from an account's Rényi costs, and from the privacy profile."""
    odds = _exp(exposure.spent.epsilon)
    bound = np.minimum(exposure.delta + odds * rates, 1 - (1 - exposure.delta - rates) / odds)
    for order, cost in exposure.renyi:
        odds = _exp(cost + exposure.count_epsilon)
        if order == 2:  # exact: a test that finds a share p has p² / α + (1 − p)² / (1 − α) ≤ odds
            bound = np.minimum(bound, rates + np.sqrt(rates * (1 - rates) * (odds - 1)))
        else:  # by Hölder's inequality
            bound = np.minimum(bound, (odds * rates) ** (1 - 1 / order))
    gaussians, pure = split_pure(exposure.events)
    trusts_prv = exposure.spent.accountant.startswith("prv")
    if trusts_prv and (lines := _lines(gaussians, exposure.spent.epsilon)):
        intercepts, slopes = lines
        slopes = slopes * _exp(pure + exposure.count_epsilon)  # an ε-DP release multiplies any odds by e^ε at most
        bound = np.minimum(bound, (intercepts + slopes * rates[:, None]).min(axis=1))
    return bound.clip(rates, 1.0)


def _exp(exponent: float) -> float:
    return math.exp(min(exponent, 700.0))  # more would overflow


@lru_cache(maxsize=64)
def _lines(events: tuple[Event, ...], epsilon: float) -> tuple[Rates, Rates] | None:
    """δ(t) and eᵗ on a grid of t, each raised by the grid's error. None if PRV fails."""
    error = max(_EPSILON_ERROR, epsilon / 500)
    try:
        losses = privacy_loss(events, error, _DELTA_ERROR)
    except (RuntimeError, ValueError):
        return None
    kept = losses.domain.ts > -10  # below this, the rounding error in a tiny mass is multiplied by a huge e⁻ᵗ
    loss, mass = losses.domain.ts[kept], losses.pmf[kept]
    mass_above = np.cumsum(mass[::-1])[::-1]
    absent_mass_above = np.cumsum((mass * np.exp(-loss))[::-1])[::-1]
    grid = slice(None, None, max(1, len(loss) // _LINES))
    profile = mass_above[grid] - np.exp(loss[grid]) * absent_mass_above[grid]
    intercepts = profile.clip(min=0) + _DELTA_ERROR
    return (intercepts, np.exp(loss[grid] + error)) if np.isfinite(intercepts).all() else None
