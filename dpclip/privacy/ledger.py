"""The record of what a run has spent. It is on disk before the spending happens."""

import json
import os
from dataclasses import replace
from pathlib import Path

from .events import Event, PlanError, Steps, event_from_json

FORMAT_VERSION = 1


class Ledger:
    """A list of events that only grows. The caller sees to it that one process at a time has it open.

    Without `resume`, it raises FileExistsError rather than start over another ledger.
    """

    def __init__(self, path: Path, *, resume: bool = False) -> None:
        self._path = path
        self.events: tuple[Event, ...] = _read(path) if resume else ()
        if not resume:
            if path.exists():
                raise FileExistsError(path)
            self._write(())

    def charge(self, *charged: Event) -> None:
        """Add all of the events durably, or none. If this raises, the caller must not go on to spend them."""
        if _read(self._path) != self.events:  # some network disks do not honour locks
            raise PlanError(f"Another run has charged {self._path}. Stop all but one, then resume that one.")
        events = self.events
        for event in charged:
            last = events[-1] if events else None
            if isinstance(last, Steps) and replace(last, steps=event.steps) == event:
                events = (*events[:-1], replace(last, steps=last.steps + event.steps))
            else:
                events = (*events, event)
        self._write(events)
        self.events = events

    def _write(self, events: tuple[Event, ...]) -> None:
        draft = self._path.with_suffix(".draft")
        with draft.open("w", encoding="utf-8") as file:
            json.dump({"format_version": FORMAT_VERSION, "events": [e.to_json() for e in events]}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        if os.name == "posix":  # the rename is durable only once its folder is
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def _read(path: Path) -> tuple[Event, ...]:
    try:
        stored = json.loads(path.read_bytes())
        events = tuple(map(event_from_json, stored["events"]))
        if stored == {"format_version": FORMAT_VERSION, "events": [event.to_json() for event in events]}:
            return events
    except (ValueError, KeyError, TypeError):
        pass
    raise PlanError(
        f"{path} is damaged or from a later dpclip, so what the run has spent is unknown. Restore it, or upgrade."
    )
