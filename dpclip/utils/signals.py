"""Stopping between steps, so that no charged step is wasted."""

import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RELAY_SECONDS = 1.0


class StopRequest:
    """A context in which the first SIGTERM or Ctrl-C only sets `signal_number`. A second ends the process.

    Args:
        relayed: One signal may come twice, from a scheduler and from the launcher, so ignore a prompt repeat.
        at_once: Called as the signal arrives, since a launcher may kill the process before the step ends.
            A thread calls it: Python's own handler would wait for whatever library call is under way.
    """

    def __init__(self, *, relayed: bool = False, at_once: Callable[[], object] = lambda: None) -> None:
        self.signal_number = 0
        self._relayed, self._at_once = relayed, at_once
        self._signalled_at = 0.0
        self._undo = ExitStack()

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in _SIGNALS:
            earlier = signal.signal(number, self._handle)
            self._undo.callback(signal.signal, number, signal.SIG_DFL if earlier is None else earlier)
        listener, wakeup = map(self._undo.enter_context, socket.socketpair())
        wakeup.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=(listener,), daemon=True)
        watcher.start()
        self._undo.callback(watcher.join)
        self._undo.callback(wakeup.shutdown, socket.SHUT_WR)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False))
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def _watch(self, listener: socket.socket) -> None:
        while numbers := listener.recv(64):
            if any(number in _SIGNALS for number in numbers):
                self._at_once()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number:
            if time.monotonic() - self._signalled_at > _RELAY_SECONDS:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        self.signal_number, self._signalled_at = number, time.monotonic()
        if not self._relayed:  # the default acts even while Python is inside a library's call
            for each in _SIGNALS:
                signal.signal(each, signal.SIG_DFL)
        with suppress(RuntimeError, OSError):  # the signal came during another write, or the terminal is gone
            print("\nStopping after this step, which is paid for. Signal again to stop at once.", file=sys.stderr)


@contextmanager
def holding_signals() -> Iterator[None]:
    """Delay SIGTERM and Ctrl-C until the block ends, as between a charge and the saving of what it paid for."""
    with StopRequest() as request:
        yield
    if request.signal_number:
        signal.raise_signal(request.signal_number)
