"""An account: a folder that a data set's owners share, with its cap and all that was reserved and charged."""

import hashlib
import json
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dpclip.privacy.accounting import Cap
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, PlanError, SelectiveGaussian, event_from_json, extended, shortfall
from dpclip.privacy.storage import SHARED_FILE_MODE, share_with_group, write_durably

FORMAT_VERSION = 2  # an account of format 1 stays so: it caps one order, and its images go by their paths
_FILE_NAME, _LOCK_SECONDS = "account.json", 120
_FOLDER_MODE = 0o2770  # its history is private, its owners may be a group, and its files get that group


@dataclass
class Entry:
    """One job. While it `is_open` it holds all of the share that it `reserved`, and afterwards what it spent."""

    id: str
    reserved: float
    count: Count | None
    about: dict[str, str]  # who, when and what, for people
    books: dict[str, tuple[Event, ...]] = field(default_factory=dict)  # the events of each of its ledgers
    is_open: bool = True

    def costs(self, cap: Cap) -> list[float]:
        events = [event for book in self.books.values() for event in book]
        return cap.room.costs(events, self.count.epsilon if self.count else 0.0)

    def cost(self, cap: Cap) -> float:
        return max(self.costs(cap))

    def share(self, cap: Cap) -> float:
        return self.reserved if self.is_open else self.cost(cap) / cap.room.size

    def to_json(self) -> dict[str, Any]:
        count = self.count and {"units": self.count.units, "count": self.count.to_json()}
        books = {name: [event.to_json() for event in events] for name, events in self.books.items()}
        return vars(self) | {"count": count, "books": books}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Entry":
        count = stored["count"] and Count.from_json(stored["count"]["count"], stored["count"]["units"])
        books = {name: tuple(map(event_from_json, events)) for name, events in stored["books"].items()}
        return cls(stored["id"], stored["reserved"], count, stored["about"], books, stored["is_open"])


