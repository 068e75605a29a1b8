"""The geometry of a line chart over steps. The template draws it as SVG, in a fraction of a figure's time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from matplotlib.ticker import MaxNLocator

LEFT, RIGHT, TOP, BOTTOM = 56, 456, 10, 190  # of the plot, in the SVG's units
MOST_POINTS = 400
Series = Mapping[int, float]  # by step
Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    lines: dict[str, list[list[Point]]]  # by name: the unbroken pieces
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(
    title: str,
    note: str,
    series: Mapping[str, Series],
    steps: int,
    *,
    top: float | None = None,
    logarithmic: bool = False,
    joined: bool = False,
) -> Chart | None:
    """None if there is nothing to draw. A line breaks at missing steps, unless it is `joined`."""
    if logarithmic:
        series = {name: {step: math.log10(y) for step, y in line.items() if y > 0} for name, line in series.items()}
    values = [value for line in series.values() for value in line.values()]
    if not values:
        return None
    low, high = min(values), max(values)
    span = (math.floor(low), math.floor(high) + 1) if logarithmic else (min(0, low), top or high or 1)
    y_ticks = list(MaxNLocator(5, steps=[1, 2, 5, 10], integer=logarithmic).tick_values(*span))
    x_ticks = [x for x in MaxNLocator(6, steps=[1, 2, 5, 10], integer=True).tick_values(0, steps) if x <= steps]

    def across(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / steps, 1)

    def down(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    lines = {
        name: [[(across(x), down(y)) for x, y in piece] for piece in pieces(line, steps, joined=joined)]
        for name, line in series.items()
        if line
    }
    y_labels = [(down(y), f"{10**y if logarithmic else y:g}") for y in y_ticks]
    return Chart(title, note, lines, [(across(x), f"{x:,.0f}") for x in x_ticks], y_labels)


def pieces(line: Series, steps: int, *, joined: bool = False) -> list[list[Point]]:
    """In a long run, each point is the mean of several steps."""
    width = math.ceil(steps / MOST_POINTS)
    result: list[list[Point]] = []
    last_place = None
    for place, members in groupby(sorted(line), lambda step: step // width):
        if last_place is None or (place > last_place + 1 and not joined):
            result.append([])
        together = list(members)
        result[-1].append((fmean(together), fmean(line[step] for step in together)))
        last_place = place
    return result
