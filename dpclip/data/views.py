"""Views that pair an image with itself. They differ more than those that go with a caption, which must stay true."""

import math
from collections.abc import Iterable, Sequence

import torch
from PIL import Image

from dpclip.data.images import View

VIEWS_A_PAIR = 2
PAIRED_VIEW_DRAWS = 9
_LEAST_AREA = 0.5
_JITTER = 0.4
_GREY_SHARE = 0.2
_LUMA = (0.299, 0.587, 0.114)


def paired_views(sources: Iterable[tuple[Image.Image | None, Sequence[View]]], size: tuple[int, int]) -> torch.Tensor:
    """Each RGB image's views, in order, as (views, 3, height, width) from 0 to 255. Those of None are all NaN.

    A view is a crop, mirrored half of the time, with changed brightness, contrast and saturation, and sometimes grey.
    It depends on its own image and draws alone.
    """
    crops, colours = bytearray(), []
    for image, views in sources:
        for view in views:
            crops += bytes(3 * math.prod(size)) if image is None else _crop(image, view[:5], size).tobytes()
            colours.append((math.nan,) * 4 if image is None else view[5:])
    pixels = torch.frombuffer(crops, dtype=torch.uint8).view(-1, size[1], size[0], 3).permute(0, 3, 1, 2)
    return _recolour(pixels.contiguous().float(), torch.tensor(colours))


def _crop(image: Image.Image, draws: View, size: tuple[int, int]) -> Image.Image:
    area, stretch, across, down, mirror = draws
    side, ratio = math.sqrt(_LEAST_AREA + (1 - _LEAST_AREA) * area), (4 / 3) ** (stretch - 0.5)
    width, height = image.width * min(1, side * ratio), image.height * min(1, side / ratio)
    left, top = across * (image.width - width), down * (image.height - height)
    box = (left, top, min(image.width, left + width), min(image.height, top + height))
    crop = image.resize(size, Image.Resampling.BILINEAR, box)
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror > 0.5 else crop


def _recolour(pixels: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    draws = draws.T[..., None, None, None]
    brightness, contrast, saturation = 1 + _JITTER * (2 * draws[:3] - 1)
    grey = (torch.tensor([_LUMA]) @ pixels.flatten(2)).unflatten(2, pixels.shape[2:])
    pixels.lerp_(grey, 1 - saturation * (draws[3] > _GREY_SHARE))
    pixels.lerp_(grey.mean((2, 3), keepdim=True), 1 - contrast)
    return pixels.mul_(brightness).clamp_(0, 255)
