"""The accountant: from events to ε, from a target ε to a noise multiplier, and the Rényi costs that an account caps.

Two analyses give upper bounds on ε, both Opacus's: Rényi DP (RDP), which covers every event, and the tighter privacy
random variables (PRV; Gopi, Lee and Wutschitz, arXiv 2106.02848), which cover plain Gaussian events.
"""

import logging
import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from dpclip.privacy.count import round_down
from dpclip.privacy.events import Event, Exponential, Gaussian, PlanError, PoissonGaussian, SelectiveGaussian
from dpclip.privacy.selective import as_gaussian_and_range

if TYPE_CHECKING:
    from opacus.accountants.analysis.prv import DiscretePRV

EventsAt = Callable[[float], Sequence[Event]]  # a plan's events, given its noise multiplier
_HIGH_ORDERS = (128, 256, 512, 1024)  # Opacus stops at 63, which cannot certify an ε below about 0.1
# PRV's grid grows with ε and with the root of the steps. Past these it overflows or takes gigabytes.
_PRV_MAX_EPSILON = 300.0
_PRV_MAX_STEPS = 2_000_000
# PRV's rounding error grows with the steps. Once it nears δ, PRV gives too low an ε and raises nothing.
_PRV_MIN_DELTA_PER_STEP = 1e-13
_NOISE_RATIO = 1.001  # a calibrated noise multiplier is a whole power of this
_NOISE_POWERS = range(-4_855, 13_871)  # from 2⁻⁷ to 2²⁰
_FIRST_POWER = 700  # a noise multiplier of 2
_SECANT_TRIES = 8
_COARSER, _LEAST_STEPS_TO_GUESS = 8, 100  # the grid of a guess, and from where that saves more than it costs
_SHARE_SLACK = 1e-9  # rounding may take shares that add up to 1 past it by this much, so each buys that much less


@cache
def _opacus() -> ModuleType:
    """Opacus's accountants. They import torch, which takes seconds, so they wait until a figure is needed."""
    # The import calls `logging.basicConfig`, which would set up the user's logging unless there is a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from opacus import accountants
    finally:
        logging.root.removeHandler(placeholder)
    return accountants


def _rdp_orders() -> list[float]:
    return [*_opacus().RDPAccountant.DEFAULT_ALPHAS, *_HIGH_ORDERS]


@dataclass(frozen=True)
class Spent:
    """An upper bound on ε, and the name of the analysis that gave it."""

    epsilon: float
    accountant: str

    def plus(self, count_epsilon: float) -> "Spent":
        """Return this bound with the ε of a noisy count added."""
        if not count_epsilon or self.epsilon == math.inf:
            return self
        return Spent(_round_up(round(self.epsilon + count_epsilon, 9)), self.accountant)


def compose(events: Sequence[Event], delta: float) -> Spent:
    """Return the ε of all `events` together.

    Args:
        events: Releases whose parameters were all fixed beforehand.
        delta: The δ at which ε is stated.

    Returns:
        The smaller of the PRV and RDP bounds, rounded up to three decimals, or infinity if an event has no noise. PRV
        is left out for selective release, and past the `_PRV` limits on ε, the steps and δ.
    """
    spent = _compose(_charged(events), delta)
    return replace(spent, epsilon=_round_up(spent.epsilon)) if _charged(events) and spent.epsilon < math.inf else spent


def _charged(events: Sequence[Event]) -> tuple[Event, ...]:
    return tuple(event for event in events if event.steps)


@lru_cache(maxsize=4096)
def _compose(events: tuple[Event, ...], delta: float, *, as_guess: bool = False) -> Spent:
    """Unrounded. A guess is no bound: it only tells a search where to look."""
    if not events:
        return Spent(0.0, "prv")
    rdp = rdp_epsilon(events, delta)
    if rdp == math.inf:
        return Spent(math.inf, "none")
    others, pure = split_pure(events)
    if others:
        name = "prv+pure" if pure else "prv"
        epsilon = _prv_epsilon(others, delta, rdp, as_guess) + pure
    else:
        name, epsilon = "pure", pure
    if epsilon <= rdp:  # false for a NaN from PRV
        return Spent(epsilon, name)
    return Spent(rdp, "rdp")


