"""What a run reports to its owner."""

from dataclasses import dataclass
from typing import Any

from dpclip.evaluation.metrics import Scores
from dpclip.prototypes.classifier import RAREST, publishable
from dpclip.release.result import SCORES_ARE_PRIVATE, RunResult
from dpclip.utils.tables import side_by_side


@dataclass(frozen=True)
class PrototypeResult(RunResult):
    """What `build_prototypes` returns. Its other fields are those of `TrainResult`.

    Args:
        metrics: The classifier's scores, or None with no held-out data.
        zero_shot: The encoder's own, if it has a text tower.

    Example:
        print(result.epsilon, result.metrics["balanced_accuracy"])
    """

    metrics: Scores | None
    zero_shot: Scores | None
    scores_are_public: bool
    scored_on: str | None = None
    pushed: dict[str, Any] | None = None

    def public_scores(self) -> dict[str, Any] | None:
        if not (self.scores_are_public and self.metrics):
            return None
        base = self.zero_shot and publishable(self.zero_shot)
        return {"dataset": self.scored_on, "base": base, "tuned": publishable(self.metrics)}

    def __str__(self) -> str:
        lines, name = [], "probe" if self.privacy["variant"] == "probe" else "prototypes"
        if self.metrics:
            lines += [side_by_side({"zero-shot": self.zero_shot, name: self.metrics}), ""]
            if not self.scores_are_public:
                lines.append(SCORES_ARE_PRIVATE)
            elif RAREST in self.metrics:
                lines.append("Which classes are rare is private, so the card omits the score on the rarest quarter.")
        return "\n".join([*lines, super().__str__()])
