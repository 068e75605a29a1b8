"""The peft adapters that dpclip takes from a user, and those that it makes."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import fields
from importlib.metadata import version
from typing import Any
from weakref import WeakSet

import torch
from peft import LoraConfig
from torch import nn

from dpclip.models.encoder import ADAPTER_TENSOR, Encoder
from dpclip.utils.errors import UserError, listing

logger = logging.getLogger(__name__)
_MARK = "+dpclip"  # ends the `peft_version` of an adapter that dpclip trained, which peft saves and loads as it is
_MARKED_HERE: WeakSet[Any] = WeakSet()  # the marked ones whose base model still carries their ledger
# A list of what is known to be safe, so that an option of a later peft is refused until someone has read it.
_OPTIONS = (
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save",
    "bias", "lora_bias", "fan_in_fan_out",
)  # fmt: skip
_WITHOUT_EFFECT = (
    "task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision",
    "inference_mode", "runtime_config", "lora_dropout",
)  # fmt: skip
_STARTS = (True, False, "gaussian", "orthogonal", "pissa", "olora")  # none reads data, and a resumed run repeats each


def checked(config: Any) -> LoraConfig:
    """Return a copy of a user's `peft_config` with only the options that take effect. Refuse any that ε would miss."""
    if type(config) is not LoraConfig:
        raise UserError(f"peft_config must be a peft.LoraConfig, but is a {type(config).__name__}.")
    unknown = [field.name for field in fields(LoraConfig) if field.name not in _OPTIONS + _WITHOUT_EFFECT]
    plain = LoraConfig()
    refused = [name for name in unknown if getattr(config, name) != getattr(plain, name)]
    if config.init_lora_weights not in _STARTS:
        refused.insert(0, f"init_lora_weights={config.init_lora_weights}")
    if config.use_dora and config.bias != "none":  # DoRA reads a bias outside its layer, where no tap sees it
        refused.append("use_dora together with bias")
    if refused:
        raise UserError(
            f"ε would not cover the LoRA option {listing(refused)}, which may read data or mix units. Drop it. "
            f"The options that are covered: {', '.join(_OPTIONS)}; and the starts: {', '.join(map(str, _STARTS))}."
        )
    if config.lora_dropout:
        logger.warning("lora_dropout has no effect: dpclip trains in evaluation mode, with no dropout.")
    return from_json(to_json(config))


def require_usable(peft_model: Any) -> None:
    """Refuse a user's `PeftModel` with several adapters, an unsafe option, or earlier training that has no ledger."""
    if list(peft_model.peft_config) != ["default"]:
        raise UserError("Pass a PeftModel with one adapter, named 'default'. Merge any others into the model first.")
    config = peft_model.peft_config["default"]
    checked(config)
    # dpclip 0.1 left no mark, but named its modules as `exactly` does.
    is_listed = isinstance(config.target_modules, str) and re.fullmatch(r"(\w+\\\.|\w+\|)+\w+", config.target_modules)
    is_trained = any("lora_B" in name and tensor.any() for name, tensor in peft_model.named_parameters())
    if (_MARK in config.peft_version or (is_listed and is_trained)) and peft_model not in _MARKED_HERE:
        raise UserError(
            "dpclip trained this adapter, and an adapter has no ledger, so its ε would go uncounted. "
            "Pass that run's whole model folder, with a peft_config for a new adapter."
        )


def mark(peft_model: Any) -> None:
    """Note in an adapter's config that dpclip trained it, so that `require_usable` knows a saved copy."""
    if peft_model is not None and peft_model not in _MARKED_HERE:
        config = peft_model.peft_config["default"]
        config.peft_version = version("peft").partition("+")[0] + _MARK
        _MARKED_HERE.add(peft_model)


def require_trainable(peft_model: Any, read: set[torch.Tensor], trains: set[torch.Tensor]) -> None:
    """Refuse an adapter that cannot be clipped, would be saved incomplete, or has nothing to train.

    `read` has the tensors that some embedding depends on, and `trains` those of them that the settings allow.
    """
    named = {name: tensor for name, tensor in peft_model.get_base_model().named_parameters() if tensor.requires_grad}
    with_biases = peft_model.peft_config["default"].bias != "none"
    if others := [name for name in named if not (ADAPTER_TENSOR.search(name) or (with_biases and "bias" in name))]:
        raise UserError(
            f"{first_few(others)} would train but is no part of the adapter, so the saved adapter would lack it. "
            "Freeze it, name its module in modules_to_save, or use tune='full' with no adapter."
        )
    if any(isinstance(getattr(layer, "base_layer", None), nn.MultiheadAttention) for layer in peft_model.modules()):
        raise UserError("LoRA on an nn.MultiheadAttention cannot be clipped unit by unit. Name it in exclude_modules.")
    if unread := [name for name, tensor in named.items() if ".lora_B" in name and tensor not in read]:
        if any(named[name].any() for name in unread):
            raise UserError(f"The model never calls {first_few(unread)}. Name that module in exclude_modules.")
        logger.warning("The model never calls %s, so that part of the adapter stays at zero.", first_few(unread))
    if not trains.intersection(named.values()):
        raise UserError(
            "Nothing in the adapter would train. Load it with is_trainable=True, and check target_modules "
            "against --freeze and --last-layers."
        )


def default(
    encoder: Encoder, sides: Sequence[str], last_layers: int | None, rank: int, heads: Sequence[str] = ()
) -> LoraConfig:
    """Return dpclip's own LoRA: on attention's projections, or in a block with none on its ungrouped convolutions.

    With `heads`, the names of projections that are saved whole, it is on the MLPs too.
    """
    targets: set[nn.Module] = set()
    for side in sides:
        for block in list(encoder.blocks(side).values())[-(last_layers or 0) :]:
            named = list(block.named_modules())
            linear = {layer for name, layer in named if isinstance(layer, nn.Linear) and (heads or "att" in name)}
            targets |= linear or {layer for _, layer in named if isinstance(layer, nn.Conv2d) and layer.groups == 1}
    names = [name for name, layer in encoder.model.named_modules() if layer in targets]
    return exactly(names, rank, modules_to_save=list(heads) or None)


def exactly(modules: Sequence[str], rank: int, **options: Any) -> LoraConfig:
    """Return a LoRA on these modules alone. It names them by a pattern, since peft matches a list by suffix."""
    return LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, modules)), **options)


def first_few(names: Sequence[str]) -> str:
    """List up to five names, for a message."""
    return listing(names[:5]) + (" and more" if len(names) > 5 else "")


def to_json(config: LoraConfig) -> str:
    """Return the options that take effect, as a run stores them."""
    return json.dumps({name: getattr(config, name) for name in _OPTIONS}, default=sorted)


def from_json(stored: str) -> LoraConfig:
    """Read what `to_json` wrote."""
    return LoraConfig(**json.loads(stored))
