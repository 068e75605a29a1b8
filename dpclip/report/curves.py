"""The report's charts of the steps."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean

from dpclip.methods import Method
from dpclip.runs.step_log import logged_steps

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
