"""A release's `Pool` on disk, with the maps that the next run must undo. It holds released values alone."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from dpclip.config import BudgetConfig
from dpclip.config.data import defined_unit
from dpclip.models.tuning import Tuning
from dpclip.release import lineage, record
from dpclip.utils import tensor_files
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.files import atomic_write
from dpclip.utils.hub import fetching, is_hub_id

FORMAT_VERSION, FILE_NAME = 1, "pooled_moments.safetensors"
Tensors = dict[str, torch.Tensor]


def is_pooled(config: BudgetConfig) -> bool:
    """Return whether an account or a person's key shows that a later run would be on more of the same data."""
    return bool(config.account or defined_unit(config)) and config.noise_multiplier != 0


def read_earlier(tuning: Tuning, config: BudgetConfig) -> Tensors:
    """Return the base model's pool, or nothing unless this run continues it: with the same unit, and the same maps."""
    encoder = tuning.encoder
    runs = lineage.ancestors_of(encoder) if is_pooled(config) and encoder.name else []
    if not (
        runs and runs[-1]["method"] == "moments" and record.same_unit(runs[-1].get("unit_column"), defined_unit(config))
    ):
        return {}
    path = Path(encoder.name, FILE_NAME)
    if is_hub_id(encoder.name):
        with fetching("model", encoder.name), suppress(EntryNotFoundError):
            path = Path(hf_hub_download(encoder.name, FILE_NAME, revision=encoder.commit))
    if not path.is_file():
        return {}
    with explaining(tensor_files.Damaged, f"Cannot read {path}", "Restore it, or `dpclip export` that run again."):
        tensors, metadata = tensor_files.load(path)
    if metadata.get("format_version") != str(FORMAT_VERSION):
        raise UserError(f"{path} is from a later dpclip. Upgrade to train on from it.")
    has_same_maps = {name for name in tensors if name.startswith("map/")} == {f"map/{x}" for x in tuning.head_maps}
    return tensors if has_same_maps and metadata.get("runs") == str(len(runs)) else {}


def save(private: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Keep a run's pool, with the maps of its base model, until it is exported."""
    with atomic_write(private / FILE_NAME) as draft:
        tensor_files.save({name: tensor.float() for name, tensor in tensors.items()}, draft, {})


def export(private: Path, tuning: Tuning, runs: int, release: Path) -> None:
    """Put the run's pool, if it has one, into the release of so many `runs`, with the maps at their present blend."""
    if not (path := private / FILE_NAME).exists():
        return
    with explaining(tensor_files.Damaged, f"Cannot read {path}", "Restore it, or delete it to export without it."):
        tensors, _ = tensor_files.load(path)
    for side, own in tuning.head_maps.items():
        tensors[f"map/{side}"] = tensors[f"map/{side}"] + tensors[f"map/{side}"] @ own.detach().cpu().T
    tensor_files.save(tensors, release / FILE_NAME, {"format_version": str(FORMAT_VERSION), "runs": str(runs)})
