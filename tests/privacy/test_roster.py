"""A per-unit account by itself: balances, its files, and the races for them."""

import hashlib
import json
import random
import re
import unicodedata
from collections import Counter

import numpy as np
import pytest

from dpclip.data.keys import normalised, spellings
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.entries import HELD_OUT, Entry
from dpclip.privacy.events import Gaussian, PlanError
from dpclip.privacy.roster import Roster
from dpclip.runs.admission import members_of

CAP = Cap(8.0, 1e-5, per_unit=True)


@pytest.fixture
def account(tmp_path):
    return Account.create(tmp_path / "account", CAP, "customer")


def costing(share):
    return Gaussian((CAP.room.order / (2 * share * CAP.room.size)) ** 0.5)


def reserve(account, name, share, keys, held_out=0, **options):
    account.reserve(Entry(name, share, None, {}), members_of(account.roster, keys, held_out), **options)


def used(account, *keys):
    account = Account(account.folder)
    return account.used_by_unit()[account.roster.rows(account.roster.hashed(keys))].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_balances_are_those_of_a_plain_tally(account, seed):
    draw, tally, forgotten, people = random.Random(seed), Counter(), set(), [f"c{n}" for n in range(30)]
    for job in range(25):
        share, present = draw.choice([0.05, 0.2, 0.5]), draw.sample(people, 12)
        costs = dict(zip(present, [share] * 9 + [0.15 * share] * 3, strict=True))
        expected = [key for key in present if tally[key] + costs[key] <= 1 + 1e-9 and key not in forgotten]
        given = members_of(account.roster, present, 3)
        can_pay = account.can_pay(given, share)
        assert np.array(present)[can_pay].tolist() == expected
        account.reserve(Entry(str(job), share, None, {}), given.where(can_pay))
        account.record(str(job), "run", (), [costing(share / 2)])
        if is_refunded := draw.random() < 0.3:
            account.refund(str(job))
            costs = {key: share / 2 * (cost == share) for key, cost in costs.items()}
        account.close(str(job), is_finished=not is_refunded)
        tally.update({key: costs[key] * (1 + 4e-9 * is_refunded) for key in expected})
        if draw.random() < 0.2:
            forgotten.add(key := draw.choice(people))
            account.forget(members_of(account.roster, [key]))
    assert used(account, *people) == pytest.approx([tally[key] for key in people])
    assert max(tally.values()) > 0.95 and not account.is_overdrawn


def test_a_job_is_refused_if_its_units_changed_since_it_chose_them(account):
    other = Account(account.folder)
    chosen = {keys: members_of(other.roster, keys) for keys in (("17", "b"), ("017",), ("gone",))}
    reserve(account, "first", 0.6, ["17"])
    account.forget(members_of(account.roster, ["gone"]))
    for members in chosen.values():
        with pytest.raises(PlanError, match="Repeat the command"):
            other.reserve(Entry("second", 0.6, None, {}), members)
    with pytest.raises(PlanError, match="which units"):
        other.reserve(Entry("second", 0.1, None, {}))
    assert used(account, "17", "b", "017") == [0.6, 0, 0]
    other.reserve(Entry("second", 0.6, None, {}), chosen["017",], accepts_twins=True)
    assert used(account, "17", "017") == [0.6, 0.6]


@pytest.mark.parametrize(
    ("first", "second", "are_twins"),
    [
        ("c1", "b'c1'", True),
        ("555-123-1000", "5551231000", True),
        ("0a3f9c01-0b2e-4007-8000-0c1d", "0A3F9C010B2E400780000C1D", True),
        ("12-034", "12/34", False),
        ("12-034", "12-34", True),
        ("1-23", "12-3", False),
        ("10", "1", False),
    ],
)
def test_twins_are_found_in_either_order(tmp_path, first, second, are_twins):
    for known, new in ((first, second), (second, first)):
        account = Account.create(tmp_path / str(known == first), CAP, "customer")
        reserve(account, "job", 0.1, [known])
        assert account.roster.twins(members_of(account.roster, [known, new])).tolist() == [False, are_twins]


