"""Telling from the environment whether srun, mpirun or their like started this program several times over."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass

# The variables that hold the number of tasks, a task's rank, and its rank on its node. "" where there is none.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_LOCAL_RANK"),
    ("FLUX_JOB_SIZE", "FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),  # a batch script has SLURM_NTASKS too, and is alone
    ("SKYPILOT_NUM_NODES", "SKYPILOT_NODE_RANK", ""),
    ("AWS_BATCH_JOB_NUM_NODES", "AWS_BATCH_JOB_NODE_INDEX", ""),
    ("", "PALS_RANKID", ""),
    ("", "PMIX_RANK", ""),
)


@dataclass(frozen=True)
class Task:
    """One of the copies that a launcher started. It is this process, or the torchrun that started this process."""

    size: int  # 0 if the launcher does not say
    rank: int
    local_rank: int
    variables: tuple[str, ...]

    @property
    def least_size(self) -> int:
        return max(self.size, self.rank + 1)


def own_task() -> Task:
    """Return this process's task. Launchers nest, so it goes by the one that started the most."""
    # Of `srun --pty`, only the first task runs: it is the user's shell. An srun in that shell inherits the variable.
    in_shell = "SLURM_PTY_PORT" in os.environ and _number("SLURM_PROCID") == 0 and _is_interactive()
    tasks = [
        Task(_number(size), _number(rank), _number(local), tuple(name for name in (size, rank) if name in os.environ))
        for size, rank, local in _LAUNCHERS
        if not (in_shell and rank == "SLURM_PROCID")
    ]
    return max(tasks, key=lambda task: (task.least_size, task.size, task.local_rank))


def is_first_process() -> bool:
    """Tell whether this process will be the main one, before any have joined up."""
    if "RANK" in os.environ:
        return _number("RANK") == 0 or _number("WORLD_SIZE") <= 1
    return own_task().rank == 0 or "MASTER_ADDR" not in os.environ


def pass_on_ranks(task: Task) -> None:
    """If the tasks know where to meet, give them the variables that torchrun would have."""
    if task.size > 1 and "MASTER_ADDR" in os.environ and "RANK" not in os.environ:
        os.environ.update(RANK=str(task.rank), LOCAL_RANK=str(task.local_rank))
        os.environ.setdefault("WORLD_SIZE", str(task.size))
        os.environ.setdefault("MASTER_PORT", "29500")


def _is_interactive() -> bool:
    """Stdout proves nothing: `srun --unbuffered` makes it a terminal in every task."""
    with suppress(OSError):
        os.close(os.open(os.ctermid(), os.O_RDONLY))  # nohup keeps the controlling terminal
        return True
    return os.isatty(0) or os.isatty(2) or "ipykernel" in sys.modules


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
