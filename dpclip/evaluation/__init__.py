"""Scoring a model: retrieval and zero-shot classification, by CLIP_benchmark's definitions, and probes."""

import logging
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dpclip.config import EvalConfig
from dpclip.config.model import LoadingSettings, pinned_loading
from dpclip.data.checks import spelling_refusals
from dpclip.data.names import canonical_split
from dpclip.data.overlap import drop_trained_units, drop_units, trained_on, units_of_run
from dpclip.data.pair_checks import layout_refusals
from dpclip.data.records import Records
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.assessment import Assessment, assess
from dpclip.evaluation.held_out import HeldOut, StoredRun
from dpclip.evaluation.judged import JudgedSet
from dpclip.evaluation.judgements import Judgements
from dpclip.evaluation.private_run import private_scores
from dpclip.evaluation.probe import NOT_PRIVATE, ProbeSet
from dpclip.evaluation.tasks import EvalSet, public_set
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.release import lineage
from dpclip.runs.ancestors import run_of
from dpclip.utils.errors import UserError, refuse
from dpclip.utils.hub import is_hub_id
from dpclip.utils.launch import start_accelerator, world_of

if TYPE_CHECKING:
    from dpclip.evaluation.evaluate_metrics import RetrievalRecall, ZeroShotAccuracy

__all__ = ["RetrievalRecall", "ZeroShotAccuracy", "evaluate_model"]
logger = logging.getLogger(__name__)
_ARE_PRIVATE = "No ε covers these scores: they are as private as the images, the queries and the judgements."


def __getattr__(name: str) -> Any:
    if name in __all__:  # the two metrics import `evaluate`, which no command needs
        return resolve_name(f"{__name__}.evaluate_metrics:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def evaluate_model(task: str, config: EvalConfig) -> dict[str, Any]:
    """Score a model as `dpclip eval` does, and return what that prints with `--json`.

    Args:
        task: "retrieval", "zeroshot" or "probe".
        config: Names the `model` and the `data`, or a `run`. With `epsilon` or `share`, the scores are noisy.
            With `queries` and `qrels`, retrieval is scored by those judgements.

    Returns:
        The scores, with their intervals and, with a baseline, their differences.

    Example:
        evaluate_model("retrieval", EvalConfig(model="runs/mine/model", data="test.parquet"))["metrics"]
    """
    _check_settings(task, config)
    judgements = Judgements.read(config.queries, config.qrels) if config.queries and config.qrels else None
    world = world_of(start_accelerator(spends=config.has_budget))
    run = StoredRun.of(config) if config.run else None
    config = run.scoring if run else config
    if config.has_budget:  # the models decide who pays, and what tells images apart
        encoders = _load_models(task, config, run)
        return world.on_main(lambda: private_scores(task, config, encoders, run, world))
    held_out = HeldOut.of(config, run)
    if held_out.records.columns.unit:
        refuse(spelling_refusals(held_out.records), config.accept)
    refuse(layout_refusals(held_out.records), config.accept)
    encoders = _load_models(task, config, run)
    records, is_trained_on = _untrained_rows(held_out, encoders["tuned"], config)
    result: dict[str, Any] = {"dataset": _short_name(config.data), "model": _short_name(config.model)}
    result |= {"split": held_out.split, "task": task, "trained_on": is_trained_on}
    if task != "probe" and config.own_size and "base" in encoders and (unresized := encoders["base"].at_own_size):
        encoders["at_own_size"] = unresized
    embedders, long_text = {}, "cut" if judgements else config.long_text  # a search cuts its queries
    for role, encoder in encoders.items():
        encoder.model.to(world.device)
        embedders[role] = Embedder(Tuning(encoder), world, config.micro_batch_size, long_text=long_text)

    def assessed(data: EvalSet) -> Assessment:
        return assess(data, **{role: data.embed(embedder) for role, embedder in embedders.items()}, world=world)

    if task == "probe":
        data, fitted_on = _probe_set(held_out, records, config)
        return result | {"fitted_on": fitted_on, "note": NOT_PRIVATE} | assessed(data)
    if judgements:
        data = JudgedSet(records, held_out, judgements, config)
        result |= {"corpus": data.corpus, "note": _ARE_PRIVATE}
    else:
        data = EvalSet(records, [task], config.eval_limit, by=config.by)
    public = public_set(config, config.cache_folder)
    return result | assessed(data) | ({"public_set": assessed(public)} if public else {})


def _check_settings(task: str, config: EvalConfig) -> None:
    if task not in ("retrieval", "zeroshot", "probe"):
        raise UserError(f"The task must be retrieval, zeroshot or probe, but is {task!r}.")
    if not isinstance(config, EvalConfig):
        raise UserError(f"Scoring takes an EvalConfig, such as EvalConfig(run=...), and no {type(config).__name__}.")
    if task == "probe" and (config.has_budget or config.public_eval_data):
        raise UserError("A probe has no private scores and no --public-eval-data. Use retrieval or zeroshot for those.")
    if config.qrels and task != "retrieval":
        raise UserError("--queries and --qrels are for `dpclip eval retrieval`. Use that, or drop them.")
    if config.has_budget and (config.by or config.public_eval_data):
        flag = "--by" if config.by else "--public-eval-data"
        raise UserError(f"{flag} gives exact scores, which no budget covers. Run it without one.")
    if config.data is None and config.run is None:
        raise UserError("Name the data to score on with --data, or a run with --run.")


def _load_models(task: str, config: EvalConfig, run: StoredRun | None) -> dict[str, Encoder]:
    load = partial(load_encoder, image_size=config.image_size, any_kind=task == "probe")
    # --revision is of --model alone, and a run's base is at the run's commit.
    how = pinned_loading(LoadingSettings(allow_bin=config.allow_bin), config.baseline, run.stored if run else {})
    encoders = {"base": load(config.baseline, how=how)} if config.baseline else {}
    return encoders | {"tuned": load(config.model, how=config)}


def _untrained_rows(held_out: HeldOut, model: Encoder, config: EvalConfig) -> tuple[Records, bool | None]:
    """Leave out the units that the model was trained on, unless that is all of them.

    Also returns whether what is left was trained on, or None where the model's run is not there to tell.
    """
    records = held_out.records
    if held_out.training:
        seen = trained_on(held_out.training, records)
    elif not lineage.ancestors_of(model):
        return records, False
    elif private := run_of(model):
        seen = units_of_run(private, [records]).trained_among(records)
    else:
        if canonical_split(held_out.split) == "train":
            logger.warning("If the model was trained on these rows, the scores will flatter it. See --run.")
        return records, None
    kept = drop_units(records, seen)
    return kept, bool(seen) and kept is records


def _short_name(name: object) -> str:
    """A result may be passed on, so it names no local folder."""
    return str(name) if is_hub_id(str(name)) else Path(str(name)).name


def _probe_set(held_out: HeldOut, records: Records, config: EvalConfig) -> tuple[EvalSet, str]:
    """Also return the split that it fits on: the source's training split, or else the one that is scored."""
    source = held_out.source
    split = (source and source.fitting_split()) or held_out.split
    if source is None or split == held_out.split:
        return ProbeSet(records, config.eval_limit, config.by), split
    fitted = Records(source.splits[split](), config)
    return ProbeSet(drop_trained_units(fitted, records), config.eval_limit, config.by, fit_on=fitted), split