def test_an_overdrawn_account_pays_for_nobody(account):
    reserve(account, "known", 0.6, ["a"])
    lost = Entry("lost", 0.0, None, {}, {"run": (costing(0.6),)}, is_open=False)
    with pytest.raises(PlanError, match="does NOT hold"):
        account.catch_up(lost, members_of(account.roster, ["a"]))
    with pytest.raises(PlanError, match="does NOT hold"):
        reserve(account, "next", 0.1, ["b"])


def test_neither_side_is_charged_past_its_reservation(account):
    reserve(account, "job", 0.4, ["trained", "scored"], held_out=1)
    reserve(account, "unscored", 0.4, ["trained"])
    for job, book, share in (("job", HELD_OUT, 0.061), ("job", "run", 0.401), ("unscored", HELD_OUT, 0.001)):
        with pytest.raises(PlanError, match="reservation"):
            account.record(job, book, (), [costing(share)])
    account.record("job", "run", (), [costing(0.399)])
    account.record("job", HELD_OUT, (), [costing(0.05)])
    account.refund("job")
    assert used(account, "trained", "scored") == pytest.approx([0.799, 0.05])


def test_a_finished_job_is_never_refunded(account):
    reserve(account, "job", 0.4, ["a"])
    account.close("job")
    account.refund("job")
    account.close("job", is_finished=False)
    assert used(account, "a") == [0.4]


def test_no_key_can_be_read_or_matched_with_another_account(account, tmp_path):
    keys = [f"customer-{n:05}@example.org" for n in range(50)]
    other = Account.create(tmp_path / "other", CAP, "customer")
    for one in (account, other):
        reserve(one, "job", 0.5, keys)
        one.forget(members_of(one.roster, keys[:1]))
    for file in account.folder.iterdir():
        assert not any(mark in file.read_bytes() for mark in (b"example", "example".encode("utf-32-le")))
        assert file.stat().st_mode & 0o777 == 0o660
    hashes = [{*one.roster.keys.tolist(), *one.roster.spellings[:, 0].tolist()} for one in (account, other)]
    assert len(hashes[0]) == 100 and not hashes[0] & hashes[1]
    assert json.loads((account.folder / "account.json").read_bytes())["format_version"] == 3


@pytest.mark.parametrize("fault", ["deleted", "older", "cut"])
def test_balances_that_cannot_be_trusted_pay_for_nothing(account, fault):
    [first] = account.folder.glob("roster-*")
    reserve(account, "job", 0.9, ["a"])
    [latest], members = set(account.folder.glob("roster-*")) - {first}, members_of(account.roster, ["a"])
    latest.write_bytes(first.read_bytes() if fault == "older" else latest.read_bytes()[:-9])
    if fault == "deleted":
        latest.unlink()
    with pytest.raises(PlanError, match="whole folder"):
        account.reserve(Entry("next", 0.9, None, {}), members)


def test_old_rosters_are_deleted(account):
    for job in range(4):
        reserve(account, str(job), 0.1, [f"c{job}"])
    assert len(list(account.folder.glob("roster-*"))) == 2


def test_a_stored_spelling_never_changes():
    def plainly(key):
        bare = re.sub(r",(?=[0-9]{3}(?![0-9]))|[\u0300-\u036f]", "", unicodedata.normalize("NFKD", key))
        unpadded = re.sub(r"(?<![0-9])0+(?=[0-9])|[.,]0+$", "", unicodedata.normalize("NFC", bare).casefold())
        return re.sub(r"(?<![0-9])[\W_]+|[\W_]+(?![0-9])", "", unpadded)

    draw = random.Random(0)
    keys = ["".join(draw.choices("000117,,.-_ \nAaé٣ß", k=draw.randrange(9))) for _ in range(30_000)]
    assert list(map(normalised, keys)) == list(map(plainly, keys))
    assert spellings("b'A-012-03'") == ("a12-3", "a1203")
    assert Roster(bytes(32)).hashed(["17"]).tobytes() == hashlib.blake2b(b"17", key=bytes(32), digest_size=8).digest()
