"""From events to ε, and from a target ε to noise, with Opacus's accountants."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from opacus.accountants import PRVAccountant, RDPAccountant

from .events import Event, PlanError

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
_RDP_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 128, 256, 512, 1024]


@dataclass(frozen=True)
class Spent:
    """An upper bound on ε, and the analysis that gave it."""

    epsilon: float
    accountant: str


def default_delta(units: int) -> float:
    return min(1e-5, units**-1.1)


def compose(events: Sequence[Event], delta: float) -> Spent:
    """The ε of all `events` together at `delta`, rounded up."""
    return _compose(tuple((e.noise_multiplier, e.sampling_rate, e.steps) for e in events if e.steps), delta)


@lru_cache(maxsize=256)
def _compose(history: tuple[tuple[float, float, int], ...], delta: float) -> Spent:
    if not history:
        return Spent(0.0, "prv")
    if any(noise == 0 for noise, _, _ in history):
        return Spent(math.inf, "none")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # log(0) at q = 1, and hints about RDP orders
        accountant = RDPAccountant()
        accountant.history = list(history)
        rdp = float(accountant.get_epsilon(delta, alphas=_RDP_ORDERS))
        prv = _prv_epsilon(history, delta, rdp)
    # Both are upper bounds. A NaN from PRV fails the comparison.
    epsilon, name = (prv, "prv") if prv <= rdp else (rdp, "rdp")
    scale = 10**_DECIMALS
    return Spent(max(1, math.ceil(epsilon * scale)) / scale if math.isfinite(epsilon) else math.inf, name)


def _prv_epsilon(history: Sequence[tuple[float, float, int]], delta: float, rough_epsilon: float) -> float:
    steps = sum(count for _, _, count in history)
    if rough_epsilon > _PRV_MAX_EPSILON or steps > _PRV_MAX_STEPS or delta < _PRV_MIN_DELTA_A_STEP * steps:
        return math.inf
    accountant = PRVAccountant()
    accountant.history = list(history)
    try:
        return float(accountant.get_epsilon(delta, eps_error=max(0.005, rough_epsilon / 500)))
    except (RuntimeError, ValueError):  # its own checks on rounding error
        return math.inf


def least_noise(epsilon: float, delta: float, events_at: Callable[[float], Sequence[Event]]) -> float:
    """The least noise, to 0.1%, at which the stated ε of `events_at(noise)` is within the target."""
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
