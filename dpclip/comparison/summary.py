"""A comparison's results, by method and budget."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from dpclip.tables import percent, table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    label: str
    epsilon: float | None
    scores: list[float]  # one a seed
    paired_error: float  # of one seed's gain, from the choice of scored images


@dataclass(frozen=True)
class Comparison:
    score: str  # what is measured
    base: float
    runs: list[dict[str, Any]]
    folder: Path

    def rows(self) -> list[Row]:
        cells = defaultdict(list)
        for run in self.runs:
            cells[run["label"] + ("" if run["rate"] == 1 else f", rate × {run['rate']:g}"), run["epsilon"]].append(run)
        return [
            Row(*cell, [run["score"] for run in runs], fmean(run["paired_error"] for run in runs))
            for cell, runs in cells.items()
        ]

    def table(self) -> str:
        lines = [["base model", "", percent(self.base), "", "", ""]]
        for row in self.rows():
            mean, epsilon = fmean(row.scores), "none" if row.epsilon is None else f"{row.epsilon:g}"
            spread = f"{percent(min(row.scores))} to {percent(max(row.scores))}"
            gain = f"{100 * (mean - self.base):+.1f}"
            lines.append([row.label, epsilon, percent(mean), spread, gain, percent(row.paired_error)])
        return table(["method", "ε", f"{self.score} (%)", "seeds", "gain", "standard error"], lines)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "score": self.score, "base": self.base, "runs": self.runs}

    def __str__(self) -> str:
        return f"{self.table()}\n\nThe table and the plot are in {self.folder}, and are as private as the data."
