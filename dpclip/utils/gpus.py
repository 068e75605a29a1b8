"""Finding a GPU that is there but cannot be used. torch itself would pass over it, or fail in mid-run."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from dpclip.utils.errors import explaining, first_line

_DEVICES = Path("/dev")
_NONE_VISIBLE = ("", "-1", "nodevfiles", "none")  # Slurm sets the third for a job that asked for no GPU
_OTHER_BUILD = "Install the build of torch for this card and driver, from https://pytorch.org/get-started/locally/."


def gpu_fault() -> str | None:
    """Return why this process cannot use its GPU, and the remedy. None if it can, or has none, or it is hidden."""
    if torch.cuda.is_available():
        try:
            _try_kernel()
        except RuntimeError as error:
            remedy = _OTHER_BUILD if "kernel image" in str(error) else "See `nvidia-smi` for its state and its users."
            return f"torch {torch.__version__} cannot compute on the GPU ({first_line(error)}). {remedy}"
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (visible is not None and visible.strip().lower() in _NONE_VISIBLE) or not _has_nvidia_gpu():
        return None
    if not torch.backends.cuda.is_built():
        return f"This machine has an NVIDIA GPU, but torch {torch.__version__} was built without CUDA. {_OTHER_BUILD}"
    cause = "it finds no device"
    try:
        torch.cuda.init()  # says what `is_available` does not
    except RuntimeError as error:
        cause = first_line(error)
    return (
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it ({cause}). "
        + (f"CUDA_VISIBLE_DEVICES is {visible!r}. " if visible else "")
        + f"See whether `nvidia-smi` works, and shows CUDA {torch.version.cuda} or later. If not, update the driver. "
        + _OTHER_BUILD.replace("Install", "Or install")
    )


def require_compiler(device: torch.device) -> None:
    """Refuse a GPU for which kernels cannot be compiled. From torch 2.13, an outer product is one of Triton's."""
    remedy = (
        "Triton needs a C compiler, Python's headers and a writable TRITON_CACHE_DIR. Install the first two "
        "(`apt install gcc python3-dev`), or set TORCH_DISABLE_NATIVE_JIT=1."
    )
    with explaining(Exception, "torch cannot compile its kernels for the GPU", remedy):
        torch.bmm(torch.ones(1, 2, 1, device=device), torch.ones(1, 1, 2, device=device))


def _try_kernel() -> None:
    own = int(os.environ.get("LOCAL_RANK") or 0) % torch.cuda.device_count()  # as Accelerate will choose
    torch.ones(1, device=f"cuda:{own}").item()


def _has_nvidia_gpu() -> bool:
    """A scheduler leaves other jobs' cards in /dev, but closed. Windows and WSL have only nvidia-smi."""
    if any(os.access(card, os.R_OK | os.W_OK) for card in _DEVICES.glob("nvidia[0-9]*")):
        return True
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30).stdout.startswith(b"GPU ")
    return False