class Account:
    """The account at `path`, as it stood when it was last read. Any number of processes may have it.

    Guarantee:
        Every change is made under a lock, and is on disk before it returns. No reservation takes the shares at any
        order past 1, and no entry is charged more than it reserved. So if each release is recorded first, all of them
        together are (ε, δ)-DP at the `cap`, for units that are defined by `unit_column` and `image_key`.
    """

    def __init__(self, path: str | Path) -> None:
        self.folder = Path(path).expanduser().resolve()
        self._read()

    @classmethod
    def create(cls, path: str | Path, cap: Cap, unit_column: str | None, image_key: str = "bytes") -> "Account":
        folder = Path(path).expanduser()
        taken = PlanError(f"{folder} is in use, and an account's cap is never changed or reset. Choose a new folder.")
        if folder.is_file() or any(folder.glob("*")):
            raise taken
        with _locked(folder, create=True) as file:
            if file.exists():
                raise taken
            terms = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, "cap": asdict(cap), "home": str(file)}
            _write(file, terms | {"unit_column": unit_column, "image_key": None if unit_column else image_key}, [])
        return cls(folder)

    @property
    def used(self) -> float:
        """A share of the cap, at the order where that is larger. It is no ε."""
        reserved = math.fsum(entry.reserved for entry in self.entries if entry.is_open)
        return reserved + self.cap.share_used(entry.costs(self.cap) for entry in self.entries if not entry.is_open)

    @property
    def is_overdrawn(self) -> bool:
        """Only `catch_up` can make it so."""
        return not self.fits(0.0)

    @property
    def left(self) -> float:
        return max(0.0, 1 - self.used)

    def fits(self, share: float) -> bool:
        return self.cap.holds(self.used + share)

    def require_room(self, share: float) -> None:
        if self.fits(share):
            return
        most = math.floor(round(10_000 * self.left, 6)) / 10_000
        remedy = f"Use --share {most:g} or less" if most else "Its budget is used up"
        if any(entry.is_open for entry in self.entries):
            remedy += ". `dpclip account refund` frees what an abandoned job has not spent"
        raise PlanError(
            f"This job does not fit in the account {self.folder}: it needs {share:.2%} of the cap, and {most:.2%} is "
            f"left. Nothing was spent. {remedy}."
        )

    def find(self, entry_id: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.id == entry_id), None)

    def reserve(self, entry: Entry) -> None:
        """This also charges its count, which must not have been used for anything yet."""
        with self._changing():
            self.require_room(entry.reserved)
            if self.find(entry.id):
                raise PlanError(f"{self.folder} already has this job. Continue it with --resume.")
            self._require_covered(entry)
            self.entries.append(entry)

    def record(self, entry_id: str, book: str, before: Sequence[Event], after: Sequence[Event]) -> None:
        """Raises unless the book is as the caller last saw it, so two copies of a run cannot both go on from there."""
        with self._changing():
            entry = self.open_entry(entry_id)
            if entry.books.get(book, ()) != tuple(before):
                raise PlanError(
                    f"A copy of this run has charged {self.folder}, or that account was restored. Stop all but one "
                    "copy, and resume that."
                )
            entry.books[book] = tuple(after)
            self._require_covered(entry)

    def catch_up(self, shown: Entry) -> bool:
        """Charge what a job's own files show and this account, an older copy, lacks. True if there was any.

        It is spent already, so it is recorded even past the cap, and only then does this raise.
        """
        self._read()
        own = self.find(shown.id)
        if own and not any(shortfall(own.books.get(name, ()), events) for name, events in shown.books.items()):
            return False
        with self._changing():
            if (own := self.find(shown.id)) is None:
                own = replace(shown, books={}, is_open=shown.is_open and self.fits(shown.reserved))
                self.entries.append(own)
            for name, events in shown.books.items():
                recorded = own.books.get(name, ())
                own.books[name] = extended(recorded, shortfall(recorded, events))
        if self.is_overdrawn:
            raise PlanError(
                f"The account {self.folder} is an older copy, and has paid for other jobs since. With this one, "
                f"{self.used:.1%} of its cap is spent, so the cap does NOT hold for all of them. It pays for no more."
            )
        return True

    def close(self, entry_id: str) -> None:
        """Gives back what the job has not spent. It can never be charged again."""
        with self._changing():
            if entry := self.find(entry_id):
                entry.is_open = False

    def refund(self, entry_id: str) -> None:
        """`close`, at any time that its owner chooses."""
        with self._changing():
            entry = self.find(entry_id)
            assert entry is not None
            events = (event for book in entry.books.values() for event in book)
            if entry.is_open and any(isinstance(event, SelectiveGaussian) for event in events):
                raise PlanError(
                    "A refund would show how many steps selective release had accepted by now, which the cap does not "
                    "cover. Finish that job with --resume, or leave its share reserved."
                )
            entry.is_open = False

    def open_entry(self, entry_id: str) -> Entry:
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

    def _require_covered(self, entry: Entry) -> None:
        if not entry.cost(self.cap) <= self.cap.part(entry.reserved).size:
            raise PlanError(f"This release would pass the job's reservation in {self.folder}, so it is not made.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with _locked(self.folder) as file:
            self._read()
            self._require_only_copy(file)
            yield
            _write(file, self._terms | ({"home": str(file)} if "home" in self._terms else {}), self.entries)

    def _require_only_copy(self, file: Path) -> None:
        """Two files with one balance could each spend it. `home` is where the account was last changed."""
        if file.stat().st_nlink > 1:
            raise PlanError(
                f"{file} has a second name (a hard link), which would keep the old balance, so nothing more is spent. "
                "Delete the other name, or make it a symbolic link."
            )
        home, is_copy = Path(self._terms.get("home", file)), False
        with suppress(OSError, ValueError, KeyError, TypeError):  # it was moved, or has another path on this machine
            is_copy = not home.samefile(file) and json.loads(home.read_bytes())["id"] == self.id
        if is_copy:
            raise PlanError(
                f"{self.folder} is a copy of the account {home.parent}, and both could spend the same budget, so "
                "nothing more is spent. Use that one, or delete it if the account has moved."
            )

    def _read(self) -> None:
        file = self.folder / _FILE_NAME
        try:
            stored = json.loads(file.read_bytes())
            if stored.pop("checksum") != _checksum(stored) or stored["format_version"] not in (1, FORMAT_VERSION):
                raise ValueError
            self.id: str = stored["id"]
            self.cap, self.unit_column = Cap(**{"caps_order_2": False} | stored["cap"]), stored["unit_column"]
            self.image_key = None if self.unit_column else stored.get("image_key", "path")
            self.entries = list(map(Entry.from_json, stored.pop("entries")))
            self._terms: dict[str, Any] = stored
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
    """The place in an account that pays for one ledger."""

    account: str
    entry: str
    name: str

    def events(self) -> tuple[Event, ...]:
        return Account(self.account).open_entry(self.entry).books.get(self.name, ())

    def record(self, before: Sequence[Event], after: Sequence[Event]) -> None:
        Account(self.account).record(self.entry, self.name, before, after)


@contextmanager
def _locked(folder: Path, *, create: bool = False) -> Iterator[Path]:
    """Gives the account's real file. The lock is beside that, so that every link to it leads to the same one."""
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # another user made it for them
                folder.chmod(_FOLDER_MODE)
        file = (folder / _FILE_NAME).resolve()
        lock = file.with_name("lock").resolve()
        with FileLock(lock, timeout=_LOCK_SECONDS, mode=SHARED_FILE_MODE):
            share_with_group(lock)
            yield file
    except Timeout:
        raise PlanError(f"Another job keeps the account {folder} locked. Stop it or let it go on, and retry.") from None
    except OSError as error:
        raise PlanError(
            f"Cannot write to the account {folder} ({error.strerror}), so nothing more is spent. Free some space, or "
            f"ask its owner to run `chgrp -R GROUP {folder}` and `chmod -R g+rwX {folder}`."
        ) from error


def _write(file: Path, terms: dict[str, Any], entries: Sequence[Entry]) -> None:
    stored = terms | {"entries": [entry.to_json() for entry in entries]}
    write_durably(file, stored | {"checksum": _checksum(stored)}, shared=True)


def _checksum(stored: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
