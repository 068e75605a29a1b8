"""The units of a per-unit account, as keyed hashes, and the jobs that each has paid for."""

import hashlib
import io
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpclip.privacy.entries import Entry

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]
_NO_HASHES = np.zeros(0, np.uint64)


def places(hashes: Hashes, among: Hashes) -> NDArray[np.int64]:
    """Return where each hash is `among` the others, or -1. It is ten times as fast as `np.isin`."""
    found = np.full(len(hashes), -1)
    if len(among) and len(hashes):
        own, order = np.argsort(hashes), np.argsort(among)
        found[own] = order[np.searchsorted(among[order], hashes[own]).clip(max=len(among) - 1)]
        found[among[found] != hashes] = -1
    return found


@dataclass(frozen=True)
class Members:
    """The units that one job charges. `keys` are distinct."""

    keys: Hashes
    spellings: Hashes  # of two normalised spellings of each key: the usual one, and one with no separators
    is_held_out: Mask  # such a unit is in the job's scores alone

    def where(self, mask: Mask) -> "Members":
        """Return those that `mask` marks."""
        return Members(self.keys[mask], self.spellings[mask], self.is_held_out[mask])

    def among(self, other: "Members") -> Mask:
        """Return which of these are in `other`, on the same side of it."""
        found = places(self.keys, other.keys)
        return (found >= 0) & (np.append(other.is_held_out, False)[found] == self.is_held_out)


@dataclass(frozen=True)
class Roster:
    """A row for each unit that was ever charged or forgotten. Rows are only added, so nobody returns with a new cap.

    Guarantee:
        What a unit has used is a sum over the jobs that it was a member of, so it depends on no other unit. Two keys
        with one hash would share a row, and each would pay for both.
    """

    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))  # the key of the hashes
    keys: Hashes = field(default_factory=_NO_HASHES.copy)
    spellings: Hashes = field(default_factory=lambda: _NO_HASHES.reshape(0, 2))
    forgotten: Hashes = field(default_factory=_NO_HASHES.copy)  # of `keys`
    jobs: dict[str, NDArray[np.uint8]] = field(default_factory=dict)  # by id: a bit a row, trained and then held out

    def hashed(self, texts: Iterable[str]) -> Hashes:
        """Return the keyed hash of each text."""
        keyed, digests = hashlib.blake2b(key=self.secret, digest_size=8), bytearray()
        for text in texts:
            (own := keyed.copy()).update(text.encode(errors="surrogatepass"))
            digests += own.digest()
        return np.frombuffer(digests, "<u8")

    def rows(self, keys: Hashes) -> NDArray[np.int64]:
        """Return the row of each key, or -1 for a new one."""
        return places(keys, self.keys)

    def is_forgotten(self, members: Members) -> Mask:
        """Return which of the members no new job may read: forgotten units, and new spellings of them."""
        of_forgotten = self.spellings[self.rows(self.forgotten)]
        return (places(members.keys, self.forgotten) >= 0) | self._respelt(members, of_forgotten)

    def twins(self, members: Members) -> Mask:
        """Return which of the members are new spellings of a unit that is not forgotten."""
        return self._respelt(members, self.spellings[places(self.keys, self.forgotten) < 0])

    def used(self, entries: Sequence[Entry]) -> NDArray[np.float64]:
        """Return the share that each row pays for the jobs that have members, and last, at -1, a new unit's 0."""
        used = np.zeros(len(self.keys) + 1)
        for entry in entries:
            if entry.held_out is not None:
                is_trained, is_held_out = self._sides(entry.id)
                used[:-1] += is_trained * entry.reserved + is_held_out * entry.held_out
        return used

    def members(self, entry_id: str) -> Members:
        """Return the units that a job reserved."""
        is_trained, is_held_out = self._sides(entry_id)
        return Members(self.keys, self.spellings, is_held_out).where(is_trained | is_held_out)

    def side_of(self, entry_id: str, row: int) -> str | None:
        """Return whether a job reserved the unit in this row as "trained" or as "held out", or None."""
        return next(compress(("trained", "held out"), self._sides(entry_id)[:, row]), None)

    def with_job(self, entry_id: str, members: Members) -> "Roster":
        """Return the roster with one more job."""
        roster = self._with(members)
        sides = np.zeros((2, len(roster.keys)), bool)
        sides[members.is_held_out.astype(int), roster.rows(members.keys)] = True
        return replace(roster, jobs=self.jobs | {entry_id: np.packbits(sides, axis=1)})

    def forgetting(self, members: Members) -> "Roster":
        """Return the roster in which these units are forgotten."""
        return replace(self._with(members), forgotten=np.union1d(self.forgotten, members.keys))

    def to_bytes(self) -> bytes:
        """Return its file's contents."""
        arrays: dict[str, Any] = {"keys": self.keys, "spellings": self.spellings, "forgotten": self.forgotten}
        arrays |= {"secret": np.frombuffer(self.secret, np.uint8)} | {f"job {name}": x for name, x in self.jobs.items()}
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Roster":
        """Return the roster that `to_bytes` wrote."""
        with np.load(io.BytesIO(content)) as stored:
            jobs = {name.removeprefix("job "): stored[name] for name in stored if name.startswith("job ")}
            return cls(stored["secret"].tobytes(), stored["keys"], stored["spellings"], stored["forgotten"], jobs)

    def _respelt(self, members: Members, known: Hashes) -> Mask:
        """1-23 may be 123, and so may 12-3, but those two are different keys."""
        found = self.rows(members.keys) < 0 if len(known) else np.zeros(len(members.keys), bool)
        usual, bare = members.spellings[found].T
        found[found] = (places(usual, known.ravel()) >= 0) | (places(bare, known[:, 0]) >= 0)
        return found

    def _sides(self, entry_id: str) -> Mask:
        """Rows that came after the job read as 0."""
        return np.unpackbits(self.jobs[entry_id], axis=1, count=len(self.keys)).view(bool)

    def _with(self, members: Members) -> "Roster":
        new = members.where(self.rows(members.keys) < 0)
        keys, first = np.unique(new.keys, return_index=True)  # sorted, so that the rows do not show the data's order
        spellings = np.concatenate([self.spellings, new.spellings[first]])
        return replace(self, keys=np.concatenate([self.keys, keys]), spellings=spellings)
