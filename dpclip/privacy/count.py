"""N, the published number of units. The exact one would tell whoever knows the other units that one more is there."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpclip.privacy.events import PlanError


@dataclass(frozen=True)
class Count:
    """A number of units, where it came from, and what it costs.

    Guarantee:
        Adding or removing a unit moves the number by 1, so a "laplace" count, once `drawn`, is `epsilon`-DP with δ = 0.
        Every later event is planned from N, so `epsilon` is added to theirs, never composed with them more tightly.
    """

    units: int
    kind: str = "exact"  # "laplace", "declared" (free), or "exact" (for runs with no noise, and those of format 1)
    epsilon: float = 0.0

    @classmethod
    def planned(
        cls, units: int, declared: int | None, epsilon: float | None, noise_multiplier: float | None
    ) -> "Count":
        """Return the count that a job's settings ask for. Until it is `drawn`, it may be exact, and is private.

        Args:
            units: The true number of units.
            declared: The figure that the owner declares public, if any.
            epsilon: The job's whole ε, of which a noisy count takes 2%. Without one it takes 0.1.
            noise_multiplier: The job's, if it was given. At 0 the count stays exact.
        """
        if declared is not None:
            return cls(declared, "declared")
        if noise_multiplier == 0:
            return cls(units)
        return cls(units, "laplace", 0.1 if epsilon is None else float(f"{0.02 * epsilon:.12g}"))

    def drawn(self, insecure_seed: int | None) -> "Count":
        """Return the count with discrete Laplace noise, P(k) ∝ exp(−ε|k|), and at least 1. Store it before any use."""
        from dpclip.privacy.randomness import RandomStream  # it imports torch, which reading a count does not need

        if self.kind != "laplace":
            return self
        up, down = np.floor(-np.log(RandomStream("count", insecure_seed).uniform(2)) / self.epsilon)  # geometric
        return replace(self, units=max(1, self.units + int(up) - int(down)))

    @property
    def noise_std(self) -> float:
        return math.sqrt(2) / self.epsilon if self.epsilon else 0.0

    def epsilon_left(self, epsilon: float | None) -> float | None:
        """Return what the events may spend so that the stated sum, which is rounded up, stays within `epsilon`."""
        if epsilon is None or not self.epsilon:
            return epsilon
        if (left := round(round_down(epsilon) - self.epsilon, 9)) < 0.001:
            raise PlanError(f"An ε of {epsilon:g} leaves less than can be stated, 0.001. Raise --epsilon.")
        return left

    def to_json(self) -> dict[str, Any]:
        """Return the kind and the cost. Records store N beside this, as `units`."""
        return {"kind": self.kind} | ({"epsilon": self.epsilon} if self.kind == "laplace" else {})

    @classmethod
    def from_json(cls, stored: Any, units: Any) -> "Count":
        """Return the count that `to_json` wrote. Refuse anything else."""
        if type(units) is int and units > 0:
            if stored in ({"kind": "declared"}, {"kind": "exact"}):
                return cls(units, stored["kind"])
            cost = stored.get("epsilon") if isinstance(stored, dict) else None
            if type(cost) is float and 0 < cost < math.inf and stored == {"kind": "laplace", "epsilon": cost}:
                return cls(units, "laplace", cost)
        raise PlanError(f"{stored!r:.80} of {units!r:.40} units is no count that this dpclip knows.")


def round_down(epsilon: float) -> float:
    """Return the most that may be spent of a target ε, given that a stated ε is rounded up to three decimals."""
    return math.floor(round(1000 * epsilon, 6)) / 1000
