"""What a finished run reports to its owner."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpclip.evaluation.metrics import Scores
from dpclip.release.card import guarantee
from dpclip.tables import comparison

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainResult:
    model_folder: Path
    privacy: dict[str, Any]  # as in privacy.json, without the file hashes
    base: Scores | None
    tuned: Scores | None
    scores_are_public: bool

    @property
    def epsilon(self) -> float | None:
        """None if the run has no guarantee."""
        return self.privacy["epsilon"]

    def to_json(self) -> dict[str, Any]:
        scores = {"base": self.base, "tuned": self.tuned}
        return {"format_version": FORMAT_VERSION, "model": str(self.model_folder), **self.privacy, **scores}

    def public_values(self) -> dict[str, Any]:
        values = self.privacy | self.privacy["events"][0] if self.privacy["events"] else dict(self.privacy)
        if self.scores_are_public and self.base and self.tuned:
            for stage, scores in (("base", self.base), ("tuned", self.tuned)):
                # MLflow refuses "@" in a name.
                values |= {f"{stage}/{name.replace('@', '_at_')}": score for name, score in scores.items()}
        return values

    def __str__(self) -> str:
        lines = []
        if self.base and self.tuned:
            lines += [comparison(self.base, self.tuned), ""]
            if not self.scores_are_public:
                lines.append("These scores are as private as the data behind them, so the card omits them.")
        return "\n".join([*lines, guarantee(self.privacy), f"It is in {self.model_folder}"])
