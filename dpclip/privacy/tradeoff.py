"""How well any test can tell that a unit was in the data.

A test that flags a share α of absent units flags at most δ(t) + eᵗ·α of present ones, for every t, where δ(t) is
the events' privacy profile. The least of these lines is far below what the one stated (ε, δ) allows.
"""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import cast

import numpy as np
from numpy.typing import NDArray

from dpclip.privacy.accounting import without_pure
from dpclip.privacy.composition import Exposure, Guarantee
from dpclip.privacy.events import Gaussian, PoissonGaussian
from dpclip.privacy.opacus_parts import prv

Rates = NDArray[np.float64]
_EPSILON_ERROR, _DELTA_ERROR = 0.01, 1e-8  # the discretisation's, which the bound adds back
_Gaussians = tuple[PoissonGaussian | Gaussian, ...]
_LINES = 2_000
_LARGEST_EXPONENT = 700.0


def best_true_positive_rates(guarantee: Guarantee, false_positive_rates: Sequence[float]) -> list[float]:
    """An upper bound at each rate, for the most exposed unit."""
    rates = np.asarray(false_positive_rates, dtype=np.float64)
    return np.max([_bound(exposure, rates) for exposure in guarantee.exposures], axis=0).tolist()


def _bound(exposure: Exposure, rates: Rates) -> Rates:
    odds, delta = math.exp(min(exposure.spent.epsilon, _LARGEST_EXPONENT)), exposure.delta
    bound = np.minimum(delta + odds * rates, 1 - (1 - delta - rates) / odds)
    for order, cost in exposure.renyi:
        bound = np.minimum(bound, _renyi_bound(order, cost + exposure.count_epsilon, rates))
    # Where the accountant did not trust PRV with these events, only the stated point is known.
    gaussians, pure = without_pure(exposure.events)
    trusted = exposure.spent.accountant.startswith("prv")
    if trusted and (lines := _lines(cast(_Gaussians, gaussians), exposure.spent.epsilon)):
        # An ε-DP release beside them multiplies the odds of any outcome by e^ε at most.
        intercepts, slopes = lines[0], lines[1] * math.exp(min(pure + exposure.count_epsilon, _LARGEST_EXPONENT))
        bound = np.minimum(bound, (intercepts + slopes * rates[:, None]).min(axis=1))
    return bound.clip(rates, 1.0)


def _renyi_bound(order: int, cost: float, rates: Rates) -> Rates:
    odds = math.exp(min(cost, _LARGEST_EXPONENT))
    if order == 2:  # exact: a test that finds a share p has p² / α + (1 − p)² / (1 − α) ≤ odds
        return rates + np.sqrt(rates * (1 - rates) * (odds - 1))
    return (odds * rates) ** (1 - 1 / order)  # by Hölder's inequality


@lru_cache(maxsize=64)
def _lines(events: _Gaussians, epsilon: float) -> tuple[Rates, Rates] | None:
    """δ(t) and eᵗ on a grid of t, rounded against us as Gopi, Lee and Wutschitz (arXiv 2106.02848) require."""
    error = max(_EPSILON_ERROR, epsilon / 500)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # log(0) at q = 1
        try:
            losses = _privacy_loss(events, error)
        except (RuntimeError, ValueError):  # Opacus's checks on rounding error
            return None
    # Below this, the transform's rounding error in a tiny mass is multiplied by a huge e⁻ᵗ.
    kept = losses.domain.ts > -10
    loss, mass = losses.domain.ts[kept], losses.pmf[kept]
    mass_above = np.cumsum(mass[::-1])[::-1]
    absent_mass_above = np.cumsum((mass * np.exp(-loss))[::-1])[::-1]
    grid = slice(None, None, max(1, len(loss) // _LINES))
    profile = mass_above[grid] - np.exp(loss[grid]) * absent_mass_above[grid]
    intercepts, slopes = profile.clip(min=0) + _DELTA_ERROR, np.exp(loss[grid] + error)
    return (intercepts, slopes) if np.isfinite(intercepts).all() else None


def _privacy_loss(events: _Gaussians, error: float) -> prv.DiscretePRV:
    """Of all the events together, on the mesh at which that paper bounds the errors by `error` and `_DELTA_ERROR`."""
    losses = [prv.PoissonSubsampledGaussianPRV(event.sampling_rate, event.noise_multiplier) for event in events]
    steps = [event.steps for event in events]
    reach = prv.compute_safe_domain_size(losses, steps, eps_error=error, delta_error=_DELTA_ERROR)
    domain = prv.Domain.create_aligned(-reach, reach, error / np.sqrt(sum(steps) * np.log(12 / _DELTA_ERROR) / 2))
    truncated = (prv.TruncatedPrivacyRandomVariable(loss, domain.t_min, domain.t_max) for loss in losses)
    return prv.compose_heterogeneous([prv.discretize(loss, domain) for loss in truncated], steps)
