"""Hashes that tell one model from another, wherever it came from."""

import re
from collections.abc import Iterable

import torch
from xxhash import xxh3_128

from dpclip.models.adapters import is_adapters
from dpclip.models.encoder import Encoder

_SETTINGS = ("model_type", "hidden_act", "layer_norm_eps", "num_attention_heads")  # stored runs rest on these lists
_DUAL_SETTINGS, _IMAGE_SETTINGS = ("eos_token_id",), ("downsample_in_first_stage", "downsample_in_bottleneck")


def fingerprint(settings: list[object], tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    digest = xxh3_128(repr(settings).encode())
    for name, tensor in tensors:
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def tower_fingerprint(encoder: Encoder, side: str) -> str:
    """Of the base model: an adapter leaves it as it is."""
    tower, projection = encoder.tower(side), encoder.family.projections.get(side)
    modules = [tower, *([encoder.model.get_submodule(projection)] if projection else [])]
    named = (pair for module in modules for pair in module.state_dict().items() if not is_adapters(pair[0]))
    names = _SETTINGS + (_DUAL_SETTINGS if encoder.has_text else _IMAGE_SETTINGS)
    settings = {name: getattr(tower.config, name, None) for name in names}
    if side == "text" and encoder.saved_eos is not None:
        settings["eos_token_id"] = encoder.saved_eos
    return fingerprint(
        list(settings.values()),
        ((re.sub(r"\b(base_layer|original_module)\.", "", name), tensor) for name, tensor in named),
    )
