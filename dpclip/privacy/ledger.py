"""The record of what a run has spent. It is on disk before the spending happens."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dpclip.privacy.account import Book
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, PlanError, event_from_json, extended, shortfall
from dpclip.privacy.storage import write_durably

FORMAT_VERSION = 3  # each is written in the first format that has its fields: 2 added the count, and 3 `held_out`


class Ledger:
    """A list of events that only grows. The caller sees to it that one process at a time has it open.

    Without `resume`, it raises FileExistsError rather than start over another ledger. A new ledger's `count` is
    charged by its first write. A ledger that names a `book` charges that account first, whoever opens it.

    The ledger of a run's held-out units has the run's own as its `parent`, whose `held_out` gets each event first.
    """

    def __init__(
        self, path: Path, *, resume: bool = False, count: Count | None = None, parent: "Ledger | None" = None
    ) -> None:
        self._path, self._parent = path, parent
        self.count, self.events, self.book, self.held_out = _read(path) if resume else (count, (), None, ())
        if not resume:
            if path.exists():
                raise FileExistsError(path)
            self._write(())

    def link_account(self, book: Book) -> None:
        """From now on. Each of the two takes over what only the other shows: either may be an older copy."""
        recorded = book.events()
        events = extended(recorded, shortfall(recorded, self.events))
        if events != recorded:
            book.record(recorded, events)
        self.book = book
        self._write(events)

    def charge(self, *charged: Event) -> None:
        """Add all of the events durably, or none. If this raises, the caller must not go on to spend them."""
        self._require_unchanged()
        events = extended(self.events, charged)
        if self._parent:
            self._parent.note_held_out(events)
        if self.book:
            self.book.record(self.events, events)
        self._write(events)

    def note_held_out(self, events: Sequence[Event]) -> None:
        """See to it that `held_out` has all of these."""
        self._require_unchanged()
        if missing := shortfall(self.held_out, events):
            self.held_out = extended(self.held_out, missing)
            self._write(self.events)

    def _require_unchanged(self) -> None:
        """Some network disks do not honour locks."""
        if _read(self._path) != (self.count, self.events, self.book, self.held_out):
            raise PlanError(f"Another run has charged {self._path}. Stop all but one, then resume that one.")

    def _write(self, events: tuple[Event, ...]) -> None:
        write_durably(self._path, _as_json(self.count, events, self.book, self.held_out))
        self.events = events


def _as_json(
    count: Count | None, events: Sequence[Event], book: Book | None, held_out: Sequence[Event]
) -> dict[str, Any]:
    counted = {"format_version": 2, "units": count.units, "count": count.to_json()} if count else {}
    paid = {"format_version": 2, "book": asdict(book)} if book else {}
    scored = {"format_version": FORMAT_VERSION, "held_out": [each.to_json() for each in held_out]} if held_out else {}
    return {"format_version": 1, **counted, **paid, **scored, "events": [event.to_json() for event in events]}


def _read(path: Path) -> tuple[Count | None, tuple[Event, ...], Book | None, tuple[Event, ...]]:
    try:
        stored = json.loads(path.read_bytes())
        events = tuple(map(event_from_json, stored["events"]))
        count = Count.from_json(stored["count"], stored["units"]) if "count" in stored else None
        book = Book(**stored["book"]) if "book" in stored else None
        held_out = tuple(map(event_from_json, stored.get("held_out", [])))
        if stored == _as_json(count, events, book, held_out):
            return count, events, book, held_out
    except (ValueError, KeyError, TypeError):
        pass
    raise PlanError(
        f"{path} is damaged or from a later dpclip, so what the run has spent is unknown. Restore it, or upgrade."
    )
