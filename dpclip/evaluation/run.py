"""Scoring a named model on a named data set."""

import logging
from typing import Any

from dpclip.config import EvalConfig
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.data.splits import check_overlap
from dpclip.device import start_accelerator, world_of
from dpclip.errors import UserError
from dpclip.evaluation.probe import NOT_PRIVATE, ProbeSet, probe_scores
from dpclip.evaluation.tasks import EvalSet
from dpclip.models.embedder import Embedder
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning

logger = logging.getLogger(__name__)


def evaluate_model(task: str, config: EvalConfig) -> dict[str, Any]:
    """Score a model as `dpclip eval` does, and give what that prints with `--json`.

    Args:
        task: "retrieval", "zeroshot" or "probe".
        config: Names the `model` and the `data`.

    Example:
        evaluate_model("retrieval", EvalConfig(model="runs/mine/model", data="test.parquet"))["metrics"]
    """
    if task not in ("retrieval", "zeroshot", "probe"):
        raise UserError(f"The task must be retrieval, zeroshot or probe, but is {task!r}.")
    if config.data is None:
        raise UserError("Name the data to score on with --data.")
    world = world_of(start_accelerator())
    encoder = load_encoder(config.model, image_size=config.image_size, any_kind=task == "probe")
    source = open_source(config.data, config.cache_folder, config)
    split = source.evaluation_split(config.split)
    records = Records(source.splits[split](), config)
    encoder.model.to(world.device)
    embedder = Embedder(Tuning(encoder), world, config.micro_batch_size)
    result = {"dataset": config.data, "split": split, "model": config.model, "task": task}

    def scores_within(data: EvalSet) -> dict[str, Any]:
        embeddings = data.embed(embedder)
        return {"metrics": world.on_main(lambda: data.score(embeddings))}

    if task != "probe":
        return result | scores_within(EvalSet(records, [task], config.eval_limit))
    fitted_on, scored = source.fitting_split() or split, ProbeSet(records, config.eval_limit)
    result |= {"fitted_on": fitted_on, "note": NOT_PRIVATE}
    if fitted_on == split:
        return result | scores_within(scored)
    fitted = ProbeSet(Records(source.splits[fitted_on](), config), config.eval_limit)
    if overlap := check_overlap(fitted.records, records, public=False):
        logger.warning("%s", overlap)
    examples = [data.examples(data.embed(embedder)) for data in (fitted, scored)]
    return result | {"metrics": world.on_main(lambda: probe_scores(*examples))}
