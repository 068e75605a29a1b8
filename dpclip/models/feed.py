"""Decoding a step's images ahead of time, in workers."""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import RawValue
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader

from dpclip.models.encoder import Inputs, concatenate
from dpclip.models.pixels import UNREADABLE, Decoder, Pairs
from dpclip.utils.errors import UserError, first_line

# Workers share each pass, or the device would wait at the start of every step for one of them to decode a whole one.
_PAIRS_A_TASK, _TASKS_AHEAD = 16, 8
_CPU = torch.device("cpu")


class PixelFeed:
    """Workers stay a few passes ahead within one step, and so never touch a step that is not yet charged."""

    def __init__(self, decoder: Decoder, workers: int = 0, pin_memory: bool = False) -> None:
        self.decoder, self.workers = decoder, workers
        self.unreadable_rows: set[int] = set()
        self._passes: deque[Pairs] = deque()
        self._tasks: list[Pairs] = []
        self._arrivals: Iterator[Inputs] = iter(())
        self._pin_memory = pin_memory
        self._dismiss: Callable[[], object] = lambda: None
        self._loader: DataLoader[Inputs] | None = None

    def expect(self, passes: Sequence[Pairs]) -> None:
        """Announce a step's calls of `take`, in order. A call that was not announced is decoded here."""
        if not self.workers or not passes:
            return
        self._passes = deque(passes)
        self._tasks[:] = [task for pairs in passes for task in _tasks_of(pairs)]
        if self._loader is None:
            dismissed = RawValue("b", 0)
            # At the latest on exit, where multiprocessing would wait for ever on workers that ignore SIGTERM.
            self._dismiss = Finalize(self, setattr, (dismissed, "value", 1), exitpriority=0)
            self._loader = DataLoader(
                self.decoder,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=dict,  # as it is
                num_workers=self.workers,
                prefetch_factor=_TASKS_AHEAD,
                multiprocessing_context="fork" if sys.platform == "linux" else "spawn",  # each a direct child
                persistent_workers=True,
                pin_memory=self._pin_memory,
                worker_init_fn=partial(_serve_the_trainer, dismissed),
            )
        self._arrivals = iter(self._loader)

    def take(self, pairs: Pairs, device: torch.device = _CPU) -> Inputs:
        parts = self._arrived(pairs) or [self.decoder[pairs]]
        unreadable = torch.cat([part[UNREADABLE] for part in parts]).view(len(pairs), -1)[:, 0].tolist()
        self.unreadable_rows.update(pair.row for pair, bad in zip(pairs, unreadable, strict=True) if bad)
        moved = [{name: tensor.to(device, non_blocking=True) for name, tensor in part.items()} for part in parts]
        return self.decoder.finished(pairs, concatenate(moved) if len(moved) > 1 else moved[0])

    def _arrived(self, pairs: Pairs) -> list[Inputs]:
        if self._passes and self._passes[0] == pairs:
            later, self._passes = self._passes, deque()  # after a fault, what arrives next is of no known pass
            with suppress(UserError):  # torch puts the worker's traceback in the message, so meet the same fault here
                parts = [next(self._arrivals) for _ in _tasks_of(later.popleft())]
                self._passes = later
                return parts
        return []

    def close(self) -> None:
        self._loader, self._arrivals, self._passes = None, iter(()), deque()
        self._dismiss()


@contextmanager
def explaining_dead_workers() -> Iterator[None]:
    """Torch raises from a signal handler, so wherever the main thread happens to be."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("DataLoader worker", "shared memory", "</torch_")):
            raise
        raise UserError(
            f"A process that decodes images has failed ({first_line(error)}). As a rule, memory or /dev/shm ran out. "
            "Enlarge those, or lower --workers, and repeat the command. Training continues with --resume."
        ) from error


def _tasks_of(pairs: Pairs) -> list[Pairs]:
    return [pairs[start : start + _PAIRS_A_TASK] for start in range(0, len(pairs), _PAIRS_A_TASK)]


def _serve_the_trainer(dismissed: Any, worker: int) -> None:
    """A worker outlasts a signal, since the trainer finishes its step, but never outlasts the trainer."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    parent = os.getppid()

    def leave_with_it() -> None:  # an orphan would keep its peers' sockets and the folder's lock open
        while os.getppid() == parent and not dismissed.value:
            time.sleep(0.05)
        os._exit(0)

    threading.Thread(target=leave_with_it, daemon=True).start()
