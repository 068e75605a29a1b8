"""Paying for a job from the account that its settings name."""

import getpass
import logging
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dpclip.config.data import UnitSettings, defined_unit
from dpclip.config.privacy import SpendingSettings
from dpclip.privacy.account import Account, Book, Entry
from dpclip.privacy.accounting import Cap, Room
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)


@contextmanager
def refusing() -> Iterator[None]:
    """`privacy/` knows no `UserError`."""
    try:
        yield
    except PlanError as error:
        raise UserError(str(error)) from error


@dataclass(frozen=True)
class Payment:
    """What a job asks of an account. Its methods may raise `PlanError`.

    What is left in an account steers later jobs, so the share that is reserved follows from public values alone.
    """

    account: Account
    config: SpendingSettings

    @classmethod
    def of(cls, config: SpendingSettings) -> "Payment | None":
        if config.account is None:
            return None
        with refusing():
            account = Account(config.account)
        if isinstance(config, UnitSettings) and defined_unit(config) != account.unit_column:
            column = account.unit_column
            unit, remedy = ("an image", "Drop") if column is None else (f"a value of {column!r}", "Give that as")
            raise UserError(
                f"In the account {account.folder} a unit is {unit}, and this job has another definition of a unit, "
                f"so its cost cannot be added. Nothing was spent. {remedy} --unit-column or --unit-pattern."
            )
        if isinstance(config, UnitSettings) and account.image_key and config.image_key not in (None, account.image_key):
            raise UserError(
                f"The account {account.folder} tells images apart by their {account.image_key}, and this job has "
                "another definition of a unit, so its cost cannot be added. Nothing was spent. Use --image-key "
                f"{account.image_key}."
            )
        if config.delta not in (None, account.cap.delta) and not _has_begun(config):
            raise UserError(
                f"The account {account.folder} has δ = {account.cap.delta:g} for all that it pays for, so this job "
                f"cannot have δ = {config.delta:g}. Nothing was spent. Drop --delta."
            )
        return cls(account, config)

    @property
    def name(self) -> tuple[str, Cap]:
        """As a `Run` knows its account."""
        return self.account.id, self.account.cap

    @property
    def nominal_epsilon(self) -> float | None:
        """Of which a count takes its part."""
        return self.config.share * self.account.cap.epsilon if self.config.share else self.config.epsilon

    def require_small_delta(self, units: int) -> None:
        if (delta := self.account.cap.delta) >= 1 / units:
            raise UserError(
                f"The account's δ of {delta:g} is not below 1/N for this data, so it would allow publishing whole "
                "records. Nothing was spent. An account for so many units needs a lower --delta."
            )

    def share_for(self, public_events: Sequence[Event] | None = None, count_epsilon: float = 0.0) -> float:
        """`public_events` are the job's, where they do not depend on a count that is yet to be drawn."""
        cap, config = self.account.cap, self.config
        if config.share:
            return config.share
        if public_events is not None:
            return cap.share_of(cap.room.cost(public_events, count_epsilon))
        assert config.epsilon is not None
        return cap.share_for_epsilon(config.epsilon)

    def room(self, count_epsilon: float = 0.0, *, is_public: bool = False) -> Room | None:
        """That the events must fit in. None for a plan that `is_public` and sets its own share."""
        if is_public and not self.config.share:
            return None
        return self.account.cap.part(self.share_for()).after(count_epsilon)

    def reserve(self, share: float, job: str, place: object, count: Count | None = None, entry_id: str = "") -> str:
        """Gives the entry's id."""
        accepted = {"accepted": " ".join(codes)} if (codes := vars(self.config).get("accept")) else {}
        entry = Entry(entry_id or uuid.uuid4().hex, share, count, about(job, place) | accepted)
        self.account.reserve(entry)
        return entry.id

    def book(self, entry_id: str, name: str = "run") -> Book:
        return Book(str(self.account.folder), entry_id, name)

    def statement(self) -> dict[str, Any]:
        """The fields of a run's statement that the account decides."""
        cap = self.account.cap
        own = {"accountant": "filter", "account": cap.to_json(), "account_id": self.account.id}
        return cap.to_json() | own | ({"account_orders": cap.room.orders} if cap.caps_order_2 else {})

    def summary(self, share: float) -> str:
        """It has no ε, which also depends on the base model."""
        free = math.floor(1000 * self.account.left) / 1000
        return f"The account pays {share:.1%} of its cap, of which {free:.1%} is free."


def account_that_paid(account_id: str, private: Path | None, named: Account | None) -> Account | None:
    """Find the account that paid for a run. If it is an older copy, it is charged what the run's ledger shows.

    Args:
        account_id: As the run's record has it.
        private: The run's private folder, if that is known.
        named: The account that the user gave. Without one, it is sought where the run's ledger says.
    """
    path = private / "ledger.json" if private else None
    ledger = Ledger(path, resume=True) if path and path.is_file() else None
    account = find_account(account_id, ledger, named)
    if account and private and ledger and (book := ledger.book):
        job, books = about("train", place_of(private.parent)), {book.name: ledger.events}
        charge_difference(account, Entry(book.entry, 0.0, ledger.count, job, books, False))
    return account


def find_account(account_id: str | None, ledger: Ledger | None, named: Account | None) -> Account | None:
    """`named`, or else the account where a run's ledger says, if that has this id."""
    if named is None and ledger and ledger.book:
        with suppress(PlanError):  # it has moved
            named = Account(ledger.book.account)
    return named if named and named.id == account_id else None


def charge_difference(account: Account, shown: Entry) -> None:
    """Charge an older copy of an account what a job's own files show, and say so."""
    if account.catch_up(shown):
        logger.warning("%s knew less than %s, so the difference is charged.", account.folder, shown.about["run"])


def place_of(output: object) -> Path:
    return Path(str(output)).expanduser().absolute()


def about(job: str, place: object) -> dict[str, str]:
    return {"who": _user(), "when": datetime.now(UTC).isoformat(timespec="seconds"), "job": job, "run": str(place)}


def _has_begun(config: SpendingSettings) -> bool:
    """Such a run or sweep must go on with the settings that it stored."""
    output = vars(config).get("output")
    return bool(output) and any((place_of(output) / "private" / n).exists() for n in ("ledger.json", "comparison.json"))


def _user() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return "unknown"
