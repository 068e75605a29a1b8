"""What trains in a vision encoder under `--tune lora` and `--tune full`. BatchNorm never does."""

import torch
from torch import nn

from dpclip.config import DPConfig
from dpclip.errors import UserError
from dpclip.models.image_encoder import ImageEncoder
from dpclip.models.tuning import Tuning, fingerprint

_UNWEIGHTED_SETTINGS = (
    *("model_type", "hidden_act", "layer_norm_eps", "num_attention_heads"),
    *("downsample_in_first_stage", "downsample_in_bottleneck"),
)
_PROJECTED_WIDTH = 64


class ImageTuning(Tuning[ImageEncoder]):
    """The loss sees the embeddings through a `projector`, which trains too and is not exported (as in SimCLR).

    Without one, the loss strips from the embedding whatever the views change, and a probe gets worse.
    """

    def __init__(self, encoder: ImageEncoder, config: DPConfig) -> None:
        if encoder.is_untrained and config.tune != "full":
            raise UserError("This network starts from random weights, so all of them must train. Use --tune full.")
        super().__init__(encoder, config)
        self.from_scratch, self.width = encoder.is_untrained, min(_PROJECTED_WIDTH, encoder.width)
        model = encoder.model
        settings = [getattr(model.config, name, None) for name in _UNWEIGHTED_SETTINGS]
        self.base_fingerprint = {"image": fingerprint(settings, model.state_dict().items())}
        blocks = encoder.blocks[-(config.last_layers or 0) :]
        if config.tune == "lora":
            self._add_lora(blocks, config)
        else:
            self._unfreeze([model] if config.last_layers is None else [*blocks, getattr(model, "layernorm", None)])
        public = torch.Generator().manual_seed(0)
        self.projector = nn.Linear(encoder.width, self.width, bias=False)
        nn.init.orthogonal_(self.projector.weight, generator=public)

    def to(self, device: torch.device) -> None:
        super().to(device)
        self.projector.to(device)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        return super().named_parameters() | dict(self.projector.named_parameters("projector"))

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
