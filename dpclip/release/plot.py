"""The card's picture of the best possible membership test."""

import io
from functools import lru_cache

import numpy as np

from dpclip.privacy.composition import Guarantee
from dpclip.privacy.tradeoff import best_true_positive_rates
from dpclip.release.claims import share

FILE_NAME = "membership-test.png"
_TICKS = (0.0001, 0.001, 0.01, 0.1, 1.0)


@lru_cache(maxsize=64)
def membership_plot(guarantee: Guarantee, marks: tuple[tuple[float, float], ...]) -> bytes:
    """A PNG, with `marks` as labelled (false, true) positive rates."""
    from matplotlib import style  # slow to import, and most commands draw nothing
    from matplotlib.figure import Figure

    rates = np.geomspace(_TICKS[0], 1, 200).tolist()
    bounds, picture = best_true_positive_rates(guarantee, rates), io.BytesIO()
    with style.context("default"):  # whatever the user's matplotlibrc says
        figure = Figure(figsize=(6.4, 4.0))
        axes = figure.add_axes((0.135, 0.13, 0.82, 0.83), xscale="log", yscale="log")
        axes.fill_between(rates, rates, bounds, color="tab:blue", alpha=0.12, linewidth=0)
        axes.plot(rates, bounds, color="tab:blue", linewidth=2, label="no test does better than this")
        axes.plot(rates, rates, color="grey", linestyle="--", label="guessing")
        for mark in marks:
            axes.plot(*mark, "o", color="tab:blue")
            axes.annotate(share(mark[1]), mark, xytext=(-6, 6), textcoords="offset points", ha="right")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(_TICKS, list(map(share, _TICKS)))
        axes.minorticks_off()
        axes.set(xlim=(_TICKS[0], 1), ylim=(_TICKS[0], 2))
        axes.set(xlabel="absent units wrongly flagged (false positives)", ylabel="present units found (true positives)")
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        figure.savefig(picture, format="png", dpi=110, metadata={"Software": None})
    return picture.getvalue()
