"""What trains in a CLIP or SigLIP under each `--tune`."""

import torch
from torch import nn

from dpclip.config import DPConfig
from dpclip.errors import UserError
from dpclip.models.dual import DualEncoder
from dpclip.models.tuning import Tuning, fingerprint

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj")  # of encoder layers; a pooling head never calls one
_TOWERS = {"image": "vision_model", "text": "text_model"}
_UNWEIGHTED_SETTINGS = ("model_type", "hidden_act", "layer_norm_eps", "num_attention_heads", "eos_token_id")


class DualTuning(Tuning[DualEncoder]):
    def __init__(self, encoder: DualEncoder, config: DPConfig) -> None:
        super().__init__(encoder, config)
        self.base_fingerprint = {side: self._fingerprint(side) for side in _TOWERS}
        self._sides = [side for side in _TOWERS if side != config.freeze]
        {"lora": self._add_lora, "head": self._add_head_maps, "full": self._unfreeze}[config.tune](config)

    def frozen_depth(self, side: str) -> int | None:
        """How many layers lie below everything that trains in a tower. None if nothing in it trains."""
        tower = getattr(self.encoder.model, _TOWERS[side])
        if not any(parameter.requires_grad for parameter in tower.parameters()):
            return None
        if any(parameter.requires_grad for parameter in tower.embeddings.parameters()):
            return 0
        return [any(p.requires_grad for p in layer.parameters()) for layer in tower.encoder.layers].index(True)

    def _fingerprint(self, side: str) -> str:
        model = self.encoder.model
        config = getattr(model, _TOWERS[side]).config
        modules = map(model.get_submodule, filter(None, [_TOWERS[side], self._projection(side)]))
        return fingerprint(
            [getattr(config, name, None) for name in _UNWEIGHTED_SETTINGS],
            (named for module in modules for named in module.named_parameters()),
        )

    def _layers(self, side: str, config: DPConfig) -> list[str]:
        depth = len(getattr(self.encoder.model, _TOWERS[side]).encoder.layers)
        first = max(0, depth - (config.last_layers or depth))
        return [f"{_TOWERS[side]}.encoder.layers.{index}" for index in range(first, depth)]

    def _projection(self, side: str) -> str | None:
        if self.encoder.is_clip:
            return {"image": "visual_projection", "text": "text_projection"}[side]
        return "text_model.head" if side == "text" else None

    def _add_lora(self, config: DPConfig) -> None:
        layers = [layer for side in self._sides for layer in self._layers(side, config)]
        self._start_lora([f"{layer}.self_attn.{name}" for layer in layers for name in LORA_TARGETS], config)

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
    def _fold_head_maps(self) -> None:
        """(I + M)(Wx + b) = Wx + b + M·Wx + M·b: a LoRA of full rank with A = W, B = M and a bias of M·b."""
        if not self.head_maps:
            return
        maps = {str(self._projection(side)): weight for side, weight in self.head_maps.items()}
        self._wrap(list(maps), len(next(iter(maps.values()))), lora_bias=not self.encoder.is_clip)
        for name, weight in maps.items():
            layer = self.encoder.model.get_submodule(name)
            layer.lora_A["default"].weight.copy_(layer.base_layer.weight)
            layer.lora_B["default"].weight.copy_(weight)
            if layer.base_layer.bias is not None:
                layer.lora_B["default"].bias.copy_(weight @ layer.base_layer.bias)
        self.head_maps = nn.ParameterDict()
