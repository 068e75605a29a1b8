"""The peft adapters that dpclip takes from a user, and those that it makes."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from peft import LoraConfig

from dpclip.errors import UserError, listing

logger = logging.getLogger(__name__)
MARK = {"trained_by": "dpclip"}  # in the `auto_mapping` of an exported adapter, which peft loads and keeps
# A list of what is known to be safe, so that an option of a later peft is refused until someone has read it.
_OPTIONS = (
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "lora_bias", "fan_in_fan_out"),
)
_WITHOUT_EFFECT = (
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "lora_dropout"),
)
_STARTS = (True, False, "gaussian", "orthogonal", "pissa", "olora")  # none reads data, and a resumed run repeats each


def checked(config: Any) -> LoraConfig:
    """A copy of a user's `peft_config`, with only the options that take effect."""
    if type(config) is not LoraConfig:
        raise UserError(f"peft_config must be a peft.LoraConfig, but is a {type(config).__name__}.")
    plain, known = LoraConfig(), _OPTIONS + _WITHOUT_EFFECT
    refused = [f.name for f in fields(plain) if f.name not in known and vars(config)[f.name] != vars(plain)[f.name]]
    if config.init_lora_weights not in _STARTS:
        refused.insert(0, f"init_lora_weights={config.init_lora_weights}")
    if refused:
        raise UserError(
            f"ε would not cover the LoRA option {listing(refused)}, which may read data or mix units. Drop it. "
            f"The options that are covered: {', '.join(_OPTIONS)}; and the starts: {', '.join(map(str, _STARTS))}."
        )
    if config.lora_dropout:
        logger.warning("lora_dropout has no effect: dpclip trains in evaluation mode, with no dropout.")
    return from_json(to_json(config))


def require_usable(peft_model: Any) -> None:
    if list(peft_model.peft_config) != ["default"]:
        raise UserError("Pass a PeftModel with one adapter, named 'default'. Merge any others into the model first.")
    config = peft_model.peft_config["default"]
    checked(config)
    # dpclip 0.1 left no mark, but named its modules as `exactly` does.
    is_listed = isinstance(config.target_modules, str) and re.fullmatch(r"(\w+\\\.|\w+\|)+\w+", config.target_modules)
    is_trained = any("lora_B" in name and tensor.any() for name, tensor in peft_model.named_parameters())
    if MARK.items() <= (config.auto_mapping or {}).items() or (is_listed and is_trained):
        raise UserError(
            "dpclip trained this adapter, and an adapter has no ledger, so its ε would go uncounted. "
            "Pass that run's whole model folder, with a peft_config for a new adapter."
        )


def exactly(modules: Sequence[str], rank: int, **options: Any) -> LoraConfig:
    # peft matches a list by suffix and may shorten it; a pattern is exact.
    return LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, modules)), **options)


def is_adapters(name: str) -> bool:
    """Of a tensor, as against one of the base model."""
    return ".lora_" in name or ".modules_to_save." in name


def to_json(config: LoraConfig) -> str:
    return json.dumps({name: getattr(config, name) for name in _OPTIONS}, default=sorted)


def from_json(stored: str) -> LoraConfig:
    return LoraConfig(**json.loads(stored))
