"""The settings that say which model is used, and what of it trains."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpclip.config.base import Settings, option
from dpclip.utils.errors import UserError
from dpclip.utils.files import private_subfolder
from dpclip.utils.hub import MODEL_PREFIX, is_commit, is_hub_id

TUNINGS = ("lora", "head", "lora+head", "full")
SMALL_NETWORK = "small-resnet"  # the --model that trains from scratch
SHARE_FOR_LAYERS = 0.8  # of --cache-limit; the rest is kept for whole embeddings, which save far more a byte
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadingSettings(Settings):
    """How --model is opened."""

    revision: str | None = option(
        "a branch, tag or commit of --model on the Hub (default: main, or a run's own)", may_change=True
    )
    allow_bin: bool = option(
        "where a model has no safetensors, read its .bin with torch's weights_only", False, may_change=True
    )


def pinned_loading(given: LoadingSettings, model: object, stored: Mapping[str, Any]) -> LoadingSettings:
    """Return `given`, pinned to the commit of `model` in an earlier job's `stored` settings: a branch may move."""
    name = str(model).removeprefix(MODEL_PREFIX)
    earlier = str(stored.get("model")).removeprefix(MODEL_PREFIX)
    commit = stored.get("revision") if name == earlier and is_hub_id(name) else None
    if commit and given.revision not in (None, commit):
        if is_commit(given.revision):
            raise UserError(f"This began with commit {commit} of {name}, not {given.revision}. Drop --revision.")
        logger.info("Loading commit %s of %s as before, wherever %r is now.", commit, name, given.revision)
    allow_bin = given.allow_bin or bool(stored.get("allow_bin"))
    return LoadingSettings(revision=commit or given.revision, allow_bin=allow_bin)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LoadingSettings):
    """A model, and how inputs go through it."""

    model: str | None = option(
        "Hub id or folder of a CLIP or SigLIP. Other dual encoders work too, "
        f"and for images alone a ViT, DINOv2, ResNet or {SMALL_NETWORK}",
        common=True,
        may_change=True,
    )
    image_size: int | None = option("side in pixels (default: the model's own)", least=1, most=4096)
    long_text: str = option(
        "train on random windows of a text that is too long and score on their mean, or cut its end off",
        "windows",
        choices=("windows", "cut"),
        may_change=True,
    )
    micro_batch_size: int | None = option(
        "images in one forward pass, which sets memory (default: 32; 128 on a GPU)",
        least=1,
        most=2**16,
        may_change=True,
    )
    cache_dir: str | None = option("keeps data and frozen layers between runs; mode 0700", may_change=True)

    @property
    def cache_folder(self) -> Path | None:
        """The folder of --cache-dir that only this user can enter, if that flag is given."""
        return private_subfolder(Path(self.cache_dir).expanduser()) if self.cache_dir else None


@dataclass(frozen=True, kw_only=True)
class TuningSettings(Settings):
    """Which of the model's weights train, and how its passes are computed."""

    tune: str = option(
        "what trains; auto is lora, head for moments and anchored, or the choice of --method auto",
        "auto",
        choices=("auto", *TUNINGS),
    )
    lora_rank: int = option("rank of each LoRA", 8, least=1, most=4096)
    last_layers: int | None = option("train only this many top layers of each tower", least=1)
    freeze: str | None = option(
        "a tower to leave as it is, so that an index of its embeddings stays valid", choices=("image", "text")
    )
    precision: str = option(
        "of forward and backward; auto is bf16 on a GPU that has it",
        "auto",
        choices=("auto", "bf16", "fp32"),
        may_change=True,
    )
    gradient_checkpointing: bool = option(
        "recompute each layer in the backward pass, to save memory", False, may_change=True
    )
    cache: bool = option("compute frozen layers once, and keep their output on disk", True, may_change=True)
    cache_limit: float = option("the most gigabytes for that cache", 50.0, above=0, may_change=True)

    @property
    def trains_head(self) -> bool:
        """Whether a linear map on top of the towers trains."""
        return self.tune in ("head", "lora+head")

    @property
    def trained_towers(self) -> list[str]:
        """The towers whose layers train. lora+head adapts only one: two can drift from their banks together."""
        free = [side for side in ("image", "text") if side != self.freeze]
        return {"head": [], "lora+head": free[:1]}.get(self.tune, free)
