"""Someone may restore an older ledger or account. What a job has spent is the most that any of its files shows."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError, safe_open

from dpclip.privacy.account import Account
from dpclip.privacy.entries import HELD_OUT, Entry
from dpclip.privacy.events import Event, Gaussian, PlanError, Steps, event_from_json, shortfall
from dpclip.privacy.ledger import Ledger
from dpclip.release import record
from dpclip.runs import fingerprints, ledger_copies
from dpclip.runs.accounts import job_details, refusing
from dpclip.runs.admission import read_members
from dpclip.runs.folder import RunFolder, logged_steps
from dpclip.utils.errors import UNREADABLE, UserError

logger = logging.getLogger(__name__)
LATER_SCORES = "later scores"  # the name of a run's `eval_ledger` in the account that adopted it


@refusing()
def catch_up_account(
    folder: RunFolder | None, account_id: str | None, named: Account | None = None, share: float = 0.0
) -> Account | None:
    """Find the account that paid for a run, and charge it whatever only the run's files show.

    Args:
        folder: The run's, if that is known.
        account_id: The account's id, as the run has it.
        named: The account that the user gave. Without one, it is sought where the run's ledger says.
        share: What a run that goes on has reserved.

    Returns:
        The account, or None if it has moved or `named` is another.
    """
    ledger = Ledger(folder.ledger, resume=True) if folder and folder.ledger.is_file() else None
    if named is None and ledger and ledger.book:
        with suppress(PlanError):  # it has moved
            named = Account(ledger.book.account)
    if named is None or named.id != account_id:
        return None
    if folder and ledger:
        run_id = ledger.book.entry if ledger.book else fingerprints.run_id(folder)
        books = {"run": (*ledger.events, *uncharged(folder, ledger.events, run_id))}
        scores = {HELD_OUT: tuple(held_out_events(folder)), LATER_SCORES: later_scores(folder)}
        books |= {name: events for name, events in scores.items() if events}
        details = job_details("train", folder.root.absolute())
        if folder.adopted.exists() and not named.find(run_id):
            raise PlanError(
                f"{named.folder} adopted {folder.root} and has no record of it, so it is an older copy. Restore the "
                "latest, or adopt the run again."
            )
        members = None if named.find(run_id) else read_members(folder.members)
        if named.catch_up(Entry(run_id, share, ledger.count, details, books, is_open=share > 0), members):
            logger.warning("%s knew less than %s, so the difference is charged.", named.folder, details["run"])
    return named


def catch_up_entry(account: Account, entry: Entry) -> None:
    """Bring `entry` up to date with its job's files, if they are still where it ran and this user may read them."""
    folder, run_id, sweep = RunFolder(entry.about["run"]), None, {}
    with suppress(OSError, PlanError, UserError):
        run_id = book.entry if (book := Ledger(folder.ledger, resume=True).book) else fingerprints.run_id(folder)
    if run_id == entry.id:
        catch_up_account(folder, account.id, account)
    with suppress(*UNREADABLE):
        sweep = dict(json.loads(folder.comparison.read_bytes()))
    if sweep.get("entry") == entry.id:
        require_sweep_recorded(account, sweep)


def require_sweep_recorded(account: Account, stored: Mapping[str, Any]) -> None:
    """Refuse an account that lacks a score of this `comparison.json`, which keeps no events that could be charged."""
    entry = account.find(stored["entry"])
    books = entry.books if entry else {}
    runs = {"base": stored.get("base")} | {f"candidate-{n}": run for n, run in enumerate(stored["runs"], start=1)}
    scored = [name for name, run in runs.items() if run and run["score"] is not None]
    if account.cap.per_unit:  # one ledger has their count, and then every score
        is_recorded = not scored or len(books.get(HELD_OUT, ())) > len(scored)
    else:
        is_recorded = all(_ends_with_a_score(books.get(name, ()), is_base=name == "base") for name in scored)
    if not is_recorded:
        raise PlanError(
            f"{account.folder} has no record of scores that this sweep has released, so it is an older copy. "
            "Restore the latest, or leave the sweep's share reserved."
        )