def _round_up(epsilon: float) -> float:
    return epsilon if 0 < round(epsilon, 3) == epsilon else max(1, math.ceil(epsilon * 1000)) / 1000


def split_pure(events: Sequence[Event]) -> tuple[tuple[Event, ...], float]:
    """Return the events that need a δ, and the sum of ε over those that do not.

    That sum may be added to any (ε, δ) of the others, wherever its events came among them: the guarantee of events
    with fixed parameters does not depend on their order (Dong, Roth and Su, arXiv 1905.02383).
    """
    pure = math.fsum(event.epsilon for event in events if isinstance(event, Exponential))
    return tuple(event for event in events if not isinstance(event, Exponential)), pure


def suits_prv(events: Sequence[Event], delta: float, rough_epsilon: float) -> bool:
    """Return whether PRV's grid fits in memory, and its rounding errors stay far below `delta`."""
    steps = sum(event.steps for event in events)
    return rough_epsilon <= _PRV_MAX_EPSILON and steps <= _PRV_MAX_STEPS and delta >= _PRV_MIN_DELTA_PER_STEP * steps


@np.errstate(all="ignore")
def _prv_epsilon(events: Sequence[Event], delta: float, rough_epsilon: float, as_guess: bool) -> float:
    """PRV's upper bound, or infinity where PRV does not apply or cannot be trusted."""
    if not suits_prv(events, delta, rough_epsilon):
        return math.inf
    epsilon_error = max(0.005, rough_epsilon / 500)
    delta_error = delta / 1000
    try:
        loss = privacy_loss(events, epsilon_error * (_COARSER if as_guess else 1), delta_error)
        _, _, upper = loss.compute_epsilon(delta, delta_error, epsilon_error)
    except (RuntimeError, ValueError):
        return math.inf
    return float(upper)


def privacy_loss(events: Sequence[Event], epsilon_error: float, delta_error: float) -> "DiscretePRV":
    """Return the distribution of the events' total privacy loss, on a grid that keeps it within the two errors.

    The grid is that of Opacus's `PRVAccountant`, which takes ten times as long because it sizes it at every RDP order.

    Raises:
        ValueError: If an event is not plain Gaussian. Opacus raises this or RuntimeError if rounding errors grow.
    """
    plain = [event for event in events if isinstance(event, PoissonGaussian | Gaussian)]
    if len(plain) < len(events):
        raise ValueError("PRV covers plain Gaussian events only.")
    prv, orders = _opacus().analysis.prv, _opacus().RDPAccountant.DEFAULT_ALPHAS
    steps = [event.steps for event in plain]
    singles = [PoissonGaussian(event.sampling_rate, event.noise_multiplier, 1) for event in plain]
    reach = 3 + max(  # Remark 5.6 of the paper
        epsilon_error,
        rdp_epsilon(plain, delta_error / 4, orders),
        *(rdp_epsilon([single], delta_error / (8 * sum(steps)), orders) for single in set(singles)),
    )
    mesh = epsilon_error / np.sqrt(sum(steps) * np.log(12 / delta_error) / 2)
    grid = prv.Domain.create_aligned(-reach, reach, mesh)
    losses = {}
    with warnings.catch_warnings(action="ignore"):  # log(0) at q = 1, and hints about the integration
        for single in set(singles):
            loss = prv.PoissonSubsampledGaussianPRV(single.sampling_rate, single.noise_multiplier)
            losses[single] = prv.discretize(prv.TruncatedPrivacyRandomVariable(loss, grid.t_min, grid.t_max), grid)
    return prv.compose_heterogeneous([losses[single] for single in singles], steps)


