"""Stopping between steps, so that no charged step is wasted."""

import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RELAY_SECONDS = 1.0


class StopRequest:
    """While it is open, the first SIGTERM or Ctrl-C only sets `signal_number`. A second ends the process.

    With `relayed`, one signal may come twice, from a scheduler and from the launcher, so a prompt repeat is ignored.
    """

    def __init__(self, *, relayed: bool = False) -> None:
        self.signal_number = 0
        self._relayed, self._signalled_at = relayed, 0.0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number:
            if time.monotonic() - self._signalled_at > _RELAY_SECONDS:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        self.signal_number, self._signalled_at = number, time.monotonic()
        if not self._relayed:  # the default acts even while Python is inside a library's call
            for each in _SIGNALS:
                signal.signal(each, signal.SIG_DFL)
        try:
            print("\nStopping after this step, which is paid for. Signal again to stop at once.", file=sys.stderr)
        except (RuntimeError, OSError):  # the signal came during another write, or the terminal is gone
            return
