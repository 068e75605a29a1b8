"""A vision model with no text tower: images in, embeddings out, by the library's own forward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

# In transformers 5.17, the top-level name asks for torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from dpclip.config import SMALL_NETWORK
from dpclip.errors import UserError, first_line
from dpclip.models.dual import DualEncoder, Inputs
from dpclip.models.loading import DUAL_TYPES, load_encoder, load_weights, model_name, model_type_of
from dpclip.models.resizing import require_whole_patches
from dpclip.models.small_network import small_network

IMAGE_TYPES = ("vit", "dinov2", "resnet")
_TEMPERATURE = 0.2
_USUAL_PIXELS, _MOST_SMALLNESS = 224 * 224, 8


@dataclass
class ImageEncoder:
    """An embedding is the class token after the last norm, or ResNet's mean over the last feature map."""

    model: Any
    processor: Any
    name: str  # the Hub id or folder that it came from
    recomputes_layers: bool = False  # gradient checkpointing
    is_untrained: bool = False

    @property
    def is_resnet(self) -> bool:
        return self.model.config.model_type == "resnet"

    @property
    def width(self) -> int:
        """Of an embedding."""
        return self.model.config.hidden_sizes[-1] if self.is_resnet else self.model.config.hidden_size

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def blocks(self) -> list[Any]:
        """The transformer's layers or ResNet's residual blocks, lowest first."""
        if self.is_resnet:
            return [block for stage in self.model.encoder.stages for block in stage.layers]
        return list(self.model.layers if self.model.config.model_type == "vit" else self.model.encoder.layer)

    @property
    def logit_scale(self) -> torch.Tensor:
        """The model has none of its own."""
        return torch.tensor(-math.log(_TEMPERATURE), device=self.device)

    @property
    def image_processor(self) -> Any:
        return self.processor

    @property
    def input_size(self) -> tuple[int, int]:
        """The width and height that every image is brought to."""
        wide, tall = (self.image_inputs([Image.new("RGB", size)])["pixel_values"] for size in ((48, 32), (32, 48)))
        if wide.shape != tall.shape:
            raise UserError("The image processor must give all images one size. Turn on its resizing and cropping.")
        return wide.shape[3], wide.shape[2]

    @property
    def smallness(self) -> int:
        """How many of its inputs to take in place of one of the usual size."""
        return max(1, min(_MOST_SMALLNESS, _USUAL_PIXELS // math.prod(self.input_size)))

    def image_inputs(self, images: Sequence[Image.Image]) -> Inputs:
        return {"pixel_values": self.processor(list(images), return_tensors="pt")["pixel_values"]}

    def embed_images(self, inputs: Inputs) -> torch.Tensor:
        self.model.eval()  # whatever its owner did since: BatchNorm would store these images' statistics
        output = self.model(pixel_values=inputs["pixel_values"].to(self.device, non_blocking=True))
        return output.pooler_output.flatten(1) if self.is_resnet else output.last_hidden_state[:, 0]


Encoder = DualEncoder | ImageEncoder


def load_any_encoder(model: Any, processor: Any = None, image_size: int | None = None) -> Encoder:
    """Whichever kind `model` is. Both have `image_inputs`, `embed_images`, `image_processor`, `width` and `device`."""
    if model == SMALL_NETWORK:
        return ImageEncoder(*small_network(image_size), name="", is_untrained=True)
    if model is None or model_type_of(model) in DUAL_TYPES:
        return load_encoder(model, processor, image_size)
    return load_image_encoder(model, processor, image_size)


def load_image_encoder(model: Any, processor: Any = None, image_size: int | None = None) -> ImageEncoder:
    """From a Hub id, a folder or a transformers model. An object that is passed in gets changed."""
    named, model_type = isinstance(model, str | Path), model_type_of(model)
    name = model_name(model) if named else getattr(model, "name_or_path", "")
    if model_type not in IMAGE_TYPES:
        raise UserError(
            f"{name or type(model).__name__} is not a supported model: its type is {model_type!r}. Use a CLIP, SigLIP "
            "or SigLIP 2 with both towers, or a ViT, DINOv2 or ResNet, in the transformers format, such as "
            "google/siglip-base-patch16-224."
        )
    if named:
        model = load_weights(name, **({"add_pooling_layer": False} if model_type == "vit" else {}))
    elif hasattr(model, "peft_config") or model.base_model is not model:
        raise UserError("Pass the plain model that AutoModel loads, with any adapter merged into it.")
    if model_type == "vit":
        model.pooler = None  # most checkpoints have no weights for it, so it would be random
    if model.config.num_channels != 3:
        raise UserError(f"The model takes {model.config.num_channels} channels. Use one that takes RGB images.")
    norms = [layer.normalization for layer in model.modules() if hasattr(layer, "normalization")]
    if not all(isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats for norm in norms):
        raise UserError("This ResNet's BatchNorm was changed. Pass it as AutoModel loads it: dpclip freezes BatchNorm.")
    encoder = ImageEncoder(model.float().eval(), processor or _load_image_processor(name), name)
    if image_size is not None:
        _set_image_size(encoder, image_size)
    _require_fitting_processor(encoder)
    return encoder


def _load_image_processor(name: str) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot load the image processor of {name!r} ({first_line(error)}). "
            "Save the base model's beside the weights, or pass processing_class."
        ) from error


def _require_fitting_processor(encoder: ImageEncoder) -> None:
    width, height = encoder.input_size
    if encoder.model.config.model_type == "vit" and (height, width) != tuple(encoder.model.embeddings.image_size):
        raise UserError(
            f"The image processor gives {width} × {height} pixels, which the model does not take. "
            "Use the model's own, or set both with --image-size."
        )


def _set_image_size(encoder: ImageEncoder, size: int) -> None:
    """For good, so that an export needs no special call. DINOv2 and ResNet take any size as they are."""
    config, images = encoder.model.config, encoder.processor
    if not encoder.is_resnet:
        require_whole_patches(size, config.patch_size)
    if config.model_type == "vit":
        embeddings, patches = encoder.model.embeddings, (size // config.patch_size) ** 2
        with torch.no_grad():
            table = embeddings.interpolate_pos_encoding(torch.empty(1, 1 + patches, config.hidden_size), size, size)
        embeddings.position_embeddings = nn.Parameter(table.contiguous())
        embeddings.image_size = embeddings.patch_embeddings.image_size = (size, size)
        embeddings.patch_embeddings.num_patches, config.image_size = patches, size
    square, resized = {"height": size, "width": size}, size
    if getattr(images, "do_center_crop", False):  # the crop keeps its share of the image
        resized = round(size * (images.size.get("shortest_edge") or 0) / images.crop_size["height"])
        images.crop_size = type(images.crop_size)(**square)
    images.size = type(images.size)(**({"shortest_edge": resized} if images.size.get("shortest_edge") else square))
