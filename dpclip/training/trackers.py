"""Logs. Raw values go to `private/` only. A tracker that writes elsewhere gets public values, once."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker, TensorBoardTracker, get_available_trackers

from dpclip.runs import ledger_copies
from dpclip.runs.step_log import FORMAT_VERSION
from dpclip.training.engine import StepLog
from dpclip.utils.errors import UserError, first_line

logger = logging.getLogger(__name__)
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
        self._is_logging = False

    def start(self) -> None:
        if self._wants_board:
            with _surviving("tensorboard", "start"):
                board = TensorBoardTracker("tensorboard", self._folder)
                board.start()
                self._board, self._is_logging = board, True

    def log_private(self, log: StepLog, receipt: str = "") -> None:
        with (self._folder / "steps.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps({"format_version": FORMAT_VERSION, **asdict(log), ledger_copies.KEY: receipt}), file=file)
        if self._board and self._is_logging:
            self._is_logging = False  # and stays so after a fault, which would repeat at every step
            with _surviving("tensorboard", "log"):
                self._board.log(asdict(log), step=log.step)
                self._is_logging = True

    def close(self) -> None:
        if self._board:
            with _surviving("tensorboard", "finish"):
                self._board.finish()

    def publish(self, public_values: Mapping[str, Any]) -> None:
        """Outside trackers start only now: a live log would give away each step's time."""
        if not self._outside:
            return
        os.environ["MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"] = "false"
        numbers = {name: value for name, value in public_values.items() if type(value) in (int, float)}
        for tracker in self._outside:  # one by one, so that a fault costs no other its values
            name, started = getattr(tracker, "name", tracker), []
            with _surviving(name, "start"):
                accelerator = Accelerator(log_with=[tracker])
                accelerator.init_trackers(_PROJECT, init_kwargs={"wandb": {"settings": _WANDB_SETTINGS}})
                started = accelerator.trackers
            for each in started:
                with _surviving(name, "log"):
                    each.log(dict(numbers), step=None)
                with _surviving(name, "finish"):  # `end_training` would also disband the processes
                    each.finish()


@contextmanager
def _surviving(tracker: object, action: str) -> Iterator[None]:
    """No log is worth a run whose budget is spent."""
    try:
        yield
    except (Exception, SystemExit) as error:
        logger.warning(
            "The tracker %s failed to %s (%s). The run is unaffected, and its private folder has the values in "
            "steps.jsonl and result.json.",
            *(tracker, action, first_line(error)),
        )
