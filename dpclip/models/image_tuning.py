"""What trains in a vision encoder under `--tune lora` and `--tune full`. BatchNorm never does."""

import torch
from torch import nn

from dpclip.config import DPConfig
from dpclip.models.image_encoder import ImageEncoder
from dpclip.models.tuning import Tuning, fingerprint

_UNWEIGHTED_SETTINGS = (
    *("model_type", "hidden_act", "layer_norm_eps", "num_attention_heads"),
    *("downsample_in_first_stage", "downsample_in_bottleneck"),
)
PROJECTED = 0


class ImageTuning(Tuning[ImageEncoder]):
    def __init__(self, encoder: ImageEncoder, config: DPConfig) -> None:
        super().__init__(encoder, config)
        model = encoder.model
        settings = [getattr(model.config, name, None) for name in _UNWEIGHTED_SETTINGS]
        self.base_fingerprint = {"image": fingerprint(settings, model.state_dict().items())}
        blocks = encoder.blocks[-(config.last_layers or 0) :]
        if config.tune == "lora":
            self._add_lora(blocks, config)
        else:
            self._unfreeze([model] if config.last_layers is None else [*blocks, getattr(model, "layernorm", None)])
        self.projector = None
        if PROJECTED:
            self.projector = nn.Parameter(
                nn.init.orthogonal_(torch.empty(PROJECTED, encoder.width), generator=torch.Generator().manual_seed(0))
            )

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return super().named_parameters() | ({} if self.projector is None else {"projector": self.projector})

    def frozen_depth(self, side: str) -> int:
        return 0  # no view comes twice

    def _add_lora(self, blocks: list[nn.Module], config: DPConfig) -> None:
        """On attention's four projections, or on every convolution."""
        parts = [getattr(block, "attention", block) for block in blocks]
        targets = {layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        self._start_lora([name for name, layer in self.encoder.model.named_modules() if layer in targets], config)

    def _unfreeze(self, parts: list[nn.Module | None]) -> None:
        for layer in (layer for part in parts if part is not None for layer in part.modules()):
            for name, parameter in layer.named_parameters(recurse=False):
                parameter.requires_grad_(name != "mask_token" and not isinstance(layer, nn.BatchNorm2d))
