"""The model card, with its picture of the best membership test. Every figure on it comes from the privacy record."""

import logging
from collections.abc import Iterator, Mapping
from itertools import cycle, product
from math import log10
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import EvalResult, ModelCard, ModelCardData, hf_hub_download
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageDraw, ImageFont

from dpclip.privacy.composition import Guarantee, Run
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release import record, towers
from dpclip.release.gaps import gaps
from dpclip.release.record import Record
from dpclip.utils import tables
from dpclip.utils.errors import first_line
from dpclip.utils.hub import is_hub_id

logger = logging.getLogger(__name__)
FILE_NAME = "README.md"
METADATA_KEY = "differential_privacy"
_PLOT_NAME = "membership-test.png"
_PLOT_TICKS = (0.0001, 0.001, 0.01, 0.1, 1.0)

# A run may state a `mechanism` sentence of its own. These are for the runs that state none.
_MECHANISMS = {
    "moments": "A closed form. Sums over the units of their embeddings and of products of those get noise. No steps.",
    "gcl": "DP-GCL. Each sampled unit draws a small group. Each group's gradient is clipped, and the sum gets noise.",
    "batch": "Batch clipping. The whole sample's gradient is clipped, and gets noise.",
    "anchored": "DP-SGD, with no private unit as a negative. Each unit's gradient is clipped, and the sum gets noise.",
    "logit": "Logit-DP. The gradient of each pairwise similarity is clipped, and their weighted sum gets noise.",
}
_EVENT_KINDS = {
    "poisson_gaussian": "Gaussian noise on a Poisson sample (each unit joins by its own coin)",
    "selective_gaussian": "Gaussian noise on a Poisson sample that passed a noisy test (selective release)",
    "gaussian": "Gaussian noise on all units, once",
    "exponential": "The exponential mechanism on all units, once",
}
_ACCOUNTANTS = {
    "prv": "Opacus's PRV accountant",
    "prv+pure": "Opacus's PRV accountant, plus the ε of each exponential draw",
    "rdp": "Opacus's Rényi DP analysis",
    "pure": "The sum of the events' ε",
    "filter": "A Rényi filter at orders fixed beforehand, with Opacus's Rényi DP analysis",
}
_SCORE_STAGES = {
    "count": "Count of the units to score",
    "choice": "Scores that chose the blend",
    "scores": "Published scores",
}
_MOMENTS = ("Mean", "Rough covariance", "Fine covariance", "Spread")
_SETTING_TITLES = {
    "units": "Published number of units (N)",
    "groups": "Groups a step",
    "pairs_per_unit": "Most pairs that a unit brings to a step",
    "clip_norm": "Clip (L2 norm)",
    "sensitivity": "Sensitivity (L2 norm)",
    "spread_out": "Weight of the spread-out regulariser",
    "max_advantage": "Most by which any membership test's true-positive rate passes its false-positive rate",
    "blend": "Part of the tuning that is kept (0 is the base model)",
    "multi_label": "Several classes an image",
    "top_k": "Candidates drawn for a class",
}
# Any other field of a run gets a row in the card's table of settings.
_SAID_ELSEWHERE = {
    *("private", "epsilon", "delta", "accountant", "events", "method", "mechanism", "unit", "unit_column"),
    *("unit_pattern", "disjoint", "count", "class_names_from", "account", "account_id", "held_out_events"),
    *("sketched", "score_stages", "calibration", "image_key", "account_orders", "account_per_unit", "adopted"),
    *(towers.CHANGED, towers.KEPT),
}


def write_card(folder: Path, privacy: Record, licence: Mapping[str, str], kind: str, **details: object) -> None:
    """Write the card of the record `privacy`, and any picture. `details` go to the template `kind` in `kinds/`."""
    runs = record.runs_of(privacy)
    if guarantee := record.guarantee_of(runs):
        _membership_plot(guarantee, privacy["membership_test"]).save(folder / _PLOT_NAME)
    settings = {
        _SETTING_TITLES.get(name, name.replace("_", " ").capitalize()): value
        for name, value in runs[-1].items()
        if name not in _SAID_ELSEWHERE and value is not None
    }
    values = {
        "record": privacy,
        "runs": runs,
        "settings": settings,
        "mechanism": privacy.get("mechanism") or _MECHANISMS.get(privacy["method"]),
    }
    body = _TEMPLATES.get_template(f"kinds/{kind}.md.jinja").make_module(values | details)
    metadata = _metadata(privacy, licence, vars(body)["pipeline_tag"])
    (folder / FILE_NAME).write_bytes(f"---\n{metadata.to_yaml()}\n---\n\n{body}".encode())


