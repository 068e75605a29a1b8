"""Scoring a named model on a named data set."""

import logging
from functools import partial
from typing import Any

from dpclip.config import EvalConfig
from dpclip.config.base import flag
from dpclip.data.records import Records
from dpclip.data.splits import check_overlap
from dpclip.device import start_accelerator, world_of
from dpclip.distributed import World
from dpclip.errors import UserError
from dpclip.evaluation.assessment import Assessment, Contest, assess
from dpclip.evaluation.held_out import HeldOut
from dpclip.evaluation.private_run import private_scores
from dpclip.evaluation.probe import NOT_PRIVATE, ProbeSet, probe_outcomes
from dpclip.evaluation.sets import public_set
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.models.embedder import Embedder
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.release import lineage

logger = logging.getLogger(__name__)


def evaluate_model(task: str, config: EvalConfig) -> dict[str, Any]:
    """Score a model as `dpclip eval` does, and give what that prints with `--json`.

    Args:
        task: "retrieval", "zeroshot" or "probe".
        config: Names the `model` and the `data`, or a `run`. With `epsilon` or `share`, the scores are noisy.

    Example:
        evaluate_model("retrieval", EvalConfig(model="runs/mine/model", data="test.parquet"))["metrics"]
    """
    if task not in ("retrieval", "zeroshot", "probe"):
        raise UserError(f"The task must be retrieval, zeroshot or probe, but is {task!r}.")
    if not isinstance(config, EvalConfig):
        raise UserError(f"Scoring takes an EvalConfig, such as EvalConfig(run=...), and no {type(config).__name__}.")
    _check(task, config)
    world, held_out = world_of(start_accelerator()), HeldOut.of(config)
    config, records = held_out.config, held_out.records
    load = partial(load_encoder, image_size=config.image_size, any_kind=task == "probe")
    encoders = {"base": load(config.baseline, how=held_out.baseline_loading)} if config.baseline else {}
    encoders["tuned"] = load(config.model, how=config)
    if held_out.may_be_trained_on and lineage.ancestors_of(encoders["tuned"]):
        logger.warning(
            "This scores all of the training split, or of data with no splits. If the model was trained on these rows, "
            "the scores will flatter it. To score a run's own held-out units, use --run RUN."
        )
    result = {"dataset": config.data, "split": held_out.split, "model": config.model, "task": task}
    if config.has_budget:
        return result | world.on_main(lambda: private_scores(task, config, encoders, records, world))
    embedders = {role: _embedder(encoder, config, world) for role, encoder in encoders.items()}
    if task == "probe":
        return result | _probed(held_out, embedders, world)
    if config.own_size and "base" in encoders and (unresized := encoders["base"].at_own_size):
        embedders["at_own_size"] = _embedder(unresized, config, world)
    data = EvalSet(records, [task], config.eval_limit, by=config.by)
    public = public_set(config, [], config.cache_folder)
    result |= _assessed(data, embedders, world)
    return result | ({"public_set": _assessed(public, embedders, world)} if public else {})


def _check(task: str, config: EvalConfig) -> None:
    if task == "probe" and (config.has_budget or config.public_eval_data):
        raise UserError("A probe has no private scores and no --public-eval-data. Use retrieval or zeroshot for those.")
    for name in ("by", "public_eval_data") if config.has_budget else ():
        if getattr(config, name):
            raise UserError(f"{flag(name)} gives exact scores, which no budget covers. Run it without one.")


def _embedder(encoder: Encoder, config: EvalConfig, world: World) -> Embedder:
    encoder.model.to(world.device)
    return Embedder(Tuning(encoder), world, config.micro_batch_size, long_text=config.long_text)


def _assessed(data: EvalSet, embedders: dict[str, Embedder], world: World) -> Assessment:
    embedded = {role: data.embed(embedder) for role, embedder in embedders.items()}
    return assess(data, **embedded, world=world)


def _probed(held_out: HeldOut, embedders: dict[str, Embedder], world: World) -> Assessment:
    config, source = held_out.config, held_out.source
    scored = ProbeSet(held_out.records, config.eval_limit, config.by)
    about = {"fitted_on": (source and source.fitting_split()) or held_out.split, "note": NOT_PRIVATE}
    if source is None or about["fitted_on"] == held_out.split:
        return about | _assessed(scored, embedders, world)
    fitted = ProbeSet(Records(source.splits[about["fitted_on"]](), config), config.eval_limit)
    if overlap := check_overlap(fitted.records, scored.records, public=False):
        logger.warning("%s", overlap)
    embedded = {role: (fitted.embed(own), scored.embed(own)) for role, own in embedders.items()}

    def assessed() -> Assessment:
        found = {role: probe_outcomes(fitted.examples(a), scored.examples(b)) for role, (a, b) in embedded.items()}
        are_same = "base" in embedded and all(map(Embeddings.equals, embedded["base"], embedded["tuned"]))
        return Contest(found["tuned"], found.get("base"), are_same).assess(scored.cohort, groups=scored.groups)

    return about | world.on_main(assessed)
