"""Score against ε."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from dpclip.comparison.summary import Comparison


def save(comparison: Comparison, path: Path) -> None:
    figure = Figure(figsize=(7.2, 3.8), layout="constrained")
    axes, rows = figure.subplots(), comparison.rows()
    for place, label in enumerate(dict.fromkeys(row.label for row in rows)):
        own = sorted((row for row in rows if row.label == label), key=lambda row: row.epsilon or 0)
        means, lows, highs = ([100 * summary(row.scores) for row in own] for summary in (fmean, min, max))
        if own[0].epsilon is None:
            axes.axhline(means[0], color=f"C{place}", linestyle="--", label=label)
        else:
            budgets = [row.epsilon or 0 for row in own]
            axes.plot(budgets, means, color=f"C{place}", marker="o", label=label)
            axes.fill_between(budgets, lows, highs, color=f"C{place}", alpha=0.2, linewidth=0)
    axes.axhline(100 * comparison.base, color="black", linestyle=":", label="base model")
    budgets = sorted({row.epsilon for row in rows if row.epsilon})
    axes.set(xscale="log", xlabel="ε (lower is more private)", ylabel=f"{comparison.score} (%)")
    axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
