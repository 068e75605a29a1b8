"""The runs on the same data in one parent folder, and what they come to together. All of it is private."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dpclip.data.run_files import private_folder_of
from dpclip.privacy.composition import Guarantee, Run, left_out, overdrawn, stated, total
from dpclip.privacy.events import Event, shortfall, union
from dpclip.privacy.merging import merged
from dpclip.release import record
from dpclip.release.record import Record
from dpclip.runs import history
from dpclip.runs.adopted import adopter_of, with_adoption
from dpclip.runs.folder import RunFolder
from dpclip.runs.neighbours import Seen, identity_of, jobs_beside
from dpclip.utils.errors import UNREADABLE, UserError, first_line, listing
from dpclip.utils.tables import printable

logger = logging.getLogger(__name__)
CAVEAT = (
    "The total assumes that runs outside an account were planned beforehand, and not chosen by how earlier ones came "
    "out. It cannot see other folders, or runs that were deleted."
)
NO_GUARANTEE, OTHER_UNIT, UNKNOWN_COST, OVERDRAWN = "no guarantee", "another unit", "cost unknown", "past its cap"
# Why a run's cost cannot be added to the others'.
OBSTACLES = {
    NO_GUARANTEE: "made with no privacy guarantee, so it may reveal the data",
    OTHER_UNIT: "protects another kind of unit than this run does, so its ε cannot be added",
    UNKNOWN_COST: "its files do not show what it spent",
    OVERDRAWN: "with the others of its account it spent more than the cap, so that account was restored or copied",
}
_MOST_NAMED = 5
_MOST_TO_SPLIT = 4  # with more runs, a unit counts as both trained on and held out, which takes one ε and not eight


@dataclass(eq=False)
class Member:
    """One run that counts towards the total."""

    folder: RunFolder | None  # None for an ancestor that only its descendants' records show
    state: str  # "finished", "unfinished", "comparison", "unreadable" or "elsewhere"
    run: Run | None = None  # None if what it spent is unknown
    id: str | None = None
    later_scores: tuple[Event, ...] = ()
    ancestors: Sequence[Record] | None = ()  # None if they are unknown
    ancestor_ids: Sequence[str | None] = ()
    base: str = ""  # its --model
    released: Record | None = None  # its own record, if it has finished
    weights: str | None = None  # without a folder, the hash of its weights, if a descendant's --model shows that
    copies: list[Path] = field(default_factory=list)  # other folders that hold this same run
    is_adopted: bool = False  # by the account of its `run`
    obstacle: str | None = None  # a key of `OBSTACLES`

    @property
    def name(self) -> str:
        return self.folder.root.name if self.folder else "an earlier run, elsewhere"

    @property
    def spending(self) -> list[Run]:
        """The run, and then any scores that were released about its model later."""
        assert self.run is not None
        scores = replace(self.run, events=self.later_scores, count=None, held_out_events=(), account=None)
        return [self.run, *[replace(scores, disjoint=False)] * bool(self.later_scores)]

    def take_adoption(self, shown: Run | None) -> None:
        """Count it under the account that another file of it has, if it has none itself."""
        if self.run and not self.run.account and shown and shown.account:
            self.run, self.is_adopted = replace(self.run, account=shown.account), True

    @cached_property
    def epsilon(self) -> float | None:
        """Of its `spending` alone. That is the cap if an account paid."""
        if self.run is None:
            return None
        shown = self.released and Run.from_json(self.released)
        if self.released and shown and list(map(vars, self.spending)) == [vars(shown)]:
            return self.released["epsilon"]  # the accountant may take a second for each run
        return stated(total(self.spending))["epsilon"]

    def to_json(self) -> dict[str, Any]:
        """Return its entry in `dpclip review --json`."""
        values = {"run": self.folder and str(self.folder.root), "id": self.id, "state": self.state}
        account = self.run.account[0] if self.run and self.run.account else None
        values |= {"account_id": account, "obstacle": self.obstacle}
        return values | {"epsilon": self.epsilon, "copies": list(map(str, self.copies))}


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
        return len(self.members) == 1 and not self.members[0].later_scores and not self.has_adopted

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
        runs += ", with later scores," * any(member.later_scores for member in self.members)
        figure = f"ε = {self.counted.epsilon} at δ = {self.counted.delta:.3g}" if self.counted else None
        if self.guarantee:
            lines = [f"{runs} {'together come' if self.members[1:] else 'comes'} to a total of {figure}."]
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
    """Tell the owner the total for the run in whose folder `model` lies, if there is more than that run."""
    try:
        if private := private_folder_of(str(model)):
            found = find(RunFolder(private.parent))
            if found.unchecked or not found.is_alone:
                run = printable(str(private.parent))
                logger.warning("%s That total is private. `dpclip review %s` lists the runs.", found, run)
    except Exception as error:  # no fault of another folder may cost this run its result or its push
        logger.warning("Cannot add up the other runs on this data (%s).", first_line(error))


def find(folder: RunFolder) -> Related:
    """Return the runs that share a unit or an image with this one, in its parent folder or behind their models."""
    folder = RunFolder(folder.root.resolve())
    known, unchecked = [_read(folder)], []
    own = Seen.by(folder, protected_only=True)
    try:
        others = list(jobs_beside(folder))
    except OSError:
        others, unchecked = [], [str(folder.root.parent)]
    for other in others:
        if shares := own.meets(Seen.by(other)):
            _enter(_read(other), known)
        elif shares is None:
            unchecked.append(other.root.name)

    whole = {member: _lineage(member, known) for member in list(known)}
    lines = {member: _covered(line) for member, line in whole.items()}
    for apart in set(whole[known[0]]) - set(lines[known[0]]):  # its units are in this run's record all the same
        lines.pop(apart, None)
    members = list(dict.fromkeys([known[0], *(member for line in lines.values() for member in line)]))
    unchecked = [name for name in unchecked if folder.root.parent / name not in _folders(known)]
    unchecked += [f"the base model of {line[0].name}" for line in whole.values() if line[0].ancestors is None]
    _mark_obstacles(members)
    members[1:] = sorted(members[1:], key=lambda member: not member.obstacle)
    longest = max((line for line in lines.values() if known[0] in line), key=len)
    return Related(members, lines[known[0]], list(dict.fromkeys(unchecked)), _total(longest, members))


def _folders(members: Sequence[Member]) -> list[Path]:
    return [root for member in members if member.folder for root in (member.folder.root, *member.copies)]


def _read(folder: RunFolder) -> Member:
    with suppress(OSError, UserError):
        if folder.comparison.is_file():  # what one with an account spent is in that account alone
            is_exact = identity_of(folder).get("account", "") is None
            return Member(folder, "comparison", Run(False, None, False) if is_exact else None)
        found = history.read(folder)
        state, base = "finished" if folder.model.is_dir() else "unfinished", str(found.settings.get("model") or "")
        member = Member(
            folder, state, found.run, found.id, found.later_scores, found.ancestors, found.ancestor_ids, base
        )
        member.released = found.stated if state == "finished" else None
        if adopter_of(folder):  # its account has paid for its later scores too
            member.later_scores, member.is_adopted = (), True
            if found.stated:
                *member.ancestors, own = with_adoption([*(found.ancestors or ()), found.stated], folder)
                member.take_adoption(Run.from_json(own))
        return member
    return Member(folder, "unreadable")


def _enter(new: Member, known: list[Member]) -> Member:
    """Add `new` to `known` and return it. For a copy, return the original, with the most that either shows."""
    for old in known:
        if not (old.run and new.run and old.folder and new.folder):
            continue
        if old.id and old.id == new.id and not history.have_parted(old.folder, new.folder):
            old.take_adoption(new.run)
            events = union(old.run.events, new.run.events)
            held_out = union(old.run.held_out_events, new.run.held_out_events)
            old.run = replace(old.run, events=events, held_out_events=held_out)
            old.later_scores = union(old.later_scores, new.later_scores)
            old.copies += [new.folder.root] * (new.folder.root not in _folders([old]))
            return old
    known.append(new)
    return new


def _lineage(member: Member, known: list[Member]) -> list[Member]:
    line = [member]
    while (parent := _parent(line[0], known)) and parent not in line:
        line.insert(0, parent)
    for ancestor, shown in zip(line[-2::-1], reversed(member.ancestors or ()), strict=False):
        if shown.get("adopted"):
            ancestor.take_adoption(Run.from_json(shown))
            ancestor.is_adopted = True
    return line


def _parent(child: Member, known: list[Member]) -> Member | None:
    """The run that made its base model, which is added to `known` if it is not there.

    A record has no id, and two runs may have equal ones. So the id that the child noted decides, or else its stored
    path, as far as that still leads anywhere.
    """
    if child.ancestors is not None and not child.ancestors:
        return None
    named, parent_id = None, child.ancestor_ids[-1] if child.ancestor_ids else None
    with suppress(*UNREADABLE):
        if private := private_folder_of(child.base):
            named = next((one for one in known if private.parent in _folders([one])), None)
            named = named or _read(RunFolder(private.parent))
    if (
        named
        and named.run
        and parent_id in (None, named.id)
        and (child.ancestors is None or _has_spent(named, child.ancestors))
    ):
        return named if named in known else _enter(named, known)
    if child.ancestors is None:
        return None
    run, weights = Run.from_json(child.ancestors[-1]), _weights(child.base)
    for other in known:
        if parent_id and other.id:
            if other.id == parent_id and _has_spent(other, child.ancestors):
                return other
        elif other.run and _has_spent(other, child.ancestors) and not shortfall(run.events, other.run.events):
            theirs = _weights(other.folder.model) if other.folder else other.weights
            if not (weights and theirs) or weights == theirs:
                return other
    known.append(
        Member(None, "elsewhere", run, parent_id, (), child.ancestors[:-1], child.ancestor_ids[:-1], weights=weights)
    )
    return known[-1]


def _has_spent(member: Member, runs: Sequence[Record]) -> bool:
    """Whether the last of `runs` may be the record of this member, or of one of its checkpoints."""
    assert member.run is not None
    same_payer = member.is_adopted or "adopted" in runs[-1] or member.run.account == Run.from_json(runs[-1]).account
    return same_payer and history.may_show(runs, member.run, member.ancestors)


def _weights(model: str | Path) -> str | None:
    with suppress(*UNREADABLE):
        return record.read(Path(model, record.FILE_NAME).expanduser())["files"]["model.safetensors"] if model else None
    return None


def _covered(line: list[Member]) -> list[Member]:
    """Without the ancestors that its guarantee leaves out like the base model's own data."""
    runs = [member.run for member in line if member.run]
    apart = left_out(runs) if len(runs) > 1 and runs[-1].disjoint and runs[-1].private else []
    return [member for place, member in enumerate(line) if place not in apart]


def _mark_obstacles(members: Sequence[Member]) -> None:
    """Also gives each run the first one's spelling of the unit, and each paid comparison its account."""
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
        elif run.account and overdrawn([other for other in runs if other.account == run.account]):
            member.obstacle = OVERDRAWN
        else:
            member.run = replace(run, unit_column=own.unit_column)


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
