"""`dpclip account`: open an account, show its history, refund a job, adopt earlier runs, or forget a unit."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpclip.cli.command import Report, TextReport
from dpclip.config.commands import AccountConfig
from dpclip.config.data import defined_unit
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.advantage import cap_for_advantage
from dpclip.privacy.entries import share_after
from dpclip.privacy.roster import places
from dpclip.release.record import ADOPTION_TERMS, unit_of
from dpclip.runs.accounts import refusing
from dpclip.utils.errors import UserError
from dpclip.utils.tables import printable, table

_HEADER = ["entry", "who", "when", "job", "run", "N", "spent", "still reserved"]
_STEP = 5  # percent, between the rows of balances


@refusing()
def create(path: str, config: AccountConfig) -> Report:
    """Open an account at `path`, and show it."""
    epsilon = config.epsilon or cap_for_advantage(config.max_advantage or 0.0, config.delta)
    cap = Cap(epsilon, config.delta, per_unit=config.per_unit)
    Account.create(path, cap, defined_unit(config), config.image_key or "bytes")
    return show(path)


@refusing()
def adopt(path: str, runs: list[str]) -> Report:
    """Charge earlier runs to the account, and show it."""
    account = Account(path)
    from dpclip.training import adoption

    new, shown = adoption.adopt(account, runs), show(path)
    lines = [f"Runs newly charged, ancestors included: {len(new)}. {ADOPTION_TERMS}"]
    if account.cap.per_unit:
        lines.append("Every unit pays for them, present or future.")
    if any(entry.is_open for entry in new):
        lines.append("An unfinished run holds the rest of its plan, for --resume. `dpclip account refund` frees that.")
    lines.append("Their cards are unchanged. `dpclip export` writes one that states the cap.")
    adopted = {"adopted": [entry.about["run"] for entry in new], "terms": ADOPTION_TERMS}
    return TextReport(shown.to_json() | adopted, "\n".join([str(shown), "", *lines]))


@refusing()
def forget(path: str, key: str) -> Report:
    """Keep a unit out of later jobs, and report on those that it has paid for."""
    account = Account(path)
    if not account.cap.per_unit:
        raise UserError(
            f"The account {path} keeps no list of people, which needs `account open --per-unit`. Delete that person's "
            "rows from the data. Any job in `dpclip account show` may have read them."
        )
    from dpclip.data.keys import key_text
    from dpclip.runs.admission import members_of

    if not (key := key_text(key)):
        raise UserError("The key is empty. Give the person's key, as the data spells it.")
    unit = members_of(account.roster, [key])
    if account.roster.twins(unit).any():
        raise UserError(
            f"The account does not know {key!r}, but knows a key that differs from it only in leading zeros, "
            "punctuation, accents or case. Nobody was forgotten. Give the key as the data spells it."
        )
    account.forget(unit)
    roster, [row] = account.roster, account.roster.rows(unit.keys)
    charged: list[dict[str, Any]] = []
    for entry, job in zip(account.entries, _listed(account), strict=True):
        if side := "with everyone" if entry.charges_all else roster.side_of(entry.id, row):
            charged.append(job | {"as": side, "share": entry.held_out if side == "held out" else job["share"]})
    lines = [f"This account will leave the unit {key!r} out of all later jobs."]
    if charged:
        rows = [[*_row(job)[:5], job["as"], f"{job['share']:.2%}"] for job in charged]
        lines += ["These jobs were charged to it:", "", table([*_HEADER[:5], "as", "paid"], rows), ""]
        lines.append("Their models are unchanged, as is any model that was trained on from them.")
    else:
        lines.append("No job was charged to that key. If that surprises you, check its spelling.")
    if any(job["open"] for job in charged):
        lines.append(
            "An open job keeps its units and needs their rows, so first finish it or `dpclip account refund` it."
        )
    lines.append("Delete the unit's rows from your data, which exact scores still read, and delete any --cache-dir.")
    return TextReport({"forgotten": True, "releases": charged}, "\n".join(lines))


@refusing()
def refund(path: str, number: int) -> Report:
    """Close the entry that `show` lists as `number`, and show the account."""
    from dpclip.runs.recovery import catch_up_entry

    account = Account(path)
    if not 1 <= number <= len(account.entries):
        raise UserError(f"{path} has no entry {number}. `dpclip account show` lists them.")
    entry = account.entries[number - 1]
    catch_up_entry(account, entry)
    account.refund(entry.id)
    return show(path)


@refusing()
def show(path: str) -> Report:
    """Report on the account's cap, its history, and what a next job could have."""
    account = Account(path)
    cap, standing = account.cap, account.standing
    entries = _listed(account)
    by_unit = standing.used + account.roster.used(account.entries) if cap.per_unit else np.array([standing.used])
    is_overdrawn = not cap.holds(most := float(by_unit.max()))
    used = most if is_overdrawn else min(1.0, most)
    left, next_epsilon = (0.0, 0.0) if is_overdrawn else (standing.next_share, standing.next_epsilon)
    values = {
        **cap.to_json(),
        "order": cap.room.order,
        "orders": cap.room.orders,
        "unit_column": account.unit_column,
        "image_key": account.image_key,
        "per_unit": cap.per_unit,
        "used": used,
        "entries": entries,
        "next": {"share": left, "epsilon": next_epsilon},
    }

    unit = unit_of(account.unit_column, account.image_key)
    lines = [f"Cap{' for each unit' * cap.per_unit}: ε = {cap.epsilon:g} at δ = {cap.delta:g}. One unit is {unit}."]
    lines += [f"Jobs must fit at Rényi order {' and '.join(map(str, cap.room.orders))}.", ""]
    if entries:
        lines += [table(_HEADER, list(map(_row, entries))), "", "This history is private."]
    if cap.per_unit:
        balances, of_units = _balances(account, by_unit)
        values, lines = values | balances, [*lines, *([""] if entries else []), *of_units]
    meaning = "That share is no ε: the guarantee is the cap."
    if is_overdrawn:
        meaning = "An older copy of this account was spent from, so the cap does NOT hold."
    lines.append(f"{used:.2%} of the cap is used{' by the unit that paid most' * cap.per_unit}. {meaning}")
    if left:
        job = "A next job on new units" if cap.per_unit else "A next job"
        lines.append(f"{job} could have --share {left:g}, or about --epsilon {next_epsilon:g}.")
    else:
        lines.append("Nothing is left for another job.")
    return TextReport(values, "\n".join(lines))


