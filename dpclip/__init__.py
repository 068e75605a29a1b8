"""Differentially private fine-tuning of CLIP and SigLIP."""

from typing import TYPE_CHECKING, Any

from dpclip.config import DPConfig
from dpclip.config.prototypes import PrototypeConfig
from dpclip.errors import Interrupted, UserError
from dpclip.version import __version__ as __version__

if TYPE_CHECKING:
    from dpclip.prototypes import build_prototypes
    from dpclip.training.trainer import DPTrainer

__all__ = ["DPConfig", "DPTrainer", "Interrupted", "PrototypeConfig", "UserError", "build_prototypes"]


def __getattr__(name: str) -> Any:
    # These import torch, which `dpclip --help` must not wait for.
    if name == "DPTrainer":
        from dpclip.training.trainer import DPTrainer

        return DPTrainer
    if name == "build_prototypes":
        from dpclip.prototypes import build_prototypes

        return build_prototypes
    raise AttributeError(f"module 'dpclip' has no attribute {name!r}")
