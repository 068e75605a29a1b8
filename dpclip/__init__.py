"""Differentially private fine-tuning of CLIP and SigLIP."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dpclip.config import DPConfig
from dpclip.config.commands import PrototypeConfig
from dpclip.utils.errors import Interrupted, UserError
from dpclip.version import __version__ as __version__

if TYPE_CHECKING:
    from dpclip.prototypes import build_prototypes
    from dpclip.training.trainer import DPTrainer

__all__ = ["DPConfig", "DPTrainer", "Interrupted", "PrototypeConfig", "UserError", "build_prototypes"]
# These import torch, which `dpclip --help` must not wait for.
_IMPORTED_LATE = {"DPTrainer": "dpclip.training.trainer", "build_prototypes": "dpclip.prototypes"}


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_LATE:
        return resolve_name(f"{_IMPORTED_LATE[name]}:{name}")
    raise AttributeError(f"module 'dpclip' has no attribute {name!r}")