def licence_metadata(named: str | None, base_model: str, commit: str | None) -> dict[str, str]:
    """Return the card's licence fields: the `named` licence, else those on the base model's card, else none."""
    if named:
        return {"license": named.lower()}
    try:
        file = Path(base_model, FILE_NAME)
        if is_hub_id(base_model):
            file = Path(hf_hub_download(base_model, FILE_NAME, revision=commit))
        if not (base_model and file.is_file()):
            return {}
        found = ModelCard.load(file, ignore_metadata_errors=True).data.to_dict()
    except Exception as error:  # the HTTP client's errors share no base class, and none may cost a finished run
        logger.warning("The card names no licence: cannot read the base model's (%s).", first_line(error))
        return {}
    names = ["license", "license_name"]
    if str(found.get("license_link")).startswith("https://"):  # any other is a file of the base model's repository
        names.append("license_link")
    return {name: found[name] for name in names if isinstance(found.get(name), str)}


def privacy_metadata(privacy: Record) -> Record:
    """Return what the card's YAML holds under `METADATA_KEY`."""
    return {name: privacy[name] for name in ("private", "epsilon", "delta", "units")}


def share(rate: float) -> str:
    """Return a rate of the membership test as the card quotes it."""
    return f"{100 * rate:.4g}%"


def _metadata(privacy: Record, licence: Mapping[str, str], pipeline_tag: str) -> ModelCardData:
    fields: dict[str, Any] = {**licence, METADATA_KEY: privacy_metadata(privacy)}
    base_model = privacy["base_model"]
    if base_model:
        fields |= {"base_model": base_model, "base_model_relation": "finetune"}
    if results := list(_eval_results(privacy, pipeline_tag)):
        fields["model_name"] = f"{base_model.rpartition('/')[2]}-dpclip" if base_model else "dpclip-model"
        fields["eval_results"] = results
    tags = ["dpclip", "differential-privacy"] if privacy["private"] else ["dpclip"]
    return ModelCardData(library_name="transformers", pipeline_tag=pipeline_tag, tags=tags, **fields)


def _eval_results(privacy: Record, pipeline_tag: str) -> Iterator[EvalResult]:
    """Yield the tuned model's scores only: the Hub would credit this model with the base's too."""
    sets = [privacy[name] for name in ("scores", "public_set_scores") if privacy.get(name)]
    for scores, unnamed in zip(sets, ("unnamed", "unnamed-2"), strict=False):
        is_noisy = scores.get("noisy")
        about = "Held-out private data, scored with noise" if is_noisy else "Data that the publisher declared public"
        for metric, value in scores["tuned"].items():
            if value is not None:
                is_retrieval = "recall@" in metric or metric.endswith("_mrr")
                yield EvalResult(
                    task_type="image-text-retrieval" if is_retrieval else pipeline_tag,
                    dataset_type=scores["dataset"] or unnamed,
                    dataset_name=scores["dataset"] or about,
                    metric_type=metric,
                    metric_name=f"{metric} (noisy)" if is_noisy else None,
                    metric_value=round(value, 4),
                )


def _exact_scores(scores: Record) -> str:
    if "intervals" not in scores:  # of a run from an earlier dpclip
        return tables.comparison(scores["base"], scores["tuned"])
    header, rows = tables.score_rows(scores | {"baseline": scores["base"], "metrics": scores["tuned"]})
    return f"{tables.table(header, rows)}\n\nOf {scores['n']} images. Brackets have 95% intervals."


def _event_kind(event: Record) -> str:
    is_once_on_all = event["kind"] == "poisson_gaussian" and event["sampling_rate"] == event["steps"] == 1
    return _EVENT_KINDS.get("gaussian" if is_once_on_all else event["kind"], record.literal(event["kind"]))


def _event_names(run: Record) -> list[str]:
    """Return what each of a run's events released. Records do not name them, so this goes by their order."""
    events = record.events_of(run)
    if run["method"] == "prototypes":
        if run.get("variant") == "probe":
            return ["Centre of all embeddings", "Size of each class", "Training steps"]
        last = "Choice of each class's prototypes" if events[-1]["kind"] == "exponential" else "Sum of each class"
        return ["Centre of all embeddings"] * (len(events) - 1) + [last]
    known = _moments_names(events) if run["method"] == "moments" else _training_names(run, events)
    stages = iter(run.get("score_stages", []))
    return [name or _SCORE_STAGES.get(next(stages, ""), "Another release") for name in known]


