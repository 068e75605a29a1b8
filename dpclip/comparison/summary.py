"""A comparison's results, by method and budget."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from dpclip.utils.tables import percent, table, with_interval

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    """One method at one budget."""

    label: str
    epsilon: float | None
    scores: list[float]  # one a seed
    paired_error: float  # of one seed's gain, from the choice of scored images


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. It is as private as the data.

    Args:
        score: The name of what is measured.
        base: The base model's score.
        runs: Each trial's `label`, `epsilon`, `rate`, `seed`, `score` and `paired_error`.
        folder: Where the table and the plot are.

    Example:
        best = max(compare(config).runs, key=lambda run: run["score"])
    """

    score: str
    base: float
    runs: list[dict[str, Any]]
    folder: Path

    def rows(self) -> list[Row]:
        """Return the runs, grouped by method, rate and budget."""
        cells = defaultdict(list)
        for run in self.runs:
            cells[run["label"] + ("" if run["rate"] == 1 else f", rate × {run['rate']:g}"), run["epsilon"]].append(run)
        return [
            Row(*cell, [run["score"] for run in runs], fmean(run["paired_error"] for run in runs))
            for cell, runs in cells.items()
        ]

    def table(self) -> str:
        """Return each row's mean, range and gain, as Markdown."""
        lines = [["base model", "", percent(self.base), "", "", ""]]
        for row in self.rows():
            mean, epsilon = fmean(row.scores), "none" if row.epsilon is None else f"{row.epsilon:g}"
            spread = f"{percent(min(row.scores))} to {percent(max(row.scores))}"
            gain = f"{100 * (mean - self.base):+.1f}"
            lines.append([row.label, epsilon, percent(mean), spread, gain, percent(row.paired_error)])
        return table(["method", "ε", f"{self.score} (%)", "seeds", "gain", "standard error"], lines)

    def save_plot(self, path: Path) -> None:
        """Draw the score against ε, into the image file `path`."""
        figure = Figure(figsize=(7.2, 3.8), layout="constrained")
        axes, rows = figure.subplots(), self.rows()
        for place, label in enumerate(dict.fromkeys(row.label for row in rows)):
            own = sorted((row for row in rows if row.label == label), key=lambda row: row.epsilon or 0)
            means, lows, highs = ([100 * summary(row.scores) for row in own] for summary in (fmean, min, max))
            if own[0].epsilon is None:
                axes.axhline(means[0], color=f"C{place}", linestyle="--", label=label)
            else:
                budgets = [row.epsilon or 0 for row in own]
                axes.plot(budgets, means, color=f"C{place}", marker="o", label=label)
                axes.fill_between(budgets, lows, highs, color=f"C{place}", alpha=0.2, linewidth=0)
        axes.axhline(100 * self.base, color="black", linestyle=":", label="base model")
        budgets = sorted({row.epsilon for row in rows if row.epsilon})
        axes.set(xscale="log", xlabel="ε (lower is more private)", ylabel=f"{self.score} (%)")
        axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(path, dpi=110)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "score": self.score, "base": self.base, "runs": self.runs}

    def __str__(self) -> str:
        return f"{self.table()}\n\nThe table and the plot are in {self.folder}, and are as private as the data."


@dataclass(frozen=True)
class PaidComparison:
    """What `compare` returns with an account. Its scores are noisy, and the cap covers any choice made by them.

    Args:
        score: The name of what is measured.
        base: The base model's `score` and 95% `interval`.
        runs: Each candidate's `label`, `rate`, `flags`, `score` and `interval`. The last two are None after a crash.
        folder: Where the table is.
        privacy: The `epsilon` and `delta` of the account's cap, with any ancestor that it did not pay for.

    Example:
        print(compare(config).best["flags"])
    """

    score: str
    base: dict[str, Any]
    runs: list[dict[str, Any]]
    folder: Path
    privacy: dict[str, Any]

    @property
    def best(self) -> dict[str, Any] | None:
        """The run with the highest noisy score."""
        return max((run for run in self.runs if run["score"] is not None), key=lambda run: run["score"], default=None)

    def table(self) -> str:
        """Return each candidate's noisy score, as Markdown."""
        named = [self.base | {"flags": "base model"}, *self.runs]
        rows = [[run["flags"], with_interval(run["score"], run["interval"])] for run in named]
        return table(["candidate", f"noisy {self.score} (%), with its 95% interval"], rows)

    def to_json(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("score", "base", "runs", "best", "privacy")}
        return {"format_version": FORMAT_VERSION, **own}

    def __str__(self) -> str:
        lines, best = [self.table(), ""], self.best
        lines.append(f"Best: {best['flags']}" if best else "No candidate was scored.")
        if best and self.base["score"] is not None and best["score"] <= self.base["score"]:
            lines.append("It does not beat the base model at a candidate's small share, so train it with --blend auto.")
        cap = "ε = {epsilon:g} at δ = {delta:g}".format(**self.privacy)
        return "\n".join([*lines, f"These scores, your choice and all else that the account pays for have {cap}."])
