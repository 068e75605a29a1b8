"""The runs that a model has been through.

They are kept in its config, so that they go wherever the weights go: to the Hub, to a copy made by
`save_pretrained`, and to a second trainer that is handed the model in memory.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from dpclip.config import DPConfig, EvalConfig
from dpclip.config.commands import PrototypeConfig
from dpclip.config.data import defined_unit, image_key_of
from dpclip.data.overlap import private_folder_of
from dpclip.models.encoder import Encoder
from dpclip.privacy.account import Account
from dpclip.privacy.composition import Run, overlapping, total
from dpclip.privacy.events import shortfall
from dpclip.release import record
from dpclip.release.record import Record, unit_of
from dpclip.runs.accounts import account_that_paid, refusing
from dpclip.utils.errors import UserError, explaining

logger = logging.getLogger(__name__)
JobConfig = DPConfig | PrototypeConfig | EvalConfig
Config = TypeVar("Config", bound=JobConfig)


def stamp(model: Any, runs: Sequence[Record]) -> None:
    """Store in a model's config the runs that trained it, oldest first."""
    setattr(model.config, record.CONFIG_KEY, {"format_version": record.FORMAT_VERSION, "runs": list(runs)})


def record_beside(encoder: Encoder) -> Record | None:
    """Return the `privacy.json` of the folder that a model was loaded from, if it has one."""
    file = Path(encoder.name, record.FILE_NAME)
    return record.read(file) if encoder.name and file.is_file() else None


def ancestors_of(encoder: Encoder) -> list[Record]:
    """Return the records of the runs that trained a model, oldest first. Refuse a model whose runs are in doubt."""
    release = record_beside(encoder)
    beside = record.runs_of(release) if release else []
    stamped = getattr(encoder.model.config, record.CONFIG_KEY, None)
    if stamped is None:
        return beside
    with explaining(
        (ValueError, KeyError, TypeError),
        f"What the base model has spent is unknown: cannot use `{record.CONFIG_KEY}` in its config.json",
        "Restore the files that dpclip wrote, or upgrade if a later dpclip wrote them.",
    ):
        runs = stamped["runs"]
        if stamped not in [{"format_version": n, "runs": runs} for n in range(1, record.FORMAT_VERSION + 1)]:
            raise ValueError("another format")
        record.check_runs(runs)
        if runs[: len(beside)] != beside:
            raise ValueError(f"it differs from {record.FILE_NAME}")
    return runs


def run_of(encoder: Encoder) -> Path | None:
    """Return the private folder of the run that made a dpclip model, if that is beside it."""
    return private_folder_of(encoder.name) if ancestors_of(encoder) else None


def check_base(encoder: Encoder, config: JobConfig) -> None:
    """Before a job spends on a dpclip model, see to it that the model's record and the job's account agree with it."""
    if not (ancestors := ancestors_of(encoder)):
        return
    if encoder.name:
        _require_recorded_weights(Path(encoder.name))
    if config.disjoint_units and run_of(encoder) is None:
        logger.warning("The run that made %s is not beside it, so --disjoint-units is your word alone.", encoder.name)
    if config.account is None:
        return
    with refusing():
        account = Account(config.account)
        account_that_paid(ancestors[-1].get("account_id", ""), run_of(encoder), account)
    books = [entry.books.get("run", ()) for entry in account.entries]
    for run in (run for run in map(Run.from_json, ancestors) if run.account and run.account[0] == account.id):
        # The smallest that covers it, so that a larger one is left for a run that needs it.
        if not (covering := [events for events in books if not shortfall(events, run.events)]):
            raise UserError(
                f"{account.folder} has no record of all that it paid for in {encoder.name}, so it is an older copy. "
                "Nothing was spent. Restore the latest, or let each later run charge it: `dpclip train --resume`."
            )
        books.remove(min(covering, key=lambda events: sum(event.steps for event in events)))


def _require_recorded_weights(folder: Path) -> None:
    files = record.read(file)["files"] if (file := folder / record.FILE_NAME).is_file() else {}
    for name in (name for name in files if fnmatch(name, "model*.safetensors")):
        if not (folder / name).is_file() or record.sha256(folder / name) != files[name]:
            raise UserError(
                f"{folder / name} is not what dpclip wrote, so what it has seen is unknown. Nothing was spent. Restore "
                f"it or, if you changed it with no private data, delete {file}: config.json keeps the ledger."
            )


def with_image_key(config: Config, ancestors: Sequence[Record]) -> Config:
    """Fill in `image_key`, before any data is read. Costs add up only under one rule, so the earlier one holds."""
    if config.image_key or defined_unit(config):
        return replace(config, image_key=config.image_key or "bytes")
    if config.account:
        with refusing():
            return replace(config, image_key=Account(config.account).image_key or "bytes")
    inherited = Run.from_json(ancestors[-1]).image_key if ancestors and not config.disjoint_units else None
    return replace(config, image_key=inherited or "bytes")


def check_composition(ancestors: Sequence[Record], config: JobConfig, planned: Run | None = None) -> bool:
    """Say what the ancestors mean for a private job, before it spends anything. False if they void its guarantee.

    `planned` has its events, which give the total.
    """
    if config.disjoint_units and not ancestors:
        logger.warning("--disjoint-units changes nothing: the base model is no dpclip model.")
    column, image_key = defined_unit(config), image_key_of(with_image_key(config, ancestors))
    planned = planned or Run(True, None, False)
    planned = replace(planned, unit_column=column, image_key=image_key, disjoint=config.disjoint_units)
    earlier = overlapping([*map(Run.from_json, ancestors), planned])[:-1]
    remedy = "If none of this data's units was in any of its runs, add --disjoint-units."
    if not all(run.private for run in earlier):
        if config.account:
            raise UserError(f"The base model was tuned with no guarantee, so an account cannot pay for this. {remedy}")
        logger.warning("This run will have NO privacy guarantee: the base model was tuned without one. %s", remedy)
        return False
    if others := [run.unit_column for run in earlier if run.unit_column != column]:
        raise UserError(
            f"The base model's ε is for {unit_of(others[0])}, and this run's is for {unit_of(column)}, "
            f"so the two cannot be added up. Use the same --unit-column or --unit-pattern. {remedy}"
        )
    if rules := [run.image_key for run in earlier if run.image_key != image_key]:
        raise UserError(
            f"The base model's run told images apart by their {rules[0]}, and this one does by their {image_key}. That "
            f"is another definition of a unit, so the two ε cannot be added up. Use --image-key {rules[0]}. {remedy}"
        )
    if record.format_1_runs(ancestors):
        logger.warning("dpclip 0.1 trained the base model. The card will say what that ε does not cover.")
    runs = [*map(Run.from_json, ancestors), planned]
    together = total(runs) if planned.events and (ancestors or planned.account) else None
    if together and any(not run.account or run.account != planned.account for run in earlier):
        if any(run.account for run in earlier) and not planned.account:
            remedy = f"With the --account that paid for it, its cap counts once. {remedy}"
        logger.warning(
            "The base model is a dpclip model, and this job's budget comes on top of what that spent. The total of "
            "all %d runs will be about ε = %s at δ = %.3g. %s",
            *(len(earlier) + 1, together.epsilon, together.delta, remedy),
        )
    elif together and planned.account:
        logger.info(
            "The guarantee is ε = %s at δ = %.3g, with all else that the account pays for.",
            *(together.epsilon, together.delta),
        )
    return True
