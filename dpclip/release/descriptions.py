"""The card's words for each method, event, accountant and setting."""

from collections.abc import Iterator, Mapping
from itertools import cycle, product
from typing import Any

METHODS = {
    "moments": "A closed form. Sums over the units of their embeddings and of products of those get noise. No steps.",
    "gcl": "DP-GCL. Each sampled unit draws a small group. Each group's gradient is clipped, and the sum gets noise.",
    "batch": "Batch clipping. The whole sample's gradient is clipped, and gets noise.",
    "anchored": "DP-SGD, with no private unit as a negative. Each unit's gradient is clipped, and the sum gets noise.",
    "logit": "Logit-DP. The gradient of each pairwise similarity is clipped, and their weighted sum gets noise.",
}
EVENTS = {
    "poisson_gaussian": "Gaussian noise on a Poisson sample (each unit joins by its own coin)",
    "selective_gaussian": "Gaussian noise on a Poisson sample that passed a noisy test (selective release)",
    "gaussian": "Gaussian noise on all units, once",
    "exponential": "The exponential mechanism on all units, once",
}
ACCOUNTANTS = {
    "prv": "Opacus's PRV accountant",
    "prv+pure": "Opacus's PRV accountant, plus the ε of each exponential draw",
    "rdp": "Opacus's Rényi DP analysis",
    "pure": "The sum of the events' ε",
    "filter": "A Rényi filter at orders fixed beforehand, with Opacus's Rényi DP analysis",
}
LABEL_SOURCES = {
    "--labels": "a list that the publisher declared public",
    "ClassLabel": "the source's own `ClassLabel` or list, which may have been made from private folder names or rows",
}
SETTINGS = {
    "units": "Published number of units (N)",
    "groups": "Groups a step",
    "pairs_per_unit": "Most pairs that a unit brings to a step",
    "clip_norm": "Clip (L2 norm)",
    "sensitivity": "Sensitivity (L2 norm)",
    "spread_out": "Weight of the spread-out regulariser",
    "blend": "Part of the tuning that is kept (0 is the base model)",
    "multi_label": "Several classes an image",
    "top_k": "Candidates drawn for a class",
}
_SKETCH_PARTS = ("mean", "second moment")
_MOMENTS = ("Mean", "Rough covariance", "Fine covariance", "Spread")
_STAGES = {
    "count": "Count of the units to score",
    "choice": "Scores that chose the blend",
    "scores": "Published scores",
}


def event_names(run: Mapping[str, Any]) -> Iterator[str]:
    """What each of a run's `events`, and then of its `held_out_events`, released."""
    events = [*run["events"], *run.get("held_out_events", [])]
    if run.get("variant") == "probe":
        yield from ("Centre of all embeddings", "Size of each class", "Training steps")
        return
    if run["method"] == "prototypes":
        last = "Choice of each class's prototypes" if events[-1]["kind"] == "exponential" else "Sum of each class"
        yield from ["Centre of all embeddings"] * (len(events) - 1) + [last]
        return
    if run["method"] == "moments":
        yield from _names_of_moments(events, iter(run.get("score_stages", [])))
        return
    # A sketch's two noise levels come first and repeat. dpclip 0.1 did not record its towers.
    has_sketch = events[0]["kind"] == "gaussian"
    of_sketch, stages = events[:2] if has_sketch else [], iter(run.get("score_stages", []))
    towers = [f"the {side} embeddings" for side in run.get("sketched", [])] or ["a tower's embeddings"]
    parts = cycle(product(towers, _SKETCH_PARTS))
    for event in events:
        if event in of_sketch:
            yield "Sketch of {} ({})".format(*next(parts))
        else:
            yield "Training steps" if "steps" in event else _STAGES.get(next(stages, ""), "Another release")


def _names_of_moments(events: list[Any], stages: Iterator[str]) -> Iterator[str]:
    """The towers' events are equal in pairs. A ledger that was restored has them in another order."""
    noises = list(dict.fromkeys(event["noise_multiplier"] for event in events if "steps" not in event))[: len(_MOMENTS)]
    for place, event in enumerate(events):
        if "steps" in event:
            yield "Products of image and text embeddings"
        elif event["noise_multiplier"] in noises:
            side = "text" if event in events[:place] else "image"
            yield f"{_MOMENTS[noises.index(event['noise_multiplier'])]} of the {side} embeddings"
        else:
            yield _STAGES.get(next(stages, ""), "Another release")
