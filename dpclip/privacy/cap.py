"""A hard cap on all releases from one data set: a Rényi filter (Feldman and Zrnic, arXiv 2008.11193)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .accounting import Room, compose, least_noise
from .events import Gaussian, PlanError

_ORDERS = range(2, 257)
_ROUNDING = 1e-9  # shares that add up to 1 may pass it by this much, so each is worth that much less


@dataclass(frozen=True)
class Cap:
    """An (ε, δ) for everything together.

    Guarantee:
        The order α follows from ε and δ alone. If the Rényi costs at α of all releases add up to at most `room`, they
        are together (ε, δ)-DP, even where each job's settings were chosen from the earlier results. No smaller ε
        follows from having used only a part. With `caps_order_2`, the costs at order 2 are held to 2 `room` / α in the
        same way, which bounds a membership test at low false-positive rates. Accounts of format 1 lack that.
    """

    epsilon: float
    delta: float
    caps_order_2: bool = True

    def __post_init__(self) -> None:
        if not (0 < self.epsilon < math.inf and 0 < self.delta < 1):
            raise PlanError("A cap needs an ε above 0, and a δ between 0 and 1.")
        if self.room.size <= 0:
            raise PlanError(f"A cap of ε = {self.epsilon:g} at δ = {self.delta:g} leaves no room. Raise --epsilon.")

    @cached_property
    def room(self) -> Room:
        """At the order where Gaussian releases get the least noise."""
        rooms = (
            Room(order, self.epsilon - math.log1p(-1 / order) + math.log(self.delta * order) / (order - 1))
            for order in _ORDERS
        )
        return replace(max(rooms, key=lambda room: room.size / room.order), caps_order_2=self.caps_order_2)

    def to_json(self) -> dict[str, float]:
        return {"epsilon": self.epsilon, "delta": self.delta}

    def part(self, share: float) -> Room:
        return self.room.part(share * (1 - 2 * _ROUNDING))

    def share_of(self, cost: float) -> float:
        """A share whose `part` holds this cost."""
        return cost / self.room.size * (1 + 4 * _ROUNDING)

    def share_like(self, epsilon: float) -> float:
        """What one Gaussian release of this ε takes. It is public, which the cost of a plan is only once N is."""
        noise = least_noise(epsilon, self.delta, lambda tried: [Gaussian(tried)])
        return self.share_of(self.room.cost([Gaussian(noise)]))

    def epsilon_like(self, share: float) -> float:
        """An ε, to two decimals, whose `share_like` is a little under `share`."""
        if share < _ROUNDING:
            return 0.0
        noise = 1.005 * math.sqrt(self.room.order / (2 * self.part(share).size))
        return math.floor(100 * compose([Gaussian(noise)], self.delta).epsilon) / 100

    def share_used(self, jobs: Iterable[Sequence[float]]) -> float:
        """The larger of the orders' sums. Each job has its `Room.costs`."""
        return max(map(math.fsum, zip(*jobs, strict=True)), default=0.0) / self.room.size

    @staticmethod
    def holds(shares: float) -> bool:
        return shares <= 1 + _ROUNDING
