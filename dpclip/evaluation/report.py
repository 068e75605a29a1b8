"""The run report: one HTML file for the data's owner, which holds private values and makes no request."""

import base64
import io
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageOps

from dpclip.evaluation.assessment import part_rows, verdict
from dpclip.evaluation.ranking import cosines
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.release.record import describe_guarantee
from dpclip.runs.folder import logged_steps
from dpclip.utils import tables
from dpclip.utils.errors import first_line
from dpclip.utils.files import atomic_write
from dpclip.version import __version__

logger = logging.getLogger(__name__)
Series = Mapping[int, float]  # by step
Points = list[tuple[float, float]]
FORMAT_VERSION = 1
MOST_POINTS = 400  # of a line
QUERIES = 6  # for each task
_EPSILON_POINTS = 10  # the progress bar's own, which the accountant still remembers
_MOST_CONFUSED = 20
_THUMBNAIL = (112, 112)
_LONGEST_TEXT = 300
_TEMPLATES = Environment(
    loader=PackageLoader("dpclip.evaluation", ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"tables": tables, "part_rows": part_rows, "verdict": verdict}
_TEMPLATES.globals["differences_of"] = lambda found: [found["difference"].get(name) for name in found["metrics"]]


@dataclass(frozen=True)
class TrainingSummary:
    """What the report shows of how a model was trained."""

    base_model: str
    plan: Mapping[str, Any]  # what the method's `describe` returns
    epsilon_after: Callable[[int], float]  # a number of steps
    weights: int  # how many were trained
    optimizer: str
    peak_rate: float
    by: str | None  # the column that groups the scores


@dataclass(frozen=True)
class Evaluation:
    """The data that a run was scored on, and its embeddings before and after training."""

    data: EvalSet
    base: Embeddings
    tuned: Embeddings


def write_report(private: Path, training: TrainingSummary, result: Any, evaluation: Evaluation | None = None) -> None:
    """Write `report.html` into a run's `private` folder. A full disk is only a warning: the model is safe by now."""
    path = private / "report.html"
    try:
        with atomic_write(path) as draft:
            draft.write_text(_render(private, training, result, evaluation), encoding="utf-8", errors="replace")
    except OSError as error:
        logger.warning("Cannot write %s (%s). The model is whole.", path, first_line(error))
    else:
        logger.info("The private report is in %s", path)


def _render(private: Path, training: TrainingSummary, result: Any, evaluation: Evaluation | None) -> str:
    logs = read_steps(private / "steps.jsonl")
    return _TEMPLATES.get_template("report.html.jinja").render(
        format_version=FORMAT_VERSION,
        version=__version__,
        name=private.resolve().parent.name,
        result=result,
        guarantee=describe_guarantee(result.privacy),
        facts=_facts(training, result.steps_lost, logs),
        by=training.by,
        confusion=_confusion_matrix((result.assessment or {}).get("confusion", {})),
        missing_steps=training.plan["steps"] - len(logs["step"]),
        charts=list(step_charts(logs, training, is_private=result.privacy["private"])),
        queries=sample_queries(evaluation) if evaluation else {},
    )


def read_steps(path: Path) -> dict[str, dict[int, float]]:
    """Return each number in a run's log, by name and step. A name that it lacks has no steps."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for log in logged_steps(path):
        with suppress(ValueError, KeyError, TypeError):
            for name, value in log.items():
                if type(value) in (int, float) and math.isfinite(value):
                    series[name][int(log["step"])] = value
    return series


def _facts(training: TrainingSummary, steps_lost: int, logs: Mapping[str, Series]) -> dict[str, str]:
    plan = training.plan
    facts = {
        "Base model": training.base_model,
        "Method": plan["method"],
        "Tuned": f"{plan['tune']}, {training.weights:,} weights",
        "Units": f"{plan['units']:,}",
    }
    if plan["method"] != "moments":  # a closed form has none of these
        facts["Steps"] = f"{plan['steps']:,}, at batch size {plan['batch_size']:,} ({plan['epochs']:.3g} epochs)"
        facts["Optimizer"] = f"{training.optimizer}, peak rate {training.peak_rate:.3g}"
        facts["Time in steps"] = str(timedelta(seconds=round(sum(logs["seconds"].values()))))
    optional = {
        "Clip": plan.get("clip_norm") if "Steps" in facts else None,
        "Noise multiplier": plan.get("noise_multiplier"),
        "Steps lost in crashes": steps_lost or None,
        "Unusable pairs left out": sum(logs["dropped_pairs"].values()) or None,
        "Non-finite terms left out": sum(logs["zeroed_terms"].values()) or None,
    }
    return facts | {name: f"{value:,.6g}" for name, value in optional.items() if value is not None}


def _confusion_matrix(counts: Mapping[str, Mapping[str, int]]) -> dict[str, list[int]]:
    """Return a row for each of the most confused classes, with a count for each of those and one for all others."""
    mistakes = Counter(dict.fromkeys(counts, 0))
    for name, given in counts.items():
        for other in given.keys() - {name}:
            mistakes.update({name: given[other], other: given[other]})
    names = sorted(mistakes, key=lambda name: (-mistakes[name], name))[:_MOST_CONFUSED]
    rows = {}
    for name in names:
        given = counts.get(name, {})
        shown = [given.get(other, 0) for other in names]
        rows[name] = [*shown, sum(given.values()) - sum(shown)]
    return rows


class Chart:
    """Lines by step, laid out for the page's SVG: x goes from 0 to 1 at the last step, and y to 1 at the last tick.

    A line breaks at missing steps, unless it is `joined`.
    """

    def __init__(
        self, title: str, note: str, lines: Mapping[str, Series], steps: int, *, log: bool = False, joined: bool = False
    ) -> None:
        self.title = title
        self.note = note
        pieces = {name: _pieces(line, steps, joined) for name, line in lines.items()}
        scale = math.log10 if log else float
        heights = [scale(y) for line in pieces.values() for piece in line for _, y in piece]
        up = _ticks(min(heights), max(heights), finest=1) if log else _ticks(min(0, *heights), max(heights))
        self.x_labels = {f"{tick:g}": tick / steps for tick in _ticks(0, steps, finest=1) if tick <= steps}
        self.y_labels = [f"{10.0**tick if log else tick:g}" for tick in up]
        self.lines = {
            name: [[(x / steps, (scale(y) - up[0]) / (up[-1] - up[0])) for x, y in piece] for piece in line]
            for name, line in pieces.items()
        }


def _ticks(low: float, high: float, finest: float = 0.0) -> list[float]:
    """Return two to seven evenly spaced round numbers that enclose `low` and `high`."""
    least_gap = (high - low) / 5 or 1
    power = 10.0 ** math.floor(math.log10(least_gap))
    gap = max(finest, min(power * digit for digit in (1, 2, 5, 10) if power * digit >= least_gap))
    first = math.floor(low / gap)
    last = max(first + 1, math.ceil(high / gap))
    return [gap * number for number in range(first, last + 1)]


def _pieces(line: Series, steps: int, joined: bool) -> list[Points]:
    """Return the unbroken parts of a line. In a long run, each point is the mean of several steps."""
    width = math.ceil(steps / MOST_POINTS)
    pieces: list[Points] = []
    previous = None
    for place, members in groupby(sorted(line), lambda step: step // width):
        if previous is None or (place > previous + 1 and not joined):
            pieces.append([])
        together = list(members)
        pieces[-1].append((fmean(together), fmean(line[step] for step in together)))
        previous = place
    return pieces


def step_charts(logs: Mapping[str, Series], training: TrainingSummary, *, is_private: bool) -> Iterator[Chart]:
    """Yield the charts that have something to show."""
    plan = training.plan
    steps = plan["steps"]
    if plan["method"] == "moments":
        return
    if logs["loss"]:
        note = "The mean over a step's clipped terms, on the training data. It should fall."
        yield Chart("Loss", note, {"": logs["loss"]}, steps)
    if "clip_norm" in plan and logs["clipped_share"]:
        note = (
            "Terms whose gradient was longer than the clip. Most should be. "
            "If few are, a lower --clip-norm gives the same signal with less noise."
        )
        percentages = {step: 100 * share for step, share in logs["clipped_share"].items()}
        yield Chart("Clipped share (%)", note, {"": percentages}, steps)
    lengths = {"signal": {step: length for step, length in logs["signal_norm"].items() if length > 0}}
    if plan.get("noise_std"):
        lengths["noise"] = dict.fromkeys(logs["signal_norm"], plan["noise_std"] * math.sqrt(training.weights))
    if any(lengths.values()):
        note = (
            "The length of a step's summed gradient, and of the noise added to it. The noise is usually far longer: "
            "it cancels over steps, and the signal does not. A larger batch narrows the gap."
        )
        yield Chart("Signal against noise", note, lengths, steps, log=True)
    if is_private:
        note = "By this run, up to each step. Steps lost in a crash count too."
        stride = math.ceil(steps / _EPSILON_POINTS)
        spent = {step: training.epsilon_after(step) for step in [*range(stride, steps, stride), steps]}
        yield Chart("ε spent", note, {"": spent}, steps, joined=True)


def sample_queries(evaluation: Evaluation) -> dict[str, list[dict[str, Any]]]:
    """Return a few queries for each task, with the base's answer and then the tuned model's.

    They are evenly spaced through the data, so that how a model fares has no say in the choice.
    """
    data = evaluation.data
    models = [evaluation.base, evaluation.tuned]
    if not torch.equal(evaluation.base.readable, evaluation.tuned.readable):
        return {}  # a file came or went during the run, so the two do not line up
    rows = data.readable_rows(evaluation.base)
    picture = cache(lambda place: _thumbnail(data.records.image(rows[place])))
    texts = data.texts
    queries = {}
    for task, (images, targets) in data.links(evaluation.base).items():
        if task == "retrieval":
            sides = [(model.texts, model.images) for model in models]
            queries[task] = _queries(targets, images, sides, lambda place: _text(texts[place]), picture, shown=4)
        else:
            sides = [(model.images, data.class_embeddings(model)) for model in models]
            queries[task] = _queries(images, targets, sides, picture, lambda x: _text(data.class_names[x]), shown=3)
    return queries


def _queries(
    asked: torch.Tensor,
    expected: torch.Tensor,
    sides: list[tuple[torch.Tensor, torch.Tensor]],
    show_query: Callable[[int], dict[str, str]],
    show_result: Callable[[int], dict[str, str]],
    shown: int,
) -> list[dict[str, Any]]:
    """`asked[i]` belongs with `expected[i]`. `sides` has each model's embeddings of the queries and of the results."""
    distinct = asked.unique()
    spaced = torch.linspace(0, len(distinct) - 1, min(QUERIES, len(distinct))).round().long()
    found = []
    for query in distinct[spaced].tolist():
        right = expected[asked == query]
        answers = []
        for queries, results in sides:
            similarities = cosines(queries[query, None], results)[0].nan_to_num(nan=-torch.inf)
            order = similarities.argsort(descending=True, stable=True)
            best = [(show_result(place), place in right) for place in order[:shown].tolist()]
            answers.append({"best": best, "rank": 1 + int(torch.isin(order, right).int().argmax())})
        found.append({"asked": show_query(query), "expected": show_result(int(right[0])), "answers": answers})
    return found


def _text(text: str) -> dict[str, str]:
    return {"text": text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"}


def _thumbnail(image: Image.Image | None) -> dict[str, str]:
    if image is None:
        return _text("(unreadable)")
    small = Image.new("RGB", _THUMBNAIL)  # for the pixels alone, without the file's metadata
    small.paste(ImageOps.pad(image, _THUMBNAIL, color="white"))
    file = io.BytesIO()
    small.save(file, "JPEG", quality=80)
    return {"image": "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()}
