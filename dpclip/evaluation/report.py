"""The report's charts of the steps."""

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
from typing import Any, Protocol

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageOps

from dpclip.config import DPConfig
from dpclip.evaluation.ranking import cosines
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.evaluation.wording import Assessment, part_rows, verdict
from dpclip.methods import Method
from dpclip.release.record import guarantee
from dpclip.runs.step_log import logged_steps
from dpclip.utils.errors import first_line
from dpclip.utils.files import atomic_write
from dpclip.utils.tables import comparison, score_rows
from dpclip.version import __version__

MOST_POINTS = 400
Series = Mapping[int, float]  # by step
_EPSILON_POINTS = 10  # the progress bar's own, which the accountant still remembers
_STYLE = {  # readable on a light page and on a dark one
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], "#7b8695"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "savefig.transparent": True,
    "svg.fonttype": "none",
}


@dataclass(frozen=True)
class Chart:
    """A line breaks at missing steps, unless it is `joined`."""

    title: str
    note: str
    lines: Mapping[str, Series]
    top: float | None = None
    logarithmic: bool = False
    joined: bool = False

    def image(self, steps: int) -> str:
        """An SVG, as a data URL."""
        from matplotlib import style  # slow to import, and most commands draw nothing
        from matplotlib.figure import Figure

        with style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says
            figure, file = Figure(figsize=(5.6, 2.8)), io.BytesIO()
            axes = figure.add_axes((0.12, 0.17, 0.84, 0.72), yscale="log" if self.logarithmic else "linear")
            for place, (name, line) in enumerate(self.lines.items()):
                for number, piece in enumerate(pieces(line, steps, joined=self.joined)):
                    marker, label = "." if len(piece) == 1 else "", None if number else name
                    axes.plot(*zip(*piece, strict=True), color=f"C{place}", marker=marker, label=label, clip_on=False)
            low, high = axes.get_ylim()
            if self.logarithmic:
                axes.set_ylim(10.0 ** math.floor(math.log10(low)), 10.0 ** math.ceil(math.log10(high)))
            else:
                axes.set_ylim(min(0, axes.dataLim.ymin), self.top or high)
            axes.set(xlim=(0, steps), xlabel="step")
            axes.locator_params("x", integer=True, nbins=6)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
            if len(self.lines) > 1:
                figure.legend(loc="upper right", ncols=2, frameon=False)
            figure.savefig(file, format="svg")
        return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def pieces(line: Series, steps: int, *, joined: bool = False) -> list[list[tuple[float, float]]]:
    """The unbroken runs of points. In a long run, each point is the mean of several steps."""
    width = math.ceil(steps / MOST_POINTS)
    result: list[list[tuple[float, float]]] = []
    last_place = None
    for place, members in groupby(sorted(line), lambda step: step // width):
        if last_place is None or (place > last_place + 1 and not joined):
            result.append([])
        together = list(members)
        result[-1].append((fmean(together), fmean(line[step] for step in together)))
        last_place = place
    return result


def read_steps(path: Path) -> dict[str, Series]:
    """Each logged number by step."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for log in logged_steps(path):
        with suppress(ValueError, KeyError, TypeError):
            for name, value in log.items():
                if type(value) in (int, float) and math.isfinite(value):
                    series[name][int(log["step"])] = value
    return dict(series)


def step_charts(logs: dict[str, Series], method: Method, parameters: int, *, private: bool) -> Iterator[Chart]:
    """Those that have something to show."""
    plan = method.describe()
    if loss := logs.get("loss"):
        yield Chart("Loss", "The mean over a step's clipped terms, on the training data. It should fall.", {"": loss})
    if "clip_norm" in plan and (shares := logs.get("clipped_share")):
        note = (
            "Terms whose gradient was longer than the clip. Most should be. "
            "If few are, a lower --clip-norm gives the same signal with less noise."
        )
        yield Chart("Clipped share (%)", note, {"": {step: 100 * share for step, share in shares.items()}}, top=100)
    signal, noise = logs.get("signal_norm", {}), plan.get("noise_std", 0) * math.sqrt(parameters)
    lengths = {
        "signal": {step: length for step, length in signal.items() if length > 0},
        "noise": dict.fromkeys(signal if noise else (), noise),
    }
    if any(lengths.values()):
        note = (
            "The length of a step's summed gradient, and of the noise added to it. The noise is usually far longer: "
            "it cancels over steps, and the signal does not. A larger batch narrows the gap."
        )
        yield Chart("Signal against noise", note, lengths, logarithmic=True)
    if private:
        steps, stride = plan["steps"], math.ceil(plan["steps"] / _EPSILON_POINTS)
        spent = {step: method.epsilon_after(step) for step in [*range(stride, steps, stride), steps]}
        yield Chart(
            "ε spent", "By this run, up to each step. Steps lost in a crash count too.", {"": spent}, joined=True
        )


_MOST_CONFUSED = 20


@dataclass(frozen=True)
class Confusion:
    names: list[str]
    rows: list[tuple[str, list[int]]]  # a count for each of `names`, and one for all other classes


def part_tables(found: Assessment, column: str | None) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """A title, the header and rows, and each row's difference by its first cell."""
    for key, title, noun in (("groups", f"Groups by {column}", "group"), ("classes", "Zero-shot by class", "class")):
        if parts := found.get(key):
            header, rows = part_rows(parts)
            mains = (own["main"] for own in parts.values())
            differences = {
                row[0]: own["difference"] for row, own in zip(rows, mains, strict=True) if "difference" in own
            }
            yield title, ([noun, *header], rows), differences


def confusion_matrix(counts: Mapping[str, Mapping[str, int]]) -> Confusion | None:
    mistakes = Counter(dict.fromkeys(counts, 0))
    for name, given in counts.items():
        for other in given.keys() - {name}:
            mistakes.update({name: given[other], other: given[other]})
    names = sorted(mistakes, key=lambda name: (-mistakes[name], name))[:_MOST_CONFUSED]
    rows = []
    for name in names:
        shown = [counts.get(name, {}).get(other, 0) for other in names]
        rows.append((name, [*shown, sum(counts.get(name, {}).values()) - sum(shown)]))
    return Confusion(names, rows) if names else None


QUERIES = 6  # for each task
_SHOWN = {"retrieval": 4, "zeroshot": 3}
_THUMBNAIL = (112, 112)
_LONGEST_TEXT = 300


@dataclass(frozen=True)
class Evaluation:
    """The embeddings that the base and tuned scores came from.

    Args:
        data: The images and texts that were scored.
        base: Their embeddings before training.
        tuned: Their embeddings after it.

    Example:
        Evaluation(data, base=before, tuned=after)
    """

    data: EvalSet
    base: Embeddings
    tuned: Embeddings


@dataclass(frozen=True)
class Item:
    text: str = ""
    image: str = ""  # a data URL


@dataclass(frozen=True)
class Answer:
    best: list[tuple[Item, bool]]  # each with whether it is right
    rank: int  # of the first right one, from 1


@dataclass(frozen=True)
class Query:
    asked: Item
    expected: Item
    answers: list[Answer]  # base, then tuned


def sample_queries(evaluation: Evaluation) -> dict[str, list[Query]]:
    """By task. They are evenly spaced through the data, so that how a model fares has no say in the choice."""
    data, models = evaluation.data, (evaluation.base, evaluation.tuned)
    if not torch.equal(evaluation.base.readable, evaluation.tuned.readable):
        return {}  # a file came or went during the run, so the two do not line up
    rows, texts = data.readable_rows(evaluation.base), data.texts

    @cache
    def picture(place: int) -> Item:
        return _thumbnail(data.records.image(rows[place]))

    queries = {}
    for task, (images, targets) in data.links(evaluation.base).items():
        if task == "retrieval":
            sides = [(model.texts, model.images) for model in models]
            found = _queries(targets, images, sides, lambda place: _text(texts[place]), picture, _SHOWN[task])
        else:
            sides = [(model.images, data.class_embeddings(model)) for model in models]
            found = _queries(images, targets, sides, picture, lambda x: _text(data.class_names[x]), _SHOWN[task])
        queries[task] = list(found)
    return queries


def _queries(
    asked: torch.Tensor,
    expected: torch.Tensor,
    sides: list[tuple[torch.Tensor, torch.Tensor]],
    show_query: Callable[[int], Item],
    show_result: Callable[[int], Item],
    shown: int,
) -> Iterator[Query]:
    """`asked[i]` belongs with `expected[i]`. `sides` has each model's embeddings of the queries and of the results."""
    distinct = asked.unique()
    spaced = torch.linspace(0, len(distinct) - 1, min(QUERIES, len(distinct))).round().long()
    for query in distinct[spaced].tolist():
        right, answers = expected[asked == query], []
        for queries, results in sides:
            similarities = cosines(queries[query, None], results)[0].nan_to_num(nan=-torch.inf)
            order = similarities.argsort(descending=True, stable=True)
            hits = torch.isin(order, right)
            best = [(show_result(int(order[place])), bool(hits[place])) for place in range(min(shown, len(order)))]
            answers.append(Answer(best, 1 + int(hits.int().argmax())))
        yield Query(show_query(query), show_result(int(right[0])), answers)


def _text(text: str) -> Item:
    return Item(text=text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…")


def _thumbnail(image: Image.Image | None) -> Item:
    if image is None:
        return Item(text="(unreadable)")
    small, file = Image.new("RGB", _THUMBNAIL), io.BytesIO()
    small.paste(ImageOps.pad(image, _THUMBNAIL, color="white"))  # pixels alone, without the file's metadata
    small.save(file, "JPEG", quality=80)
    return Item(image="data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode())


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
        with atomic_write(path) as draft:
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
