"""Starting dpclip in processes of its own."""

import multiprocessing
import os
import socket
import sys
import time

_CONTEXT = multiprocessing.get_context("forkserver")  # imports once, so that a start takes no time
_CONTEXT.set_forkserver_preload(["launching", "dpclip.training.trainer", "transformers.models.siglip.modeling_siglip"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(arguments, log, processes=1, step_seconds=0.0, environment=None):
    """`dpclip ARGUMENTS` on the CPU. Each process writes to LOG.RANK, and each draw adds a byte to LOG.drawn.

    `step_seconds` may be a list, with the time of each draw.
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": processes}
    shared |= environment or {}
    ranked = [shared | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": processes} for rank in range(processes)]
    return start_each(arguments, log, ranked if processes > 1 else [{}], step_seconds)


def start_each(arguments, log, environments, step_seconds=0.0):
    """As `start`, with one process for each of `environments`."""
    own = arguments if callable(arguments) else lambda rank: arguments
    return [
        call(_main, list(map(str, own(rank))), log, rank, environment, step_seconds)
        for rank, environment in enumerate(environments)
    ]


def call(function, *arguments):
    """Returns the new process that runs `function`."""
    process = _CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


def finish(processes):
    """Their exit statuses. One that hangs is killed, and shows as None."""
    for process in processes:
        process.join(120)
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def drawn(log):
    file = log.with_suffix(".drawn")
    return file.stat().st_size if file.exists() else 0


def _main(arguments, log, rank, environment, step_seconds):
    from dpclip.cli import main
    from dpclip.privacy import mechanism

    os.environ.update({name: str(value) for name, value in environment.items()}, ACCELERATE_USE_CPU="true")
    mechanism.torch.set_num_threads(1)
    sys.stdout = sys.stderr = log.with_suffix(f".{rank}").open("w", buffering=1, encoding="utf-8")
    sample = mechanism.poisson_sample

    def witnessed_sample(*arguments):
        with log.with_suffix(".drawn").open("ab") as file:
            file.write(b".")
        time.sleep(step_seconds.pop(0) if isinstance(step_seconds, list) else step_seconds)
        return sample(*arguments)

    mechanism.poisson_sample = witnessed_sample
    sys.exit(main(arguments))
