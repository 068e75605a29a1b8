"""Putting the report together."""

import logging
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from jinja2 import Environment, PackageLoader, StrictUndefined

from dpclip.config import DPConfig
from dpclip.evaluation.wording import verdict
from dpclip.methods import Method
from dpclip.release.wording import guarantee
from dpclip.report.curves import Series, read_steps, step_charts
from dpclip.report.parts import confusion_matrix, part_tables
from dpclip.report.queries import Evaluation, sample_queries
from dpclip.utils.errors import first_line
from dpclip.utils.files import replacing
from dpclip.utils.tables import comparison, score_rows
from dpclip.version import __version__

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"comparison": comparison, "score_rows": score_rows, "verdict": verdict}


class TrainedEngine(Protocol):
    """What the report reads of a run's engine."""

    config: DPConfig
    tuning: Any  # for `encoder.name`
    method: Method
    parameter_count: int
    peak_rate: float


def write_report(private: Path, engine: TrainedEngine, result: Any, evaluation: Evaluation | None = None) -> None:
    """Write `report.html` in the run's `private` folder. A full disk is only a warning: the model is safe by now.

    Args:
        private: `OUTPUT/private`, which holds the log of the steps.
        engine: The engine that trained the model.
        result: What `DPTrainer.train` returns.
        evaluation: The embeddings to answer sample queries with, if the run was scored.
    """
    path = private / "report.html"
    try:
        logs = read_steps(private / "steps.jsonl")
        page = _TEMPLATES.get_template("report.html.jinja").render(
            format_version=FORMAT_VERSION,
            version=__version__,
            name=private.resolve().parent.name,
            result=result,
            guarantee=guarantee(result.privacy),
            facts=_facts(engine, result, logs),
            parts=list(part_tables(result.assessment or {}, engine.config.by)),
            confusion=confusion_matrix((result.assessment or {}).get("confusion", {})),
            steps=engine.method.steps,
            logged=len(logs.get("step", {})),
            charts=step_charts(logs, engine.method, engine.parameter_count, private=result.privacy["private"]),
            queries=sample_queries(evaluation) if evaluation else {},
        )
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        logger.warning("Cannot write %s (%s). The model is whole.", path, first_line(error))
    else:
        logger.info("The private report is in %s", path)


def _facts(engine: TrainedEngine, result: Any, logs: dict[str, Series]) -> dict[str, str]:
    totals = {name: sum(logs.get(name, {}).values()) for name in ("seconds", "dropped_pairs", "zeroed_terms")}
    config, plan = engine.config, engine.method.describe()
    facts = {
        "Base model": engine.tuning.encoder.name,
        "Method": config.method,
        "Tuned": f"{config.tune}, {engine.parameter_count:,} weights",
        "Units": f"{plan['units']:,}",
        "Steps": f"{plan['steps']:,}, at batch size {plan['batch_size']:,} ({plan['epochs']:.3g} epochs)",
        "Optimizer": f"{config.optimizer}, peak rate {engine.peak_rate:.3g}",
        "Time in steps": str(timedelta(seconds=round(totals["seconds"]))),
    }
    optional = {
        "Clip": plan.get("clip_norm"),
        "Noise multiplier": plan.get("noise_multiplier"),
        "Steps lost in crashes": result.to_json()["steps_lost"] or None,
        "Unusable pairs left out": totals["dropped_pairs"] or None,
        "Non-finite terms left out": totals["zeroed_terms"] or None,
    }
    return facts | {name: f"{value:,.6g}" for name, value in optional.items() if value is not None}