def _ends_with_a_score(book: Sequence[Event], *, is_base: bool) -> bool:
    """The base's follows a count, and a candidate's its steps. So does a later sketch, but it repeats the first."""
    if is_base:
        return len(book) > 1
    has_steps = any(isinstance(event, Steps) for event in book)
    return has_steps and isinstance(book[-1], Gaussian) and book[-1] not in book[:-1]


def uncharged(folder: RunFolder, ledger: Sequence[Event], run_id: str) -> list[Event]:
    """Return the events that the run's other files show, and that `ledger` lacks."""
    notes, missing = [*_metadata(folder), *logged_steps(folder.steps)], list[Event]()
    stored = {note[ledger_copies.KEY] for note in notes if isinstance(note.get(ledger_copies.KEY), str)}
    for shown in [*(ledger_copies.events_in(copy, run_id) for copy in stored), *_finished(folder)]:
        missing += shortfall([*ledger, *missing], shown)
    known = [*ledger, *missing]
    charges = max([_logged_by_format_1(notes, known), *(_saved_by_format_1(note, run_id) for note in notes)])
    if (behind := charges - sum(event.steps for event in known)) <= 0:
        return missing
    if not known or not isinstance(known[0], Steps):  # a number alone does not tell steps from a second sketch
        raise PlanError(f"{folder.ledger} is behind the run's other files. It must never be rolled back: restore it.")
    return [*missing, replace(known[0], steps=behind)]


def held_out_events(folder: RunFolder) -> list[Event]:
    """Return the events of the run's private scores, where they have a ledger of their own."""
    ledger, events = folder.held_out_ledger, list(Ledger(folder.ledger, resume=True).held_out)
    own = Ledger(ledger, resume=True).events if ledger.exists() else ()
    for shown in [own, *_finished(folder, "held_out_events")]:
        events += shortfall(events, shown)
    return events


def held_out_ledger(folder: RunFolder, parent: Ledger) -> Ledger:
    """Open the ledger of those scores, with all that any file shows, so that deleting some frees nothing."""
    ledger = Ledger(folder.held_out_ledger, resume=folder.held_out_ledger.exists(), parent=parent)
    if parent.book:
        ledger.link_account(replace(parent.book, name=HELD_OUT))
    ledger.charge(*shortfall(ledger.events, held_out_events(folder)))
    return ledger


def later_scores(folder: RunFolder) -> tuple[Event, ...]:
    """Return the events of the scores that `dpclip eval` released of the run's model, with no account."""
    return Ledger(folder.eval_ledger, resume=True).events if folder.eval_ledger.exists() else ()


def _metadata(folder: RunFolder) -> Iterator[dict[str, Any]]:
    for path in [*folder.checkpoints, *folder.private.glob("sketch*.safetensors")]:
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            yield file.metadata() or {}


def _finished(folder: RunFolder, field: str = "events") -> Iterator[list[Event]]:
    for path in (folder.result, folder.model / record.FILE_NAME):
        with suppress(*UNREADABLE):
            yield list(map(event_from_json, record.runs_of(json.loads(path.read_bytes()))[-1][field]))


def _saved_by_format_1(note: dict[str, Any], run_id: str) -> int:
    """Its checkpoints have a number of charges, and no copy of the ledger."""
    with suppress(ValueError, KeyError, TypeError):
        if (header := json.loads(note["dpclip"]))["run_id"] == run_id:
            return int(header["charges"])
    return 0


def _logged_by_format_1(notes: Sequence[dict[str, Any]], known: Sequence[Event]) -> int:
    """The fewest charges that its log allows. Step numbers skip what was given up for a second sketch."""
    steps = {note["step"] for note in notes if ledger_copies.KEY not in note and type(note.get("step")) is int}
    sketches = sum(not isinstance(event, Steps) for event in known)
    return sketches + len(steps) if sketches else max(steps, default=0)
