"""A budget from a risk (Kulynych et al., arXiv 2407.02191).

The *advantage* of a membership test is its true-positive rate less its false-positive rate. The largest that any test
has is the total variation distance between what is published with a unit and without it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dpclip.privacy.accounting import (
    Cap,
    compose,
    least_noise_for,
    privacy_loss,
    renyi_cost,
    split_pure,
    suits_prv,
)
from dpclip.privacy.composition import Exposure, Guarantee, Run, total
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, Gaussian, PlanError, PoissonGaussian

_SCALE = 10**4  # an advantage is rounded up to four decimals
_DELTA_ERROR = 1e-7  # of PRV's grid; the bound adds it back
_LOW_ORDERS = (1.1, 2)  # where Rényi costs bound an advantage best
_MOST_FOR_ANCESTORS = 0.97  # PRV's error changes with N, and must not refuse a run whose count is paid
_MOST_CAP = 10_000  # in hundredths of ε


def advantage(guarantee: Guarantee | None) -> float:
    """Return an upper bound on any membership test's advantage, for the most exposed unit. With no guarantee it is 1.

    Guarantee:
        What an account paid for is bounded by its cap's Rényi costs alone, since its jobs are chosen from results.
        The counts, from which later events are planned, and other ε-DP releases have an advantage b = tanh(ε / 2).
        With a for the rest, all together have at most 1 − (1 − a)(1 − b), in any order.
    """
    return math.ceil(_SCALE * max(map(_of_exposure, guarantee.exposures))) / _SCALE if guarantee else 1.0


def _of_exposure(exposure: Exposure) -> float:
    if exposure.renyi:
        rest, pure = _of_renyi(exposure.renyi), 0.0
    else:
        events, pure = split_pure(exposure.events)
        rest = _of_events(events, exposure.spent.epsilon)
    together = 1 - (1 - rest) * (1 - math.tanh((pure + exposure.count_epsilon) / 2))
    return min(together, 1 - (1 - exposure.delta) * (1 - math.tanh(exposure.spent.epsilon / 2)))


@np.errstate(all="ignore")
def _of_events(events: Sequence[Event], epsilon: float) -> float:
    plain = [event for event in events if isinstance(event, Gaussian | PoissonGaussian)]
    unsampled = 1.0
    if len(plain) == len(events):  # with no credit for sampling, they are one Gaussian release
        unsampled = math.erf(math.sqrt(math.fsum(event.steps / event.noise_multiplier**2 for event in plain) / 8))
        if all(event.sampling_rate == 1 for event in plain):
            return unsampled
    if suits_prv(events, _DELTA_ERROR, epsilon):
        error = max(epsilon / 500, 2e-5 * math.sqrt(sum(event.steps for event in events)))  # bounds the grid
        with suppress(RuntimeError, ValueError):
            losses = privacy_loss(events, error, _DELTA_ERROR)
            kept = losses.domain.ts > -error
            found = float(losses.pmf[kept] @ -np.expm1(-error - losses.domain.ts[kept])) + _DELTA_ERROR
            return found if found < unsampled else unsampled  # also for a NaN
    return min(unsampled, _of_renyi([(order, renyi_cost(events, order)) for order in _LOW_ORDERS]))


def _of_renyi(costs: Sequence[tuple[float, float]]) -> float:
    """The costs hold in both directions, and the tests that they allow are convex. So the best has equal errors."""

    def is_ruled_out(scaled: int) -> bool:
        right, wrong = math.log1p(scaled / _SCALE) - math.log(2), math.log1p(-scaled / _SCALE) - math.log(2)
        return any(
            np.logaddexp(order * right + (1 - order) * wrong, order * wrong + (1 - order) * right) > (order - 1) * cost
            for order, cost in costs
        )

    return bisect_left(range(_SCALE), True, key=is_ruled_out) / _SCALE


def least_noise_for_advantage(most: float, runs_at: Callable[[float], Sequence[Run]]) -> float | None:
    """Return the least noise multiplier, to 0.1%, whose `runs_at` have an advantage of at most `most`, or None."""
    # The search keeps three decimals.
    return least_noise_for(round(10 * most, 9), lambda noise: round(10 * advantage(total(runs_at(noise))), 9))


def nominal_epsilon(most: float, ancestors: Sequence[Run], run: Run, *, is_counted: bool) -> float:
    """Return the ε of one Gaussian release that brings a model's advantage to `most`. It needs no N.

    Args:
        most: The largest advantage.
        ancestors: The model's earlier runs.
        run: Has the new run's unit and δ.
        is_counted: Whether the run also releases a noisy count, for its usual part of that ε.
    """

    def epsilon_at(noise: float) -> float:
        return compose([Gaussian(noise)], run.delta).epsilon

    def runs_at(noise: float) -> list[Run]:
        count = Count.planned(1, None, epsilon_at(noise), None) if is_counted else None
        return [*ancestors, replace(run, events=(Gaussian(noise),), count=count)]

    if (before := total([*ancestors, replace(run, events=())])) is None:
        raise PlanError(
            "The base model has no guarantee for this kind of unit, so no noise meets --max-advantage. Use the same "
            "unit or, if none of this data's units was in any of its runs, add --disjoint-units."
        )
    if ancestors and (spent := advantage(before)) > most * (1 if run.disjoint else _MOST_FOR_ANCESTORS):
        raise PlanError(
            f"The base model's runs allow {spent:g} already, so --max-advantage {most:g} leaves no room. Raise it."
        )
    if (noise := least_noise_for_advantage(most, runs_at)) is None:
        raise PlanError(f"No amount of noise is certified at --max-advantage {most:g}. Raise it.")
    return epsilon_at(noise)


def cap_for_advantage(most: float, delta: float) -> float:
    """Return the largest ε, to two decimals, of a cap that allows an advantage of at most `most`."""

    def allows_more(hundredths: int) -> bool:
        try:
            cap = Cap(hundredths / 100, delta)
        except PlanError:  # it has no room
            return False
        return advantage(total([Run(True, None, False, delta, account=("", cap))])) > most

    epsilon = (bisect_left(range(_MOST_CAP), True, key=allows_more) - 1) / 100
    try:
        return Cap(epsilon, delta).epsilon
    except PlanError:
        raise PlanError(f"No cap at δ = {delta:g} is as strict as --max-advantage {most:g}. Raise that.") from None
