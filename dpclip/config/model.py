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
logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadingSettings(Settings):
    """How --model is opened."""

    revision: str | None = option(
        "model", "a branch, tag or commit of --model on the Hub (default: main, or a run's own)", may_change=True
    )
    allow_bin: bool = option(
        "model", "where a model has no safetensors, read its .bin with torch's weights_only", False, may_change=True
    )


def pinned_loading(given: LoadingSettings, model: object, stored: Mapping[str, Any]) -> LoadingSettings:
    """How to open `model` for a job that has `stored` settings. Their commit holds, wherever a branch has moved."""
    name, earlier = (str(each).removeprefix(MODEL_PREFIX) for each in (model, stored.get("model")))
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
        "model",
        "Hub id or folder of a dual encoder such as CLIP or SigLIP; "
        f"for images alone, of a ViT, DINOv2 or ResNet, or {SMALL_NETWORK}",
        may_change=True,
    )
    image_size: int | None = option("model", "side in pixels (default: the model's own)", least=1, most=4096)
    long_text: str = option(
        "data",
        "past the text tower's length: train on random windows and score on their mean, or cut the end off",
        "windows",
        choices=("windows", "cut"),
        may_change=True,
    )
    micro_batch_size: int | None = option(
        "run",
        "images in one forward pass, which sets memory (default: 32; 128 on a GPU)",
        least=1,
        most=2**16,
        may_change=True,
    )
    cache_dir: str | None = option("run", "keeps data and frozen layers between runs; mode 0700", may_change=True)

    @property
    def cache_folder(self) -> Path | None:
        return private_subfolder(Path(self.cache_dir).expanduser()) if self.cache_dir else None


@dataclass(frozen=True, kw_only=True)
class TuningSettings(Settings):
    """Which of the model's weights train, and how its passes are computed."""

    tune: str = option(
        "model",
        "what trains; auto is lora, head for moments and anchored, or the choice of --method auto",
        "auto",
        choices=("auto", *TUNINGS),
    )
    lora_rank: int = option("model", "rank of each LoRA", 8, least=1, most=4096)
    last_layers: int | None = option("model", "train only this many top layers of each tower", least=1)
    freeze: str | None = option("model", "a tower to leave as it is", choices=("image", "text"))
    precision: str = option(
        "run",
        "of forward and backward; auto is bf16 on a GPU that has it",
        "auto",
        choices=("auto", "bf16", "fp32"),
        may_change=True,
    )
    gradient_checkpointing: bool = option(
        "run", "recompute each layer in the backward pass, to save memory", False, may_change=True
    )
    cache: bool = option(
        "run", "compute frozen layers once, and keep their output on disk (default: on)", True, may_change=True
    )
    cache_limit: float = option("run", "the most gigabytes for that cache", 50.0, above=0, may_change=True)

    @property
    def trains_head(self) -> bool:
        return self.tune in ("head", "lora+head")

    @property
    def trained_towers(self) -> list[str]:
        """Those that change below the head. lora+head adapts one: two can drift away from their banks together."""
        free = [side for side in ("image", "text") if side != self.freeze]
        return {"head": [], "lora+head": free[:1]}.get(self.tune, free)
