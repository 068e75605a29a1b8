"""What a run reports to its owner."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dpclip.evaluation.metrics import Scores
from dpclip.prototypes.classifier import publishable
from dpclip.release.push import Pushed
from dpclip.release.wording import guarantee
from dpclip.tables import side_by_side

FORMAT_VERSION = 1


@dataclass(frozen=True)
class PrototypeResult:
    model_folder: Path
    privacy: dict[str, Any]  # as in privacy.json, without the file hashes
    metrics: Scores | None  # None with no held-out data
    zero_shot: Scores | None  # the encoder's own, if it has a text tower
    scores_are_public: bool
    scored_on: str | None = None  # the Hub id of --eval-data, if it has one
    pushed: dict[str, Any] | None = None  # what `dpclip push --json` prints

    @property
    def epsilon(self) -> float | None:
        """None if the run has no guarantee."""
        return self.privacy["epsilon"]

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in asdict(self).items() if name not in ("model_folder", "privacy")}
        return {"format_version": FORMAT_VERSION, "model": str(self.model_folder), **self.privacy, **own}

    def public_scores(self) -> dict[str, Any] | None:
        if not (self.scores_are_public and self.metrics):
            return None
        base = self.zero_shot and publishable(self.zero_shot)
        return {"dataset": self.scored_on, "base": base, "tuned": publishable(self.metrics)}

    def __str__(self) -> str:
        lines = []
        if self.metrics:
            lines += [side_by_side({"zero-shot": self.zero_shot, "prototypes": self.metrics}), ""]
            lines.append(
                "Which classes are rare is private, so the card omits the score on the rarest quarter."
                if self.scores_are_public
                else "These scores are as private as the data behind them, so the card omits them."
            )
        lines += [guarantee(self.privacy), f"It is in {self.model_folder}"]
        if self.pushed:
            lines.append(str(Pushed.from_json(self.pushed)))
        return "\n".join(lines)
