"""One run among others: what its folder shows, which folders are its copies, and which run made its base model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dpclip.data.run_files import private_folder_of
from dpclip.privacy.composition import Run, account_in, stated, total
from dpclip.privacy.events import Event, shortfall, union
from dpclip.release import record
from dpclip.release.record import Record
from dpclip.runs import fingerprints, history
from dpclip.runs.adopted import adopter_of, with_adoption
from dpclip.runs.folder import RunFolder, read_own
from dpclip.runs.neighbours import identity_of
from dpclip.utils.errors import UNREADABLE, UserError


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
    paid_scores: list[Run] = field(default_factory=list)  # one for each other account that paid for later scores
    is_adopted: bool = False  # by the account of its `run`
    obstacle: str | None = None  # a key of `related.OBSTACLES`

    @property
    def name(self) -> str:
        return self.folder.root.name if self.folder else "an earlier run, elsewhere"

    @property
    def spending(self) -> list[Run]:
        """The run, and then any scores that were released about its model later."""
        assert self.run is not None
        scores = replace(self.run, events=self.later_scores, count=None, held_out_events=(), account=None)
        return [self.run, *[replace(scores, disjoint=False)] * bool(self.later_scores), *self.paid_scores]

    @cached_property
    def names(self) -> set[str]:
        """Those by which a descendant may know it."""
        return fingerprints.names(self.folder) if self.folder else set(filter(None, [self.id]))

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


def folders_of(members: Sequence[Member]) -> list[Path]:
    """Return the folders of these runs, copies included."""
    return [root for member in members if member.folder for root in (member.folder.root, *member.copies)]


def read_member(folder: RunFolder) -> Member:
    """Return the run in `folder`, as far as its files can be read."""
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
        payers = (own for own in read_own(folder.payers, found.id).values() if isinstance(own, dict))
        blank = replace(found.run, events=(), count=None, held_out_events=(), disjoint=False)
        member.paid_scores = [replace(blank, account=account_in(own)) for own in payers]
        if adopter_of(folder):  # its account has paid for its later scores too
            member.later_scores, member.is_adopted = (), True
            if found.stated:
                *member.ancestors, own = with_adoption([*(found.ancestors or ()), found.stated], folder)
                member.take_adoption(Run.from_json(own))
        return member
    return Member(folder, "unreadable")


def enter(new: Member, known: list[Member]) -> Member:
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
            old.paid_scores += new.paid_scores
            old.names |= new.names
            old.copies += [new.folder.root] * (new.folder.root not in folders_of([old]))
            return old
    known.append(new)
    return new


def lineage_of(member: Member, known: list[Member]) -> list[Member]:
    """Return the runs that made a member's model, oldest first. Any that `known` lacks is added to it."""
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
            named = next((one for one in known if private.parent in folders_of([one])), None)
            named = named or read_member(RunFolder(private.parent))
    if (
        named
        and named.run
        and parent_id in (None, *named.names)
        and (child.ancestors is None or _has_spent(named, child.ancestors))
    ):
        return named if named in known else enter(named, known)
    if child.ancestors is None:
        return None
    run, weights = Run.from_json(child.ancestors[-1]), _weights(child.base)
    for other in known:
        if parent_id and other.id:
            if parent_id in other.names and _has_spent(other, child.ancestors):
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
