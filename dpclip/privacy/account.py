"""An account: a folder that a data set's owners share, with its cap and all that each job reserved and spent."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dpclip.privacy.accounting import Cap
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, PlanError, SelectiveGaussian, event_from_json, shortfall, union

FORMAT_VERSION = 2  # an account of format 1 stays so: it caps one order, and its images go by their paths
_FILE_NAME, _LOCK_SECONDS = "account.json", 120
_FOLDER_MODE, _FILE_MODE = 0o2770, 0o660  # its history is private, and its owners may be a group


@dataclass
class Entry:
    """One job in an account."""

    id: str
    reserved: float  # a share of the cap
    count: Count | None
    about: dict[str, str]  # who, when and what, for people
    books: dict[str, tuple[Event, ...]] = field(default_factory=dict)  # the events of each of its ledgers, by name
    is_open: bool = True  # whether it may still be charged

    def costs(self, cap: Cap) -> list[float]:
        """Return the Rényi cost of the job's count and events at each of the cap's orders."""
        events = [event for book in self.books.values() for event in book]
        return cap.room.costs(events, self.count.epsilon if self.count else 0.0)

    def cost(self, cap: Cap) -> float:
        """Return the largest of the `costs`."""
        return max(self.costs(cap))

    def to_json(self) -> dict[str, Any]:
        """Return the entry as the account's file stores it."""
        count = self.count and {"units": self.count.units, "count": self.count.to_json()}
        books = {name: [event.to_json() for event in events] for name, events in self.books.items()}
        return vars(self) | {"count": count, "books": books}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Entry":
        """Return the entry that `to_json` wrote."""
        count = stored["count"] and Count.from_json(stored["count"]["count"], stored["count"]["units"])
        books = {name: tuple(map(event_from_json, events)) for name, events in stored["books"].items()}
        return cls(stored["id"], stored["reserved"], count, stored["about"], books, stored["is_open"])


@dataclass(frozen=True)
class Standing:
    """An account's figures, for people. No check goes by them."""

    spent: list[float]  # each entry's share of the cap
    used: float
    next_share: float
    next_epsilon: float

    @classmethod
    def of(cls, cap: Cap, entries: Sequence[Entry]) -> "Standing":
        """Compute them from the entries' events."""
        used = _used(cap, entries)
        share = _share_after(used)
        return cls([entry.cost(cap) / cap.room.size for entry in entries], used, share, cap.epsilon_for_share(share))


def _used(cap: Cap, entries: Sequence[Entry]) -> float:
    reserved = math.fsum(entry.reserved for entry in entries if entry.is_open)
    return reserved + cap.share_used(entry.costs(cap) for entry in entries if not entry.is_open)


