"""Putting the report together."""

import logging
from datetime import timedelta
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from dpclip.errors import first_line
from dpclip.files import replacing
from dpclip.release.wording import guarantee
from dpclip.report import chart
from dpclip.report.curves import read_steps, step_charts
from dpclip.report.queries import Evaluation, sample_queries
from dpclip.tables import percent
from dpclip.training.engine import Engine
from dpclip.training.result import TrainResult
from dpclip.version import __version__

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1


def write_report(private: Path, engine: Engine, result: TrainResult, evaluation: Evaluation | None = None) -> None:
    """Write `report.html` in the run's `private` folder. A full disk is only a warning: the model is safe by now."""
    path = private / "report.html"
    try:
        logs = read_steps(private / "steps.jsonl")
        totals = {name: sum(logs.get(name, {}).values()) for name in ("seconds", "dropped_pairs", "zeroed_terms")}
        page = _template().render(
            format_version=FORMAT_VERSION,
            version=__version__,
            name=private.resolve().parent.name,
            result=result,
            guarantee=guarantee(result.privacy),
            facts=_facts(engine, result, totals),
            unlogged=engine.method.steps - len(logs.get("step", {})),
            charts=step_charts(logs, engine, private=result.privacy["private"]),
            plot=chart,
            queries=sample_queries(evaluation) if evaluation else {},
        )
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        logger.warning("Cannot write %s (%s). The model is whole.", path, first_line(error))
    else:
        logger.info("The private report is in %s", path)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment.get_template("report.html.jinja")


def _facts(engine: Engine, result: TrainResult, totals: dict[str, float]) -> dict[str, str]:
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
        "Steps lost in crashes": result.steps_lost or None,
        "Unusable pairs left out": totals["dropped_pairs"] or None,
        "Non-finite terms left out": totals["zeroed_terms"] or None,
    }
    return facts | {name: f"{value:,.6g}" for name, value in optional.items() if value is not None}
