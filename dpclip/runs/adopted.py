"""The mark in the folder of a run that an account adopted. Its release stays as it was written."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpclip.privacy.account import Account
from dpclip.privacy.ledger import Ledger
from dpclip.release import record
from dpclip.release.record import Record
from dpclip.runs import fingerprints
from dpclip.runs.accounts import account_statement, refusing
from dpclip.runs.folder import RunFolder, read_own, write_own
from dpclip.utils.errors import UserError


def write_mark(folder: RunFolder, account: Account, runs: int) -> None:
    """Note that `account` has paid for the last so many `runs` of the folder's model."""
    write_own(folder.adopted, fingerprints.run_id(folder), {"runs": runs, "statement": account_statement(account)})


def adopter_of(folder: RunFolder | None) -> str | None:
    """Return the id of the account that adopted a run, if one did."""
    return _mark(folder).get("statement", {}).get("account_id")


@refusing()
def is_adopted_by(folder: RunFolder, path: str) -> bool:
    """Return whether the account at `path` adopted a run. Refuse if the run's ledger would charge it elsewhere."""
    if adopter_of(folder) != (account := Account(path)).id:
        return False
    if not ((book := Ledger(folder.ledger, resume=True).book) and Path(book.account) == account.folder):
        raise UserError(f"The account has moved since it adopted {folder.root}. First repeat `dpclip account adopt`.")
    return True


def with_adoption(runs: Sequence[Record], folder: RunFolder | None) -> list[Record]:
    """Return the `runs` of the model in `folder`, where those that an account adopted state its cap."""
    mark = _mark(folder)
    first = len(runs) - mark.get("runs", 0)
    return [record.adopted(run, mark["statement"]) if place >= first else run for place, run in enumerate(runs)]


def _mark(folder: RunFolder | None) -> dict[str, Any]:
    with suppress(UserError):
        if folder and folder.adopted.is_file():
            return read_own(folder.adopted, fingerprints.run_id(folder))
    return {}
