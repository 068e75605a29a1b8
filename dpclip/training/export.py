"""What a run's export needs besides its weights, and the export of a checkpoint or a release."""

import glob
import json
import logging
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import SafetensorError

from dpclip.config import DPConfig
from dpclip.config.export import ExportConfig
from dpclip.config.file import read_run_settings
from dpclip.config.model import pinned_loading
from dpclip.data.keys import digest
from dpclip.evaluation.report import Evaluation
from dpclip.evaluation.scorer import blend_of, saved_stages
from dpclip.methods.moments import pool_file
from dpclip.models import adapters, calibration
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Blend, Tuning
from dpclip.privacy.count import Count
from dpclip.privacy.events import PlanError, extended
from dpclip.privacy.ledger import Ledger
from dpclip.release import record
from dpclip.release.export import export
from dpclip.release.licences import require_known_licence
from dpclip.release.record import Record
from dpclip.release.verify import require_intact
from dpclip.runs import fingerprints
from dpclip.runs.adopted import adopter_of, with_adoption
from dpclip.runs.folder import RunFolder, add_own, read_own, require_empty, staging
from dpclip.runs.neighbours import run_of_release
from dpclip.runs.recovery import catch_up_account, held_out_events, uncharged
from dpclip.training import checkpoint
from dpclip.training.result import TrainResult
from dpclip.utils.errors import UNREADABLE, UserError, explaining

logger = logging.getLogger(__name__)
_PUBLIC = "public data"


def store_cosines(folder: RunFolder, run_id: str, cosines: dict[str, Any]) -> None:
    """Keep what public or released values show of the "base" or the "tuned" model's cosines, for `refit`."""
    if cosines:
        add_own(folder.cosines, run_id, cosines)


def refit(tuning: Tuning, folder: RunFolder, run_id: str, blend: float, public: Evaluation | None = None) -> Record:
    """Refit SigLIP's scale and bias to the model as it stands, at `blend`, from public or released values alone.

    Those are the `public` held-out data, or else the stored cosines, or else synthetic inputs.

    Returns:
        The field of the run's statement that holds the fit, or nothing where there is none.
    """
    if (start := tuning.calibration_start) is None or blend == 0:  # the base model keeps every bit, on any device
        return {}
    if public:
        base, tuned = (calibration.of_embeddings(own.images, own.texts) for own in (public.base, public.tuned))
        return calibration.refit(start, base, tuned, _PUBLIC)
    stored = read_own(folder.cosines, run_id)
    if stored.get("base") and stored.get("tuned"):
        source = stored.get("source", "the bank of negatives")
        return calibration.refit(start, stored["base"], stored["tuned"], source, blend)
    moved = start.synthetic_cosines(tuning.apply_head)
    return calibration.refit(start, *moved, "made-up inputs") if moved else {}


def _refit_again(tuning: Tuning, folder: RunFolder, run_id: str, blend: float, ended_with: Record | None) -> Record:
    """`ended_with` is the run's own statement, if this is its last checkpoint."""
    if ended_with is None:
        return refit(tuning, folder, "", blend)  # the stored cosines may be of later weights
    earlier, own_blend = ended_with.get(calibration.FIELD), ended_with.get("blend", 1.0)
    if earlier and blend == own_blend:
        return {calibration.FIELD: earlier}
    if tuning.calibration_start and earlier and earlier["source"] == _PUBLIC and 0 < blend < own_blend:
        cosines = earlier["cosines_before"], earlier["cosines_after"]
        return calibration.refit(tuning.calibration_start, *cosines, _PUBLIC, blend / own_blend)
    return refit(tuning, folder, run_id, blend)


