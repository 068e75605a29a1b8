"""The one-run audit of Steinke, Nasr and Jagielski (arXiv 2305.08846): from right guesses to a lower bound on ε."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from dpclip.privacy.randomness import RandomStream

SIGNIFICANCE = 0.05
_SCALE = 10**4  # a bound has four decimals
_MOST_EPSILON = 30  # beyond what any number of guesses that fits in memory can show


@dataclass(frozen=True)
class Outcome:
    """Of `guesses` about `canaries` fair coins, `right` were right."""

    canaries: int
    guesses: int
    right: int

    def p_value(self, epsilon: float, delta: float) -> float:
        """Return a bound on the chance that an (ε, δ)-private run lets any guesser do this well."""
        hits = stats.binom(self.guesses, special.expit(epsilon))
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
