"""An account: a folder that a data set's owners share, with its cap and all that each job reserved and spent."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpclip.privacy.account_files import FILE_NAME, checksum, locked, write_durably
from dpclip.privacy.accounting import Cap
from dpclip.privacy.entries import Entry, Standing, share_after, used_by_all, with_entries
from dpclip.privacy.events import Event, PlanError, SelectiveGaussian, shortfall, union
from dpclip.privacy.roster import Mask, Members, Roster

# An account keeps its format. That of format 1 caps one order, and its images go by their paths. That of format 3 is
# per-unit, which an earlier dpclip must refuse.
FORMAT_VERSION, _PER_UNIT_FORMAT = 2, 3
HELD_OUT_PART = 0.15  # of a per-unit job's share, which its held-out units pay for their scores


class Account:
    """The account at `path`, as it stood when it was last read. Any number of processes may have it.

    Guarantee:
        Every change is made under a lock, and is on disk before it returns. No reservation takes the shares at any
        order past 1, and no entry is charged more than it reserved. So if each release is recorded first, all of them
        together are (ε, δ)-DP at the `cap`, for units that are defined by `unit_column` and `image_key`.

        With `cap.per_unit`, that holds for each unit by itself (the individual filter of Feldman and Zrnic). A job
        must then read no unit but its `Members`, and its share must be fixed before it reads any.
    """

    entries: list[Entry]

    def __init__(self, path: str | Path) -> None:
        self.folder = Path(path).expanduser().resolve()
        self._read()

    @classmethod
    def create(cls, path: str | Path, cap: Cap, unit_column: str | None, image_key: str = "bytes") -> "Account":
        """Open a new account, and return it.

        Args:
            path: A folder that is missing or empty.
            cap: The guarantee for all jobs together. It can never be changed.
            unit_column: The column or pattern that defines a unit, or None where a unit is an image.
            image_key: How images are then told apart: "bytes" or "path".
        """
        folder = Path(path).expanduser()
        taken = PlanError(f"{folder} is in use, and an account's cap is never changed or reset. Choose a new folder.")
        if folder.is_file() or any(folder.glob("*")):
            raise taken
        with locked(folder, create=True) as file:
            if file.exists():
                raise taken
            stored_cap = {name: value for name, value in asdict(cap).items() if name != "per_unit" or value}
            header = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, "cap": stored_cap, "home": str(file)}
            header |= {"unit_column": unit_column, "image_key": None if unit_column else image_key}
            if cap.per_unit:
                header |= {"format_version": _PER_UNIT_FORMAT, "roster": _write_roster(file, Roster())}
            _write(file, header, cap, [])
        return cls(folder)

    @property
    def used(self) -> float:
        """The share of the cap that every unit, present or future, has reserved or spent. A share is not an ε."""
        return used_by_all(self.cap, self.entries)

    @cached_property
    def roster(self) -> Roster:
        """The units of a per-unit account."""
        file = _roster_file((self.folder / FILE_NAME).resolve(), self._header["roster"])
        try:
            content = file.read_bytes()
            if hashlib.sha256(content).hexdigest() != self._header["roster"]:
                raise OSError(0, "it is damaged or edited")
        except OSError as error:
            raise PlanError(
                f"Cannot read {file} ({error.strerror}), so what each unit has spent is unknown. Check its "
                "permissions, or restore the latest copy of the account's whole folder."
            ) from error
        return Roster.from_bytes(content)

    def used_by_unit(self) -> NDArray[np.float64]:
        """Return the share that each row of the `roster` has reserved or spent, and last that of a new unit."""
        return self.used + self.roster.used(self.entries)

    def can_pay(self, members: Members, share: float) -> Mask:
        """Return which of the members can afford their part in a job of this `share`, and are not forgotten."""
        used = self.used_by_unit()[self.roster.rows(members.keys)]
        costs = np.where(members.is_held_out, HELD_OUT_PART * share, share)
        return (used + costs <= Cap.MOST_SHARES) & ~self.roster.is_forgotten(members)

    @property
    def standing(self) -> Standing:
        """Each change stores it, to spare a reader the accountant's import. An earlier dpclip leaves it behind."""
        stored = self._header.get("standing", {}).get(checksum([entry.to_json() for entry in self.entries]))
        return Standing(**stored) if stored else Standing.of(self.cap, self.entries)

    @property
    def is_overdrawn(self) -> bool:
        """Whether more than the cap is spent, which only `catch_up` can cause."""
        return not self.cap.holds(self._most_used())

    @property
    def left(self) -> float:
        return max(0.0, 1 - self.used)

    def fits(self, share: float) -> bool:
        """Return whether this share of the cap is still free, in a per-unit account for a new unit."""
        return self.cap.holds(self.used + share)

    def require_room(self, share: float) -> None:
        """Refuse a job whose share of the cap is not free."""
        if self.cap.per_unit and self.is_overdrawn:
            raise PlanError(
                f"An older copy of the account {self.folder} was spent from, so the cap does NOT hold for some units, "
                "and no card could state it. It pays for no more. Nothing was spent."
            )
        if self.fits(share):
            return
        most = share_after(self.used)
        remedy = f"Use --share {most:g} or less" if most else "Its budget is used up"
        if any(entry.is_open for entry in self.entries):
            remedy += ". `dpclip account refund` frees what an abandoned job has not spent"
        raise PlanError(
            f"This job does not fit in the account {self.folder}: it needs {share:.2%} of the cap, and {most:.2%} is "
            f"left. Nothing was spent. {remedy}."
        )

    def find(self, entry_id: str) -> Entry | None:
        """Return the job with this id, or None."""
        return next((entry for entry in self.entries if entry.id == entry_id), None)

    def reserve(self, entry: Entry, members: Members | None = None, *, accepts_twins: bool = False) -> None:
        """Add a job and charge its count, which must not have been used yet. Refuse it if its share is not free.

        Args:
            entry: The job.
            members: For a per-unit account, the units that pay. It is refused unless they all can.
            accepts_twins: Whether a new key may differ from a known one in its spelling alone.
        """
        with self._changing():
            self.require_room(entry.reserved)
            if self.find(entry.id):
                raise PlanError(f"{self.folder} already has this job. Continue it with --resume.")
            if members is not None:
                has_twins = not accepts_twins and self.roster.twins(members).any()
                if has_twins or not self.can_pay(members, entry.reserved).all():
                    raise PlanError(
                        f"Since this job read its data, {self.folder} has charged or forgotten some of its units. "
                        "Nothing was spent. Repeat the command."
                    )
            self._require_covered(self._add(entry, members))

    def adopt(self, entries: Sequence[Entry]) -> None:
        """Charge every unit, present or future, for all that is new here of these earlier jobs, or refuse."""
        with self._changing():
            merged = with_entries(self.entries, entries)
            if [entry.books for entry in merged] == [entry.books for entry in self.entries]:
                return
            if not all(entry.charges_all for entry in self.entries):
                raise PlanError(
                    f"{self.folder} has a cap for each unit and has paid for a job, so it can adopt no more. Nothing "
                    "was charged. A model that is trained on from such a run has that run's ε added to the cap."
                )
            if not self.cap.holds(used := used_by_all(self.cap, merged)):
                raise PlanError(
                    f"These runs do not fit in the account {self.folder}: they need {used - self.used:.2%} of the cap, "
                    f"and {self.left:.2%} is left. Nothing was charged, and its cap does not cover them."
                )
            self.entries = merged

    def forget(self, unit: Members) -> None:
        """Keep a unit of a per-unit account out of all jobs that have not yet reserved it."""
        with self._changing():
            self._store(self.roster.forgetting(unit))

    def record(self, entry_id: str, book: str, before: Sequence[Event], after: Sequence[Event]) -> None:
        """Store the events of one of a job's ledgers, before their release. Refuse to pass the job's reservation.

        Args:
            entry_id: The job, which must be open.
            book: The ledger's name.
            before: Its events as the caller last saw them. They must match, so that two copies cannot both go on.
            after: All of its events, the new ones included.
        """
        with self._changing():
            entry = self.open_entry(entry_id)
            if entry.books.get(book, ()) != tuple(before):
                raise PlanError(
                    f"A copy of this run has charged {self.folder}, or that account was restored. Stop all but one "
                    "copy, and resume that."
                )
            entry.books[book] = tuple(after)
            self._require_covered(entry)

    def catch_up(self, shown: Entry, members: Members | None = None) -> bool:
        """Charge what a job's own files show and this account, an older copy, lacks. Return whether there was any.

        That is spent already, so it is recorded even past the cap, and only then does this raise. A per-unit account
        that does not know the job needs its `members`.
        """
        self._read()
        own = self.find(shown.id)
        if own and not any(shortfall(own.books.get(name, ()), events) for name, events in shown.books.items()):
            return False
        with self._changing():
            must_end = False
            if (own := self.find(shown.id)) is None:
                own = self._add(replace(shown, books={}), members)
                must_end = not shown.is_open or self.is_overdrawn
            for name, events in shown.books.items():
                own.books[name] = union(own.books.get(name, ()), events)
            if must_end or not (own.charges_all or own.is_covered(self.cap)):
                own.end(self.cap)
        if self.is_overdrawn:
            raise PlanError(
                f"The account {self.folder} is an older copy, and has paid for other jobs since. With this one, "
                f"{self._most_used():.1%} of the cap is spent, so the cap does NOT hold for all of them. It pays for "
                "no more."
            )
        return True

    def close(self, entry_id: str, *, is_finished: bool = True) -> None:
        """End a job for good, and free what it has not spent.

        The members of a per-unit job that `is_finished` pay all of its share, since what it spent follows from N.
        """
        with self._changing():
            if (entry := self.find(entry_id)) and entry.is_open:
                entry.is_open = False
                if not is_finished:
                    entry.end(self.cap)

    def refund(self, entry_id: str) -> None:
        """Close a job at its owner's request. Refuse one that is midway through selective release."""
        with self._changing():
            entry = self.find(entry_id)
            assert entry is not None
            events = (event for book in entry.books.values() for event in book)
            if entry.is_open and any(isinstance(event, SelectiveGaussian) for event in events):
                raise PlanError(
                    "A refund would show how many steps selective release had accepted by now, which the cap does not "
                    "cover. Finish that job with --resume, or leave its share reserved."
                )
            if entry.is_open:
                entry.end(self.cap)

    def open_entry(self, entry_id: str) -> Entry:
        """Return the job with this id. Refuse one that is unknown or closed."""
        if (entry := self.find(entry_id)) is None:
            raise PlanError(
                f"{self.folder} has no record of this job. An account must never be rolled back: restore the latest."
            )
        if not entry.is_open:
            raise PlanError(
                f"In {self.folder} this job has finished or was refunded, so it can spend no more. `dpclip export` "
                "still gives a run's last checkpoint. For a new job, choose another --output."
            )
        return entry

    def _most_used(self) -> float:
        return float(self.used_by_unit().max()) if self.cap.per_unit else self.used

    def _add(self, entry: Entry, members: Members | None) -> Entry:
        if self.cap.per_unit:
            if members is None:
                raise PlanError(
                    f"{self.folder} has no record of this job, and nothing shows which units it charged. An account "
                    "must never be rolled back: restore the latest."
                )
            entry = replace(entry, held_out=HELD_OUT_PART * entry.reserved * bool(members.is_held_out.any()))
            self._store(self.roster.with_job(entry.id, members))
        self.entries.append(entry)
        return entry

    def _store(self, roster: Roster) -> None:
        """The roster counts only once the account's file names it, so a crash leaves the old state or the new."""
        file, previous = (self.folder / FILE_NAME).resolve(), self._header["roster"]
        self.roster, self._header["roster"] = roster, _write_roster(file, roster)
        kept = [_roster_file(file, digest) for digest in (previous, self._header["roster"])]  # a reader has no lock
        for old in set(file.parent.glob("roster-*")).difference(kept):
            old.unlink()

    def _require_covered(self, entry: Entry) -> None:
        if not entry.is_covered(self.cap):
            raise PlanError(f"This release would pass the job's reservation in {self.folder}, so it is not made.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Locks and reads the file, and writes it back unless the block raises."""
        with locked(self.folder) as file:
            self._read()
            self._require_only_copy(file)
            yield
            home = {"home": str(file)} if "home" in self._header else {}
            _write(file, self._header | home, self.cap, self.entries)

    def _require_only_copy(self, file: Path) -> None:
        """Two files with one balance could each spend it. `home` is where the account was last changed."""
        if file.stat().st_nlink > 1:
            raise PlanError(
                f"{file} has a second name (a hard link), which would keep the old balance, so nothing more is spent. "
                "Delete the other name, or make it a symbolic link."
            )
        home = Path(self._header.get("home", file))
        is_copy = False
        with suppress(OSError, ValueError, KeyError, TypeError):  # it was moved, or has another path on this machine
            is_copy = not home.samefile(file) and json.loads(home.read_bytes())["id"] == self.id
        if is_copy:
            raise PlanError(
                f"{self.folder} is a copy of the account {home.parent}, and both could spend the same budget, so "
                "nothing more is spent. Use that one, or delete it if the account has moved."
            )

    def _read(self) -> None:
        file = self.folder / FILE_NAME
        vars(self).pop("roster", None)
        try:
            stored = json.loads(file.read_bytes())
            if stored.pop("checksum") != checksum(stored) or not 1 <= stored["format_version"] <= _PER_UNIT_FORMAT:
                raise ValueError
            self.id: str = stored["id"]
            self.cap = Cap(**{"caps_order_2": False} | stored["cap"])
            self.unit_column = stored["unit_column"]
            self.image_key = None if self.unit_column else stored.get("image_key", "path")
            self.entries = list(map(Entry.from_json, stored.pop("entries")))
            self._header: dict[str, Any] = stored
        except OSError as error:
            raise PlanError(
                f"Cannot read an account at {self.folder} ({error.strerror}). Check the path and its permissions, "
                "restore it if it is lost, or open a first one with `dpclip account open`."
            ) from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise PlanError(
                f"The account {file} is damaged, edited or from a later dpclip, so what it has spent is unknown. "
                "Restore its latest copy, or upgrade."
            ) from error


@dataclass(frozen=True)
class Book:
    """Where an account keeps one ledger's events: the account's path, the job's id, and the ledger's name."""

    account: str
    entry: str
    name: str

    def events(self) -> tuple[Event, ...]:
        """Return the events that the account has for this ledger."""
        return Account(self.account).open_entry(self.entry).books.get(self.name, ())

    def record(self, before: Sequence[Event], after: Sequence[Event]) -> None:
        """Store this ledger's events in the account, as `Account.record` does."""
        Account(self.account).record(self.entry, self.name, before, after)


def _write(file: Path, header: dict[str, Any], cap: Cap, entries: Sequence[Entry]) -> None:
    listed = [entry.to_json() for entry in entries]
    stored = header | {"standing": {checksum(listed): asdict(Standing.of(cap, entries))}, "entries": listed}
    write_durably(file, json.dumps(stored | {"checksum": checksum(stored)}).encode(), shared=True)


def _write_roster(file: Path, roster: Roster) -> str:
    """Write it beside the account's `file`, and return its digest."""
    digest = hashlib.sha256(content := roster.to_bytes()).hexdigest()
    write_durably(_roster_file(file, digest), content, shared=True)
    return digest


def _roster_file(file: Path, digest: str) -> Path:
    return file.with_name(f"roster-{digest[:16]}.npz")
