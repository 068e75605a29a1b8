"""Starting a run on its device, and joining the processes that a launcher started, through Accelerate."""

import atexit
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import parse_flag_from_env
from torch import distributed

from dpclip.utils.errors import UserError, explaining, first_line
from dpclip.utils.gpus import gpu_fault, require_compiler
from dpclip.utils.launchers import Task, own_task, pass_on_ranks
from dpclip.utils.processes import World

logger = logging.getLogger(__name__)
_LONGEST_WAIT = timedelta(hours=2)  # for a process that is alive but busy, as with a download; a death shows sooner
_LEAVING_SECONDS = 10.0
# `accelerate launch` sets these, and an Accelerator that was given a plugin sets the first three.
_SHARDING = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


def start_accelerator(*, spends: bool = True) -> Accelerator:
    """Choose the device and join the other processes, or refuse a launch that would break the guarantee.

    Args:
        spends: Whether the job spends budget. If not, a launcher's tasks may each work alone, and one process takes
            the CPU in place of a faulty GPU, and warns.
    """
    _require_plain(  # now, since Accelerate would fail on a library that these need
        os.environ.get("ACCELERATE_MIXED_PRECISION", "no"),
        os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no"),
        [name for variable, name in _SHARDING.items() if parse_flag_from_env(variable)],
    )
    task = own_task()
    pass_on_ranks(task)
    launched = int(os.environ.get("WORLD_SIZE") or 1)
    if launched <= 1 or "RANK" not in os.environ:
        if spends:
            _require_all_tasks(task, task.least_size, 1)
        _require_joined(launched, 1)
    accelerator = _accelerator(_takes_cpu(may_fall_back=not spends and launched <= 1), launched)
    state = accelerator.state  # the user's own Accelerator may have set it
    sharding = ["a parallelism config"] if state.parallelism_config else []
    _require_plain(state.mixed_precision, state.dynamo_plugin.backend.value, sharding)
    _require_joined(max(launched, distributed.get_world_size() if _has_group() else 1), accelerator.num_processes)
    if spends:
        world = world_of(accelerator)
        sizes, ranks = world.gather(torch.tensor([[task.least_size, task.rank]])).T.tolist()
        _require_all_tasks(task, max(sizes), len(set(ranks)))
        if world.device.type == "cuda":
            world.on_each(lambda: require_compiler(world.device))
    return accelerator


def _require_plain(precision: str, dynamo: str, sharding: list[str]) -> None:
    if precision.lower() not in ("no", "bf16"):
        raise UserError(
            "fp16 and fp8 need a loss scaler, whose skipped steps would depend on the private data. "
            "Launch with `accelerate launch --mixed_precision bf16`, or `no`, and give an Accelerator the same."
        )
    if sharding:
        raise UserError(
            f"Accelerate is set to use {sharding[0]}, but each process needs the whole model to clip its gradients. "
            "Launch with `--config_file recipes/accelerate/one-node.yaml` or many-nodes.yaml, and give an Accelerator "
            "no plugin. To save memory, lower --micro-batch-size or use --tune lora."
        )
    if dynamo.lower() != "no":
        raise UserError(
            f"Accelerate is set to compile the model with {dynamo.lower()}, which dpclip would not do: it records "
            "gradients by hooks. Launch with `accelerate launch --dynamo_backend no`, and give an Accelerator none."
        )


def _require_all_tasks(own: Task, started: int, joined: int) -> None:
    if joined < started:
        raise UserError(
            f"A launcher such as srun or mpirun started {started} or more tasks, but they have not joined up, and each "
            "would spend the budget. For one run, export MASTER_ADDR, the first node's address, and start Python "
            "itself in each task; or give each node's `accelerate launch` --num_machines and --machine_rank (torchrun: "
            "--nnodes and --node-rank). Else start one task, as with `srun --ntasks 1`. If no other task runs this "
            f"job, unset {' and '.join(own.variables) or 'the variables of their ranks'}."
        )


def _require_joined(launched: int, joined: int) -> None:
    if joined < launched:
        raise UserError(
            f"WORLD_SIZE or torch's process group has {launched} processes, but they have not joined up in Accelerate, "
            "and each would spend the budget. Start them with `accelerate launch` or torchrun, or unset WORLD_SIZE."
        )


def _takes_cpu(*, may_fall_back: bool) -> bool:
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        return True
    if fault := gpu_fault():
        if not may_fall_back:
            raise UserError(f"{fault} To use the CPU on purpose, set CUDA_VISIBLE_DEVICES=-1.")
        logger.warning("%s This runs on the CPU.", fault)
    return bool(fault) or not torch.cuda.is_available()  # only CUDA counts: Apple's GPUs lack float64


def _accelerator(cpu: bool, launched: int) -> Accelerator:
    had_group = _has_group()
    if launched <= 1:
        with explaining(ValueError, "Accelerate cannot start", "Check its settings, and any Accelerator made earlier."):
            accelerator = Accelerator(cpu=cpu)
    else:
        if not had_group:
            logger.info("Waiting for %d processes to join at %s.", launched, os.environ.get("MASTER_ADDR"))
        group = InitProcessGroupKwargs(backend="gloo" if cpu else "nccl", timeout=_LONGEST_WAIT)
        with _joining():
            accelerator = Accelerator(cpu=cpu, kwargs_handlers=[group])
    if _has_group() and not had_group:
        _leave_at_exit()
    return accelerator


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _leave_at_exit() -> None:
    """Destroy the process groups at exit. NCCL may wait for a dead peer, so a thread does it, which can be left."""
    exiting = threading.Event()

    def leave() -> None:
        exiting.wait()
        _host_group.cache_clear()
        if _has_group():
            distributed.destroy_process_group()

    thread = threading.Thread(target=leave, daemon=True)
    thread.start()  # now, since Python 3.12 may start none at exit
    atexit.register(thread.join, _LEAVING_SECONDS)
    atexit.register(exiting.set)  # the last comes first


@contextmanager
def _joining() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
        interfaces = [name for _, name in socket.if_nameindex()]
        if chosen and not set(chosen.split(",")) <= set(interfaces):
            cause = f"GLOO_SOCKET_IFNAME is {chosen!r}, and this machine has no such network interface."
        else:
            cause = f"{first_line(error)}. See the other processes' logs, and check MASTER_ADDR and MASTER_PORT."
        raise UserError(
            f"The processes cannot join up: {cause} Set GLOO_SOCKET_IFNAME to the interface that reaches the other "
            f"nodes, or to the loopback if there are none. This machine has: {', '.join(interfaces)}."
        ) from error


def world_of(accelerator: Accelerator) -> World:
    """Return this process's place among those of `accelerator`."""
    size = accelerator.num_processes
    return World(accelerator.device, accelerator.process_index, size, _host_group() if size > 1 else None)


@cache
def _host_group() -> object:
    with _joining():
        return distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)
