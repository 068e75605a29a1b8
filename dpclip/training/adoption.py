"""`dpclip account adopt`: charge an account for runs that were made without it."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from dpclip.config import DPConfig
from dpclip.data.keys import digest
from dpclip.data.run_files import private_folder_of
from dpclip.methods import METHODS
from dpclip.privacy.account import Account, Book
from dpclip.privacy.composition import Run
from dpclip.privacy.entries import HELD_OUT, Entry, used_by_all, with_entries
from dpclip.privacy.events import union
from dpclip.privacy.ledger import Ledger
from dpclip.release import record
from dpclip.runs import adopted, fingerprints, history
from dpclip.runs.accounts import job_details, refusing
from dpclip.runs.folder import RunFolder
from dpclip.runs.history import History
from dpclip.runs.neighbours import identity_of, jobs_beside
from dpclip.runs.recovery import LATER_SCORES, catch_up_account
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)


@refusing()
def adopt(account: Account, paths: Sequence[str]) -> list[Entry]:
    """Charge the runs at `paths` and their unpaid ancestors, once each, or refuse them all. Return the new entries."""
    with ExitStack() as locks:
        found = _Runs(account, list(map(_folder_at, paths)), locks)
        known, cap = {entry.id for entry in account.entries}, account.cap
        unpaid = [run for run in found.runs.values() if not run.settings.get("account")]
        entries = {run.folder: _entry_of(run, account) for run in unpaid}
        ended = []
        if not cap.holds(used_by_all(cap, with_entries(account.entries, [*found.lost, *entries.values()]))):
            # What they have spent may fit. Ending selective release would show how far it got.
            ended = [run for run in unpaid if entries[run.folder].is_open and not run.settings.get("selective_release")]
            for run in ended:
                entries[run.folder].is_open = False
        for run in found.runs.values():
            if run not in unpaid:
                catch_up_account(run.folder, account.id, account)
        account.adopt([*found.lost, *entries.values()])
        for root, run in found.runs.items():  # after a crash here, the same command charges nothing and completes this
            with run.folder.writing():
                Ledger(run.folder.ledger, resume=True).name_account(Book(str(account.folder), run.id, "run"))
                if run in unpaid or found.paid_ancestors[root]:
                    adopted.write_mark(run.folder, account, 1 + found.paid_ancestors[root])
    for run in ended:
        logger.warning("The rest of %s does not fit. It is charged what it spent, and cannot resume.", run.folder.root)
    return [entry for entry in account.entries if entry.id not in known]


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
    """The runs in `folders` and their ancestors, each locked by `locks`. It refuses any that cannot be adopted."""

    def __init__(self, account: Account, folders: Sequence[RunFolder], locks: ExitStack) -> None:
        self._account, self._locks = account, locks
        self._known = [*folders, *(RunFolder(entry.about["run"]) for entry in account.entries)]
        self.runs: dict[Path, History] = {}
        self.lost: list[Entry] = []  # for ancestors whose folders are not found
        self.paid_ancestors: dict[Path, int] = {}  # how many, by run
        for folder in folders:
            self._visit(folder, is_ancestor=False)

    def _visit(self, folder: RunFolder, *, is_ancestor: bool) -> None:
        """A run's --disjoint-units spares its ancestors, unless a later run may have seen their units."""
        if folder.root not in self.runs:
            self._locks.callback(folder.lock().release)
            self._add(history.read(folder))
        run = self.runs[folder.root]
        count = len(run.ancestors or ()) if is_ancestor or not run.run.disjoint else 0
        if count <= self.paid_ancestors.setdefault(folder.root, 0):
            return
        self.paid_ancestors[folder.root] = count
        for place in reversed(range(count)):
            if ancestor := self._folder_of_ancestor(run, place):
                return self._visit(ancestor, is_ancestor=True)
            self.lost += _entry_of_record(run, place, self._account)

    def _add(self, run: History) -> None:
        folder = run.folder
        _require_adoptable(run.run, self._account, f"The run {folder.root}", adopted.adopter_of(folder))
        if run.ancestors is None and not run.run.disjoint and "variant" not in run.settings:
            raise UserError(
                f"The run {folder.root} stopped before any file showed the runs that made its base model, so nothing "
                "was charged. Finish it with --resume, and then adopt it."
            )
        copies = [other for other in self._known if identity_of(other).get("run_id") == run.id]
        logged = entry.about.get("log", "") if (entry := self._account.find(run.id)) else ""
        is_continued = not logged or _log_of(folder, int(logged.split()[0])) in (None, logged)
        if not is_continued or any(history.have_parted(folder, copy) for copy in copies):
            raise UserError(
                f"{folder.root} is one of two copies of one run that each took steps of their own, and an account has "
                "one entry for a run. Nothing was charged. The cap can cover only one of them."
            )
        self.runs[folder.root] = run

    def _folder_of_ancestor(self, run: History, place: int) -> RunFolder | None:
        """By the name that `run` noted. Equal records prove nothing, so for an older run the weights decide."""
        named = private_folder_of(run.settings.get("model") or "")
        folders = [*([RunFolder(named.parent)] if named else []), *self._known, *jobs_beside(run.folder)]
        runs, wanted = (run.ancestors or [])[: place + 1], run.ancestor_ids[place]
        for folder in (RunFolder(folder.root.resolve()) for folder in folders):
            names = fingerprints.names(folder)
            if run.id in names or (wanted not in names if wanted else runs != run.ancestors):
                continue
            with suppress(UserError):
                other = history.read(folder)
                if history.may_show(runs, other.run, other.ancestors) and (wanted or _began_from(folder, run)):
                    return folder
        return None


