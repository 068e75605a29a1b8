"""The runs on the same data in one parent folder, and what they come to together. All of it is private."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dpclip.privacy.account import Account
from dpclip.privacy.composition import Guarantee, left_out, overdrawn, stated, total
from dpclip.privacy.events import PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.merging import merged
from dpclip.release import record
from dpclip.runs.folder import RunFolder
from dpclip.runs.neighbours import Seen, identity_of, jobs_beside, run_of_release
from dpclip.runs.related_run import Member, enter, folders_of, lineage_of, read_member
from dpclip.utils.errors import first_line, listing
from dpclip.utils.tables import printable

logger = logging.getLogger(__name__)
CAVEAT = (
    "The total assumes that runs outside an account were planned beforehand, and not chosen by how earlier ones came "
    "out. It cannot see other folders, or runs that were deleted."
)
NO_GUARANTEE, OTHER_UNIT, UNKNOWN_COST, OVERDRAWN = "no guarantee", "another unit", "cost unknown", "past its cap"
EXACT_COUNT = "exact count"
# Why a run's cost cannot be added to the others'.
OBSTACLES = {
    NO_GUARANTEE: "made with no privacy guarantee, so it may reveal the data",
    OTHER_UNIT: "protects another kind of unit than this run does, so its ε cannot be added",
    UNKNOWN_COST: "its files do not show what it spent",
    EXACT_COUNT: "dpclip 0.1 made it, which published the exact size of the data, and whose ε may be far too low",
    OVERDRAWN: "with the others of its account it spent more than the cap, so that account was restored or copied",
}
_MOST_NAMED = 5
_MOST_TO_SPLIT = 4  # with more runs, a unit counts as both trained on and held out, which takes one ε and not eight


@dataclass(frozen=True)
class Related:
    """A run, and the others on its data."""

    members: list[Member]  # this run, then those with an obstacle, then the rest
    lineage: list[Member]  # this run and those of the members that made its base model, oldest first
    unchecked: list[str]  # the folders whose files do not tell whether they are on the same data
    counted: Guarantee | None  # of the members that have no obstacle

    @property
    def guarantee(self) -> Guarantee | None:
        """That of all of the members together, if they have one."""
        return None if self.obstacles else self.counted

    @property
    def obstacles(self) -> dict[str, list[str]]:
        """The names of the members that have each obstacle."""
        named = {kind: [one.name for one in self.members if one.obstacle == kind] for kind in OBSTACLES}
        return {kind: names for kind, names in named.items() if names}

    @property
    def is_alone(self) -> bool:
        return len(self.members) == 1 and not self.has_later_scores and not self.has_adopted

    @property
    def has_later_scores(self) -> bool:
        return any(member.later_scores or member.paid_scores for member in self.members)

    @property
    def has_adopted(self) -> bool:
        return any(member.is_adopted for member in self.members)

    def to_json(self) -> dict[str, Any]:
        """Return `related` of `dpclip review --json`."""
        figures = {name: stated(self.guarantee).get(name) for name in ("epsilon", "delta")}
        rest = {"epsilon_of_the_rest": stated(self.counted)["epsilon"] if self.obstacles else None}
        runs = [member.to_json() for member in self.members]
        return {"runs": runs, **figures, **rest, "unchecked": self.unchecked, "caveat": CAVEAT}

    def __str__(self) -> str:
        runs = f"The {len(self.members)} runs on this data" if self.members[1:] else "The only run on this data"
        runs += ", with later scores," * self.has_later_scores
        figure = f"ε = {self.counted.epsilon} at δ = {self.counted.delta:.3g}" if self.counted else None
        if self.guarantee:
            lines = [f"{runs} {'together come' if self.members[1:] else 'comes'} to {figure} in total."]
        else:
            lines = [f"{runs} {'together have' if self.members[1:] else 'has'} NO total ε that is known to hold."]
            lines += [f"  {_some(names)}: {OBSTACLES[kind]}." for kind, names in self.obstacles.items()]
            lines += [f"  The rest come to {figure}."] * bool(figure)
        if self.unchecked:
            lines.append(f"Not counted, since no file tells whether the data is the same: {_some(self.unchecked)}.")
        lines += [f"An account adopted a run. {record.ADOPTION_TERMS}"] * self.has_adopted
        return "\n".join([*lines, CAVEAT])


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return listing(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def announce(model: str | Path) -> None:
    """Tell the owner the total for the run that wrote `model`, if there is more than that run."""
    try:
        if folder := run_of_release(Path(model)):
            found = find(folder)
            if found.unchecked or found.obstacles.get(OVERDRAWN) or not found.is_alone:
                run = printable(str(folder.root))
                logger.warning("%s That total is private. `dpclip review %s` lists the runs.", found, run)
    except Exception as error:  # no fault of another folder may cost this run its result or its push
        logger.warning("Cannot add up the other runs on this data (%s).", first_line(error))


def find(folder: RunFolder) -> Related:
    """Return the runs that share a unit or an image with this one, in its parent folder or behind their models."""
    folder = RunFolder(folder.root.resolve())
    known, unchecked = [read_member(folder)], []
    own = Seen.by(folder, protected_only=True)
    try:
        others = list(jobs_beside(folder))
    except OSError:
        others, unchecked = [], [str(folder.root.parent)]
    for other in others:
        if shares := own.meets(Seen.by(other)):
            enter(read_member(other), known)
        elif shares is None:
            unchecked.append(other.root.name)

    whole = {member: lineage_of(member, known) for member in list(known)}
    lines = {member: _covered(line) for member, line in whole.items()}
    for apart in set(whole[known[0]]) - set(lines[known[0]]):  # its units are in this run's record all the same
        lines.pop(apart, None)
    members = list(dict.fromkeys([known[0], *(member for line in lines.values() for member in line)]))
    # Another run's word that it shares no unit with its ancestors says nothing of this data.
    placed = {*members, *whole[known[0]]}
    for earlier in dict.fromkeys(one for line in whole.values() for one in line if one not in placed):
        if shares := (own.meets(Seen.by(earlier.folder)) if earlier.folder else None):
            members.append(earlier)
        elif shares is None:
            unchecked.append(earlier.name)
    unchecked = [name for name in unchecked if folder.root.parent / name not in folders_of(known)]
    unchecked += [f"the base model of {line[0].name}" for line in whole.values() if line[0].ancestors is None]
    _mark_obstacles(members, lines[known[0]])
    members[1:] = sorted(members[1:], key=lambda member: not member.obstacle)
    longest = max((line for line in lines.values() if known[0] in line), key=len)
    return Related(members, lines[known[0]], list(dict.fromkeys(unchecked)), _total(longest, members))


def _covered(line: list[Member]) -> list[Member]:
    """Without the ancestors that its guarantee leaves out like the base model's own data."""
    runs = [member.run for member in line if member.run]
    apart = left_out(runs) if len(runs) > 1 and runs[-1].disjoint and runs[-1].private else []
    return [member for place, member in enumerate(line) if place not in apart]


