"""What a run has spent: the most that any of its files shows. Someone may have restored an older ledger."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError, safe_open

from dpclip.methods.base.sketch_file import SketchFile
from dpclip.privacy.events import Event, PlanError, Steps, event_from_json, shortfall
from dpclip.privacy.ledger import Ledger
from dpclip.release import record
from dpclip.runs import ledger_copies
from dpclip.runs.step_log import logged_steps
from dpclip.training.run_folder import RunFolder
from dpclip.utils.errors import UNREADABLE


def uncharged(folder: RunFolder, ledger: Sequence[Event], run_id: str) -> list[Event]:
    """The events that the run released, and that `ledger` lacks."""
    notes, missing = [*_metadata(folder), *logged_steps(folder.steps)], list[Event]()
    stored = {note[ledger_copies.KEY] for note in notes if isinstance(note.get(ledger_copies.KEY), str)}
    for shown in [*(ledger_copies.events_in(receipt, run_id) for receipt in stored), *_finished(folder)]:
        missing += shortfall([*ledger, *missing], shown)
    known = [*ledger, *missing]
    charges = max([_logged_by_format_1(notes, known), *(_saved_by_format_1(note, run_id) for note in notes)])
    if (behind := charges - sum(event.steps for event in known)) <= 0:
        return missing
    if not known or not isinstance(known[0], Steps):  # a number alone does not tell steps from a second sketch
        raise PlanError(f"{folder.ledger} is behind the run's other files. It must never be rolled back: restore it.")
    return [*missing, replace(known[0], steps=behind)]


def held_out_events(folder: RunFolder) -> list[Event]:
    """Those of its private scores, where no account paid."""
    ledger, events = folder.held_out_ledger, list(Ledger(folder.ledger, resume=True).held_out)
    own = Ledger(ledger, resume=True).events if ledger.exists() else ()
    for shown in [own, *_finished(folder, "held_out_events")]:
        events += shortfall(events, shown)
    return events


def held_out_ledger(folder: RunFolder, parent: Ledger) -> Ledger:
    """With every release that any of the run's files shows, so that deleting some of them frees nothing."""
    ledger = Ledger(folder.held_out_ledger, resume=folder.held_out_ledger.exists(), parent=parent)
    ledger.charge(*shortfall(ledger.events, held_out_events(folder)))
    return ledger


def _metadata(folder: RunFolder) -> Iterator[dict[str, Any]]:
    for path in [*folder.checkpoints, *SketchFile(folder.private).copies]:
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            yield file.metadata() or {}


def _finished(folder: RunFolder, field: str = "events") -> Iterator[list[Event]]:
    for path in (folder.result, folder.model / record.FILE_NAME):
        with suppress(*UNREADABLE):
            yield list(map(event_from_json, record.runs_of(json.loads(path.read_bytes()))[-1][field]))


def _saved_by_format_1(note: dict[str, Any], run_id: str) -> int:
    """Its checkpoints have a number of charges, and no receipt."""
    with suppress(ValueError, KeyError, TypeError):
        if (header := json.loads(note["dpclip"]))["run_id"] == run_id:
            return int(header["charges"])
    return 0


def _logged_by_format_1(notes: Sequence[dict[str, Any]], known: Sequence[Event]) -> int:
    """The fewest charges that its log allows. Step numbers skip what was given up for a second sketch."""
    steps = {note["step"] for note in notes if ledger_copies.KEY not in note and type(note.get("step")) is int}
    sketches = sum(not isinstance(event, Steps) for event in known)
    return sketches + len(steps) if sketches else max(steps, default=0)