def rdp_epsilon(
    events: Sequence[Event], delta: float, orders: Sequence[float] = (), rooms: Sequence["Room"] = ()
) -> float:
    """Return the least ε that RDP gives at any of the rising `orders`, for the events and full `rooms`, unrounded."""
    least = math.inf
    for order in reversed(orders or _rdp_orders()):
        at_no_cost = -_room_size(0.0, delta, order)
        if at_no_cost < least:  # otherwise this order cannot win, and the lowest take nearly all of the time
            cost = renyi_cost(events, order) + math.fsum(room.size_at(order) for room in rooms)
            least = min(least, at_no_cost + cost)
    return least


def _room_size(epsilon: float, delta: float, order: float) -> float:
    """The largest Rényi cost at this order that is (ε, δ)-DP (Balle et al., arXiv 1905.09982, Theorem 21)."""
    return epsilon - math.log1p(-1 / order) + math.log(delta * order) / (order - 1)


def renyi_cost(events: Sequence[Event], order: float, count_epsilon: float = 0.0) -> float:
    """Return the Rényi DP at one order α of the events, and of a noisy count, which costs min(ε, α ε² / 2)."""
    of_count = min(count_epsilon, order * count_epsilon**2 / 2)
    return math.fsum([of_count, *(_event_cost(event, order) for event in events)])


def _event_cost(event: Event, order: float) -> float:
    if isinstance(event, Exponential):
        return min(event.epsilon, order * event.epsilon * event.epsilon / 8)
    if isinstance(event, SelectiveGaussian):
        gaussian, loss_range = as_gaussian_and_range(event)
        return _event_cost(gaussian, order) + event.steps * order * loss_range * loss_range / 8
    if event.noise_multiplier == 0:
        return math.inf
    return event.steps * _step_cost(event.sampling_rate, event.noise_multiplier, order)


@lru_cache(maxsize=1 << 16)
def _step_cost(sampling_rate: float, noise_multiplier: float, order: float) -> float:
    compute_rdp = _opacus().analysis.rdp.compute_rdp
    return float(compute_rdp(q=sampling_rate, noise_multiplier=noise_multiplier, steps=1, orders=float(order)))


@dataclass(frozen=True)
class Room:
    """A budget of Rényi DP: `size` at `order` and, with `caps_order_2`, also 2 × `size` / `order` at order 2.

    A plain Gaussian event fills both alike.
    """

    order: int
    size: float
    caps_order_2: bool = False

    @property
    def orders(self) -> list[int]:
        return sorted({2, self.order}) if self.caps_order_2 else [self.order]

    @property
    def exponential_epsilon(self) -> float:
        """The ε of the one `Exponential` event that fills the room."""
        return max(self.size_at(2), math.sqrt(8 * self.size / self.order))

    def size_at(self, order: float) -> float:
        """Return the most that events which fit can cost at a lower order. A cost never falls as the order rises."""
        return 2 * self.size / self.order if self.caps_order_2 and order <= 2 else self.size

    def costs(self, events: Sequence[Event], count_epsilon: float = 0.0) -> list[float]:
        """Return the cost of the events and of a count at each of the `orders`, scaled to compare with `size`."""
        return [renyi_cost(events, order, count_epsilon) * (self.order / order) for order in self.orders]

    def cost(self, events: Sequence[Event], count_epsilon: float = 0.0) -> float:
        """Return the largest of the `costs`."""
        return max(self.costs(events, count_epsilon))

    def holds(self, events: Sequence[Event]) -> bool:
        """Return whether the events fit at every order."""
        return self.cost(events) <= self.size

    def part(self, share: float) -> "Room":
        """Return a share of the room."""
        return replace(self, size=self.size * share)

    def after(self, count_epsilon: float) -> "Room":
        """Return what is left once a noisy count is paid for."""
        return replace(self, size=self.size - self.cost((), count_epsilon))


