"""Who is in a job of a per-unit account. A unit that cannot pay, or was forgotten, is left out as if absent."""

import logging
from collections.abc import Collection, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dpclip.data.keys import spellings
from dpclip.data.run_files import read_arrays
from dpclip.privacy.account import Account
from dpclip.privacy.roster import Members, Roster
from dpclip.utils.errors import Refusal, UserError, listing, refuse
from dpclip.utils.files import atomic_write

if TYPE_CHECKING:  # it imports `datasets`, which reading a run's files does not need
    from dpclip.data.records import Records

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1  # of a run's copy of its members
_KEYS_LISTED = 5


def members_of(roster: Roster, keys: Sequence[str], held_out: int = 0) -> Members:
    """Return the units with these distinct `keys`, the last so many of which are `held_out`."""
    hashes = roster.hashed(keys)
    rows = roster.rows(hashes)
    spelt = np.append(roster.spellings, np.zeros((1, 2), np.uint64), axis=0)[rows]
    spelt[rows < 0] = roster.hashed(chain.from_iterable(map(spellings, compress(keys, rows < 0)))).reshape(-1, 2)
    return Members(hashes, spelt, np.arange(len(keys)) >= len(keys) - held_out)


def choose_members(
    account: Account,
    share: float,
    training: "Records",
    held_out: "Records | None",
    *,
    charges_held_out: bool,
    reserved: Members | None,
    accept: Collection[str],
) -> tuple[Members, list[str]]:
    """Return the units that will pay for a job, and the keys of those that it must leave out.

    Args:
        account: A per-unit account.
        share: The job's, which no data has changed.
        training: The data whose units pay all of it.
        held_out: Private data that is only scored.
        charges_held_out: Whether those scores are released. Otherwise only forgotten units are left out of them.
        reserved: The members of a job that has begun, which it keeps.
        accept: The codes of refusals to overrule.
    """
    if any(side.has_numbered_keys for side in filter(None, [training, held_out])):
        raise UserError("With --image-key path, the keys of a ClassLabel are its numbers, which do not last. Drop it.")
    if reserved is None:
        account.require_room(share)
    units = dict.fromkeys(map(str, training.unit_keys))
    trained = len(units)
    units |= dict.fromkeys(map(str, held_out.unit_keys if held_out else ()))
    keys, roster = list(units), account.roster
    given = members_of(roster, keys, len(keys) - trained)
    if reserved is None and (twins := list(compress(keys, roster.twins(given)))):
        reason = (
            f"{len(twins)} keys are new to the account, but differ from one that it knows only in leading zeros, "
            f"punctuation, accents or case, such as {listing(twins[:_KEYS_LISTED])}. One person would get a cap for "
            "each. Spell them as the earlier jobs did."
        )
        refuse([Refusal("key-spelling", reason)], accept)
    pays = ~given.is_held_out | charges_held_out
    may_pay = account.can_pay(given, share) if reserved is None else given.among(reserved)
    is_kept = np.where(pays, may_pay, ~roster.is_forgotten(given))
    cause = "were not in it when it began" if reserved else "have too little of their cap left, or were forgotten"
    refund = " `dpclip account refund` frees what an abandoned job has not spent."
    has_open_job = any(entry.is_open for entry in account.entries)
    for side, name in ((is_kept[:trained], "unit"), (is_kept[trained:], "held-out unit")):
        if len(side) and not side.any():
            raise UserError(
                f"No {name} is left for this job: all {len(side):,} {cause}. Nothing was spent. Give other data or a "
                f"smaller --share. `dpclip account show` lists what the units have left.{refund * has_open_job}"
            )
    if left_out := list(compress(keys, ~is_kept)):
        logger.info("The job leaves out %d of %d units, which %s.", len(left_out), len(keys), cause)
    return given.where(pays & is_kept), left_out


def without(records: "Records", keys: Collection[str]) -> "Records":
    """Return `records` without the units that have these keys."""
    rows = [row for row, key in enumerate(records.unit_keys) if key not in keys] if keys else range(len(records))
    return records if len(rows) == len(records) else records.subset(rows)


def write_members(path: Path, members: Members) -> None:
    """Store a run's members, from which an older copy of its account can charge them again."""
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **vars(members))


def read_members(path: Path) -> Members | None:
    """Return what `write_members` stored, or None if there is no such file."""
    if not path.is_file():
        return None
    return Members(*read_arrays(path, FORMAT_VERSION, "keys", "spellings", "is_held_out"))