def _overdrawn_accounts(members: Sequence[Member]) -> set[str]:
    """The ids of those that say so themselves. Only a per-unit account knows which of its runs shared a unit."""
    paths, found = set(), set()
    for folder in (member.folder for member in members if member.folder):
        with suppress(OSError, PlanError):
            paths |= {book.account} if (book := Ledger(folder.ledger, resume=True).book) else set()
    for path in paths:
        with suppress(PlanError):  # it has moved
            found |= {account.id} if (account := Account(path)).is_overdrawn else set()
    return found


def _has_exact_count(member: Member) -> bool:
    return bool(member.run and member.run.count and member.run.count.kind == "exact")


def _mark_obstacles(members: Sequence[Member], lineage: Sequence[Member]) -> None:
    """Also gives each run the first one's spelling of the unit, and each paid comparison its account.

    If the run's own `lineage` has an exact count, its card and its page already say what no ε then covers.
    """
    past_cap = _overdrawn_accounts(members)
    runs = [member.run for member in members if member.run]
    paid = {run.account[0]: run for run in runs if run.account}
    own = next((run for run in runs if run.private), None)
    for member in members:
        if member.state == "comparison" and member.folder:
            payer = paid.get(str(identity_of(member.folder).get("account")))
            member.run = replace(payer, events=(), count=None, held_out_events=()) if payer else member.run
        if (run := member.run) is None:
            member.obstacle = UNKNOWN_COST
        elif not (own and run.private):
            member.obstacle = NO_GUARANTEE
        elif not record.same_unit(run.unit_column, own.unit_column) or run.image_key != own.image_key:
            member.obstacle = OTHER_UNIT
        elif _has_exact_count(member) and not any(map(_has_exact_count, lineage)):
            member.obstacle = EXACT_COUNT
        elif run.account and (run.account[0] in past_cap or overdrawn([x for x in runs if x.account == run.account])):
            member.obstacle = OVERDRAWN
        else:
            member.run, *member.paid_scores = (
                replace(x, unit_column=own.unit_column) for x in (run, *member.paid_scores)
            )


def _total(line: Sequence[Member], members: Sequence[Member]) -> Guarantee | None:
    """--disjoint-units speaks of a run's ancestors alone. So it holds within one `line`, and all else may overlap."""
    counted = {member: member.spending for member in members if not member.obstacle}
    runs = [counted[member].pop(0) for member in line if member in counted]
    others = [replace(run, disjoint=False) for rest in counted.values() for run in rest]
    if len(counted) > _MOST_TO_SPLIT:
        others = [replace(run, events=run.events + run.held_out_events, held_out_events=()) for run in others]
    runs = merged([*runs, *others]) if others else runs  # a line alone must come to what its card states
    delta = min((run.delta for run in runs), default=0.0)
    return total([replace(run, delta=delta) for run in runs]) if runs else None