def _began_from(folder: RunFolder, run: History) -> bool:
    """Whether `run` began from the model in `folder`. Prototypes store its path, and no digest of its weights."""
    from dpclip.models.loading import load_encoder

    if (weights := fingerprints.read(run.folder).get("model")) is None:
        return private_folder_of(run.settings.get("model") or "") == folder.private
    encoder = load_encoder(str(folder.exported()), image_size=run.settings.get("image_size"), any_kind=True)
    return weights == digest(encoder.fingerprints().values())


def _log_of(folder: RunFolder, steps: int | None = None) -> str | None:
    """The number of lines and the digest of a run's log, or of its first `steps`. None if the log has fewer."""
    lines = (folder.steps.read_bytes() if folder.steps.is_file() else b"").splitlines()[:steps]
    return f"{len(lines)} {hashlib.sha256(b''.join(lines)).hexdigest()}" if steps in (None, len(lines)) else None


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


def _entry_of(run: History, account: Account) -> Entry:
    """One that can be resumed reserves what is left of its plan."""
    folder, spent, cap = run.folder, run.run, account.cap
    is_training = "variant" not in run.settings
    books = {"run": spent.events, HELD_OUT: spent.held_out_events, LATER_SCORES: run.later_scores}
    about = job_details(f"adopted {'train' if is_training else 'prototypes'}", folder.root)
    about["log"] = str(_log_of(folder))
    is_open, planned = is_training and not folder.model.exists(), spent
    assert spent.count is not None
    if is_open:
        config, ancestors = DPConfig(**run.settings), record.parse_runs(run.ancestors or [])
        planned = METHODS[config.method](config, spent.count.units, spent.count, ancestors).planned_run()
    events = [*union(planned.events, spent.events), *union(planned.held_out_events, spent.held_out_events)]
    share = cap.share_of(cap.room.cost([*events, *run.later_scores], spent.count.epsilon))
    return Entry(run.id, share, spent.count, about, {name: own for name, own in books.items() if own}, is_open)


def _entry_of_record(run: History, place: int, account: Account) -> Iterator[Entry]:
    """That of an ancestor, unless the account paid for it. With no id, the weights that `run` began from name it."""
    earlier, base = Run.from_json((run.ancestors or [])[place]), run.settings.get("model") or "a model object"
    _require_adoptable(earlier, account, f"A run that made {base}, the base of {run.folder.root},")
    if not earlier.account:
        name = run.ancestor_ids[place] or digest([fingerprints.read(run.folder).get("model", run.id), place])
        books = {"run": earlier.events, HELD_OUT: earlier.held_out_events}
        entry = Entry(name, 0.0, earlier.count, job_details("adopted ancestor", base), books, is_open=False)
        entry.reserved = account.cap.share_of(entry.cost(account.cap))
        yield entry
