"""Changing a model's input size for good, so that its export needs no special call."""

import torch
from torch import nn

from dpclip.errors import UserError
from dpclip.models.dual import DualEncoder


def require_whole_patches(size: int, patch_size: int) -> None:
    if size % patch_size:
        lower = max(1, size // patch_size) * patch_size
        raise UserError(
            f"--image-size must be a multiple of this model's patch size, {patch_size}, but is {size}. "
            f"Try {lower} or {lower + patch_size}."
        )


def set_image_size(encoder: DualEncoder, size: int) -> None:
    config, images = encoder.model.config.vision_config, encoder.processor.image_processor
    if not encoder.is_naflex and size == config.image_size:
        return
    require_whole_patches(size, config.patch_size)
    patches = (size // config.patch_size) ** 2
    if encoder.is_naflex:
        images.max_num_patches = patches
        # Siglip2Processor overrides its image processor with 256, and yields only to the tokenizer's settings.
        encoder.processor.tokenizer.init_kwargs["max_num_patches"] = patches
        return

    embeddings = encoder.model.vision_model.embeddings
    positions = patches + encoder.is_clip  # CLIP has a class token
    with torch.no_grad():
        table = embeddings.interpolate_pos_encoding(torch.empty(1, positions, config.hidden_size), size, size)[0]
    embeddings.position_embedding = nn.Embedding.from_pretrained(table.contiguous())
    embeddings.position_ids = torch.arange(positions, device=table.device)[None]
    embeddings.num_patches, embeddings.num_positions = patches, positions
    embeddings.image_size = config.image_size = size
    square = {"height": size, "width": size}
    images.size = type(images.size)(**({"shortest_edge": size} if images.size.get("shortest_edge") else square))
    if getattr(images, "do_center_crop", False):
        images.crop_size = type(images.crop_size)(**square)
