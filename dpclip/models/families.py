"""What dpclip has to know of a model family, by its transformers `model_type`. The rest is found by running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

_BOTH = {"image": "visual_projection", "text": "text_projection"}


@dataclass(frozen=True)
class Family:
    """A dual encoder has `vision_model` and `text_model`, `get_image_features` and `get_text_features`."""

    title: str
    # "causal" attends backwards, and needs no padding and no mask. "masked" needs a mask for any padding.
    # "padded" pools the last position, so it needs all of its padding, and only the mask that its tokenizer gives.
    text: Literal["causal", "masked", "padded"] | None = None
    projections: Mapping[str, str] = field(default_factory=dict)  # by side: the linear layer that gives the embedding
    lower_case: bool = False  # whether it was trained so, whatever its tokenizer does
    masks_patches: bool = False  # images keep their shape, and have up to `max_num_patches`
    scale: str = "logit_scale"
    log_scale: Callable[[torch.Tensor], torch.Tensor] = lambda scale: scale
    pooled: Callable[[Any], torch.Tensor] = lambda output: output.pooler_output.flatten(1)


def _class_token(output: Any) -> torch.Tensor:
    return output.last_hidden_state[:, 0]


FAMILIES = {
    "clip": Family("CLIP", "causal", _BOTH, lower_case=True),
    "siglip": Family("SigLIP", "padded", {"text": "text_model.head"}, lower_case=True),
    "siglip2": Family("SigLIP 2", "padded", {"text": "text_model.head"}, lower_case=True, masks_patches=True),
    "metaclip_2": Family("MetaCLIP 2", "causal", _BOTH),
    "chinese_clip": Family("Chinese-CLIP", "masked", _BOTH),
    "altclip": Family("AltCLIP", "masked", _BOTH),
    "align": Family("ALIGN", "masked", {"text": "text_projection"}, scale="temperature", log_scale=lambda t: -t.log()),
    "vision-text-dual-encoder": Family("VisionTextDualEncoder", "masked", _BOTH),
    "vit": Family("ViT", pooled=_class_token),
    "dinov2": Family("DINOv2", pooled=_class_token),
    "resnet": Family("ResNet"),
}
