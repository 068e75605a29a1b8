"""`dpclip account adopt`: charge an account for runs that were made without it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from dpclip.config import DPConfig
from dpclip.data.keys import digest
from dpclip.data.run_files import private_folder_of
from dpclip.methods import METHODS
from dpclip.privacy.account import Account, Book
from dpclip.privacy.composition import Run
from dpclip.privacy.entries import HELD_OUT, Entry, used_by_all
from dpclip.privacy.events import union
from dpclip.privacy.ledger import Ledger
from dpclip.release import record
from dpclip.runs import adopted, fingerprints, history
from dpclip.runs.accounts import job_details, refusing
from dpclip.runs.folder import RunFolder
from dpclip.runs.history import History
from dpclip.runs.recovery import LATER_SCORES, catch_up_account
from dpclip.utils.errors import UNREADABLE, UserError


@refusing()
def adopt(account: Account, paths: Sequence[str]) -> list[Entry]:
    """Charge the runs at `paths` and their unpaid ancestors, once each, or refuse them all. Return the new entries."""
    with ExitStack() as locks:
        found = _Runs(account, list(map(_folder_at, paths)), locks)
        new = [entry for entry in found.entries.values() if not account.find(entry.id)]
        if not account.cap.holds(used_by_all(account.cap, [*account.entries, *new])):
            for run in found.unpaid:  # what it has spent may fit. Ending selective release would show how far it got.
                found.entries[run.id].is_open &= bool(run.settings.get("selective_release"))
        account.adopt(new)
        for run in found.unpaid:  # after a crash here, the same command charges nothing and completes this
            with run.folder.writing():
                Ledger(run.folder.ledger, resume=True).name_account(Book(str(account.folder), run.id, "run"))
                adopted.write_mark(run.folder, account, 1 + found.paid_ancestors[run.folder.root])
        for run in found.runs.values():
            catch_up_account(run.folder, account.id, account)
    return new


def _folder_at(path: str) -> RunFolder:
    """The run's own folder, or its `model` or `private`."""
    given = Path(path).expanduser().resolve()
    is_inside = given.name in ("model", "private") and not (given / "private").is_dir()
    folder = RunFolder(given.parent if is_inside else given)
    if folder.comparison.is_file():
        raise UserError(f"{path} is a comparison, which has no guarantee unless an account paid for it. Leave it out.")
    if not folder.ledger.is_file():
        raise UserError(f"There is no run at {path}: it has no private/ledger.json. Give a run's --output.")
    return folder


class _Runs:
    """The runs in `folders` and their ancestors, each locked by `locks`, with the entries that would pay for them."""

    def __init__(self, account: Account, folders: Sequence[RunFolder], locks: ExitStack) -> None:
        self._account, self._locks = account, locks
        self._known = [*folders, *(RunFolder(entry.about["run"]) for entry in account.entries)]
        self.runs: dict[Path, History] = {}
        self.unpaid: list[History] = []
        self.entries: dict[str, Entry] = {}  # by id, ancestors first
        self.paid_ancestors: dict[Path, int] = {}  # how many, by run
        for folder in folders:
            self._visit(folder, is_ancestor=False)

    def _visit(self, folder: RunFolder, *, is_ancestor: bool) -> None:
        """A run's --disjoint-units spares its ancestors, unless a later run may have seen their units."""
        account, is_new = self._account, folder.root not in self.runs
        if is_new:
            self._locks.callback(folder.lock().release)
            self.runs[folder.root] = history.read(folder)
        run = self.runs[folder.root]
        adopter = adopted.adopter_of(folder)
        _require_adoptable(run.run, account, f"The run {folder.root}", adopter)
        count = len(run.ancestors or ()) if is_ancestor or not run.run.disjoint else 0
        if count > self.paid_ancestors.setdefault(folder.root, 0):
            self.paid_ancestors[folder.root] = count
            if parent := _parent_of(run, self._known):
                self._visit(parent, is_ancestor=True)
            else:
                self.entries |= {entry.id: entry for entry in _entries_of_ancestors(run, account)}
        if is_new and not run.settings.get("account"):
            self._add(run)

    def _add(self, run: History) -> None:
        """Copies of a run's folder are one job, and it has the most that any of them shows."""
        entry = _entry_of(run, self._account)
        for copy in filter(None, [self.entries.get(run.id), self._account.find(run.id)]):
            _require_one_history(run.folder, RunFolder(copy.about["run"]))
        first = self.entries.setdefault(run.id, entry)
        first.books |= {name: union(first.books.get(name, ()), events) for name, events in entry.books.items()}
        first.is_open &= entry.is_open
        first.reserved = max(first.reserved, self._account.cap.share_of(first.cost(self._account.cap)))
        self.unpaid.append(run)


