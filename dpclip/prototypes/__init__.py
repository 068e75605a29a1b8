"""A private classifier with no training. What its guarantee rests on is in `dpclip.privacy.prototypes`."""

from dpclip.prototypes.build import build_prototypes
from dpclip.prototypes.classifier import PrototypeResult

__all__ = ["PrototypeResult", "build_prototypes"]
