"""The guarantee of a model that several runs trained, one after another."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpclip.privacy.accounting import Cap, Spent, compose, compose_with_rooms, renyi_cost
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, PlanError, event_from_json

_MOST_CHAINS_TO_SPLIT = 4  # each needs an ε of its own; past this, a unit counts as both trained on and held out


@dataclass(frozen=True, eq=False)
class Run:
    """What one run spent, and on which kind of unit."""

    private: bool  # whether it has a guarantee at all
    unit_column: str | None
    disjoint: bool  # the user's word that none of its units was in any earlier run
    delta: float = 0.0
    events: tuple[Event, ...] = ()
    count: Count | None = None
    held_out_events: tuple[Event, ...] = ()  # on units that are in none of its `events`
    account: tuple[str, Cap] | None = None  # the id and the cap of the one that paid
    image_key: str | None = None  # "bytes" or "path", where a unit is an image; None takes its ancestors'

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Run":
        """Return the run that a release's record describes. Refuse values that no dpclip writes."""
        private, disjoint, column = stored.get("private"), stored.get("disjoint", False), stored.get("unit_column")
        image_key = None if column else stored.get("image_key", "path")
        has_unit = isinstance(column, str | None) and (column or image_key in ("bytes", "path"))
        if not (type(private) is type(disjoint) is bool and has_unit):
            raise PlanError("A run's `private`, `disjoint`, `unit_column` or `image_key` has an impossible value.")
        if not private:
            return cls(False, column, disjoint, image_key=image_key)
        account = account_in(stored)
        delta, units = stored.get("delta"), stored.get("units")
        if not (type(units) is int and units > 0 and type(delta) is float and (account or 0 < delta < 1 / units)):
            raise PlanError(f"δ = {delta!r:.40} is no number between 0 and 1/N, with N = {units!r:.40}.")
        events, held_out = stored.get("events"), stored.get("held_out_events", [])
        if not (events and isinstance(events, list) and isinstance(held_out, list)):
            raise PlanError("A private run lists no events.")
        count = Count.from_json(stored["count"], units) if "count" in stored else Count(units)
        events, held_out = (tuple(map(event_from_json, some)) for some in (events, held_out))
        return cls(True, column, disjoint, delta, events, count, held_out, account, image_key)


def account_in(stored: Mapping[str, Any]) -> tuple[str, Cap] | None:
    """Return the id and the cap of the account that a record names, if it names one."""
    name, cap = stored.get("account_id"), stored.get("account")
    if name is cap is None:
        return None
    is_cap = isinstance(cap, dict) and {key: type(cap[key]) for key in cap} == {"epsilon": float, "delta": float}
    if not (isinstance(name, str) and is_cap):
        raise PlanError("A run's `account` must have an `epsilon` and a `delta`, and go with an `account_id`.")
    orders = stored.get("account_orders")
    if (per_unit := stored.get("account_per_unit", False)) is not bool(per_unit):
        raise PlanError("A run's `account_per_unit` must be true or false.")
    found = Cap(**stored["account"], caps_order_2=orders is not None, per_unit=per_unit)
    if orders not in (None, found.room.orders):
        raise PlanError("A run's `account_orders` are not those of its account's cap.")
    return name, found


@dataclass(frozen=True)
class Exposure:
    """The events that one unit may have been in, and what they cost it. An account's runs cost its cap, once."""

    events: tuple[Event, ...]
    delta: float
    spent: Spent  # at `delta`, the counts included
    count_epsilon: float = 0.0  # of the counts that no account paid for
    renyi: tuple[tuple[int, float], ...] = ()  # with an account: orders, and bounds on the cost without those counts


@dataclass(frozen=True)
class Guarantee:
    """A model's (ε, δ). Any one unit has one of the `exposures`, so the largest ε and the largest δ hold for all."""

    exposures: tuple[Exposure, ...]

    @property
    def worst(self) -> Exposure:
        return max(self.exposures, key=lambda exposure: exposure.spent.epsilon)

    @property
    def epsilon(self) -> float:
        return self.worst.spent.epsilon

    @property
    def delta(self) -> float:
        return max(exposure.delta for exposure in self.exposures)