def _listed(account: Account) -> list[dict[str, Any]]:
    return [
        {
            "entry": number,
            **entry.about,
            "open": entry.is_open,
            "share": entry.reserved if entry.is_open or not entry.charges_all else spent,
            "reserved": entry.reserved,
            "spent": spent,
            "units": entry.count and entry.count.units,
            "count": entry.count and entry.count.to_json(),
            "events": [event.to_json() for book in entry.books.values() for event in book],
        }
        for number, (entry, spent) in enumerate(zip(account.entries, account.standing.spent, strict=True), start=1)
    ]


def _balances(account: Account, by_unit: NDArray[np.float64]) -> tuple[dict[str, Any], list[str]]:
    """The number of units by what they have left, as values and as lines."""
    roster = account.roster
    shares, counts = np.unique(by_unit[:-1][places(roster.keys, roster.forgotten) < 0], return_counts=True)
    by_left, by_step = Counter[float](), Counter[int]()
    for used, units in zip(shares.tolist(), counts.tolist(), strict=True):
        by_left[share_after(used)] += units
        by_step[int(round(100 * share_after(used), 2) // _STEP * _STEP)] += units
    balances = [{"left": left, "units": units} for left, units in by_left.items()]
    rows = [[f"{left}% or more" if left else f"under {_STEP}%", f"{units:,}"] for left, units in by_step.items()]
    rows += [["forgotten", f"{len(roster.forgotten):,}"]] if len(roster.forgotten) else []
    lines = [table(["cap left", "units"], rows), "", "These numbers are exact, and private."] if rows else []
    if len(roster.keys) * account.cap.delta >= 1:
        lines.append("The account's δ is no longer below 1 / its number of units. Give new people a new account.")
    return {"balances": balances, "forgotten": len(roster.forgotten)}, lines


def _row(entry: dict[str, Any]) -> list[str]:
    shown = [printable(str(entry[name] or "")) for name in ("entry", "who", "when", "job", "run", "units")]
    return [*shown, f"{entry['spent']:.2%}", f"{entry['share'] - entry['spent']:.2%}" if entry["open"] else ""]
