"""What every kind of run tells its owner about the release that it made."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dpclip.release import towers
from dpclip.release.push import Pushed
from dpclip.release.record import describe_guarantee

FORMAT_VERSION = 1
SCORES_ARE_PRIVATE = "These scores are as private as the data behind them, so the card omits them."


@dataclass(frozen=True)
class RunResult:
    """A release's folder and what it states about its privacy. Each kind of run adds its own fields and `pushed`."""

    model_folder: Path
    privacy: dict[str, Any]

    @property
    def epsilon(self) -> float | None:
        """The model's ε, or None if it has no guarantee."""
        return self.privacy["epsilon"]

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        own = {name: value for name, value in asdict(self).items() if name not in ("model_folder", "privacy")}
        return {"format_version": FORMAT_VERSION, "model": str(self.model_folder), **self.privacy, **own}

    def __str__(self) -> str:
        lines = [describe_guarantee(self.privacy), f"It is in {self.model_folder}", *towers.describe(self.privacy)]
        if self.privacy.get(towers.CHANGED) == {"image": True, "text": True}:
            lines.append(f"At the model's own image size, training with {towers.OFFER}.")
        if self.privacy.get("selective_release"):
            lines.append("When this run ended is private, so push it at a time that you fixed beforehand.")
        if pushed := self.to_json()["pushed"]:
            lines.append(str(Pushed.from_json(pushed)))
        return "\n".join(lines)
