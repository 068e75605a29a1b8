"""Scores with their intervals, against a baseline, for all images and for each group and class. All of it is JSON."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dpclip.evaluation.intervals import Cohort, Estimate, mean_of
from dpclip.evaluation.outcomes import Classification, Estimates, Outcome, Retrieval, estimates_of, values_of
from dpclip.evaluation.ranking import ONE_PROCESS
from dpclip.evaluation.tasks import Embeddings, EvalSet
from dpclip.privacy.scores import DIRECTIONS, MEAN_RECALL
from dpclip.utils.processes import World

Assessment = dict[str, Any]
_NO_DIFFERENCE = {"value": 0.0, "low": 0.0, "high": 0.0}
_CLASS_SCORES = ("acc1", "mean_average_precision", "auroc")


@dataclass(frozen=True)
class Contest:
    """A model's outcomes, and perhaps a baseline's. Without a pair of `are_same` models, no difference is certain."""

    tuned: list[Outcome]
    base: list[Outcome] | None = None
    are_same: bool = False
    by_class_first: bool = False  # which kind of score is the main one, where there are both

    def assess(self, cohort: Cohort, class_names: Iterable[str] = (), groups: Mapping[str, Any] = {}) -> Assessment:
        found = self.overall(cohort)
        if groups:
            found["groups"] = _worst_first({name: self.overall(cohort.within(own)) for name, own in groups.items()})
        if names := _distinct(class_names):
            scored = (self._summary(partial(_of_class, cohort, label)) for label in range(len(names)))
            by_name = zip(names, scored, strict=True)
            found["classes"] = _worst_first(
                {name: self._sized(own, label) for label, (name, own) in enumerate(by_name)}
            )
            found |= self._confusion(names)
        return found

    def overall(self, cohort: Cohort) -> Assessment:
        images = np.unique(np.concatenate([outcome.images for outcome in self.tuned]))
        images = images[cohort.chosen[images]]
        sizes = {"n": len(images), "units": cohort.count_units(images)}
        return sizes | self._summary(partial(estimates_of, cohort=cohort))

    def _summary(self, estimate: Callable[[list[Outcome]], Estimates]) -> Assessment:
        tuned = estimate(self.tuned)
        found: Assessment = {"metrics": values_of(tuned), "intervals": _intervals(tuned)}
        found["queries"] = {name: own.queries for name, own in tuned.items() if own}
        name, main = self._main(tuned)
        found["main"] = main and {"metric": name, "value": main.value, "interval": main.interval}
        if self.base is None:
            return found
        base = estimate(self.base)
        pairs = {name: (own, other) for name, own in tuned.items() if own and (other := base.get(name))}
        found |= {"baseline": values_of(base), "baseline_intervals": _intervals(base)}
        found["difference"] = {name: self._difference(*pair) for name, pair in pairs.items()}
        if main and (other := self._main(base)[1]):
            difference = self._difference(main, other)
            found["main"] |= {"baseline": other.value, "difference": difference}
            unclear = "same" if self.are_same else "unclear"
            found["verdict"] = "better" if difference["low"] > 0 else "worse" if difference["high"] < 0 else unclear
        return found

    def _difference(self, tuned: Estimate, base: Estimate) -> dict[str, float]:
        return dict(_NO_DIFFERENCE) if self.are_same else tuned.minus(base)

    def _main(self, estimates: Estimates) -> tuple[str, Estimate | None]:
        by_caption = [(MEAN_RECALL, mean_of(map(estimates.get, DIRECTIONS)))]
        by_class = [(name, estimates.get(name)) for name in _CLASS_SCORES]
        ranked = by_class + by_caption if self.by_class_first else by_caption + by_class
        return next(((name, estimate) for name, estimate in ranked if estimate), ("", None))

    def _sized(self, summary: Assessment, label: int) -> Assessment:
        """With the number of images that have the class."""
        outcome = next(own for own in reversed(self.tuned) if not isinstance(own, Retrieval))
        has_it = outcome.labels == label if isinstance(outcome, Classification) else outcome.truth[:, label]
        return {"n": int(has_it.sum()), **summary}

    def _confusion(self, names: list[str]) -> Assessment:
        """For each true class, how many of its images went to each class."""
        for outcome in (own for own in self.tuned if isinstance(own, Classification)):
            counts: dict[str, dict[str, int]] = {}
            pairs = Counter(zip(outcome.labels.tolist(), outcome.predicted.tolist(), strict=True))
            for (label, predicted), count in pairs.most_common():
                counts.setdefault(names[label], {})[names[predicted]] = count
            return {"confusion": counts}
        return {}


def assess(
    data: EvalSet,
    tuned: Embeddings,
    base: Embeddings | None = None,
    at_own_size: Embeddings | None = None,
    world: World = ONE_PROCESS,
) -> Assessment:
    """As `dpclip eval --json` has it. `at_own_size` is by the base model before --image-size changed it.

    Every process calls it, and ranks a share of the queries.
    """
    of_base, of_own_size = (data.outcomes(other, world) if other else None for other in (base, at_own_size))
    are_same = base is not None and tuned.equals(base)
    contest = Contest(data.outcomes(tuned, world), of_base, are_same, data.records.uses_labels)
    return world.on_main(lambda: _assessed(data, contest, of_own_size))


def _assessed(data: EvalSet, contest: Contest, at_own_size: list[Outcome] | None) -> Assessment:
    found = contest.assess(data.cohort, data.class_names, data.groups)
    if data.left_out:
        found["left_out"] = data.left_out
    if at_own_size:
        against = replace(contest, base=at_own_size, are_same=False).overall(data.cohort)
        own = {"metrics": against["baseline"], "intervals": against["baseline_intervals"]}
        found["baseline_at_own_size"] = own | {name: against[name] for name in ("difference", "main", "verdict")}
    return found


def _of_class(cohort: Cohort, label: int, outcomes: list[Outcome]) -> Estimates:
    by_class = (outcome.of_class(cohort, label) for outcome in outcomes if not isinstance(outcome, Retrieval))
    return {name: estimate for own in by_class for name, estimate in own.items()}


def _intervals(estimates: Estimates) -> dict[str, list[float]]:
    return {name: estimate.interval for name, estimate in estimates.items() if estimate}


def _distinct(class_names: Iterable[str]) -> list[str]:
    """Published lists repeat some names, which then get their index."""
    counts = Counter(names := list(class_names))
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _worst_first(parts: Mapping[str, Assessment]) -> dict[str, Assessment]:
    """By the change, or with no baseline by the score. A part with no query is left out."""

    def standing(name: str) -> tuple[float, float]:
        main = parts[name]["main"]
        return main.get("difference", main)["value"], main["value"]

    return {name: parts[name] for name in sorted((name for name in parts if parts[name]["main"]), key=standing)}
