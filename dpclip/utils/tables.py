"""Small text tables, which read the same in a terminal and in Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lay out a Markdown table, with its first column on the left and the others on the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def percent(value: float | None) -> str:
    """Write a share as a percentage, without the sign."""
    return "n/a" if value is None else f"{100 * value:.1f}"


def comparison(base: Mapping[str, float | None], tuned: Mapping[str, float | None]) -> str:
    """Return a table of each score before and after tuning, with the change."""
    rows = []
    for name, before in base.items():
        after = tuned[name]
        change = "n/a" if before is None or after is None else f"{100 * (after - before):+.1f}"
        rows.append([name, percent(before), percent(after), change])
    return table(["score (%)", "base", "tuned", "change"], rows)


def noisy_score_table(columns: Mapping[str, Mapping[str, float]], intervals: Mapping[str, Any]) -> str:
    """Return a table of each column's scores. `intervals` has their low and high ends, by column and score."""
    rows = [
        [name, *(with_interval(scores[name], intervals[title][name]) for title, scores in columns.items())]
        for name in next(iter(columns.values()))
    ]
    return table(["noisy score (%), with its 95% interval", *columns], rows)


def with_interval(value: float | None, interval: Sequence[float]) -> str:
    """Write a share and its interval as percentages."""
    return "n/a" if value is None else f"{percent(value)} ({percent(interval[0])} to {percent(interval[1])})"


def change(difference: Mapping[str, float] | None) -> str:
    """Write the `value`, `low` and `high` of a difference in percentage points."""
    if difference is None:
        return "n/a"
    return "{} ({} to {})".format(*(f"{100 * difference[name]:+.1f}" for name in ("value", "low", "high")))


def score_rows(found: Mapping[str, Any], title: str = "tuned") -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a table of `found`, which has the keys of `dpclip eval --json`."""
    columns = {"n": {name: str(count) for name, count in found["queries"].items()}}
    if own_size := found.get("baseline_at_own_size"):
        columns["base at its own size"] = {name: percent(value) for name, value in own_size["metrics"].items()}
    for heading, key, intervals in (("base", "baseline", "baseline_intervals"), (title, "metrics", "intervals")):
        if key in found:
            columns[heading] = {name: with_interval(found[key][name], own) for name, own in found[intervals].items()}
    if "difference" in found:
        columns["change"] = {name: change(own) for name, own in found["difference"].items()}
    rows = [[name, *(cells.get(name, "n/a") for cells in columns.values())] for name in found["metrics"]]
    return ["score (%)", *columns], rows


def printable(text: str) -> str:
    """Escape a user's text for a terminal, which would obey its control characters."""
    return text if text.isprintable() else repr(text)


def side_by_side(columns: Mapping[str, Mapping[str, float | None] | None]) -> str:
    """Return a table of each column's scores. A column that is None is left out."""
    shown = {title: scores for title, scores in columns.items() if scores}
    rows = [[name, *(percent(scores[name]) for scores in shown.values())] for name in next(iter(shown.values()))]
    return table(["score (%)", *shown], rows)