def compose_with_rooms(events: Sequence[Event], rooms: Sequence[Room], delta: float) -> Spent:
    """Return the ε, at `delta`, of the events together with whatever may ever fill the `rooms` of accounts."""
    highest = min(room.order for room in rooms)
    orders = [*(order for order in _rdp_orders() if order < highest), highest]
    epsilon = rdp_epsilon(events, delta, orders, rooms)
    return Spent(_round_up(epsilon), "filter") if math.isfinite(epsilon) else Spent(math.inf, "none")


@dataclass(frozen=True)
class Cap:
    """An account's (ε, δ) for all releases from a data set: a Rényi filter (Feldman and Zrnic, arXiv 2008.11193).

    Guarantee:
        The order α follows from ε and δ alone, and its room is R = ε − log((α − 1) / α) + log(δα) / (α − 1). If the
        `renyi_cost` at α of all releases is at most R, they are together (ε, δ)-DP, even where each job's settings were
        chosen from earlier results. Using only a part gives no smaller ε. With `caps_order_2`, the cost at order 2 is
        also held to 2R / α, which bounds a membership test at low false-positive rates. Accounts of format 1 lack that.
        With `per_unit`, each unit has a room of its own, which only the jobs that read it fill.
    """

    MOST_SHARES: ClassVar[float] = 1 + _SHARE_SLACK

    epsilon: float
    delta: float
    caps_order_2: bool = True
    per_unit: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.epsilon < math.inf and 0 < self.delta < 1):
            raise PlanError("A cap needs an ε above 0, and a δ between 0 and 1.")
        if self.room.size <= 0:
            raise PlanError(f"A cap of ε = {self.epsilon:g} at δ = {self.delta:g} leaves no room. Raise --epsilon.")

    @cached_property
    def room(self) -> Room:
        """The Rényi budget, at the whole order from 2 to 256 where Gaussian releases get the least noise."""
        order = max(range(2, 257), key=lambda order: _room_size(self.epsilon, self.delta, order) / order)
        return Room(order, _room_size(self.epsilon, self.delta, order), self.caps_order_2)

    @property
    def one_job_epsilon(self) -> float:
        """With `per_unit`, the ε for whether a unit was in one job, given that it was in others.

        Staying out of one job lets it afford another, so the two histories may differ in jobs of twice the room.
        """
        return compose_with_rooms([], [self.room] * 2, self.delta).epsilon

    def to_json(self) -> dict[str, float]:
        """Return ε and δ, as a release states them."""
        return {"epsilon": self.epsilon, "delta": self.delta}

    def part(self, share: float) -> Room:
        """Return the room that a share of the cap buys."""
        return self.room.part(share * (1 - 2 * _SHARE_SLACK))

    def share_of(self, cost: float) -> float:
        """Return a share whose `part` holds this Rényi cost."""
        return cost / self.room.size * (1 + 4 * _SHARE_SLACK)

    def share_for_epsilon(self, epsilon: float) -> float:
        """Return the share that one Gaussian release of this ε takes. Unlike a plan's cost, it needs no N."""
        noise = least_noise(epsilon, self.delta, lambda tried: [Gaussian(tried)])
        return self.share_of(self.room.cost([Gaussian(noise)]))

    def epsilon_for_share(self, share: float) -> float:
        """Return an ε, to two decimals, whose `share_for_epsilon` is a little under `share`."""
        if share < _SHARE_SLACK:
            return 0.0
        noise = 1.005 * math.sqrt(self.room.order / (2 * self.part(share).size))
        return math.floor(100 * compose([Gaussian(noise)], self.delta).epsilon) / 100

    def share_used(self, jobs: Iterable[Sequence[float]]) -> float:
        """Return the share that jobs with these `Room.costs` take together, at the order where it is largest."""
        return max(map(math.fsum, zip(*jobs, strict=True)), default=0.0) / self.room.size

    def holds(self, shares: float) -> bool:
        """Return whether a sum of shares is within the cap."""
        return shares <= self.MOST_SHARES


def default_delta(units: int) -> float:
    """Return the δ for N units where the user names none."""
    return min(1e-5, units**-1.1)


