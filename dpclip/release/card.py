"""The model card. Its figures all come from the record, and `claims.py` says which of them it must quote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from dpclip.privacy.composition import Run, left_out
from dpclip.release import claims, plot
from dpclip.release.descriptions import ACCOUNTANTS, EVENTS, LABEL_SOURCES, METHODS, SETTINGS, event_names
from dpclip.release.record import FORMAT_1_GAPS, Record, guarantee, guarantee_of, of_format_1, runs_of, unit_of
from dpclip.utils.tables import comparison, noisy_score_table, score_rows, side_by_side, table

FILE_NAME = "README.md"
_SAID_ELSEWHERE = {
    *("private", "epsilon", "delta", "accountant", "events", "method", "unit", "unit_column", "unit_pattern"),
    *("disjoint", "count", "class_names_from", "account", "account_id", "held_out_events", "sketched"),
    *("score_stages", "calibration", "image_key", "account_orders"),
}


def _unit(stated: Record) -> str:
    return unit_of(stated.get("unit_column"), stated.get("image_key", "path"))


# `ModelCard.from_template` would compile them for every card, and takes no filters.
_TEMPLATES = Environment(
    loader=PackageLoader("dpclip.release", ""),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {"literal": claims.literal, "share": claims.share, "unit": _unit}
_TEMPLATES.globals |= {"guarantee": guarantee, "plot": plot.FILE_NAME, "format_1_gaps": FORMAT_1_GAPS}
_TEMPLATES.globals |= {"side_by_side": side_by_side, "label_sources": LABEL_SOURCES}
_TEMPLATES.globals |= {"with_intervals": noisy_score_table, "run_of": Run.from_json, "event_names": event_names}
_TEMPLATES.globals |= {"methods": METHODS, "event_kinds": EVENTS, "accountants": ACCOUNTANTS}


def write_card(folder: Path, record: Record, licence: Mapping[str, str], kind: str = "dual", **details: object) -> None:
    """`kind` names a template in `kinds/`, which also sees the `details`."""
    runs = runs_of(record)
    if total := guarantee_of(runs):
        marks = tuple((row["false_positive_rate"], row["true_positive_rate"]) for row in record["membership_test"])
        (folder / plot.FILE_NAME).write_bytes(plot.membership_plot(total, marks))
    values = {
        "record": record,
        "runs": runs,
        "has_bias": False,
        "is_resized": False,
        "exact_scores": _exact_scores,
        "left_out": left_out(list(map(Run.from_json, runs))),
        "of_format_1": of_format_1(runs),
        "settings": {
            SETTINGS.get(name, name.replace("_", " ").capitalize()): value
            for name, value in runs[-1].items()
            if name not in _SAID_ELSEWHERE and value is not None
        },
    }
    text = _TEMPLATES.get_template(f"kinds/{kind}.md.jinja").make_module(values | details)
    card = ModelCard(f"---\n{_metadata(record, licence, vars(text)['pipeline_tag']).to_yaml()}\n---\n\n{text}")
    (folder / FILE_NAME).write_bytes(card.content.encode())


def _exact_scores(scores: Record) -> str:
    if "intervals" not in scores:  # of a run from an earlier dpclip
        return comparison(scores["base"], scores["tuned"])
    rows = score_rows(scores | {"baseline": scores["base"], "metrics": scores["tuned"]})
    return f"{table(*rows)}\n\nOf {scores['n']} images. Brackets have 95% intervals."


def _metadata(record: Record, licence: Mapping[str, str], pipeline_tag: str) -> ModelCardData:
    fields: dict[str, Any] = {**licence, claims.METADATA_KEY: claims.metadata(record)}
    if base_model := record["base_model"]:
        fields |= {"base_model": base_model, "base_model_relation": "finetune"}
    if sets := [scores for name in ("scores", "public_set_scores") if (scores := record.get(name))]:
        name = f"{base_model.rpartition('/')[2]}-dpclip" if base_model else "dpclip-model"
        results = [result for place, scores in enumerate(sets) for result in _results(scores, pipeline_tag, place)]
        fields |= {"model_name": name, "eval_results": results}
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=pipeline_tag,
        tags=["dpclip", "differential-privacy"] if record["private"] else ["dpclip"],
        **fields,
    )


def _results(scores: Record, task: str, place: int) -> list[EvalResult]:
    """The tuned model's only: the Hub would credit this model with the base's too."""
    is_noisy = scores.get("noisy", False)
    unnamed = "Held-out private data, scored with noise" if is_noisy else "Data that the publisher declared public"
    return [
        EvalResult(
            task_type="image-text-retrieval" if "recall@" in metric else task,
            dataset_type=scores["dataset"] or ("unnamed-2" if place else "unnamed"),
            dataset_name=scores["dataset"] or unnamed,
            metric_type=metric,
            metric_name=f"{metric} (noisy)" if is_noisy else None,
            metric_value=round(value, 4),
        )
        for metric, value in scores["tuned"].items()
        if value is not None
    ]
