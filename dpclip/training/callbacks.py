"""A user's `TrainerCallback`s. They see the settings, the plan and released weights, and no loss, norm or batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState

from dpclip.config import DPConfig
from dpclip.utils.errors import UserError


class Callbacks:
    def __init__(self, callbacks: Sequence[Any], args: DPConfig, *, is_main: bool, is_local_main: bool) -> None:
        self._callbacks, self._args = list(map(_checked, callbacks)), replace(args, accept=())  # codes are private
        self.state = TrainerState(is_world_process_zero=is_main, is_local_process_zero=is_local_main)
        self.control = TrainerControl()

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def call(self, event: str, **details: Any) -> None:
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
