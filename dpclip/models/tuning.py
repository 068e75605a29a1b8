"""What trains under each `--tune`, and how it folds back into a plain model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from xxhash import xxh3_128

from dpclip.config import DPConfig
from dpclip.errors import UserError
from dpclip.gradients.tape import Tape
from dpclip.models.dual import DualEncoder
from dpclip.privacy.randomness import RandomStream

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj")  # of encoder layers; a pooling head never calls one
_TOWERS = {"image": "vision_model", "text": "text_model"}
_UNWEIGHTED_SETTINGS = ("model_type", "hidden_act", "layer_norm_eps", "num_attention_heads", "eos_token_id")


class Tuning:
    """Marks the trainable tensors of `encoder`, and holds the maps that `--tune head` adds."""

    def __init__(self, encoder: DualEncoder, config: DPConfig) -> None:
        self.encoder = encoder
        self.base_fingerprint = {side: self._fingerprint(side) for side in _TOWERS}
        self.head_maps = nn.ParameterDict()  # embedding + map @ embedding, so that zero is the base model
        self._peft_model: Any = None
        self.is_merged = False  # and so no longer what `base_fingerprint` says
        self._sides = [side for side in _TOWERS if side != config.freeze]
        encoder.model.requires_grad_(False)
        {"lora": self._add_lora, "head": self._add_head_maps, "full": self._unfreeze}[config.tune](config)
        encoder.model.eval()  # no dropout
        encoder.recomputes_layers = config.gradient_checkpointing

    def named_parameters(self) -> dict[str, nn.Parameter]:
        named = [*self.encoder.model.named_parameters(), *self.head_maps.named_parameters("head_map")]
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def frozen_depth(self, side: str) -> int | None:
        """How many layers lie below everything that trains in a tower. None if nothing in it trains."""
        tower = getattr(self.encoder.model, _TOWERS[side])
        if not any(parameter.requires_grad for parameter in tower.parameters()):
            return None
        if any(parameter.requires_grad for parameter in tower.embeddings.parameters()):
            return 0
        return [any(p.requires_grad for p in layer.parameters()) for layer in tower.encoder.layers].index(True)

    def through_head(self, side: str, embeddings: torch.Tensor, tape: Tape | None = None) -> torch.Tensor:
        if side not in self.head_maps:
            return embeddings
        weight = self.head_maps[side]
        return embeddings + (tape.linear(embeddings, weight) if tape else embeddings @ weight.T.to(embeddings))

    @contextmanager
    def adapter(self) -> Iterator[Any]:
        """Yields the peft model (None for `full`) to be saved, then merges it into the plain model."""
        if self.head_maps:
            self._express_head_maps_as_lora()
        yield self._peft_model
        self.merge()

    def merge(self) -> None:
        self.is_merged = True
        if self.head_maps:
            self._express_head_maps_as_lora()
        if self._peft_model is not None:
            self.encoder.model, self._peft_model = self._peft_model.merge_and_unload(), None

    def _fingerprint(self, side: str) -> str:
        """Of everything that a tower's embedding depends on, wherever the model came from."""
        model, digest = self.encoder.model, xxh3_128()
        config = getattr(model, _TOWERS[side]).config
        digest.update(repr([getattr(config, name, None) for name in _UNWEIGHTED_SETTINGS]).encode())
        for module in filter(None, [_TOWERS[side], self._projection(side)]):
            for name, tensor in model.get_submodule(module).named_parameters():
                digest.update(f"{name}{tuple(tensor.shape)}".encode())
                digest.update(tensor.detach().cpu().contiguous().numpy())
        return digest.hexdigest()

    def _layers(self, side: str, config: DPConfig) -> list[str]:
        depth = len(getattr(self.encoder.model, _TOWERS[side]).encoder.layers)
        first = max(0, depth - (config.last_layers or depth))
        return [f"{_TOWERS[side]}.encoder.layers.{index}" for index in range(first, depth)]

    def _projection(self, side: str) -> str | None:
        if self.encoder.is_clip:
            return {"image": "visual_projection", "text": "text_projection"}[side]
        return "text_model.head" if side == "text" else None

    def _wrap(self, modules: list[str], rank: int, **options: Any) -> None:
        # peft matches a list by suffix and may shorten it; a pattern is exact.
        pattern = "|".join(map(re.escape, modules))
        lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern, **options)
        self._peft_model = get_peft_model(self.encoder.model, lora)

    def _add_lora(self, config: DPConfig) -> None:
        layers = [layer for side in self._sides for layer in self._layers(side, config)]
        with torch.random.fork_rng(devices=[]):  # the start is public, and repeats with --insecure-seed
            torch.default_generator.manual_seed(int(RandomStream("lora", config.insecure_seed).integers(1, 2**32)[0]))
            self._wrap([f"{layer}.self_attn.{name}" for layer in layers for name in LORA_TARGETS], config.lora_rank)

    def _add_head_maps(self, config: DPConfig) -> None:
        for side in self._sides:
            if self._projection(side):
                width = self.encoder.width
                self.head_maps[side] = torch.zeros(width, width, device=self.encoder.device)
        if not self.head_maps:
            raise UserError(
                "SigLIP's image tower has no final projection, so --tune head --freeze text leaves nothing "
                "to train. Drop --freeze, or use --tune lora."
            )

    def _unfreeze(self, config: DPConfig) -> None:
        model = self.encoder.model
        for side in self._sides:
            tower = getattr(model, _TOWERS[side])
            tower.requires_grad_(True)
            if config.last_layers is not None:
                for below in (tower.embeddings, getattr(tower, "pre_layrnorm", None), tower.encoder):
                    if below is not None:
                        below.requires_grad_(False)
            for name in filter(None, [*self._layers(side, config), self._projection(side)]):
                model.get_submodule(name).requires_grad_(True)
        model.logit_scale.requires_grad_(config.fixed_temperature is None)
        if not self.encoder.is_clip:
            model.logit_bias.requires_grad_(config.loss == "sigmoid")  # a softmax ignores it

    @torch.no_grad()
    def _express_head_maps_as_lora(self) -> None:
        """(I + M)(Wx + b) = Wx + b + M·Wx + M·b: a LoRA of full rank with A = W, B = M and a bias of M·b."""
        maps = {str(self._projection(side)): weight for side, weight in self.head_maps.items()}
        self._wrap(list(maps), len(next(iter(maps.values()))), lora_bias=not self.encoder.is_clip)
        for name, weight in maps.items():
            layer = self.encoder.model.get_submodule(name)
            layer.lora_A["default"].weight.copy_(layer.base_layer.weight)
            layer.lora_B["default"].weight.copy_(weight)
            if layer.base_layer.bias is not None:
                layer.lora_B["default"].bias.copy_(weight @ layer.base_layer.bias)
        self.head_maps = nn.ParameterDict()
