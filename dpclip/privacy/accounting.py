"""From events to ε, and from a target ε to noise, with Opacus's accountants."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from dpclip.privacy.events import Event, Exponential, Gaussian, PlanError, PoissonGaussian, SelectiveGaussian
from dpclip.privacy.opacus_parts import PRVAccountant, RDPAccountant, compute_rdp, get_privacy_spent
from dpclip.privacy.selective import as_gaussian_and_range

EventsAt = Callable[[float], Sequence[Event]]  # at a noise multiplier
_DECIMALS = 3
_NOISE_RATIO = 1.001  # calibrated noise is a whole power of this
_LEAST_POWER, _MOST_POWER = -4_855, 13_870  # 2⁻⁷ and 2²⁰
_GUIDED_TRIES = 8
# PRV's grid grows with ε and with the root of the steps. Past these it overflows or takes gigabytes.
_PRV_MAX_EPSILON = 300.0
_PRV_MAX_STEPS = 2_000_000
# PRV's rounding error grows with the steps. Once it nears δ, PRV gives too low an ε and raises nothing.
_PRV_MIN_DELTA_A_STEP = 1e-13
# Opacus's default orders stop at 63, which cannot certify an ε below about 0.1.
_RDP_ORDERS = (*RDPAccountant.DEFAULT_ALPHAS, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Spent:
    """An upper bound on ε, and the analysis that gave it."""

    epsilon: float
    accountant: str

    def plus(self, count_epsilon: float) -> "Spent":
        if not count_epsilon or self.epsilon == math.inf:
            return self
        return Spent(_rounded_up(round(self.epsilon + count_epsilon, 9)), self.accountant)


@dataclass(frozen=True)
class Room:
    """An amount of Rényi DP at one order, in which an account keeps its books.

    If it `caps_order_2`, it has 2 × `size` / `order` there as well. A plain Gaussian event fills both alike.
    """

    order: int
    size: float
    caps_order_2: bool = False

    @property
    def orders(self) -> list[int]:
        return sorted({2, self.order}) if self.caps_order_2 else [self.order]

    def size_at(self, order: float) -> float:
        """The most that the events in it can cost at any order up to its own: a cost never falls with the order."""
        return 2 * self.size / self.order if self.caps_order_2 and order <= 2 else self.size

    def costs(self, events: Sequence[Event], count_epsilon: float = 0.0) -> list[float]:
        """Of the events and of a count, at each of the `orders`. Each is scaled to be compared with `size`."""
        return [renyi_cost(events, order, count_epsilon) * (self.order / order) for order in self.orders]

    def cost(self, events: Sequence[Event], count_epsilon: float = 0.0) -> float:
        return max(self.costs(events, count_epsilon))

    def holds(self, events: Sequence[Event]) -> bool:
        return self.cost(events) <= self.size

    def part(self, share: float) -> "Room":
        return replace(self, size=self.size * share)

    def after(self, count_epsilon: float) -> "Room":
        return replace(self, size=self.size - self.cost((), count_epsilon))

    @property
    def exponential_epsilon(self) -> float:
        """Of the `Exponential` event that fills it."""
        return max(self.size_at(2), math.sqrt(8 * self.size / self.order))


def renyi_cost(events: Sequence[Event], order: int, count_epsilon: float = 0.0) -> float:
    of_count = min(count_epsilon, order * count_epsilon**2 / 2)
    return math.fsum([of_count, *(_renyi_costs(event, (order,))[0] for event in events)])


def default_delta(units: int) -> float:
    return min(1e-5, units**-1.1)


def checked_delta(units: int, delta: float | None) -> float:
    """`delta`, or the default for None."""
    if delta is not None and not 0 < delta < 1 / units:
        raise PlanError(
            f"--delta must be above 0 and below 1/N = {1 / units:.3g}, but is {delta:g}. A δ that large "
            f"allows publishing whole records. Leave --delta out to get {default_delta(units):.3g}."
        )
    return delta or default_delta(units)


def compose(events: Sequence[Event], delta: float) -> Spent:
    """The ε of all `events` together at `delta`, rounded up."""
    return _compose(tuple(event for event in events if event.steps), delta)


def compose_with_rooms(events: Sequence[Event], rooms: Sequence[Room], delta: float) -> Spent:
    """The same, beside whatever accounts may ever pay for."""
    highest = min(room.order for room in rooms)
    orders = (*(order for order in _RDP_ORDERS if order < highest), highest)
    paid = np.array([sum(room.size_at(order) for room in rooms) for order in orders])
    costs = sum((_renyi_costs(event, orders) for event in events), paid)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # hints about the orders
        epsilon = float(get_privacy_spent(orders=list(orders), rdp=costs, delta=delta)[0])
    return Spent(_rounded_up(epsilon), "filter") if math.isfinite(epsilon) else Spent(math.inf, "none")


@lru_cache(maxsize=256)
def _compose(events: tuple[Event, ...], delta: float) -> Spent:
    if not events:
        return Spent(0.0, "prv")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # log(0) at q = 1, and hints about RDP orders
        rdp = rdp_epsilon(events, delta)
        if rdp == math.inf:
            return Spent(math.inf, "none")
        gaussians, pure = without_pure(events)
        if gaussians:
            bounds = {"prv+pure" if pure else "prv": _prv_epsilon(gaussians, delta, rdp) + pure, "rdp": rdp}
        else:
            bounds = {"pure": pure, "rdp": rdp}
    # All are upper bounds. A NaN from PRV fails the comparison.
    name = min((name for name, epsilon in bounds.items() if epsilon <= rdp), key=bounds.__getitem__)
    return Spent(_rounded_up(bounds[name]), name)


def _rounded_up(epsilon: float) -> float:
    scale = 10**_DECIMALS
    return epsilon if 0 < round(epsilon, _DECIMALS) == epsilon else max(1, math.ceil(epsilon * scale)) / scale


def rdp_epsilon(events: Sequence[Event], delta: float) -> float:
    """Not rounded. Infinite if an event has no noise."""
    costs = np.sum([_renyi_costs(event) for event in events], axis=0)
    if not np.isfinite(costs).any():
        return math.inf
    return float(get_privacy_spent(orders=list(_RDP_ORDERS), rdp=costs, delta=delta)[0])


@lru_cache(maxsize=4096)
def _renyi_costs(event: Event, at: tuple[float, ...] = _RDP_ORDERS) -> NDArray[np.float64]:
    orders = np.array(at)
    if isinstance(event, Exponential):
        return np.minimum(event.epsilon, orders * event.epsilon * event.epsilon / 8)
    if isinstance(event, SelectiveGaussian):
        given_the_rest, revealing_range = as_gaussian_and_range(event)
        return _renyi_costs(given_the_rest, at) + event.steps * orders * revealing_range * revealing_range / 8
    if event.noise_multiplier == 0:
        return np.full(len(orders), math.inf)
    rate, noise = event.sampling_rate, event.noise_multiplier
    return compute_rdp(q=rate, noise_multiplier=noise, steps=event.steps, orders=list(at))


def without_pure(events: Sequence[Event]) -> tuple[tuple[Event, ...], float]:
    """The events that are not ε-DP with a δ of 0, and the sum of ε over those that are.

    That sum may be added to any (ε, δ) of the others, wherever its events came among them: the guarantee of events
    with fixed parameters does not depend on their order (Dong, Roth and Su, arXiv 1905.02383).
    """
    pure = math.fsum(event.epsilon for event in events if isinstance(event, Exponential))
    return tuple(event for event in events if not isinstance(event, Exponential)), pure


def _prv_epsilon(events: Sequence[Event], delta: float, rough_epsilon: float) -> float:
    plain = [event for event in events if isinstance(event, PoissonGaussian | Gaussian)]
    steps = sum(event.steps for event in events)
    too_large = rough_epsilon > _PRV_MAX_EPSILON or steps > _PRV_MAX_STEPS
    if len(plain) < len(events) or too_large or delta < _PRV_MIN_DELTA_A_STEP * steps:
        return math.inf
    accountant = PRVAccountant()
    accountant.history = [(event.noise_multiplier, event.sampling_rate, event.steps) for event in plain]
    try:
        return float(accountant.get_epsilon(delta, eps_error=max(0.005, rough_epsilon / 500)))
    except (RuntimeError, ValueError):  # its own checks on rounding error
        return math.inf


def least_noise(epsilon: float | None, delta: float, events_at: EventsAt, room: Room | None = None) -> float:
    """The least noise, to 0.1%, at which `events_at(noise)` are stated within `epsilon`, and fit in `room`."""
    if epsilon is None and room is None:
        raise PlanError("A plan needs an ε or a noise multiplier.")
    for_epsilon = 0.0 if epsilon is None else _least_for_epsilon(epsilon, delta, events_at)
    return max(for_epsilon, _least_for_room(room, events_at) if room else 0.0)


def _least_for_room(room: Room, events_at: EventsAt) -> float:
    powers = range(_LEAST_POWER, _MOST_POWER + 1)
    place = bisect_left(powers, True, key=lambda power: room.holds(events_at(_NOISE_RATIO**power)))
    if place == len(powers):
        raise PlanError("No amount of noise fits in so small a part of the account. Raise --share.")
    return _NOISE_RATIO ** powers[place]


def _least_for_epsilon(epsilon: float, delta: float, events_at: EventsAt) -> float:
    too_little, enough = _LEAST_POWER - 1, _MOST_POWER + 1
    power, tried = 700, list[tuple[int, float]]()
    while enough - too_little > 1:
        spent = compose(events_at(_NOISE_RATIO**power), delta).epsilon
        too_little, enough = (too_little, power) if spent <= epsilon else (power, enough)
        tried.append((power, math.log(spent / epsilon, _NOISE_RATIO)))
        guess = _next_power(tried) if len(tried) < _GUIDED_TRIES else None
        power = min(max((too_little + enough) // 2 if guess is None else guess, too_little + 1), enough - 1)
    if enough > _MOST_POWER:
        raise PlanError(f"No amount of noise is certified at ε = {epsilon:g}. Raise --epsilon.")
    return _NOISE_RATIO**enough


def _next_power(tried: Sequence[tuple[int, float]]) -> int | None:
    """By the secant: log ε is nearly linear in log noise, and each try takes up to a second."""
    power, excess = tried[-1]
    slope = (excess - tried[-2][1]) / (power - tried[-2][0]) if len(tried) > 1 else -2.0
    return math.ceil(power - excess / slope) if math.isfinite(excess) and -math.inf < slope < 0 else None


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

    def share_for_epsilon(self, epsilon: float) -> float:
        """What one Gaussian release of this ε takes. It is public, which the cost of a plan is only once N is."""
        noise = least_noise(epsilon, self.delta, lambda tried: [Gaussian(tried)])
        return self.share_of(self.room.cost([Gaussian(noise)]))

    def epsilon_for_share(self, share: float) -> float:
        """An ε, to two decimals, whose `share_for_epsilon` is a little under `share`."""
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
