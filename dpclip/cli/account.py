"""`dpclip account`: open an account, show its history, or refund a job."""

from typing import Any

from dpclip.cli.command import Report, TextReport
from dpclip.config.commands import AccountConfig
from dpclip.config.data import defined_unit
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.release.record import unit_of
from dpclip.runs.accounts import refusing
from dpclip.utils.errors import UserError
from dpclip.utils.tables import printable, table


@refusing()
def create(path: str, config: AccountConfig) -> Report:
    """Open an account at `path`, and show it."""
    assert config.epsilon is not None
    Account.create(path, Cap(config.epsilon, config.delta), defined_unit(config), config.image_key or "bytes")
    return show(path)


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
    entries = [
        {
            "entry": number,
            **entry.about,
            "open": entry.is_open,
            "share": entry.reserved if entry.is_open else spent,
            "reserved": entry.reserved,
            "spent": spent,
            "units": entry.count and entry.count.units,
            "count": entry.count and entry.count.to_json(),
            "events": [event.to_json() for book in entry.books.values() for event in book],
        }
        for number, (entry, spent) in enumerate(zip(account.entries, standing.spent, strict=True), start=1)
    ]
    is_overdrawn = not cap.holds(standing.used)
    used = standing.used if is_overdrawn else min(1.0, standing.used)
    left, next_epsilon = standing.next_share, standing.next_epsilon
    values = {
        **cap.to_json(),
        "order": cap.room.order,
        "orders": cap.room.orders,
        "unit_column": account.unit_column,
        "image_key": account.image_key,
        "used": used,
        "entries": entries,
        "next": {"share": left, "epsilon": next_epsilon},
    }

    unit = unit_of(account.unit_column, account.image_key)
    lines = [f"Cap: ε = {cap.epsilon:g} at δ = {cap.delta:g}. One unit is {unit}."]
    lines += [f"Jobs must fit at Rényi order {' and '.join(map(str, cap.room.orders))}.", ""]
    if entries:
        header = ["entry", "who", "when", "job", "run", "N", "spent", "still reserved"]
        lines += [table(header, list(map(_row, entries))), "", "This history is private."]
    meaning = "That share is no ε: the guarantee is the cap."
    if is_overdrawn:
        meaning = "An older copy of this account was spent from, so the cap does NOT hold."
    lines.append(f"{used:.2%} of the cap is used. {meaning}")
    if left:
        lines.append(f"A next job could have --share {left:g}, or about --epsilon {next_epsilon:g}.")
    else:
        lines.append("Nothing is left for another job.")
    return TextReport(values, "\n".join(lines))


def _row(entry: dict[str, Any]) -> list[str]:
    shown = [printable(str(entry[name] or "")) for name in ("entry", "who", "when", "job", "run", "units")]
    return [*shown, f"{entry['spent']:.2%}", f"{entry['share'] - entry['spent']:.2%}" if entry["open"] else ""]
