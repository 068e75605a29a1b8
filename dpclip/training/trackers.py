"""Logs. Raw values go to `private/` only. A tracker that writes elsewhere gets public values, once."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker, TensorBoardTracker, get_available_trackers

from dpclip import receipts
from dpclip.errors import UserError
from dpclip.step_log import FORMAT_VERSION
from dpclip.training.engine import StepLog

_PROJECT = "dpclip"
_SUPPORTED = ("tensorboard", "wandb", "mlflow")  # those whose system metrics we know how to turn off
_WANDB_SETTINGS = {
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
    "console": "off",
}


class Trackers:
    def __init__(self, names: Sequence[str], custom: Sequence[GeneralTracker], private_folder: Path) -> None:
        installed = set(map(str, get_available_trackers())) if names else set()
        for name in names:
            if name not in _SUPPORTED:
                raise UserError(f"--report-to must be among {', '.join(_SUPPORTED)}, but has {name!r}.")
            if name not in installed:
                raise UserError(f"--report-to {name} needs its package: pip install {name}")
        self._folder = private_folder
        self._outside = [*(name for name in names if name != "tensorboard"), *custom]
        self.writes_elsewhere = bool(self._outside)
        self._wants_board = "tensorboard" in names
        self._board: TensorBoardTracker | None = None

    def start(self) -> None:
        if self._wants_board:
            self._board = TensorBoardTracker("tensorboard", self._folder)
            self._board.start()

    def log_private(self, log: StepLog, receipt: str = "") -> None:
        with (self._folder / "steps.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps({"format_version": FORMAT_VERSION, **asdict(log), receipts.KEY: receipt}), file=file)
        if self._board:
            self._board.log(asdict(log), step=log.step)

    def close(self) -> None:
        if self._board:
            self._board.finish()

    def publish(self, public_values: Mapping[str, Any]) -> None:
        """Outside trackers start only now: a live log would give away each step's time."""
        if not self._outside:
            return
        os.environ["MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"] = "false"
        accelerator = Accelerator(log_with=self._outside)
        accelerator.init_trackers(_PROJECT, init_kwargs={"wandb": {"settings": _WANDB_SETTINGS}})
        accelerator.log({name: value for name, value in public_values.items() if type(value) in (int, float)})
        for tracker in accelerator.trackers:  # `end_training` would also disband the processes
            tracker.finish()
