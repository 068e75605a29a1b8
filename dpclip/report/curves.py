"""What the report shows of the steps."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from dpclip.report.chart import Chart, Series, line_chart
from dpclip.training.engine import Engine
from dpclip.training.trackers import logged_steps

_EPSILON_POINTS = 20  # the progress bar's own, which the accountant still remembers


def read_steps(path: Path) -> dict[str, Series]:
    """Each logged number by step."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for log in logged_steps(path):
        with suppress(ValueError, KeyError, TypeError):
            for name, value in log.items():
                if type(value) in (int, float) and math.isfinite(value):
                    series[name][int(log["step"])] = value
    return dict(series)


def step_charts(logs: dict[str, Series], engine: Engine, *, private: bool) -> list[Chart]:
    method = engine.method
    plan, steps, stride = method.describe(), method.steps, math.ceil(method.steps / _EPSILON_POINTS)
    clipped = {step: 100 * share for step, share in logs.get("clipped_share", {}).items() if "clip_norm" in plan}
    signal = logs.get("signal_norm", {})
    noise = dict.fromkeys(signal, plan.get("noise_std", 0) * math.sqrt(engine.parameter_count))
    spent = {step: method.epsilon_after(step) for step in [*range(stride, steps, stride), steps] if private}
    charts = [
        line_chart(
            "Loss",
            "The mean over a step's clipped terms, on the training data. It should fall.",
            {"loss": logs.get("loss", {})},
            steps,
        ),
        line_chart(
            "Clipped share (%)",
            "Terms whose gradient was longer than the clip. Most should be. "
            "If few are, a lower --clip-norm gives the same signal with less noise.",
            {"clipped": clipped},
            steps,
            top=100,
        ),
        line_chart(
            "Signal against noise",
            "The length of a step's summed gradient, and of the noise added to it. The noise is usually far longer: "
            "it cancels over steps, and the signal does not. A larger batch narrows the gap.",
            {"signal": signal, "noise": noise},
            steps,
            logarithmic=True,
        ),
        line_chart(
            "ε spent",
            "By this run, up to each step. Steps lost in a crash count too.",
            {"ε": spent},
            steps,
            joined=True,
        ),
    ]
    return [chart for chart in charts if chart]