def _chains(runs: Sequence[Run]) -> list[list[Run]]:
    """The sets of runs that one unit may have been in. A run's held-out scores count as a run beside it."""
    chains: list[list[Run]] = []
    for run in runs:
        kept, earlier = (chains, [[]]) if run.disjoint or not chains else ([], chains)
        sides = [[run]]
        if run.held_out_events:
            scores = replace(run, events=run.held_out_events, count=None)
            sides = [[run], [scores]] if len(earlier) <= _MOST_CHAINS_TO_SPLIT else [[run, scores]]
        chains = [*kept, *([*chain, *side] for side in sides for chain in earlier)]
    return chains


def overlapping(runs: Sequence[Run]) -> list[Run]:
    """Return the runs, the last included, that may have seen a unit of the last."""
    return list(runs[-1:] if runs[-1].disjoint else runs)


def _composable(chain: Sequence[Run], last: Run) -> bool:
    return all(
        run.private and run.unit_column == last.unit_column and last.image_key in (None, run.image_key) for run in chain
    )


def total(runs: Sequence[Run]) -> Guarantee | None:
    """Compose a model's runs into one guarantee, for the last run's kind of unit.

    Args:
        runs: Oldest first. Runs that may share a unit compose at the δ of the last of them, and their counts are added.

    Returns:
        None if a unit of the last run has no guarantee. Disjoint earlier data with none, or with another kind of
        unit, is left out like the base model's own.
    """
    if not _composable(overlapping(runs), runs[-1]):
        return None
    guarantee = Guarantee(tuple(_exposure(chain) for chain in _chains(runs) if _composable(chain, runs[-1])))
    return guarantee if math.isfinite(guarantee.epsilon) else None


def _exposure(chain: Sequence[Run]) -> Exposure:
    last = chain[-1]
    delta = last.account[1].delta if last.account else last.delta
    events = tuple(event for run in chain for event in run.events)
    unpaid = [run for run in chain if not run.account]
    counts = math.fsum(run.count.epsilon for run in unpaid if run.count)
    caps = [cap for _, cap in {run.account for run in chain if run.account}]
    if not caps:
        return Exposure(events, delta, compose(events, delta).plus(counts), counts)
    others = [event for run in unpaid for event in run.events]
    rooms = [cap.room for cap in caps]
    renyi = tuple(
        (order, renyi_cost(others, order) + math.fsum(room.size_at(order) for room in rooms))
        for order in (2, min(room.order for room in rooms))
    )
    one_pays_all = len(caps) == 1 and not unpaid
    spent = Spent(caps[0].epsilon, "filter") if one_pays_all else compose_with_rooms(others, rooms, delta)
    return Exposure(events, delta, spent.plus(counts), counts, renyi)


def overdrawn(runs: Sequence[Run]) -> bool:
    """Return whether the runs that name one account have by themselves spent more than its cap.

    Under a cap for each unit, two runs may have had no unit in common, so each is judged alone.
    """
    for name, cap in {run.account for run in runs if run.account}:
        paid = [run for run in runs if run.account == (name, cap)]
        costs = [cap.room.costs(run.events, run.count.epsilon if run.count else 0) for run in paid]
        costs += [cap.room.costs(run.held_out_events) for run in paid]
        if not all(cap.share_used(jobs) <= 1 for jobs in ([[own] for own in costs] if cap.per_unit else [costs])):
            return True
    return False


def min_total_units(runs: Sequence[Run]) -> int:
    """Return the fewest units that the runs which `total` covers had together, by their published N."""
    units, uncovered = 0, left_out(runs)
    for place, run in enumerate(runs):
        if run.count and place not in uncovered:
            units = units + run.count.units if run.disjoint else max(units, run.count.units)
    return units


def left_out(runs: Sequence[Run]) -> list[int]:
    """Return the indices of the runs whose data `total` does not cover."""
    uncovered = {run for chain in _chains(runs) if not _composable(chain, runs[-1]) for run in chain}
    return [place for place, run in enumerate(runs) if run in uncovered]


def stated(guarantee: Guarantee | None) -> dict[str, Any]:
    """Return the fields of a privacy statement that follow from a guarantee, or from having none."""
    if guarantee is None:
        return {"private": False, "epsilon": None, "accountant": None}
    return {
        "private": True,
        "epsilon": guarantee.epsilon,
        "delta": guarantee.delta,
        "accountant": guarantee.worst.spent.accountant,
        "events": [event.to_json() for event in guarantee.worst.events],
    }
