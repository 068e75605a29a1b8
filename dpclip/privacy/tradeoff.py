"""Membership tests: how well any can do under a guarantee, and the lower bound on ε that one's success proves.

A test that flags a share α of absent units flags at most δ(t) + eᵗ·α of present ones, for every t, where δ(t) is
the events' privacy profile. The least of these lines is far below what the one stated (ε, δ) allows.
The lower bound is the one-run audit of Steinke, Nasr and Jagielski (arXiv 2305.08846).
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import scipy
from numpy.typing import NDArray

from dpclip.privacy.accounting import privacy_loss, split_pure
from dpclip.privacy.composition import Exposure, Guarantee
from dpclip.privacy.events import Event

Rates = NDArray[np.float64]
_EPSILON_ERROR, _DELTA_ERROR = 0.01, 1e-8  # of PRV's grid; the bound adds them back
_LINES = 2_000
SIGNIFICANCE = 0.05
_SCALE = 10**4  # a bound has four decimals
_MOST_EPSILON = 30  # beyond what any number of guesses that fits in memory can show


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


@dataclass(frozen=True)
class Outcome:
    """Of `guesses` about `canaries` fair coins, `right` were right."""

    canaries: int
    guesses: int
    right: int

    def p_value(self, epsilon: float, delta: float) -> float:
        """Return a bound on the chance that an (ε, δ)-private run lets any guesser do this well."""
        hits = scipy.stats.binom(self.guesses, scipy.special.expit(epsilon))
        just_below = hits.pmf(np.arange(self.right - 1, -1, -1)).cumsum()  # P[v − i ≤ X < v], for i = 1 to v
        slope = (just_below / np.arange(1, self.right + 1)).max(initial=0.0)
        return float(hits.sf(self.right - 1) + 2 * self.canaries * delta * slope)

    def lower_bound(self, delta: float) -> float:
        """Return the largest ε that the outcome refutes at `SIGNIFICANCE`, rounded down, or 0 if there is none."""
        tried = range(1, _MOST_EPSILON * _SCALE)
        return bisect_left(tried, True, key=lambda scaled: self.p_value(scaled / _SCALE, delta) > SIGNIFICANCE) / _SCALE

    def ceiling(self, delta: float) -> float:
        """Return the bound if every guess were right. A claim above it cannot be refuted, however false."""
        return Outcome(self.canaries, self.guesses, self.guesses).lower_bound(delta)


class Game:
    """Includes each canary by a fair coin. The number of guesses is fixed before any coin is tossed."""

    def __init__(self, canaries: int, guesses: int, insecure_seed: int | None = None) -> None:
        from dpclip.privacy.randomness import RandomStream  # it imports torch, which reading a record does not need

        if not 1 <= guesses <= canaries:
            raise ValueError(f"A game with {canaries} canaries takes 1 to {canaries} guesses, not {guesses}.")
        self._guesses = guesses
        self.included = RandomStream("canary coins", insecure_seed).integers(canaries, 2) == 1

    def play(self, scores: NDArray[np.float64]) -> Outcome:
        """Guess that the canaries with the highest scores were included, and return how many guesses were right.

        Ties go by place, which no coin sets. No guess says "left out": a canary that was never sampled looks the same.
        """
        ranking = np.argsort(-np.where(np.isnan(scores), -math.inf, scores), kind="stable")
        return Outcome(len(self.included), self._guesses, int(self.included[ranking[: self._guesses]].sum()))
