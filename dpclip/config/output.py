"""The settings of what a run writes and publishes."""

import re
from contextlib import suppress
from dataclasses import dataclass

from dpclip.config.base import Lines, Settings, option
from dpclip.utils.errors import UserError


def checked_blend(given: str | float | None, or_else: str = "") -> float | None:
    with suppress(ValueError, OverflowError):
        if given is None or 0 <= float(given) <= 1:
            return None if given is None else float(given)
    raise UserError(f"--blend must be {or_else}a number from 0 to 1, but is {given!r}.")


@dataclass(frozen=True, kw_only=True)
class CardSettings(Settings):
    """What the card says that no run can know."""

    license: str | None = option(
        "run", "the card's licence, as a Hub id such as apache-2.0 (default: the base model's)", may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.license is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.+-]*", self.license):
            raise UserError(f"--license must be the Hub's id of one, such as apache-2.0, but is {self.license!r}.")


@dataclass(frozen=True, kw_only=True)
class ReleaseSettings(CardSettings):
    """Where the tuned model and the run's public values go."""

    report_to: Lines = option("run", "trackers: tensorboard, wandb, mlflow", (), may_change=True)
    push_to_hub: str | None = option("run", "Hub id to push the model to, privately, after training", may_change=True)
    public: bool = option("run", "let --push-to-hub publish to a public repository", False, may_change=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.public and self.push_to_hub is None:
            raise UserError("--public is for --push-to-hub. Name a repository, or drop it. See also --eval-public.")


@dataclass(frozen=True, kw_only=True)
class OutputSettings(ReleaseSettings):
    """A training run's folder and checkpoints."""

    output: str | None = option("run", "a new folder for the run", may_change=True)
    checkpoint_every: int | None = option(
        "run", "steps between checkpoints (default: 1; 10 for full)", least=1, may_change=True
    )
    resume: bool = option("run", "continue the run in --output, if there is one", False, may_change=True)
