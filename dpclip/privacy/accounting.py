"""From events to ε, and from a target ε to noise, with Opacus's accountants."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

from opacus.accountants import PRVAccountant, RDPAccountant

_DECIMALS = 3
_NOISE_RANGE = (2.0**-7, 2.0**20)
# PRV's grid grows with ε and with the root of the steps. Past these it overflows or takes gigabytes.
_PRV_MAX_EPSILON = 300.0
_PRV_MAX_STEPS = 2_000_000
# PRV's rounding error grows with the steps. Once it nears δ, PRV gives too low an ε and raises nothing.
_PRV_MIN_DELTA_A_STEP = 1e-13
# Opacus's default orders stop at 63, which cannot certify an ε below about 0.1.
_RDP_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 128, 256, 512, 1024]


class PlanError(ValueError):
    """Privacy settings that cannot give the guarantee that they ask for."""


@dataclass(frozen=True)
class PoissonGaussian:
    """`steps` Gaussian releases, each on a Poisson sample. The multiplier is noise std ÷ sensitivity."""

    sampling_rate: float
    noise_multiplier: float
    steps: int

    def to_json(self) -> dict[str, Any]:
        return {"kind": "poisson_gaussian", **asdict(self)}


@dataclass(frozen=True)
class Spent:
    """An upper bound on ε, and the analysis that gave it."""

    epsilon: float
    accountant: str


def default_delta(units: int) -> float:
    return min(1e-5, units**-1.1)


def compose(events: Sequence[PoissonGaussian], delta: float) -> Spent:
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


def calibrate(epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """The least noise multiplier, to 0.1%, whose stated ε is within the target."""

    def suffices(noise: float) -> bool:
        return compose([PoissonGaussian(sampling_rate, noise, steps)], delta).epsilon <= epsilon

    least, most = _NOISE_RANGE
    enough = 1.0
    while not suffices(enough):
        enough *= 2
        if enough > most:
            raise PlanError(f"No amount of noise is certified at ε = {epsilon:g}. Raise --epsilon.")
    while enough > least and suffices(enough / 2):
        enough /= 2
    too_little = enough / 2
    while enough > too_little * 1.001:
        middle = math.sqrt(too_little * enough)
        too_little, enough = (too_little, middle) if suffices(middle) else (middle, enough)
    return enough
