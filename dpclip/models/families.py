"""The table of supported model families. No other file knows a family by name.

To add one, add a row to `FAMILIES` and a tiny model to tests/tiny.py (tests/tiny_vision.py if it has no text tower).
Its blocks, LoRA targets and unused tensors are found by running it. The model needs only transformers' usual parts:

- A dual encoder has `vision_model`, `text_model`, `get_image_features` and `get_text_features`, and `AutoProcessor`
  gives it a tokenizer and an image processor. A vision model is called with `pixel_values`.
- A tower's blocks are named like `layer.0`, `layers.0` or `blocks.0`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch


@dataclass(frozen=True)
class Family:
    """What cannot be found out about a family by running it.

    Args:
        title: Its name in messages.
        text: How its text tower treats padding, or None for a vision model. "masked" is for any tower that needs its
            attention mask, and is the safe choice. "causal" is faster, and is for one that gives the same embedding
            with no mask, as CLIP's does. "padded" pools the last position, so it needs all of its padding, and no mask
            but its tokenizer's. tests/models/test_families.py fails on a wrong one.
        projections: By side, the path of the `nn.Linear` that gives the embedding, where there is one. `--tune head`
            trains these. A dual encoder must name the one for "text".
        lower_case: Whether it was trained on lower-cased text, whatever its tokenizer does.
        old_eos_token_id: An `eos_token_id` in old configs that makes it pool at a caption's highest token.
        masks_patches: Whether images keep their shape, with up to `max_num_patches` patches and a mask.
        fixed_grid: Whether, as an image tower, it takes only the size of its `position_embeddings` parameter.
            `--image-size` then interpolates that. A `position_embedding` layer like CLIP's needs no entry.
        optional_pooler: Whether a vision model has a `pooler` that checkpoints often lack. It is dropped.
        scale: The name of the parameter that sets the logits' scale.
        log_scale: Gives the log of the logits' scale from that parameter.
        pooled: Gives the embeddings, as (inputs, width), from a tower's output.
    """

    title: str
    text: Literal["causal", "masked", "padded"] | None = None
    projections: Mapping[str, str] = field(default_factory=dict)
    lower_case: bool = False
    old_eos_token_id: int | None = None
    masks_patches: bool = False
    fixed_grid: bool = False
    optional_pooler: bool = False
    scale: str = "logit_scale"
    log_scale: Callable[[torch.Tensor], torch.Tensor] = lambda scale: scale
    pooled: Callable[[Any], torch.Tensor] = lambda output: output.pooler_output.flatten(1)


def _class_token(output: Any) -> torch.Tensor:
    return output.last_hidden_state[:, 0]


_BOTH = {"image": "visual_projection", "text": "text_projection"}

# By the `model_type` in config.json.
FAMILIES = {
    "clip": Family("CLIP", "causal", _BOTH, lower_case=True, old_eos_token_id=2),
    "siglip": Family("SigLIP", "padded", {"text": "text_model.head"}, lower_case=True),
    "siglip2": Family("SigLIP 2", "padded", {"text": "text_model.head"}, lower_case=True, masks_patches=True),
    "metaclip_2": Family("MetaCLIP 2", "causal", _BOTH),
    "chinese_clip": Family("Chinese-CLIP", "masked", _BOTH),
    "altclip": Family("AltCLIP", "masked", _BOTH),
    "align": Family("ALIGN", "masked", {"text": "text_projection"}, scale="temperature", log_scale=lambda t: -t.log()),
    "vision-text-dual-encoder": Family("VisionTextDualEncoder", "masked", _BOTH),
    "vit": Family("ViT", fixed_grid=True, optional_pooler=True, pooled=_class_token),
    "dinov2": Family("DINOv2", pooled=_class_token),
    "resnet": Family("ResNet"),
}
