"""The device and the precision, through Accelerate."""

import os

import torch
from accelerate import Accelerator

from dpclip.errors import UserError


def start_accelerator() -> Accelerator:
    # Checked first, because an Accelerator would wait for its peers.
    _require_one_process(int(os.environ.get("WORLD_SIZE") or 1))
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower() not in ("no", "bf16"):
        raise UserError(
            "fp16 and fp8 need a loss scaler, whose skipped steps would depend on the private data. "
            "Launch with `accelerate launch --mixed_precision bf16`, or `no`."
        )
    accelerator = Accelerator(cpu=torch.backends.mps.is_available())  # Apple's GPUs lack float64
    _require_one_process(accelerator.num_processes)
    return accelerator


def _require_one_process(processes: int) -> None:
    if processes > 1:
        raise UserError(
            f"dpclip runs in one process, but {processes} were started, and each would spend the budget. "
            "Launch with `accelerate launch --num_processes 1`."
        )


def uses_bf16(accelerator: Accelerator, precision: str) -> bool:
    if precision != "auto":
        return precision == "bf16"
    native = accelerator.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return native or accelerator.mixed_precision == "bf16"


def default_micro_batch(device: torch.device) -> int:
    return 32 if device.type == "cpu" else 128
