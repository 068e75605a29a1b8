"""Changing a model's input size for good, so that its export needs no special call."""

import copy
from typing import Any

import torch
from torch import nn

from dpclip.models.encoder import Encoder
from dpclip.utils.errors import UserError


def twin(encoder: Encoder) -> Encoder:
    """A copy that takes no memory for its weights, and so is right only until the original's are trained."""
    shared: dict[int, Any] = {id(p): nn.Parameter(p.data, requires_grad=False) for p in encoder.model.parameters()}
    return Encoder(copy.deepcopy(encoder.model, shared), copy.deepcopy(encoder.processor), encoder.name)


def set_image_size(encoder: Encoder, size: int) -> None:
    tower, images = encoder.tower("image"), encoder.image_processor
    patch_size = getattr(tower.config, "patch_size", None) or 1
    if size % patch_size:
        lower = max(1, size // patch_size) * patch_size
        raise UserError(
            f"--image-size must be a multiple of this model's patch size, {patch_size}, but is {size}. "
            f"Try {lower} or {lower + patch_size}."
        )
    patches, embeddings = (size // patch_size) ** 2, getattr(tower, "embeddings", None)
    if encoder.family.masks_patches:
        images.max_num_patches = patches
        # Siglip2Processor overrides its image processor with 256, and yields only to the tokenizer's settings.
        encoder.processor.tokenizer.init_kwargs["max_num_patches"] = patches
        return
    is_like_clip = hasattr(embeddings, "position_embedding")
    if is_like_clip and size == tower.config.image_size:
        return
    if is_like_clip or tower.config.model_type == "vit":  # DINOv2 and convolutions take any size as they are
        _resize_positions(tower.embeddings, tower.config, size, patches)

    square, resized = {"height": size, "width": size}, size
    if getattr(images, "do_center_crop", False):
        if not is_like_clip:  # the crop keeps its share of the image
            resized = round(size * (images.size.get("shortest_edge") or 0) / images.crop_size["height"])
        images.crop_size = type(images.crop_size)(**square)
    images.size = type(images.size)(**({"shortest_edge": resized} if images.size.get("shortest_edge") else square))


@torch.no_grad()
def _resize_positions(embeddings: Any, config: Any, size: int, patches: int) -> None:
    positions = patches + (hasattr(embeddings, "class_embedding") or hasattr(embeddings, "cls_token"))
    table = embeddings.interpolate_pos_encoding(torch.empty(1, positions, config.hidden_size), size, size).contiguous()
    config.image_size = size
    if config.model_type == "vit":
        embeddings.position_embeddings = nn.Parameter(table, requires_grad=False)
        embeddings.image_size = embeddings.patch_embeddings.image_size = (size, size)
        embeddings.patch_embeddings.num_patches = patches
    else:
        embeddings.position_embedding = nn.Embedding.from_pretrained(table[0])
        embeddings.position_ids = torch.arange(positions, device=table.device)[None]
        embeddings.image_size, embeddings.num_patches, embeddings.num_positions = size, patches, positions
