"""The network that trains from scratch: a small ResNet, which plain transformers loads."""

from typing import Any

import torch
from transformers import ResNetConfig, ResNetModel, ViTImageProcessorPil

_SIDE = 28
_SHAPE = {"embedding_size": 16, "hidden_sizes": [32, 256], "depths": [1, 1], "layer_type": "bottleneck"}


def small_network(side: int | None = None) -> tuple[Any, Any]:
    """The model and its image processor. Its BatchNorm layers are frozen as they start, which is as the identity.

    The start is public, and the same in every process and sitting.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = ResNetModel(ResNetConfig(**_SHAPE))
        for layer in model.modules():
            if isinstance(layer, torch.nn.Conv2d):  # with no norm, the start must keep the activations' size
                torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    size = {"height": side or _SIDE, "width": side or _SIDE}
    return model.eval(), ViTImageProcessorPil(size=size, do_convert_rgb=True)