def _training_names(run: Record, events: list[Record]) -> Iterator[str | None]:
    """Yield the name of each step or sketch, and None for what may be a score."""
    # A sketch comes first, and its two noise levels repeat. dpclip 0.1 did not record `sketched`.
    may_sketch = "sketched" in run or run["method"] == "anchored"
    of_sketch = events[:2] if may_sketch and events[0]["kind"] == "gaussian" else []
    towers = [f"the {side} embeddings" for side in run.get("sketched", [])] or ["a tower's embeddings"]
    parts = cycle(product(towers, ("mean", "second moment")))
    has_trained = False
    for event in events:
        if event in of_sketch:
            yield "Sketch of {} ({})".format(*next(parts))
        elif "steps" in event:
            has_trained = True
            yield "Training steps"
        else:
            yield None if has_trained else "Another release"


def _moments_names(events: list[Record]) -> Iterator[str | None]:
    """Yield the name of each moment, and None for a score. The towers' events are equal in pairs, in any order."""
    noises = dict.fromkeys(event["noise_multiplier"] for event in events if "steps" not in event)
    moments = dict(zip(noises, _MOMENTS, strict=False))
    for place, event in enumerate(events):
        if "steps" in event:
            yield "Products of image and text embeddings"
        elif moment := moments.get(event["noise_multiplier"]):
            yield f"{moment} of the {'text' if event in events[:place] else 'image'} embeddings"
        else:
            yield None


def _membership_plot(guarantee: Guarantee, marks: list[Record]) -> Image.Image:
    """Draw the bound on logarithmic axes. Pillow takes a fraction of the time that importing matplotlib would."""
    picture = Image.new("RGB", (1408, 880), "white")  # twice the final size, which smooths the lines
    draw = ImageDraw.Draw(picture)
    font = ImageFont.load_default(28)
    blue = "#1f77b4"

    def at(false_rate: float, true_rate: float, right: int = 0, down: int = 0) -> tuple[float, float]:
        return 1340 + 300 * log10(false_rate) + right, 80 - 170 * log10(true_rate) + down

    rates = np.geomspace(_PLOT_TICKS[0], 1, 200).tolist()
    bound = list(map(at, rates, best_true_positive_rates(guarantee, rates)))
    guessing = list(map(at, rates, rates))
    draw.polygon(bound + guessing[::-1], "#e4eff6")
    for tick in _PLOT_TICKS:
        draw.line([at(tick, 1), at(tick, rates[0])], "lightgrey", 2)
        draw.line([at(1, tick), at(rates[0], tick)], "lightgrey", 2)
        draw.text(at(tick, rates[0], down=14), share(tick), "black", font, "mt")
        draw.text(at(rates[0], tick, right=-14), share(tick), "black", font, "rm")
    draw.line(guessing, "grey", 4)
    draw.line(bound, blue, 6, "curve")
    for mark in marks:
        point = mark["false_positive_rate"], mark["true_positive_rate"]
        draw.circle(at(*point), 10, blue)
        draw.text(at(*point, right=-12, down=-12), share(point[1]), "black", font, "rs")
    draw.text((30, 8), "present units found (true positives)", "black", font, "lt")
    draw.text((740, 840), "absent units wrongly flagged (false positives)", "black", font, "mm")
    draw.text((1320, 680), "no test does better than the blue line", blue, font, "rm")
    draw.text((1320, 720), "guessing gives the grey line", "grey", font, "rm")
    return picture.reduce(2)


# `ModelCard.from_template` would compile the templates for every card, and takes no filters.
_TEMPLATES = Environment(
    loader=PackageLoader("dpclip.release", ""),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"literal": record.literal, "share": share}
_TEMPLATES.globals |= {
    "accountants": _ACCOUNTANTS,
    "adoption_terms": record.ADOPTION_TERMS,
    "event_kind": _event_kind,
    "event_names": _event_names,
    "events_of": record.events_of,
    "exact_scores": _exact_scores,
    "gaps": gaps,
    "guarantee": record.describe_guarantee,
    "paid_by": lambda runs, account: [n for n, run in enumerate(runs, 1) if run.get("account_id") == account],
    "parse_run": Run.from_json,
    "plot": _PLOT_NAME,
    "tables": tables,
    "towers": towers.describe,
    "unit_of": lambda run: record.unit_of(run.get("unit_column"), run.get("image_key", "path")),
}
