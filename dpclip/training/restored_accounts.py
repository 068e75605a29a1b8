"""An account may be an older copy that someone restored. A job's own files then show more than it does."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dpclip.privacy.account import Account, Entry
from dpclip.privacy.events import Event, Gaussian, PlanError, Steps
from dpclip.privacy.ledger import Ledger
from dpclip.runs.accounts import about, charge_difference, find_account, place_of
from dpclip.training import identity
from dpclip.training.run_folder import RunFolder
from dpclip.training.spending import uncharged
from dpclip.utils.errors import UNREADABLE


def charge_account(folder: RunFolder, account: Account | None = None, share: float = 0.0) -> None:
    """Bring the account that paid up to date with the run: someone may have restored an older copy of it.

    With no `account`, it is the one that the ledger names, if that is still there. `share` is of a run that goes on.
    """
    ledger = Ledger(folder.ledger, resume=True)
    run_id = identity.run_id(folder.fingerprints)
    if account := find_account(json.loads(folder.fingerprints.read_bytes()).get("account"), ledger, account):
        events = (*ledger.events, *uncharged(folder, ledger.events, run_id))
        entry = Entry(run_id, share, ledger.count, about("train", place_of(folder.root)), {"run": events}, share > 0)
        charge_difference(account, entry)


def catch_up_entry(account: Account, entry: Entry) -> None:
    """With the job's files, if they are still where it ran, and this user may read them."""
    private, ledger, sweep = Path(entry.about["run"], "private"), None, None
    with suppress(OSError, PlanError):
        ledger = Ledger(private / "ledger.json", resume=True)
    if ledger and ledger.book and ledger.book.entry == entry.id:
        charge_difference(account, replace(entry, books={ledger.book.name: ledger.events}))
    with suppress(*UNREADABLE):
        sweep = dict(json.loads((private / "comparison.json").read_bytes()))
    if sweep and sweep.get("entry") == entry.id:
        require_sweep_recorded(account, sweep)


def require_sweep_recorded(account: Account, stored: Mapping[str, Any]) -> None:
    """Refuse an account that lacks a score of this `comparison.json`, which keeps no events that could be charged."""
    entry = account.find(stored["entry"])
    books = entry.books if entry else {}
    runs = {"base": stored.get("base")} | {f"candidate-{n}": run for n, run in enumerate(stored["runs"], start=1)}
    for name, run in runs.items():
        if run and run["score"] is not None and not _ends_with_a_score(books.get(name, ()), is_base=name == "base"):
            raise PlanError(
                f"{account.folder} has no record of scores that this sweep has released, so it is an older copy. "
                "Restore the latest, or leave the sweep's share reserved."
            )


def _ends_with_a_score(book: Sequence[Event], *, is_base: bool) -> bool:
    """The base's follows a count, and a candidate's its steps. So does a later sketch, but it repeats the first."""
    if is_base:
        return len(book) > 1
    return (
        any(isinstance(event, Steps) for event in book) and isinstance(book[-1], Gaussian) and book[-1] not in book[:-1]
    )
