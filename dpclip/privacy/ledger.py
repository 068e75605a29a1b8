"""The record of what a run has spent. Each charge is on disk before the release that it pays for."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dpclip.privacy.account import Book
from dpclip.privacy.account_files import write_durably
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, PlanError, event_from_json, extended, union


class Ledger:
    """A file with a run's `count` and its `events`, which only grow. One process at a time may have it open.

    Args:
        path: The file. Without `resume` it is created, and FileExistsError keeps another ledger from being reset.
        resume: Open the file that is there.
        count: A new ledger's N, which its first write charges.
        parent: For the ledger of a run's held-out units, the run's own. Its `held_out` gets each event first, so
            that deleting this file frees nothing.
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
        """Charge an account first from now on, whoever opens the file.

        Either of the two may be an older copy, so each takes over what only the other shows.
        """
        recorded = book.events()
        events = union(recorded, self.events)
        if events != recorded:
            book.record(recorded, events)
        self.book = book
        self._write(events)

    def name_account(self, book: Book) -> None:
        """Charge `book` first from now on, though it may be closed. It must already have these events."""
        self.book = book
        self._write(self.events)

    def charge(self, *charged: Event) -> None:
        """Add all of the events durably, or none. If this raises, the caller must not make their releases."""
        self._require_unchanged()
        events = extended(self.events, charged)
        if self._parent:
            self._parent.note_held_out(events)
        if self.book:
            self.book.record(self.events, events)
        self._write(events)

    def note_held_out(self, events: Sequence[Event]) -> None:
        """Add to `held_out` whatever it lacks of these events."""
        self._require_unchanged()
        if (held_out := union(self.held_out, events)) != self.held_out:
            self.held_out = held_out
            self._write(self.events)

    def _require_unchanged(self) -> None:
        if _read(self._path) != (self.count, self.events, self.book, self.held_out):  # some network disks ignore locks
            raise PlanError(f"Another run has charged {self._path}. Stop all but one, then resume that one.")

    def _write(self, events: tuple[Event, ...]) -> None:
        write_durably(self._path, json.dumps(_as_json(self.count, events, self.book, self.held_out)).encode())
        self.events = events


def _as_json(
    count: Count | None, events: Sequence[Event], book: Book | None, held_out: Sequence[Event]
) -> dict[str, Any]:
    """The file's contents, in the oldest format that has their fields."""
    stored: dict[str, Any] = {"format_version": 1}
    if count:
        stored |= {"format_version": 2, "units": count.units, "count": count.to_json()}
    if book:
        stored |= {"format_version": 2, "book": asdict(book)}
    if held_out:
        stored |= {"format_version": 3, "held_out": [event.to_json() for event in held_out]}
    return stored | {"events": [event.to_json() for event in events]}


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