def _share_after(used: float) -> float:
    """Rounded down, so that a job with this share fits."""
    return math.floor(round(10_000 * max(0.0, 1 - used), 6)) / 10_000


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
        with _locked(folder, create=True) as file:
            if file.exists():
                raise taken
            header = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, "cap": asdict(cap), "home": str(file)}
            header |= {"unit_column": unit_column, "image_key": None if unit_column else image_key}
            _write(file, header, cap, [])
        return cls(folder)

    @property
    def used(self) -> float:
        """The share of the cap that is reserved or spent, at the order where it is larger. A share is not an ε."""
        return _used(self.cap, self.entries)

    @property
    def standing(self) -> Standing:
        """Each change stores it, to spare a reader the accountant's import. An earlier dpclip leaves it behind."""
        stored = self._header.get("standing", {}).get(_checksum([entry.to_json() for entry in self.entries]))
        return Standing(**stored) if stored else Standing.of(self.cap, self.entries)

    @property
    def is_overdrawn(self) -> bool:
        """Whether more than the cap is spent, which only `catch_up` can cause."""
        return not self.fits(0.0)

    @property
    def left(self) -> float:
        return max(0.0, 1 - self.used)

    def fits(self, share: float) -> bool:
        """Return whether this share of the cap is still free."""
        return self.cap.holds(self.used + share)

    def require_room(self, share: float) -> None:
        """Refuse a job whose share of the cap is not free."""
        if self.fits(share):
            return
        most = _share_after(self.used)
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

    def reserve(self, entry: Entry) -> None:
        """Add a job and charge its count, which must not have been used yet. Refuse it if its share is not free."""
        with self._changing():
            self.require_room(entry.reserved)
            if self.find(entry.id):
                raise PlanError(f"{self.folder} already has this job. Continue it with --resume.")
            self._require_covered(entry)
            self.entries.append(entry)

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

    def catch_up(self, shown: Entry) -> bool:
        """Charge what a job's own files show and this account, an older copy, lacks. Return whether there was any.

        That is spent already, so it is recorded even past the cap, and only then does this raise.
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
                own.books[name] = union(own.books.get(name, ()), events)
        if self.is_overdrawn:
            raise PlanError(
                f"The account {self.folder} is an older copy, and has paid for other jobs since. With this one, "
                f"{self.used:.1%} of its cap is spent, so the cap does NOT hold for all of them. It pays for no more."
            )
        return True

    def close(self, entry_id: str) -> None:
        """End a job for good, and free what it has not spent."""
        with self._changing():
            if entry := self.find(entry_id):
                entry.is_open = False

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
            entry.is_open = False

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

    def _require_covered(self, entry: Entry) -> None:
        if not entry.cost(self.cap) <= self.cap.part(entry.reserved).size:
            raise PlanError(f"This release would pass the job's reservation in {self.folder}, so it is not made.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Locks and reads the file, and writes it back unless the block raises."""
        with _locked(self.folder) as file:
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
        file = self.folder / _FILE_NAME
        try:
            stored = json.loads(file.read_bytes())
            if stored.pop("checksum") != _checksum(stored) or stored["format_version"] not in (1, FORMAT_VERSION):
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


@contextmanager
def _locked(folder: Path, *, create: bool = False) -> Iterator[Path]:
    """Yields the account's real file. The lock is beside that, so that every link to it leads to the same one."""
    try:
        if create:
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError):  # another user made it for them
                folder.chmod(_FOLDER_MODE)
        file = (folder / _FILE_NAME).resolve()
        lock = file.with_name("lock").resolve()
        with FileLock(lock, timeout=_LOCK_SECONDS, mode=_FILE_MODE):
            _share_with_group(lock)
            yield file
    except Timeout:
        raise PlanError(f"Another job keeps the account {folder} locked. Stop it or let it go on, and retry.") from None
    except OSError as error:
        raise PlanError(
            f"Cannot write to the account {folder} ({error.strerror}), so nothing more is spent. Free some space, or "
            f"ask its owner to run `chgrp -R GROUP {folder}` and `chmod -R g+rwX {folder}`."
        ) from error


def _write(file: Path, header: dict[str, Any], cap: Cap, entries: Sequence[Entry]) -> None:
    listed = [entry.to_json() for entry in entries]
    stored = header | {"standing": {_checksum(listed): asdict(Standing.of(cap, entries))}, "entries": listed}
    write_durably(file, stored | {"checksum": _checksum(stored)}, shared=True)


def _checksum(stored: object) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def _share_with_group(path: Path) -> None:
    """Open a file to the group of its folder, and to nobody else, whatever the umask and the writer's own group."""
    with suppress(PermissionError):  # it is another owner's, who has done this
        path.chmod(_FILE_MODE)
        if os.name == "posix":
            os.chown(path, -1, path.parent.stat().st_gid)


def write_durably(path: Path, value: Any, *, shared: bool = False) -> None:
    """Write JSON so that after any crash `path` is the whole old file or the whole new one. Ledgers use it too."""
    path = path.resolve()  # or a link would be replaced, and its target would go on with the old contents
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)  # it may be another user's
    with draft.open("w", encoding="utf-8") as file:
        if shared:
            _share_with_group(draft)
        json.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    if os.name == "posix":  # the rename is durable only once its folder is
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
