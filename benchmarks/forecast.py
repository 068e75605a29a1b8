"""Does the range of `dpclip plan` hold on a data set that it was not fitted to? It reads utility.py's results.

A cell is a model, a data set, N and ε. Its share is what `moments` gains over what the better non-private head gains.
The range's spread is the least at which each set, left out of the curve's fit, has 80% of its cells inside, by recall
and by MRR. So the "calibrated" rows have seen their set through that one number, and the "blind" rows have not.
The curve's form was chosen having seen the products and the aerial photos, and before the icons were measured.
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from scipy.optimize import minimize_scalar

from dpclip.config import BudgetConfig
from dpclip.methods.base import PrivateMethod
from dpclip.privacy.plan import USEFUL_SIGNAL
from dpclip.training import auto
from dpclip.training.gain import Basis, Curve
from dpclip.utils.tables import table

RESULTS = Path(__file__).with_name("utility.json")
ALL_UNITS = {"products": 6988, "aerial": 5000}
METRICS = ("recall", "mrr")
WANTED = 0.8
_WIDEST_SPREAD = 100


class Cell(NamedTuple):
    model: str
    data: str
    units: int
    epsilon: float
    signal: float
    shares: tuple[float, ...]  # by each of the METRICS


def read_cells(path: Path = RESULTS, row: str = "moments") -> list[Cell]:
    """Return the cells of one private row of utility.py."""
    results, cells = json.loads(path.read_bytes()), []
    for key in (key for key in results if key.endswith(f"/{row}")):
        model, data, size, epsilon, _ = key.split("/")
        heads = [results[f"{model}/{data}/{size}/none/nonprivate, {head}"] for head in ("head", "tuned head")]
        shares = tuple(results[key][name][0] / max(head[name][0] for head in heads) for name in METRICS)
        units = ALL_UNITS[data] if size == "all" else int(size)
        cells.append(Cell(model, data, units, float(epsilon), units * _signal_a_unit(float(epsilon)), shares))
    return cells


@cache
def _signal_a_unit(epsilon: float) -> float:
    return USEFUL_SIGNAL / auto.units_to_gain(cast(PrivateMethod, auto.planned(BudgetConfig(epsilon=epsilon), 1000)))


def fitted(cells: Sequence[Cell]) -> Curve:
    """Return the curve with the least squared error, which has no spread yet."""

    def error(half_signal: float) -> float:
        return sum((Curve(half_signal).share(cell.signal) - share) ** 2 for cell in cells for share in cell.shares)

    return Curve(round(minimize_scalar(error, bounds=(100, 100_000)).x / 10) * 10)


def leaving_out(cells: Sequence[Cell]) -> Iterator[tuple[list[Cell], list[Cell]]]:
    """Yield each data set's cells, and those of the others."""
    for data in sorted({cell.data for cell in cells}):
        yield [cell for cell in cells if cell.data == data], [cell for cell in cells if cell.data != data]


def held(curve: Curve, cells: Sequence[Cell]) -> list[float]:
    """Return the part of the cells that are in the curve's range, by each metric."""
    ranges, shares = np.array([curve.range(cell.signal) for cell in cells]), np.array([cell.shares for cell in cells])
    return ((ranges[:, :1] <= shares) & (shares <= ranges[:, 1:])).mean(0).tolist()


def calibrated(cells: Sequence[Cell]) -> Curve:
    """Return the curve of all cells, with the least spread that holds each data set when that is left out."""
    trials = [(fitted(others), own) for own, others in leaving_out(cells)]
    for spread in (tenths / 10 for tenths in range(10, 10 * _WIDEST_SPREAD)):
        if all(min(held(curve._replace(spread=spread), own)) >= WANTED for curve, own in trials):
            return fitted(cells)._replace(spread=spread)
    raise SystemExit("No spread holds every data set, so the curve needs another form.")


def basis_of(cells: Sequence[Cell]) -> Basis:
    """Return what `dpclip plan` says that the range rests on."""
    models, data, units, epsilons, signals, _ = map(set, zip(*cells, strict=True))
    most_units, most_signal = (math.ceil(max(own) / 100) * 100 for own in (units, signals))
    spans = (min(units), most_units), (min(epsilons), max(epsilons))
    return Basis(len(data), len(models), len(cells), *spans, most_signal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    cells = read_cells(parser.parse_args().results)
    whole, rows = calibrated(cells), []
    for own, others in leaving_out(cells):
        spreads = {"calibrated": whole.spread, "a tenth less": 0.9 * whole.spread, "blind": calibrated(others).spread}
        for name, spread in spreads.items():
            curve = fitted(others)._replace(spread=spread)
            width = np.diff([curve.range(cell.signal) for cell in own]).mean()
            parts = [f"{part:.0%}" for part in held(curve, own)]
            rows.append([f"{own[0].data}, {name}", str(len(own)), f"{spread:.1f}", *parts, f"{width:.2f}"])
    print(table(["left out", "cells", "spread", *(f"held, by {name}" for name in METRICS), "mean width"], rows))
    print(f"\nCURVE = {whole}\nBASIS = {basis_of(cells)}")


if __name__ == "__main__":
    main()
