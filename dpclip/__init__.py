"""Differentially private fine-tuning of CLIP and SigLIP."""

from typing import TYPE_CHECKING, Any

from dpclip.config import DPConfig
from dpclip.errors import Interrupted, UserError

if TYPE_CHECKING:
    from dpclip.training.trainer import DPTrainer

__version__ = "0.1.0"
__all__ = ["DPConfig", "DPTrainer", "Interrupted", "UserError"]


def __getattr__(name: str) -> Any:
    # The trainer imports torch, which `dpclip --help` must not wait for.
    if name == "DPTrainer":
        from dpclip.training.trainer import DPTrainer

        return DPTrainer
    raise AttributeError(f"module 'dpclip' has no attribute {name!r}")
