"""Time several kinds of training step in one run.

Each contender has a process of its own, so that its peak memory is its own. They take steps in turn, so that a drift in
the machine's speed affects all alike.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers

Step = Callable[[], int]  # returns the number of pairs that it trained on


@dataclass(eq=False)
class Contender:
    """A kind of step, and its measurements."""

    name: str
    build: Callable[[Path], Step]  # is given a scratch folder, and must be picklable
    seconds: list[float] = field(default_factory=list)  # of each round
    speeds: list[float] = field(default_factory=list)  # pairs a second
    peak_bytes: int = 0


def run(contenders: Sequence[Contender], rounds: int, *, warm_up: bool = True) -> None:
    """Fill in each contender's measurements. With `warm_up`, an extra first round is not counted."""
    try:
        _take_turns(contenders, rounds, warm_up)
    finally:
        for child in multiprocessing.active_children():  # if one crashed, the others still wait for their turn
            child.kill()


def ratio(own: Sequence[float], other: Sequence[float]) -> str:
    """Format the median of the rounds' ratios, and their range."""
    ratios = [first / second for first, second in zip(own, other, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _take_turns(contenders: Sequence[Contender], rounds: int, warm_up: bool) -> None:
    pipes = {contender: _start(contender) for contender in contenders}
    for number in range(0 if warm_up else 1, rounds + 1):
        for contender in contenders[:: -1 if number % 2 else 1]:
            pipes[contender].send(True)
            pairs, seconds, contender.peak_bytes = pipes[contender].recv()
            print(f"round {number}: {contender.name}: {pairs / seconds:.2f} pairs/s", file=sys.stderr)
            if number:
                contender.seconds.append(seconds)
                contender.speeds.append(pairs / seconds)
    for pipe in pipes.values():
        pipe.send(False)
    for child in multiprocessing.active_children():
        child.join()


def _start(contender: Contender) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(contender, theirs)).start()
    theirs.close()  # so that the child's death is an error here, not a hang
    ours.recv()
    return ours


def _serve(contender: Contender, parent: Connection) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        step = contender.build(Path(folder))
        _reset_peak()
        parent.send("ready")
        while parent.recv():
            started = time.perf_counter()
            pairs = step()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            parent.send((pairs, time.perf_counter() - started, _peak_bytes()))


def _reset_peak() -> None:
    """Forget the memory that set-up needed, where the system allows it."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_host_bytes()


def peak_host_bytes() -> int:
    """Return the most memory that this process has held."""
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
