"""A release of a run's latest checkpoint. It reads no data and takes no lock, so the run may be going on."""

import json
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from dpclip.config import DPConfig
from dpclip.config.commands import ExportConfig
from dpclip.config.file import read_run_settings
from dpclip.config.model import pinned_loading
from dpclip.models import adapters
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Blend, Tuning
from dpclip.privacy.count import Count
from dpclip.privacy.events import PlanError, extended
from dpclip.privacy.ledger import Ledger
from dpclip.release import record
from dpclip.release.export import export
from dpclip.release.record import Record
from dpclip.runs.accounts import refusing
from dpclip.training import checkpoint, identity, refit
from dpclip.training.restored_accounts import charge_account
from dpclip.training.result import TrainResult
from dpclip.training.run_folder import RunFolder, require_empty, staging
from dpclip.training.settlement import blend_of, saved_stages
from dpclip.training.spending import held_out_events, uncharged
from dpclip.utils.errors import UserError, explaining


def export_checkpoint(run: str | Path, settings: ExportConfig) -> TrainResult:
    """Its ε is that of the whole ledger, which may be ahead of the checkpoint."""
    folder = RunFolder(str(run), scratch_name="export")
    if not folder.checkpoints:
        raise UserError(f"There is no checkpoint at {folder.checkpoint}. Give the --output of a run that took a step.")
    target = _target(settings, folder)
    config = DPConfig(**read_run_settings(folder.config, DPConfig))
    config = replace(config, accept=(*config.accept, *settings.accept))
    if (base := settings.model or config.model) is None:
        raise UserError("This run was given its base model in Python. Name that model with --model.")
    encoder = load_encoder(
        base, image_size=config.image_size, any_kind=True, how=pinned_loading(settings, base, vars(config))
    )
    adapter = identity.users_adapter(folder.fingerprints)
    tuning = Tuning(encoder, config, adapters.from_json(adapter) if adapter else None)
    identity.require_same_base(tuning, folder.fingerprints)
    blend = Blend(tuning) if config.blend is not None or settings.blend is not None else None
    header = checkpoint.load_weights(tuning, folder, identity.run_id(folder.fingerprints)).header
    # The ledger is read last, so it has every release that the weights and the stages have.
    stages = saved_stages(folder, header["run_id"])
    own, own_blend = _charged_so_far(header, folder), blend_of(config, stages)
    if any(event not in [*own["events"], *own.get("held_out_events", [])] for event in stages.get("events", [])):
        raise UserError(f"The run's ledgers lack scores that it released. Restore those in {folder.private}.")
    share = own_blend if settings.blend is None else settings.blend
    if blend and share is not None:
        blend.require_linear()
        blend.set(share)
        own["blend"] = share
    finished = header["steps_done"] == header["steps_planned"]
    if config.selective_release and not finished:
        raise UserError(
            "An unfinished run with --selective-release cannot be exported: how far it got shows how many batches "
            "were rejected, which ε does not cover. Finish it with --resume."
        )
    result, step = (_result(folder), None) if finished else (None, header["steps_done"])
    ended_with = result.privacy if result else None
    own |= refit.fitted_again(tuning, folder, header["run_id"], 1.0 if share is None else share, ended_with)
    scores: Record = {}
    if result and share == own_blend:
        scores = result.published()
        own |= {name: value for name, value in result.privacy.items() if name == "class_names_from"}
    with refusing():
        charge_account(folder)
    statement = record.statement([*header["runs"][:-1], own])
    unwritable = explaining((OSError, SafetensorError), f"Cannot write to {target}", "Choose another --output.")
    with unwritable, staging(target.with_name(f".{target.name}.{uuid.uuid4().hex}"), target) as draft:
        export(tuning, statement, draft, settings.license or config.license, scores, step)
    return TrainResult(target, statement, None, None, scores_are_public=False, steps_lost=header["steps_lost"])


def _target(settings: ExportConfig, folder: RunFolder) -> Path:
    if settings.output is None:
        raise UserError("Name a new folder for the release with --output.")
    target = Path(settings.output).expanduser().resolve()
    if any(target.is_relative_to(own.resolve()) for own in (folder.model, folder.private)):
        raise UserError(f"{target} is the run's own. Choose another --output, such as {folder.root / 'checkpoint'}.")
    require_empty(target)
    return target


def _charged_so_far(header: Record, folder: RunFolder) -> Record:
    run = header["runs"][-1]
    with explaining((OSError, PlanError), "Cannot tell what the run has spent", "Restore its ledger."):
        events = Ledger(folder.ledger, resume=True).events
        if run["method"] != "nonprivate":
            events = extended(events, uncharged(folder, events, header["run_id"]))
        if held_out := held_out_events(folder):
            run = run | {"held_out_events": [event.to_json() for event in held_out]}
    run = run | {"count": run.get("count", Count(run["units"]).to_json()), "events": [e.to_json() for e in events]}
    return record.with_own_guarantee(run)


def _result(folder: RunFolder) -> TrainResult | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # the run may not have been scored yet
        return TrainResult.from_json(json.loads(folder.result.read_bytes()), folder.model)
    return None
