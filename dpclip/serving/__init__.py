"""From a release to a search: embed images and texts, build an index, and query it."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dpclip.config.serving import EmbedConfig
from dpclip.serving.index import Index
from dpclip.serving.model import Model

if TYPE_CHECKING:
    from dpclip.serving.build import build_index

__all__ = ["EmbedConfig", "Index", "Model", "build_index"]


def __getattr__(name: str) -> Any:
    if name == "build_index":  # a search should not wait for the libraries that read data
        return resolve_name("dpclip.serving.build:build_index")
    raise AttributeError(f"module 'dpclip.serving' has no attribute {name!r}")
