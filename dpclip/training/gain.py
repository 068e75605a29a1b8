"""What a private run is likely to gain, as a share of what tuning the head with no privacy gains on the same units.

The share follows the plan's signal. `benchmarks/forecast.py` fits it to `benchmarks/utility.json`, and prints the two
constants in capitals below.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpclip.methods import Method
from dpclip.methods.base import PrivateMethod
from dpclip.privacy.plan import USEFUL_SIGNAL
from dpclip.training import auto

_CEILING = 0.8  # about the largest share that was measured
_SLACK = 0.02  # for the scores' own noise


class Curve(NamedTuple):
    """The share that `moments` gains. Data sets differ in the signal that they need, by `spread` times either way."""

    half_signal: float  # at which a usual data set gains half of the ceiling
    spread: float = 1.0

    def share(self, signal: float, ease: float = 1.0) -> float:
        """Return the share on data that needs `ease` times less signal than is usual."""
        damping = min(1.0, signal / USEFUL_SIGNAL)  # a weak run is kept near the base model
        return _CEILING * damping * signal / (signal + self.half_signal / ease)

    def range(self, signal: float) -> tuple[float, float]:
        """Return the lowest and the highest share to expect."""
        return self.share(signal, 1 / self.spread) - _SLACK, self.share(signal, self.spread) + _SLACK


class Basis(NamedTuple):
    """What the curve was fitted to."""

    data_sets: int
    models: int
    cells: int
    units: tuple[int, int]
    epsilons: tuple[float, float]
    most_signal: float


CURVE = Curve(half_signal=2710, spread=11.1)
BASIS = Basis(data_sets=3, models=2, cells=51, units=(300, 7000), epsilons=(1.0, 8.0), most_signal=11_500)


@dataclass(frozen=True)
class Gain:
    """A range of the share, with each reason to doubt it."""

    low: float
    high: float
    units_needed: int | None  # below which `--method auto` refuses to run
    caveats: list[str]

    def to_json(self) -> dict[str, Any]:
        """Return the fields of `forecast` in `dpclip plan --json`."""
        share = {"low": self.low, "high": self.high}
        return {"gain_share": share, "units_for_gain": self.units_needed, "caveats": self.caveats}


def expected_gain(method: Method, has_text: bool = True) -> Gain:
    """Return what to expect of a run. It goes by the run's own noise, so an ancestor's ε or a cap adds nothing."""
    if not isinstance(method, PrivateMethod):
        return Gain(1.0, 1.0, None, ["This run has no noise, so it is what the others are measured against."])
    units = min(method.population, method.units)
    signal = method.plan.signal * units / method.units
    low, high = CURVE.range(min(signal, BASIS.most_signal))
    (fewest, most), (lowest, highest) = BASIS.units, BASIS.epsilons
    caveats = [
        f"This rests on little: {BASIS.cells} results of --method moments in retrieval by captions, on "
        f"{BASIS.data_sets} data sets and {BASIS.models} models, with {fewest:,} to {most:,} units and ε from "
        f"{lowest:g} to {highest:g}. Your data may fall outside the range."
    ]
    epsilon = method.plan.spent_after(method.steps).epsilon + method.count.epsilon
    if not fewest <= units <= most:
        caveats.append(f"{units:,} units are outside what was measured.")
    if not lowest <= round(epsilon, 1) <= highest:
        caveats.append("This run's own budget is outside what was measured.")
    if signal > BASIS.most_signal:
        caveats.append("The range is that of the strongest run measured. This one is stronger, and may gain more.")
    if method.takes_steps:
        low = CURVE.range(0)[0]
        caveats.append(f"--method {method.config.method} has no range of its own. Steps gained less, or nothing.")
    if method.config.freeze:
        caveats.append("The range was fitted without --freeze. With --freeze image, CLIP gained less.")
    if not has_text:
        caveats.append("Nothing was measured on images alone.")
    return Gain(round(low, 2) + 0, round(high, 2), math.ceil(auto.units_to_gain(method)), caveats)
