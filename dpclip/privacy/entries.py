"""The jobs in an account, and the share of its cap that they take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dpclip.privacy.accounting import Cap
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, event_from_json, union

HELD_OUT = "held-out"  # the name of the ledger of a job's scores on its held-out units


@dataclass
class Entry:
    """One job in an account.

    Every unit pays for it, unless it is a job of a per-unit account. Then its training units pay all of `reserved`,
    and its held-out units pay `held_out` for the ledger `HELD_OUT`.
    """

    id: str
    reserved: float  # a share of the cap
    count: Count | None
    about: dict[str, str]  # who, when and what, for people
    books: dict[str, tuple[Event, ...]] = field(default_factory=dict)  # the events of each of its ledgers, by name
    is_open: bool = True  # whether it may still be charged
    held_out: float | None = None  # a share of the cap, or None if every unit pays

    @property
    def charges_all(self) -> bool:
        """Whether every unit pays for it, present or future."""
        return self.held_out is None

    def costs(self, cap: Cap) -> list[float]:
        """Return the Rényi cost, at each of the cap's orders, of the count and the events that `reserved` pays for."""
        books = (events for name, events in self.books.items() if self.charges_all or name != HELD_OUT)
        return cap.room.costs([event for book in books for event in book], self.count.epsilon if self.count else 0.0)

    def cost(self, cap: Cap) -> float:
        """Return the largest of the `costs`."""
        return max(self.costs(cap))

    def is_covered(self, cap: Cap) -> bool:
        """Return whether all that it was charged fits in what it reserved."""
        held_out_fits = self.held_out is None or cap.part(self.held_out).holds(self.books.get(HELD_OUT, ()))
        return held_out_fits and self.cost(cap) <= cap.part(self.reserved).size

    def end(self, cap: Cap) -> None:
        """Close it, and hold no more of the cap than it has spent."""
        self.is_open = False
        if not self.charges_all:
            self.reserved = cap.share_of(self.cost(cap))
            self.held_out = cap.share_of(cap.room.cost(self.books.get(HELD_OUT, ())))

    def to_json(self) -> dict[str, Any]:
        """Return the entry as the account's file stores it."""
        count = self.count and {"units": self.count.units, "count": self.count.to_json()}
        books = {name: [event.to_json() for event in events] for name, events in self.books.items()}
        stored = vars(self) | {"count": count, "books": books}
        return {name: value for name, value in stored.items() if name != "held_out" or not self.charges_all}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Entry":
        """Return the entry that `to_json` wrote."""
        count = stored["count"] and Count.from_json(stored["count"]["count"], stored["count"]["units"])
        books = {name: tuple(map(event_from_json, events)) for name, events in stored["books"].items()}
        rest = stored["about"], books, stored["is_open"], stored.get("held_out")
        return cls(stored["id"], stored["reserved"], count, *rest)


@dataclass(frozen=True)
class Standing:
    """An account's figures, for people. No check goes by them."""

    spent: list[float]  # each entry's share of the cap
    used: float  # by the entries that every unit pays for
    next_share: float
    next_epsilon: float

    @classmethod
    def of(cls, cap: Cap, entries: Sequence[Entry]) -> "Standing":
        """Compute them from the entries' events."""
        used = used_by_all(cap, entries)
        share = share_after(used)
        return cls([entry.cost(cap) / cap.room.size for entry in entries], used, share, cap.epsilon_for_share(share))


def used_by_all(cap: Cap, entries: Sequence[Entry]) -> float:
    """Return the share that every unit has reserved or spent, at the order where it is larger."""
    common = [entry for entry in entries if entry.charges_all]
    reserved = math.fsum(entry.reserved for entry in common if entry.is_open)
    return reserved + cap.share_used(entry.costs(cap) for entry in common if not entry.is_open)


def with_entries(entries: Sequence[Entry], further: Sequence[Entry]) -> list[Entry]:
    """Return `entries` and then the `further` ones. Those with one id become one, with the most that any shows."""
    merged: dict[str, Entry] = {}
    for entry in [*entries, *further]:
        first = merged.get(entry.id, entry)
        books = first.books | {name: union(first.books.get(name, ()), own) for name, own in entry.books.items()}
        reserved, is_open = max(first.reserved, entry.reserved), first.is_open and entry.is_open
        merged[entry.id] = replace(first, books=books, reserved=reserved, is_open=is_open)
    return list(merged.values())


def share_after(used: float) -> float:
    """Return the share that is left, rounded down so that a job with it fits."""
    return math.floor(round(10_000 * max(0.0, 1 - used), 6)) / 10_000
