"""An assessment in tables and in a sentence, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from dpclip.utils.tables import change, percent, printable, score_rows, table, with_interval

Assessment = Mapping[str, Any]
_PARTS_SHOWN = 10
_RELATIONS = {"better": "better than", "worse": "worse than"}


def verdict(found: Assessment, model: str = "The tuned model", baseline: str = "the base model") -> str:
    """One sentence."""
    main, outcome = found["main"], found["verdict"]
    if outcome == "same":
        words = f"{model} gives the same embeddings as {baseline}"
    elif outcome == "unclear":
        words = f"There are too few held-out units ({found['units']}) to tell whether {model[0].lower()}{model[1:]}"
        words += f" is better or worse than {baseline}, with {_moved(main['metric'], main['difference'])}"
    else:
        words = f"{model} is {_RELATIONS[outcome]} {baseline}, with {_moved(main['metric'], main['difference'])}"
    losses = {name: own for name, own in found["difference"].items() if own["high"] < 0}
    if outcome != "worse" and losses:
        words += f", but it has {_moved(*min(losses.items(), key=lambda loss: loss[1]['high']))}"
    if own_size := found.get("baseline_at_own_size"):
        relation = _RELATIONS.get(own_size["verdict"], "not clearly different from")
        words += f"; it is {relation} {baseline} at that model's own image size, with "
        words += _moved(main["metric"], own_size["main"]["difference"])
    return f"{words}."


def _moved(metric: str, difference: Mapping[str, float]) -> str:
    value, low, high = (f"{100 * difference[name]:+.1f}" for name in ("value", "low", "high"))
    return f"{value} points of {metric} (95% interval {low} to {high})"


def part_rows(parts: Mapping[str, Assessment], heading: str) -> tuple[list[str], list[list[str]]]:
    """A header, and the main score of each group or class."""
    mains = [own["main"] for own in parts.values()]
    is_paired, metrics = all("difference" in main for main in mains), {main["metric"] for main in mains}
    rows = []
    for (name, own), main in zip(parts.items(), mains, strict=True):
        score = with_interval(main["value"], main["interval"])
        cells = [percent(main["baseline"]), score, change(main["difference"])] if is_paired else [score]
        rows.append([name if len(metrics) == 1 else f"{name} [{main['metric']}]", str(own["n"]), *cells])
    title = f"{min(metrics) if len(metrics) == 1 else 'score'} (%)"
    return [heading, "images", *([f"base {title}", "tuned", "change"] if is_paired else [title])], rows


def describe(found: Assessment, title: str = "tuned") -> str:
    return "\n\n".join(_paragraphs(found, title))


def _paragraphs(found: Assessment, title: str) -> Iterator[str]:
    yield table(*score_rows(found, title))
    yield f"Of {found['n']} images in {found['units']} units. Brackets have 95% intervals."
    for key, noun in (("groups", "group"), ("classes", "class")):
        if parts := found.get(key):
            header, rows = part_rows(parts, f"{noun}, worst first ({min(_PARTS_SHOWN, len(parts))} of {len(parts)})")
            shown = [[printable(name), *cells] for name, *cells in rows[:_PARTS_SHOWN]]
            yield table(header, shown)
    if public := found.get("public_set"):
        yield f"On the public set:\n\n{describe(public, 'model')}"
