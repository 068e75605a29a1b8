"""What the runs that made a dpclip model mean for a job that spends on it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

from dpclip.config.commands import DPConfig, EvalConfig, PrototypeConfig
from dpclip.config.data import defined_unit
from dpclip.data.run_files import private_folder_of
from dpclip.models.encoder import Encoder
from dpclip.privacy.account import Account
from dpclip.privacy.composition import Guarantee, Run, overlapping, total
from dpclip.privacy.events import shortfall
from dpclip.release import lineage, record
from dpclip.release.record import Record, unit_of
from dpclip.runs import fingerprints
from dpclip.runs.accounts import refusing
from dpclip.runs.adopted import adopter_of, with_adoption
from dpclip.runs.folder import RunFolder
from dpclip.runs.neighbours import run_of_release
from dpclip.runs.recovery import catch_up_account
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)
JobConfig = DPConfig | PrototypeConfig | EvalConfig
Config = TypeVar("Config", bound=JobConfig)
_IF_DISJOINT = "If none of this data's units was in any of its runs, add --disjoint-units."


@refusing()
def with_image_key(config: Config, ancestors: Sequence[Record]) -> Config:
    """Return `config` with `image_key` filled in. Costs add up only under one rule, so an earlier one holds."""
    if config.image_key or defined_unit(config):
        earlier = config.image_key
    elif config.account:
        earlier = Account(config.account).image_key
    else:
        earlier = Run.from_json(ancestors[-1]).image_key if ancestors and not config.disjoint_units else None
    return replace(config, image_key=earlier or "bytes")


def run_of(encoder: Encoder) -> Path | None:
    """Return the private folder of the run that made a dpclip model, if the model lies in that run or beside it."""
    if not (lineage.ancestors_of(encoder) and encoder.name):
        return None
    if private := private_folder_of(encoder.name):
        return private
    with suppress(OSError):  # a folder that may not be listed
        return run.private if (run := run_of_release(Path(encoder.name))) and run.private.is_dir() else None
    return None


def folder_of(encoder: Encoder) -> RunFolder | None:
    """Return the folder of that run."""
    return RunFolder(private.parent) if (private := run_of(encoder)) else None


@refusing()
def ancestors_for(encoder: Encoder, config: JobConfig) -> list[Record]:
    """Return the runs that made a model. Those that the job's account has adopted count as paid by it."""
    ancestors, folder = lineage.ancestors_of(encoder), folder_of(encoder)
    is_adopter = config.account and adopter_of(folder) == Account(config.account).id
    return with_adoption(ancestors, folder) if is_adopter else ancestors


@refusing()
def check_base(encoder: Encoder, config: JobConfig) -> None:
    """Refuse a dpclip model whose weights are not those of its record, or that the job's account has forgotten."""
    if not (ancestors := ancestors_for(encoder, config)):
        return
    if encoder.name:
        _require_recorded_weights(Path(encoder.name))
    folder = folder_of(encoder)
    if config.disjoint_units and folder is None:
        logger.warning("The run that made %s is not beside it, so --disjoint-units is your word alone.", encoder.name)
    if config.account is None:
        return
    account = Account(config.account)
    catch_up_account(folder, ancestors[-1].get("account_id"), account)
    books = {entry.id: entry.books.get("run", ()) for entry in account.entries}
    ids = fingerprints.run_ids(folder, len(ancestors))
    named = zip((None if str(own).startswith(fingerprints.RELEASE) else own for own in ids), ancestors, strict=True)
    paid = [(own, Run.from_json(run).events) for own, run in named if run.get("account_id") == account.id]
    for own, events in sorted(paid, key=lambda run: run[0] is None):  # with no id, any entry of such events must do
        if not (covering := [name for name in books if own in (name, None) and not shortfall(books[name], events)]):
            raise UserError(
                f"{account.folder} has no record of all that it paid for in {encoder.name}, so it is an older copy. "
                "Nothing was spent. Restore the latest, or let each later run charge it: `dpclip train --resume`."
            )
        # The smallest, so that a larger one is left for a run that needs it.
        del books[min(covering, key=lambda name: sum(event.steps for event in books[name]))]


def _require_recorded_weights(folder: Path) -> None:
    files = record.read(file)["files"] if (file := folder / record.FILE_NAME).is_file() else {}
    for name in (name for name in files if fnmatch(name, "model*.safetensors")):
        if not (folder / name).is_file() or record.sha256(folder / name) != files[name]:
            raise UserError(
                f"{folder / name} is not what dpclip wrote, so what it has seen is unknown. Nothing was spent. Restore "
                f"it or, if you changed it with no private data, delete {file}: config.json keeps the ledger."
            )


def total_with_ancestors(ancestors: Sequence[Record], earlier: Sequence[Run], planned: Run) -> Guarantee | None:
    """Tell the owner what a job will come to, and refuse it if it cannot be added to its ancestors.

    Args:
        ancestors: The records of the runs that made the model, oldest first.
        earlier: What else was released about the job's units since.
        planned: All that the job will spend.

    Returns:
        The guarantee of all of them together, or None if the job or an ancestor has none.
    """
    if total([planned]) is None:
        logger.warning("This run will have NO privacy guarantee.")
        return None
    if planned.disjoint and not ancestors:
        logger.warning("--disjoint-units changes nothing: the base model is no dpclip model.")
    runs = [*map(Run.from_json, ancestors), *earlier, planned]
    seen_by = overlapping(runs)[:-1]
    if not all(run.private for run in seen_by):
        if planned.account:
            raise UserError(f"The base model was tuned with no guarantee, so no account can pay. {_IF_DISJOINT}")
        logger.warning("This run has NO privacy guarantee: the base model was tuned without one. %s", _IF_DISJOINT)
        return None
    for run in seen_by:
        _require_same_unit(run, planned)
    if record.format_1_runs(ancestors):
        logger.warning("dpclip 0.1 trained the base model. The card will say what that ε does not cover.")
    if (together := total(runs)) is None:
        return None
    figure = f"ε = {together.epsilon} at δ = {together.delta:.3g}"
    if any(not run.account or run.account != planned.account for run in seen_by):
        remedy = _IF_DISJOINT
        if any(run.account for run in seen_by) and not planned.account:
            remedy = f"With the --account that paid for it, its cap counts once. {remedy}"
        cause = "The base model is a dpclip model, and this job's budget comes on top of what that spent."
        logger.warning("%s The total of all %d runs will be about %s. %s", cause, len(seen_by) + 1, figure, remedy)
    elif planned.account:
        logger.info("The guarantee is %s, with all else that the account pays for.", figure)
    else:
        logger.info("The guarantee will be about %s.", figure)
    return together


def _require_same_unit(earlier: Run, planned: Run) -> None:
    if earlier.unit_column != planned.unit_column:
        raise UserError(
            f"The base model's ε is for {unit_of(earlier.unit_column)}, and this run's is for "
            f"{unit_of(planned.unit_column)}, so the two cannot be added up. Use the same --unit-column or "
            f"--unit-pattern. {_IF_DISJOINT}"
        )
    if earlier.image_key != planned.image_key:
        raise UserError(
            f"The base model's run told images apart by their {earlier.image_key}, and this one does by their "
            f"{planned.image_key}. That is another definition of a unit, so the two ε cannot be added up. Use "
            f"--image-key {earlier.image_key}. {_IF_DISJOINT}"
        )
