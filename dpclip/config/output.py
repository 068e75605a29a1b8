"""The settings of what a run writes and publishes."""

import re
from dataclasses import dataclass

from dpclip.config.base import Lines, Settings, option
from dpclip.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class CardSettings(Settings):
    """What the owner adds to the model card."""

    license: str | None = option(
        "the card's licence, as a Hub id such as apache-2.0 (default: the base model's)", may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.license is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.+-]*", self.license):
            raise UserError(f"--license must be the Hub's id of one, such as apache-2.0, but is {self.license!r}.")


@dataclass(frozen=True, kw_only=True)
class ReleaseSettings(CardSettings):
    """Where a job pushes its model."""

    push_to_hub: str | None = option("Hub id to push the model to, privately, after training", may_change=True)
    public: bool = option("let --push-to-hub publish to a public repository", False, may_change=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public and self.push_to_hub is None:
            raise UserError("--public is for --push-to-hub. Name a repository, or drop it. See also --eval-public.")


@dataclass(frozen=True, kw_only=True)
class OutputSettings(ReleaseSettings):
    """A training run's folder, checkpoints and trackers."""

    output: str | None = option("a new folder for the run", common=True, may_change=True)
    checkpoint_every: int | None = option(
        "steps between checkpoints (default: 1; 10 for full)", least=1, may_change=True
    )
    resume: bool = option("continue the run in --output, if there is one", False, common=True, may_change=True)
    report_to: Lines = option("trackers: tensorboard, wandb, mlflow", (), may_change=True)
