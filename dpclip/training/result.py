"""What a finished run reports to its owner."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from dpclip.evaluation.assessment import describe, verdict
from dpclip.evaluation.metrics import Scores
from dpclip.release.result import SCORES_ARE_PRIVATE, RunResult
from dpclip.utils.tables import comparison, noisy_score_table

_OVERALL = ("n", "units", "queries", "intervals", "baseline_intervals", "difference", "baseline_at_own_size")


@dataclass(frozen=True)
class TrainResult(RunResult):
    """What `DPTrainer.train` returns. Printing it gives the scores and the guarantee.

    Args:
        model_folder: The export.
        privacy: The fields of its `privacy.json`, without the file hashes.
        base, tuned: The scores before and after training, or None with no held-out data.
        scores_are_public: Whether the card shows them.
        steps_lost: Steps lost in crashes, which ε includes.
        scored_on: The Hub id of `eval_data`, if it has one.
        pushed: What `dpclip push --json` prints, if the run pushed.
        private_scores: With that setting, the noisy `scores` of `privacy.json`.
        assessment: The held-out scores with intervals, groups and a `verdict`, as `dpclip eval --json` has them.
        public_set: The same, on `public_eval_data`.

    Example:
        print(result.epsilon, result.tuned["image_retrieval_recall@1"])
    """

    base: Scores | None
    tuned: Scores | None
    scores_are_public: bool
    steps_lost: int = 0
    scored_on: str | None = None
    pushed: dict[str, Any] | None = None
    private_scores: dict[str, Any] | None = None
    assessment: dict[str, Any] | None = None
    public_set: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, values: Mapping[str, Any], model_folder: Path) -> "TrainResult":
        """Return the result whose `to_json` gave `values`, with its export now in `model_folder`."""
        own = {field.name: values[field.name] for field in fields(cls) if field.name in values}
        privacy = {name: values[name] for name in values if name not in ("format_version", "model", *own)}
        return cls(model_folder, privacy, **own)

    def public_scores(self) -> dict[str, Any] | None:
        """Return the held-out scores that may be published, if there are any."""
        if self.scores_are_public and self.base and self.tuned:
            return {"dataset": self.scored_on, "base": self.base, "tuned": self.tuned} | _overall(self.assessment)
        return self.private_scores

    def published(self) -> dict[str, Any]:
        """Return the scores of `privacy.json`. They have no group or class, whose names are the user's."""
        found = {"scores": self.public_scores()}
        if public := self.public_set:
            own = {"dataset": public["dataset"], "base": public["baseline"], "tuned": public["metrics"]}
            found["public_set_scores"] = own | _overall(public)
        return found

    def public_values(self) -> dict[str, Any]:
        """Return what an outside tracker may have, by name."""
        values, events = dict(self.privacy), self.privacy["events"]
        for place, event in enumerate(events):
            prefix = f"event_{place + 1}/" if len(events) > 1 else ""
            values |= {prefix + name: value for name, value in event.items()}
        scores = self.public_scores() or {}
        for stage in ("base", "tuned") if scores else ():  # MLflow refuses "@" in a name
            values |= {f"{stage}/{name.replace('@', '_at_')}": score for name, score in scores[stage].items()}
        return values

    def __str__(self) -> str:
        lines = []
        if self.public_set:
            lines += ["On the public set:", "", describe(self.public_set), ""]
        if self.base and self.tuned:
            lines += ["On the held-out data:", ""] if self.public_set else []
            lines += [describe(self.assessment) if self.assessment else comparison(self.base, self.tuned), ""]
            if not self.scores_are_public:
                lines.append(SCORES_ARE_PRIVATE)
        if noisy := self.private_scores:
            columns = {name: noisy[name] for name in ("base", "tuned")}
            lines += ["", "The card has these instead:", "", noisy_score_table(columns, noisy["intervals"]), ""]
        if "blend" in self.privacy:
            lines.append(f"The export is base + {self.privacy['blend']:g} × (tuned − base).")
        if self.steps_lost:
            lines.append(f"Steps lost in crashes, which ε includes: {self.steps_lost}.")
        return "\n".join([*lines, super().__str__(), *(["", verdict(self.assessment)] if self.assessment else [])])


def _overall(assessment: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: assessment[name] for name in _OVERALL if name in assessment} if assessment else {}