def checked_delta(units: int, delta: float | None) -> float:
    """Return `delta`, or the default for None. Refuse one that is not below 1/N."""
    if delta is not None and not 0 < delta < 1 / units:
        raise PlanError(
            f"--delta must be above 0 and below 1/N = {1 / units:.3g}, but is {delta:g}. A δ that large "
            f"allows publishing whole records. Leave --delta out to get {default_delta(units):.3g}."
        )
    return delta or default_delta(units)


def least_noise(epsilon: float | None, delta: float, events_at: EventsAt, room: Room | None = None) -> float:
    """Calibrate the noise: return the least noise multiplier, to 0.1%, that meets `epsilon` and fits in `room`.

    Args:
        epsilon: The most that `compose` may give for the events, or None for no such limit.
        delta: The δ at which `epsilon` is meant.
        events_at: Gives the events that a noise multiplier would be charged as.
        room: What an account has reserved, if one pays.
    """
    if epsilon is None and room is None:
        raise PlanError("A plan needs an ε or a noise multiplier.")
    for_epsilon = 0.0 if epsilon is None else _least_for_epsilon(epsilon, delta, events_at)
    return max(for_epsilon, _least_for_room(room, events_at) if room else 0.0)


def least_noise_for(most: float, figure_at: Callable[[float], float]) -> float | None:
    """Return the least noise multiplier, to 0.1%, at which a figure that falls with it is at most `most`, or None."""
    power = _least_power(most, lambda tried: figure_at(_NOISE_RATIO**tried), _FIRST_POWER)
    return _NOISE_RATIO**power if power in _NOISE_POWERS else None


def _least_for_room(room: Room, events_at: EventsAt) -> float:
    place = bisect_left(_NOISE_POWERS, True, key=lambda power: room.holds(events_at(_NOISE_RATIO**power)))
    if place == len(_NOISE_POWERS):
        raise PlanError("No amount of noise fits in so small a part of the account. Raise --share.")
    return _NOISE_RATIO ** _NOISE_POWERS[place]


def _least_for_epsilon(epsilon: float, delta: float, events_at: EventsAt) -> float:
    """With many steps PRV takes seconds, so a search on a coarse grid finds where the true one starts."""

    def events(power: int) -> tuple[Event, ...]:
        return _charged(events_at(_NOISE_RATIO**power))

    power = _FIRST_POWER
    if sum(event.steps for event in events(power)) >= _LEAST_STEPS_TO_GUESS:
        power = _least_power(epsilon, lambda tried: _compose(events(tried), delta, as_guess=True).epsilon, power)
    power = _least_power(epsilon, lambda tried: _compose(events(tried), delta).epsilon, min(power, _NOISE_POWERS[-1]))
    if power not in _NOISE_POWERS:
        raise PlanError(f"No amount of noise is certified at ε = {epsilon:g}. Raise --epsilon.")
    return _NOISE_RATIO**power


def _least_power(epsilon: float, spent_at: Callable[[int], float], power: int) -> int:
    """A bisection whose first tries, from `power`, follow the secant, since log ε is nearly linear in log noise."""
    too_little, enough = _NOISE_POWERS.start - 1, _NOISE_POWERS.stop
    aim = round_down(epsilon) or epsilon
    tried: list[tuple[int, float]] = []
    while enough - too_little > 1:
        spent = spent_at(power)
        if spent < math.inf and _round_up(spent) <= epsilon:
            enough = power
        else:
            too_little = power
        excess = math.log(spent / aim, _NOISE_RATIO) if spent > 0 else -math.inf
        slope = (excess - tried[-1][1]) / (power - tried[-1][0]) if tried else -2.0
        tried.append((power, excess))
        if len(tried) < _SECANT_TRIES and math.isfinite(excess) and -math.inf < slope < 0:
            power = min(max(math.ceil(power - excess / slope), too_little + 1), enough - 1)
        else:
            power = (too_little + enough) // 2
    return enough
