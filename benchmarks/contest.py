"""Timing several kinds of step in one run.

Each contender lives in processes of its own, so that its peak memory is its own. They take steps in turn,
so that a drift in the machine's speed reaches all alike.
"""

import multiprocessing
import os
import resource
import socket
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

Step = Callable[[], int]  # returns the pairs that it trained on


@dataclass(eq=False)
class Contender:
    name: str
    build: Callable[[Path], Step]  # is given a scratch folder, and must be picklable
    processes: int = 1
    threads: int | None = None
    set_up_seconds: float = 0.0
    seconds: list[float] = field(default_factory=list)  # of each round
    speeds: list[float] = field(default_factory=list)  # pairs a second
    idle_bytes: int = 0
    peak_bytes: int = 0


def run(contenders: Sequence[Contender], rounds: int, *, warm_up: bool = True) -> None:
    """Fills in each contender's measurements."""
    try:
        _take_turns(contenders, rounds, warm_up)
    finally:
        for child in multiprocessing.active_children():  # if one crashed, the others still wait for their turn
            child.kill()


def _take_turns(contenders: Sequence[Contender], rounds: int, warm_up: bool) -> None:
    pipes = {contender: _start(contender) for contender in contenders}
    for number in range(0 if warm_up else 1, rounds + 1):
        for contender in contenders[:: -1 if number % 2 else 1]:
            for pipe in pipes[contender]:
                pipe.send(True)
            pairs, seconds, contender.peak_bytes = max(pipe.recv() for pipe in pipes[contender])
            print(f"round {number}: {contender.name}: {pairs / seconds:.2f} pairs/s", file=sys.stderr)
            if number:
                contender.seconds.append(seconds)
                contender.speeds.append(pairs / seconds)
    for pipe in (pipe for own in pipes.values() for pipe in own):
        pipe.send(False)
    for child in multiprocessing.active_children():
        child.join()


def ratio(own: Sequence[float], other: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [first / second for first, second in zip(own, other, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _start(contender: Contender) -> list[Connection]:
    context, pipes = multiprocessing.get_context("spawn"), []
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for rank in range(contender.processes):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(contender, rank, port, theirs)).start()
        theirs.close()  # so that a worker's death is an error here, not a hang
        pipes.append(ours)
    contender.set_up_seconds, contender.idle_bytes = max(pipe.recv() for pipe in pipes)
    return pipes


def _serve(contender: Contender, rank: int, port: int, parent: Connection) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if contender.processes > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": contender.processes, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    if contender.threads:
        os.environ["OMP_NUM_THREADS"] = str(contender.threads)
        torch.set_num_threads(contender.threads)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        step = contender.build(Path(folder))
        parent.send((time.perf_counter() - started, _reset_peak()))
        while parent.recv():
            started = time.perf_counter()
            pairs = step()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            parent.send((pairs, time.perf_counter() - started, _peak_bytes()))


def _reset_peak() -> int:
    """Forget what set-up needed, where the system allows it. Gives what is in use now."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")
    return _peak_bytes()


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