def _require_adoptable(run: Run, account: Account, name: str, adopter: str | None = None) -> None:
    unit = record.unit_of(account.unit_column, account.image_key)
    if not run.private:
        cause = "has no privacy guarantee"
    elif run.count is None or run.count.kind == "exact":
        cause = "published its exact number of units, as dpclip 0.1 did"
    elif (run.account[0] if run.account else adopter) not in (None, account.id):
        cause = "was paid for by another account"
    elif not record.same_unit(run.unit_column, account.unit_column) or run.image_key != account.image_key:
        cause = f"has another definition of a unit: {record.unit_of(run.unit_column, run.image_key)}, and not {unit}"
    elif not run.account and account.cap.delta >= 1 / run.count.units:
        cause = f"has so many units that the account's δ of {account.cap.delta:g} is not below 1/N"
    else:
        return
    raise UserError(
        f"{name} {cause}. So the account cannot adopt it, and nothing was charged. Leave it out, and keep in mind that "
        "the cap does not cover it."
    )


def _require_one_history(first: RunFolder, second: RunFolder) -> None:
    if history.have_parted(first, second):
        raise UserError(
            f"{first.root} and {second.root} are copies of one run that each took steps of their own, and an account "
            "has one entry for a run. Nothing was charged. The cap can cover only one of them."
        )


def _entry_of(run: History, account: Account) -> Entry:
    """One that can be resumed reserves what is left of its plan."""
    folder, spent, cap = run.folder, run.run, account.cap
    is_training = "variant" not in run.settings
    books = {"run": spent.events, HELD_OUT: spent.held_out_events, LATER_SCORES: run.later_scores}
    about = job_details(f"adopted {'train' if is_training else 'prototypes'}", folder.root)
    is_open, planned = is_training and not folder.model.exists(), spent
    assert spent.count is not None
    if is_open:
        config, ancestors = DPConfig(**run.settings), record.parse_runs(run.ancestors or [])
        planned = METHODS[config.method](config, spent.count.units, spent.count, ancestors).planned_run()
    events = [*union(planned.events, spent.events), *union(planned.held_out_events, spent.held_out_events)]
    share = cap.share_of(cap.room.cost([*events, *run.later_scores], spent.count.epsilon))
    return Entry(run.id, share, spent.count, about, {name: own for name, own in books.items() if own}, is_open)


def _entries_of_ancestors(run: History, account: Account) -> Iterator[Entry]:
    """From their records, where their folders are gone. The weights that they made tell them from any other."""
    weights, base = fingerprints.read(run.folder).get("model", run.id), run.settings.get("model") or "a model object"
    for place, earlier in enumerate(record.parse_runs(run.ancestors or [])):
        _require_adoptable(earlier, account, f"A run that made {base}, the base of {run.folder.root},")
        if not earlier.account:
            books = {"run": earlier.events, HELD_OUT: earlier.held_out_events}
            share = account.cap.share_of(Entry("", 0.0, earlier.count, {}, books).cost(account.cap))
            about = job_details("adopted ancestor", base)
            yield Entry(digest([weights, place, books]), share, earlier.count, about, books, is_open=False)


def _parent_of(run: History, known: Sequence[RunFolder]) -> RunFolder | None:
    """The run that made its base model, which may have moved. Equal records may be of two runs, so weights decide."""
    from dpclip.models.loading import load_encoder

    weights, named = fingerprints.read(run.folder).get("model"), Path(run.settings.get("model") or "").expanduser()
    for model in [named, *(folder.model for folder in known), *run.folder.root.parent.glob("*/model")]:
        with suppress(*UNREADABLE):
            private = private_folder_of(str(model))
            if private and _as_made(record.runs_of(record.read(model / record.FILE_NAME))) == _as_made(run.ancestors):
                encoder = load_encoder(str(model), image_size=run.settings.get("image_size"), any_kind=True)
                if weights in (None, digest(encoder.fingerprints().values())):
                    return RunFolder(private.parent)
    return None


def _as_made(runs: Sequence[record.Record] | None) -> list[object]:
    """What an adoption leaves the same."""
    return [(run.events, run.count) for run in record.parse_runs(runs or [])]
