"""An assessment: scores with intervals, against a baseline, overall and by group and class, as JSON and in words."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dpclip.evaluation.intervals import Cohort, Estimate, mean_of
from dpclip.evaluation.metrics import NDCG, Classification, Estimates, MultiLabel, Outcome, estimates_of, values_of
from dpclip.evaluation.ranking import ONE_PROCESS
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.privacy.scores import DIRECTIONS, MEAN_RECALL
from dpclip.utils.processes import World
from dpclip.utils.tables import change, percent, printable, score_rows, table, with_interval

Assessment = dict[str, Any]
_OfClasses = Classification | MultiLabel
_PARTS_SHOWN = 10
_RELATIONS = {"better": "better than", "worse": "worse than"}


def assess(
    data: EvalSet,
    tuned: Embeddings,
    base: Embeddings | None = None,
    at_own_size: Embeddings | None = None,
    world: World = ONE_PROCESS,
) -> Assessment:
    """Score a model, and compare it with a baseline. Every process calls it, and ranks a share of the queries.

    `at_own_size` is the baseline before --image-size changed it. The result has the keys of `dpclip eval --json`.
    """
    outcomes = data.outcomes(tuned, world)
    comparison = _Comparison(data, outcomes, data.outcomes(base, world) if base else None, tuned.equals(base))
    with_own_size = _Comparison(data, outcomes, data.outcomes(at_own_size, world)) if at_own_size else None
    return world.on_main(lambda: comparison.assessment() | (with_own_size.as_own_size() if with_own_size else {}))


@dataclass(frozen=True)
class _Comparison:
    """A model's outcomes on `data`, and perhaps a baseline's."""

    data: EvalSet
    tuned: list[Outcome]
    base: list[Outcome] | None
    are_same: bool = False  # only equal embeddings make a difference of zero certain

    def assessment(self) -> Assessment:
        data = self.data
        found = self._of_cohort(data.cohort)
        if data.groups:
            groups = {name: self._of_cohort(data.cohort.within(images)) for name, images in data.groups.items()}
            found["groups"] = _worst_first(groups)
        if counts := Counter(data.class_names):  # published lists repeat some names, which then get their index
            names = [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(data.class_names)]
            found["classes"] = _worst_first({name: self._of_class(label) for label, name in enumerate(names)})
            for outcome in self.tuned:
                if isinstance(outcome, Classification):
                    found["confusion"] = _confusion(outcome, names)
        if data.left_out:
            found["left_out"] = data.left_out
        return found

    def as_own_size(self) -> Assessment:
        found = self._of_cohort(self.data.cohort)
        own = {"metrics": found["baseline"], "intervals": found["baseline_intervals"]}
        return {"baseline_at_own_size": own | {name: found[name] for name in ("difference", "main", "verdict")}}

    def _of_cohort(self, cohort: Cohort) -> Assessment:
        images = np.unique(np.concatenate([outcome.images for outcome in self.tuned]))
        images = images[cohort.chosen[images]]
        sizes = {"n": len(images), "units": cohort.count_units(images)}
        return sizes | self._summary(partial(estimates_of, cohort=cohort))

    def _of_class(self, label: int) -> Assessment:
        def estimates(outcomes: list[Outcome]) -> Estimates:
            by_outcome = (own.of_class(self.data.cohort, label) for own in outcomes if isinstance(own, _OfClasses))
            return {name: estimate for own in by_outcome for name, estimate in own.items()}

        last = next(own for own in reversed(self.tuned) if isinstance(own, _OfClasses))
        has_class = last.labels == label if isinstance(last, Classification) else last.truth[:, label]
        return {"n": int(has_class.sum()), **self._summary(estimates)}

    def _summary(self, estimates: Callable[[list[Outcome]], Estimates]) -> Assessment:
        tuned = estimates(self.tuned)
        metric, main = self._main(tuned)
        found: Assessment = {
            "metrics": values_of(tuned),
            "intervals": _intervals(tuned),
            "queries": {name: own.queries for name, own in tuned.items() if own},
            "main": main and {"metric": metric, "value": main.value, "interval": main.interval},
        }
        if self.base is None:
            return found
        base = estimates(self.base)
        found["baseline"] = values_of(base)
        found["baseline_intervals"] = _intervals(base)
        found["difference"] = {
            name: self._difference(own, other) for name, own in tuned.items() if own and (other := base.get(name))
        }
        if main and (other := self._main(base)[1]):
            difference = self._difference(main, other)
            found["main"] |= {"baseline": other.value, "difference": difference}
            unclear = "same" if self.are_same else "unclear"
            found["verdict"] = "better" if difference["low"] > 0 else "worse" if difference["high"] < 0 else unclear
        return found

    def _difference(self, tuned: Estimate, base: Estimate) -> dict[str, float]:
        return {"value": 0.0, "low": 0.0, "high": 0.0} if self.are_same else tuned.minus(base)

    def _main(self, estimates: Estimates) -> tuple[str, Estimate | None]:
        by_caption = [(MEAN_RECALL, mean_of(map(estimates.get, DIRECTIONS))), (NDCG, estimates.get(NDCG))]
        by_class = [(name, estimates.get(name)) for name in ("acc1", "mean_average_precision", "auroc")]
        ranked = by_class + by_caption if self.data.records.uses_labels else by_caption + by_class
        return next(((name, estimate) for name, estimate in ranked if estimate), ("", None))


def _intervals(estimates: Estimates) -> dict[str, list[float]]:
    return {name: estimate.interval for name, estimate in estimates.items() if estimate}


def _confusion(outcome: Classification, names: list[str]) -> dict[str, dict[str, int]]:
    """Return, for each true class, how many of its images went to each class."""
    counts: dict[str, dict[str, int]] = {}
    pairs = Counter(zip(outcome.labels.tolist(), outcome.predicted.tolist(), strict=True))
    for (label, predicted), count in pairs.most_common():
        counts.setdefault(names[label], {})[names[predicted]] = count
    return counts


def _worst_first(parts: Mapping[str, Assessment]) -> dict[str, Assessment]:
    """Sort by the change, or with no baseline by the score. A part with no query is left out."""

    def standing(name: str) -> tuple[float, float]:
        main = parts[name]["main"]
        return main.get("difference", main)["value"], main["value"]

    return {name: parts[name] for name in sorted((name for name in parts if parts[name]["main"]), key=standing)}


def verdict(found: Assessment, model: str = "The tuned model", baseline: str = "the base model") -> str:
    """Return one sentence that says whether the model is better than the baseline."""
    main = found["main"]
    moved = _points(main["metric"], main["difference"])
    if found["verdict"] == "same":
        words = f"{model} gives the same embeddings as {baseline}"
    elif found["verdict"] == "unclear":
        sample = "queries" if "corpus" in found else "held-out units"
        words = f"There are too few {sample} ({found['units']}) to tell whether {model[0].lower()}{model[1:]}"
        words += f" is better or worse than {baseline}, with {moved}"
    else:
        words = f"{model} is {_RELATIONS[found['verdict']]} {baseline}, with {moved}"
    losses = {name: own for name, own in found["difference"].items() if own["high"] < 0}
    if losses and found["verdict"] != "worse":
        worst = min(losses, key=lambda name: losses[name]["high"])
        words += f", but it has {_points(worst, losses[worst])}"
    if own_size := found.get("baseline_at_own_size"):
        relation = _RELATIONS.get(own_size["verdict"], "not clearly different from")
        words += f"; it is {relation} {baseline} at that model's own image size, with "
        words += _points(main["metric"], own_size["main"]["difference"])
    return f"{words}."


def _points(metric: str, difference: Mapping[str, float]) -> str:
    value, low, high = (f"{100 * difference[name]:+.1f}" for name in ("value", "low", "high"))
    return f"{value} points of {metric} (95% interval {low} to {high})"


def part_rows(parts: Mapping[str, Assessment], heading: str) -> tuple[list[str], list[list[str]]]:
    """Return a table's header, and a row with the main score of each group or class."""
    is_paired = all("difference" in part["main"] for part in parts.values())
    metrics = {part["main"]["metric"] for part in parts.values()}
    rows = []
    for name, part in parts.items():
        main = part["main"]
        score = with_interval(main["value"], main["interval"])
        cells = [percent(main["baseline"]), score, change(main["difference"])] if is_paired else [score]
        rows.append([name if len(metrics) == 1 else f"{name} [{main['metric']}]", str(part["n"]), *cells])
    title = f"{min(metrics) if len(metrics) == 1 else 'score'} (%)"
    titles = [f"base {title}", "tuned", "change"] if is_paired else [title]
    return [heading, "images", *titles], rows


def describe(found: Assessment, title: str = "tuned") -> str:
    """Return an assessment as tables for a terminal. `title` heads the model's column."""
    sample = f"{found['n']} images in {found['units']} units"
    if corpus := found.get("corpus"):
        sample = f"{found['n']} queries among {corpus['documents']} documents, named by {corpus['ids']}"
    paragraphs = [table(*score_rows(found, title)), f"Of {sample}. Brackets have 95% intervals."]
    for key, noun in (("groups", "group"), ("classes", "class")):
        if parts := found.get(key):
            shown = min(_PARTS_SHOWN, len(parts))
            header, rows = part_rows(parts, f"{noun}, worst first ({shown} of {len(parts)})")
            paragraphs.append(table(header, [[printable(name), *cells] for name, *cells in rows[:shown]]))
    if public := found.get("public_set"):
        paragraphs += ["On the public set:", describe(public, "model")]
    return "\n\n".join(paragraphs)
