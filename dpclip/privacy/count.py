"""N, the published number of units. The exact one would tell whoever knows the other units that one more is there."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpclip.privacy.events import PlanError
from dpclip.privacy.randomness import RandomStream

_SHARE_OF_EPSILON, _EPSILON_WITHOUT_A_TARGET = 0.02, 0.1


@dataclass(frozen=True)
class Count:
    """`kind` is "laplace", "declared" or "exact". An exact count is for runs with no noise, and those of format 1.

    Guarantee:
        Adding or removing a unit moves the number by 1, so a "laplace" count, once `drawn`, is `epsilon`-DP with δ = 0.
        Every later event is planned from N, so `epsilon` is added to theirs, never composed with them more tightly.
    """

    units: int
    kind: str = "exact"
    epsilon: float = 0.0

    @classmethod
    def planned(
        cls, units: int, declared: int | None, epsilon: float | None, noise_multiplier: float | None
    ) -> "Count":
        """What these settings ask for. Until it is `drawn`, it may hold the exact number, and is private."""
        if declared is not None:
            return cls(declared, "declared")
        if noise_multiplier == 0:
            return cls(units)
        cost = _EPSILON_WITHOUT_A_TARGET if epsilon is None else float(f"{_SHARE_OF_EPSILON * epsilon:.12g}")
        return cls(units, "laplace", cost)

    def drawn(self, insecure_seed: int | None) -> "Count":
        """With noise k of probability ∝ exp(−ε|k|), which is the difference of two geometric draws."""
        if self.kind != "laplace":
            return self
        up, down = np.floor(-np.log(RandomStream("count", insecure_seed).uniform(2)) / self.epsilon)
        return replace(self, units=max(1, self.units + int(up) - int(down)))

    @property
    def noise_std(self) -> float:
        return math.sqrt(2) / self.epsilon if self.epsilon else 0.0

    def epsilon_left(self, epsilon: float | None) -> float | None:
        """What the events may spend, so that the stated sum, which is rounded up, stays within `epsilon`."""
        if epsilon is None or not self.epsilon:
            return epsilon
        if (left := round(math.floor(round(1000 * epsilon, 6)) / 1000 - self.epsilon, 9)) < 0.001:
            raise PlanError(f"An ε of {epsilon:g} leaves less than can be stated, 0.001. Raise --epsilon.")
        return left

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind} | ({"epsilon": self.epsilon} if self.kind == "laplace" else {})

    @classmethod
    def from_json(cls, stored: Any, units: Any) -> "Count":
        """Raises PlanError for anything but exactly what `to_json` writes."""
        if type(units) is int and units > 0:
            if stored in ({"kind": "declared"}, {"kind": "exact"}):
                return cls(units, stored["kind"])
            cost = stored.get("epsilon") if isinstance(stored, dict) else None
            if type(cost) is float and 0 < cost < math.inf and stored == {"kind": "laplace", "epsilon": cost}:
                return cls(units, "laplace", cost)
        raise PlanError(f"{stored!r:.80} of {units!r:.40} units is no count that this dpclip knows.")
