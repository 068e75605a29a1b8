"""All that a run has spent, read from its folder. No model is loaded, and nothing is written."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from safetensors import SafetensorError, safe_open

from dpclip.config.commands import DPConfig, PrototypeConfig
from dpclip.config.data import UnitSettings, defined_unit, image_key_of
from dpclip.config.file import read_run_settings
from dpclip.data.keys import digest
from dpclip.data.run_files import had_guarantee
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import checked_delta
from dpclip.privacy.composition import Run
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, extended, shortfall
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import usable_delta
from dpclip.release import record
from dpclip.release.record import Record
from dpclip.runs import fingerprints
from dpclip.runs.folder import RunFolder
from dpclip.runs.recovery import held_out_events, later_scores, uncharged
from dpclip.utils.errors import UNREADABLE, explaining


@dataclass(frozen=True)
class History:
    """What a run's files show of it. It is private."""

    folder: RunFolder
    id: str
    settings: dict[str, Any]  # as stored, by field. Those of prototypes have a `variant`.
    run: Run  # a format 1 run has an "exact" count. Its events are empty if it stopped right after the count.
    later_scores: tuple[Event, ...]  # of `dpclip eval`, where no account paid
    ancestors: list[Record] | None  # oldest first; None if it has or may have some, and no file shows them
    stated: Record | None  # its own record, as its release or else its checkpoint has it

    @property
    def ancestor_ids(self) -> list[str | None]:
        """The id of each of its `ancestors`, where it is known."""
        return fingerprints.run_ids(self.folder, len(self.ancestors or ()) + 1)[:-1]


def read(folder: RunFolder) -> History:
    """Return the history of a run of `train` or `prototypes`, finished or not, by the most that any file shows.

    Raises:
        UserError: If there is no such run, or what it has spent cannot be told.
    """
    what = f"Cannot tell what the run in {folder.root} has spent"
    with explaining(UNREADABLE, what, "Give the --output of a run, and restore any file that it lacks."):
        ledger, inputs = Ledger(folder.ledger, resume=True), fingerprints.read(folder)
        run_id, is_training = str(inputs["run_id"]), "model" in inputs  # prototypes store no digests
        settings = read_run_settings(folder.config, DPConfig if is_training else PrototypeConfig)
        runs = _records(folder, run_id)
        run = Run.from_json(runs[-1]) if runs else _planned(folder, settings, ledger)
        run = replace(run, private=run.private and had_guarantee(folder.private))
        if run.private:
            events = extended(ledger.events, uncharged(folder, ledger.events, run_id))
            run = replace(run, events=events, held_out_events=tuple(held_out_events(folder)))
        later = later_scores(folder)
    has_none = inputs.get("ancestors") == digest(["[]"]) or inputs.get("lineage") == []
    none_before: list[Record] | None = [] if has_none else None
    return History(folder, run_id, settings, run, later, runs[:-1] if runs else none_before, runs[-1] if runs else None)


def may_show(runs: Sequence[Record], own: Run, ancestors: Sequence[Record] | None) -> bool:
    """Return whether the last of `runs` may be the record of the run `own`, or of one of its checkpoints.

    Accounts are not compared, since an adoption changes them. None stands for unknown `ancestors`.
    """
    *earlier, shown = record.parse_runs(runs)
    before = earlier if ancestors is None else record.parse_runs(ancestors)
    if [(run.events, run.count) for run in before] != [(run.events, run.count) for run in earlier]:
        return False
    is_alike = (own.private, own.count, own.unit_column) == (shown.private, shown.count, shown.unit_column)
    return is_alike and not shortfall(own.events + own.held_out_events, shown.events + shown.held_out_events)


def have_parted(first: RunFolder, second: RunFolder) -> bool:
    """Return whether two copies of a run each took steps of their own, so that neither shows all that was spent."""
    logs = (folder.steps.read_bytes() if folder.steps.is_file() else b"" for folder in (first, second))
    shorter, longer = sorted(logs, key=len)
    return not longer.startswith(shorter)


def _records(folder: RunFolder, run_id: str) -> list[Record]:
    """The run's record after its ancestors', from the first file that has them whole."""
    with suppress(*UNREADABLE):
        return record.runs_of(record.read(folder.model / record.FILE_NAME))
    with suppress(*UNREADABLE):
        record.check_runs(runs := record.runs_of(json.loads(folder.result.read_bytes())))
        return runs
    for path in folder.checkpoints:
        with suppress(*UNREADABLE, SafetensorError), safe_open(path, "np") as file:
            if (header := json.loads(file.metadata()["dpclip"]))["run_id"] == run_id:
                *ancestors, own = header["runs"]  # as at its start, which may be before any event
                events = [event.to_json() for event in Ledger(folder.ledger, resume=True).events]
                record.check_runs(runs := [*ancestors, own | {"events": events}])
                return runs
    return []


def _planned(folder: RunFolder, settings: dict[str, Any], ledger: Ledger) -> Run:
    """A run that wrote no record, without its events."""
    unit = UnitSettings(**{name: settings.get(name) for name in ("unit_column", "unit_pattern", "image_key")})
    is_disjoint = bool(settings.get("disjoint_units"))
    run = Run(had_guarantee(folder.private), defined_unit(unit), is_disjoint, image_key=image_key_of(unit))
    count = ledger.count or Count(1)  # format 1 kept its exact number in the checkpoint alone
    delta = checked_delta(count.units, usable_delta(count.units, settings.get("delta")))
    if path := ledger.book.account if ledger.book else settings.get("account"):
        account = Account(path)
        run, delta = replace(run, account=(account.id, account.cap)), account.cap.delta
    return replace(run, delta=delta, count=count)
