"""What others see of a run. Callbacks and outside trackers get public values only; raw ones go to `private/`."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker, TensorBoardTracker, get_available_trackers
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState

from dpclip.config import DPConfig
from dpclip.runs import ledger_copies
from dpclip.runs.folder import FORMAT_VERSION, RunFolder
from dpclip.training.engine import StepLog
from dpclip.utils.errors import UserError, first_line

logger = logging.getLogger(__name__)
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


class Callbacks:
    """A user's `TrainerCallback`s. They see the settings, the plan and released weights, and no loss, norm or batch."""

    def __init__(self, callbacks: Sequence[Any], args: DPConfig, accelerator: Accelerator) -> None:
        self._callbacks, self._args = list(map(_checked, callbacks)), replace(args, accept=())  # codes are private
        self.control = TrainerControl()
        self.state = TrainerState(
            is_world_process_zero=accelerator.is_main_process, is_local_process_zero=accelerator.is_local_main_process
        )

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def call(self, event: str, **details: Any) -> None:
        """Call each callback's method `event`, such as "on_step_end"."""
        for callback in self._callbacks:
            try:
                self.control = getattr(callback, event)(self._args, self.state, self.control, **details) or self.control
            except OSError as error:  # or it would pass for a fault of the run's folder
                raise UserError(f"{type(callback).__name__}.{event} failed ({error}). Mend it, and resume.") from error


def _checked(given: Any) -> Any:
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, TrainerCallback):
        raise UserError(f"A callback must be a transformers.TrainerCallback, but one is a {kind.__name__}.")
    if issubclass(kind, EarlyStoppingCallback):
        raise UserError(f"{kind.__name__} stops on a private score, which ε does not cover. Drop it, and set steps.")
    if any(base.__module__.startswith("transformers.integrations") for base in kind.__mro__):
        raise UserError(f"{kind.__name__} would log the time of each step, which is private. Use report_to instead.")
    return given() if given is kind else given


class Trackers:
    """The private logs in `folder`, and the trackers that write elsewhere: those of --report-to, and `custom` ones."""

    def __init__(self, config: DPConfig, custom: Sequence[GeneralTracker], folder: RunFolder) -> None:
        for name in config.report_to:
            if name not in _SUPPORTED:
                raise UserError(f"--report-to must be among {', '.join(_SUPPORTED)}, but has {name!r}.")
            if name not in map(str, get_available_trackers()):
                raise UserError(f"--report-to {name} needs its package: pip install {name}")
        self._outside = [*(name for name in config.report_to if name != "tensorboard"), *custom]
        if config.selective_release and (config.push_to_hub or self._outside):
            raise UserError(
                "With --selective-release, the time at which a run ends shows how many batches were rejected, and ε "
                "does not cover that. A push or an outside tracker would record it. Drop --push-to-hub and such "
                "trackers, and run `dpclip push` at a time that you fix beforehand."
            )
        self._folder, self._wants_board = folder, "tensorboard" in config.report_to
        self._board: TensorBoardTracker | None = None
        self._is_logging = False

    def start(self) -> None:
        """Open the private TensorBoard log, if it was asked for."""
        if self._wants_board:
            with _surviving("tensorboard", "start"):
                board = TensorBoardTracker("tensorboard", self._folder.private)
                board.start()
                self._board, self._is_logging = board, True

    def log_private(self, log: StepLog, ledger_copy: str = "") -> None:
        """Add a step's raw values to the private logs."""
        line = {"format_version": FORMAT_VERSION, **asdict(log), ledger_copies.KEY: ledger_copy}
        with self._folder.steps.open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)
        if self._board and self._is_logging:
            self._is_logging = False  # and stays so after a fault, which would repeat at every step
            with _surviving("tensorboard", "log"):
                self._board.log(asdict(log), step=log.step)
                self._is_logging = True

    def close(self) -> None:
        """Finish the private TensorBoard log."""
        if self._board:
            with _surviving("tensorboard", "finish"):
                self._board.finish()

    def publish(self, public_values: Mapping[str, Any]) -> None:
        """Start each outside tracker, and give it the numbers once. A live log would give away each step's time."""
        numbers = {name: value for name, value in public_values.items() if type(value) in (int, float)}
        for tracker in self._outside:  # one by one, so that a fault costs no other its values
            os.environ["MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING"] = "false"
            name, started = getattr(tracker, "name", tracker), []
            with _surviving(name, "start"):
                accelerator = Accelerator(log_with=[tracker])
                accelerator.init_trackers("dpclip", init_kwargs={"wandb": {"settings": _WANDB_SETTINGS}})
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
        cause = f"The tracker {tracker} failed to {action} ({first_line(error)})."
        logger.warning(
            "%s The run is unaffected, and its private folder has the values in steps.jsonl and result.json.", cause
        )