def export_checkpoint(run: str | Path, settings: ExportConfig) -> TrainResult:
    """Release a run's latest checkpoint. This reads no data and takes no lock, so the run may be going on.

    Args:
        run: The run's folder. For ONNX, it may be a release instead, and a finished run gives its own.
        settings: Where the release goes, its format and its blend.

    Returns:
        The release, whose ε is that of the whole ledger. That may be ahead of the checkpoint.
    """
    folder, onnx = RunFolder(run), _onnx() if settings.format == "onnx" else None
    has_release = folder.model.is_dir()
    if onnx and (not folder.checkpoints or (has_release and not _rebuilding(settings) and not adopter_of(folder))):
        return _convert(folder.model if has_release else folder.root, settings)
    if not folder.checkpoints:
        raise UserError(f"There is no checkpoint at {folder.checkpoint}. Give the --output of a run that took a step.")
    target = _target(settings, folder.model, folder.private)
    require_known_licence(settings.license, settings.accept)
    stored, inputs = read_run_settings(folder.config, DPConfig), fingerprints.read(folder)
    config = DPConfig(**stored)
    config = replace(config, accept=(*config.accept, *settings.accept))
    if (base := settings.model or config.model) is None:
        raise UserError("This run was given its base model in Python. Name that model with --model.")
    loading = pinned_loading(settings, base, stored)
    encoder = load_encoder(base, image_size=config.image_size, any_kind=True, how=loading)
    if onnx:
        onnx.require_convertible(encoder)
    tuning = Tuning(encoder, config, adapters.from_json(inputs["adapter"]) if inputs.get("adapter") else None)
    if inputs.get("model") != digest(tuning.base_fingerprint.values()):
        raise UserError(f"{encoder.name} is not the base model that this run tuned. Name that one with --model.")
    blend = Blend(tuning) if config.blend is not None or settings.blend is not None else None
    header = checkpoint.load(folder, tuning.state).header
    is_finished = header["steps_done"] == header["steps_planned"]
    if config.selective_release and not is_finished:
        raise UserError(
            "An unfinished run with --selective-release cannot be exported: how far it got shows how many batches "
            "were rejected, which ε does not cover. Finish it with --resume."
        )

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
    result = _result(folder) if is_finished else None
    ended_with = result.privacy if result else None
    own |= _refit_again(tuning, folder, header["run_id"], 1.0 if share is None else share, ended_with)
    scores: Record = {}
    if result and share == own_blend:
        scores = result.published()
        own |= {name: value for name, value in result.privacy.items() if name == "class_names_from"}
    catch_up_account(folder, inputs.get("account") or adopter_of(folder))

    statement = record.statement(with_adoption([*header["runs"][:-1], own], folder))
    step = None if is_finished else header["steps_done"]
    with _releasing(target, folder) as draft:
        pool_file.export(folder.private, tuning, len(header["runs"]), draft)
        statement = export(tuning, statement, draft, settings.license or config.license, scores, step)
        if onnx:
            onnx.add_onnx(draft)
    return TrainResult(target, statement, None, None, scores_are_public=False, steps_lost=header["steps_lost"])


def _onnx() -> ModuleType:
    remedy = "Install the extra `onnx`, with `pip install '.[onnx]'` or `pip install onnx onnxruntime onnxscript`."
    with explaining(ImportError, "--format onnx needs packages that are missing", remedy):
        from dpclip.release import onnx
    return onnx


def _rebuilding(settings: ExportConfig) -> list[str]:
    """The given settings that need the checkpoint, since a release has them fixed."""
    return [name for name in ("blend", "license", "model", "revision") if getattr(settings, name) is not None]


def _convert(source: Path, settings: ExportConfig) -> TrainResult:
    """Copy the release in `source`, and add ONNX to the copy. This needs neither its run nor its base model."""
    target = _target(settings, source, source.resolve().parent / "private")
    stated = require_intact(source)
    if given := _rebuilding(settings):
        raise UserError(f"A release is converted as it is. Drop --{given[0]}, or give a run that has its checkpoint.")
    if stated["method"] == "prototypes":
        raise UserError(f"{source} is a classifier of `dpclip prototypes`, which has no ONNX export. See its card.")
    if any(name.endswith(".onnx") for name in stated["files"]):
        raise UserError(f"{source} has its ONNX files already. Use it as it is, or give the release that it came from.")
    if (run := run_of_release(source)) and adopter_of(run) not in (None, stated.get("account_id")):
        raise UserError(f"An account has adopted this run since {source} was written. Export {run.root} in its place.")
    with _releasing(target, run) as draft:
        for name in [*stated["files"], record.FILE_NAME]:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, draft / name)
        _onnx().add_onnx(draft)
    statement = {name: value for name, value in stated.items() if name not in ("format_version", "files")}
    return TrainResult(target, statement, None, None, scores_are_public=False)


@contextmanager
def _releasing(target: Path, run: RunFolder | None) -> Iterator[Path]:
    """Yield a draft that becomes `target`, and then note that in its `run`, so that `review` knows it."""
    unwritable = explaining((OSError, SafetensorError), f"Cannot write to {target}", "Choose another --output.")
    with unwritable, staging(target.with_name(f".{target.name}.{uuid.uuid4().hex}"), target) as draft:
        yield draft
    for killed in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 32}"):
        shutil.rmtree(killed, ignore_errors=True)
    if run:
        with suppress(OSError, UserError):  # the release matters more, and the run may be on a disk that is only read
            add_own(run.exports, fingerprints.run_id(run), {str(fingerprints.release_name(target)): str(target)})
        if target.parent not in (run.root.resolve(), run.root.resolve().parent):
            logger.warning(
                "%s is not in or beside its run, so it cannot be reviewed, and scores or training on it are not "
                "checked against that run. Serve or push it, and give the run's own model for all else.",
                target,
            )


def _target(settings: ExportConfig, model: Path, private: Path) -> Path:
    if settings.output is None:
        raise UserError("Name a new folder for the release with --output.")
    target = Path(settings.output).expanduser().resolve()
    if any(target.is_relative_to(own.resolve()) for own in (model, private)):
        raise UserError(f"{target} is the run's own. Choose another --output, such as {model.parent / 'checkpoint'}.")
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
    with suppress(*UNREADABLE):  # the run may not have been scored yet
        return TrainResult.from_json(json.loads(folder.result.read_bytes()), folder.model)
    return None
