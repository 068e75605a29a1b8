"""What an account allows a job: its share of the cap, and the room that its plan must fit in."""

import getpass
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from dpclip.config.commands import DPConfig, EvalConfig, PlanConfig, PrototypeConfig
from dpclip.config.data import defined_unit
from dpclip.config.method import BudgetConfig
from dpclip.privacy.account import HELD_OUT_PART, Account
from dpclip.privacy.accounting import Cap, Room
from dpclip.privacy.events import Event, PlanError
from dpclip.release.record import same_unit
from dpclip.utils.errors import UserError

PaidConfig = BudgetConfig | PrototypeConfig | EvalConfig
Budget = TypeVar("Budget", bound=BudgetConfig)


@contextmanager
def refusing() -> Iterator[None]:
    """Turn a `PlanError` into a `UserError`, which `privacy/` does not import."""
    try:
        yield
    except PlanError as error:
        raise UserError(str(error)) from error


@dataclass(frozen=True)
class Payment:
    """A job's settings, and the account that they name. Its methods may raise `PlanError`.

    What is left in an account steers later jobs, so the share that is reserved follows from public values alone.
    """

    account: Account
    config: PaidConfig

    @classmethod
    def of(cls, config: PaidConfig) -> "Payment | None":
        """Read the account of `config`, if it has one, and refuse a job with another unit or δ."""
        if config.account is None:
            return None
        with refusing():
            account = Account(config.account)
        other_unit = "and this job has another definition of a unit, so its cost cannot be added. Nothing was spent."
        is_unnamed = isinstance(config, PlanConfig) and not defined_unit(config)  # a plan need not name its unit
        if not same_unit(defined_unit(config), column := account.unit_column) and not is_unnamed:
            unit, remedy = ("an image", "Drop") if column is None else (f"a value of {column!r}", "Give that as")
            raise UserError(
                f"In the account {account.folder} a unit is {unit}, {other_unit} {remedy} --unit-column or "
                "--unit-pattern."
            )
        if (key := account.image_key) and config.image_key not in (None, key):
            raise UserError(
                f"The account {account.folder} tells images apart by their {key}, {other_unit} Use --image-key {key}."
            )
        if config.delta not in (None, account.cap.delta) and not _has_begun(config):
            raise UserError(
                f"The account {account.folder} has δ = {account.cap.delta:g} for all that it pays for, so this job "
                f"cannot have δ = {config.delta:g}. Nothing was spent. Drop --delta."
            )
        if account.cap.per_unit and not (config.share or config.epsilon):
            raise UserError(
                f"In the account {account.folder} each unit has its own cap, so a job's cost is fixed before it reads "
                "any data. Nothing was spent. Give --share, and no --noise-multiplier."
            )
        return cls(account, config)

    @property
    def name(self) -> tuple[str, Cap]:
        """The account's id and cap, as a `Run` holds them."""
        return self.account.id, self.account.cap

    @property
    def nominal_epsilon(self) -> float | None:
        """The ε of which the job's count takes its part."""
        return self.config.share * self.account.cap.epsilon if self.config.share else self.config.epsilon

    def require_small_delta(self, units: int) -> None:
        """Refuse data with so many `units` that the account's δ is not below 1/N."""
        if (delta := self.account.cap.delta) >= 1 / units:
            raise UserError(
                f"The account's δ of {delta:g} is not below 1/N for this data, so it would allow publishing whole "
                "records. Nothing was spent. An account for so many units needs a lower --delta."
            )

    def share_for(self, public_events: Sequence[Event] | None = None, count_epsilon: float = 0.0) -> float:
        """Return the share to reserve. `public_events` are the job's, if no count that is yet to come changes them."""
        cap, config = self.account.cap, self.config
        if config.share:
            return config.share
        if public_events is not None and not cap.per_unit:
            return cap.share_of(cap.room.cost(public_events, count_epsilon))
        assert config.epsilon is not None
        return cap.share_for_epsilon(config.epsilon)

    def room(self, count_epsilon: float = 0.0, *, is_public: bool = False) -> Room | None:
        """Return the room that is left after the count, or None for a plan that `is_public` and sets its own share."""
        if is_public and not (self.config.share or self.account.cap.per_unit):
            return None
        return self.account.cap.part(self.share_for()).after(count_epsilon)

    @property
    def held_out_room(self) -> Room | None:
        """What a per-unit job's held-out units pay for their scores. Otherwise those come out of `room`."""
        return self.account.cap.part(HELD_OUT_PART * self.share_for()) if self.account.cap.per_unit else None

    def summary(self, share: float) -> str:
        """Say what `share` takes of the account."""
        free = math.floor(1000 * self.account.left) / 1000
        if self.account.cap.per_unit:
            return f"Each unit that can afford it pays {share:.1%} of its own cap. A new one has {free:.1%}."
        return f"The account pays {share:.1%} of its cap, of which {free:.1%} is free."


def account_statement(account: Account) -> dict[str, Any]:
    """Return the fields of a run's statement that the account which pays for it decides."""
    cap = account.cap
    own: dict[str, Any] = {**cap.to_json(), "accountant": "filter", "account": cap.to_json(), "account_id": account.id}
    own |= {"account_orders": cap.room.orders} if cap.caps_order_2 else {}
    return own | ({"account_per_unit": True} if cap.per_unit else {})


def scores_are_apart(config: BudgetConfig) -> bool:
    """Return whether --private-scores have a budget and a ledger of their own. A plain account adds them instead."""
    return config.private_scores and not ((payment := Payment.of(config)) and not payment.account.cap.per_unit)


@refusing()
def with_share(config: Budget, stored_share: float | None = None) -> Budget:
    """Return `config` with a --share, if it has an account and only --max-advantage: all that is left.

    The cap alone sets the advantage, so that is the largest budget. A resumed run keeps its `stored_share`.
    """
    if not (config.account and config.max_advantage) or config.share or (payment := Payment.of(config)) is None:
        return config
    if not (share := stored_share or payment.account.standing.next_share):
        payment.account.require_room(1.0)
    return replace(config, share=share)


def job_details(kind: str, place: object, accepted: Sequence[str] = ()) -> dict[str, str]:
    """Return who ran a job, when and where, for an account's private history."""
    user = "unknown"
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    details = {"who": user, "when": datetime.now(UTC).isoformat(timespec="seconds"), "job": kind, "run": str(place)}
    return details | ({"accepted": " ".join(accepted)} if accepted else {})


def _has_begun(config: PaidConfig) -> bool:
    """Such a run or sweep must go on with the settings that it stored."""
    if not (isinstance(config, DPConfig) and config.output):
        return False
    private = Path(config.output, "private").expanduser()
    return (private / "ledger.json").exists() or (private / "comparison.json").exists()
