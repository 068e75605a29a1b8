"""The settings of what a run publishes."""

from dataclasses import dataclass

from dpclip.config.base import Lines, Settings, option


@dataclass(frozen=True, kw_only=True)
class ReleaseSettings(Settings):
    """Where the tuned model and the run's public values go."""

    report_to: Lines = option("run", "trackers: tensorboard, wandb, mlflow", (), may_change=True)
