"""A stock image processor's work, done with fewer copies."""

from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from dpclip.data.images import REDUCED

_TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_TRIED_SIZES = ((37, 23), (23, 38), (301, 411))
_MOST_MEAN_ERROR = 1.0  # in levels of 255, by which the backends of transformers differ


class Preprocessing:
    """A stock image processor's work in two halves: resizing bytes on the host, and normalising on the device."""

    def __init__(self, processor: Any) -> None:
        self._shortest = processor.size.get("shortest_edge")
        self._resample = Image.Resampling(processor.resample)
        self._size = (self._shortest,) * 2 if self._shortest else (processor.size["width"], processor.size["height"])
        self.least_side = max(self._size)  # an image with both sides this long is not enlarged
        crop = getattr(processor, "do_center_crop", False) and processor.crop_size
        self._crop = (crop["width"], crop["height"]) if crop else self._size
        self._levels = 1 / processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self._mean = torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1)
        self._std = torch.tensor(std, dtype=torch.float32).view(-1, 1, 1)

    @classmethod
    def of(cls, processor: Any) -> Self | None:
        """Split a processor. Return None for a user's own class, or if a trial on noise shows that it does more."""
        if type(processor).__module__.startswith("transformers."):
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                halves = cls(processor)
                if all(halves._agrees(processor, size) for size in _TRIED_SIZES):
                    return halves
        return None

    def _agrees(self, processor: Any, size: tuple[int, int]) -> bool:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        found = self.normalised(self.resized(image))
        expected = dict(processor([image], return_tensors="pt"))
        if {name: tensor.shape for name, tensor in expected.items()} != {"pixel_values": found.shape}:
            return False
        return float(((found - expected["pixel_values"]) * self._std * self._levels).abs().mean()) < _MOST_MEAN_ERROR

    def resized(self, image: Image.Image) -> torch.Tensor:
        """Resize and crop an image, and return its bytes as (1, 3, height, width)."""
        width, height = (self._shortest * x // min(image.size) for x in image.size) if self._shortest else self._size
        if image.info.get(REDUCED) and (mode := _TORCH_MODES.get(self._resample)):  # thrice as quick, within a level
            pixels = functional.interpolate(_as_tensor(image), (height, width), mode=mode, antialias=True)
        else:
            pixels = _as_tensor(image.resize((width, height), self._resample))
        left, top = (width - self._crop[0]) // 2, (height - self._crop[1]) // 2
        cropped = pixels[:, :3, top : top + self._crop[1], left : left + self._crop[0]]
        return torch.from_numpy(cropped.numpy().copy())  # NumPy separates the channels several times as quickly

    def normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """Turn bytes into floats. Each operation rounds alone, so a pixel's place in the pass changes no bit."""
        mean, std = (x.to(pixels.device, non_blocking=True) for x in (self._mean, self._std))
        return pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(self._levels).sub_(mean).div_(std)


def _as_tensor(image: Image.Image) -> torch.Tensor:
    """With a fourth channel, which is how Pillow keeps pixels and how torch resizes them."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    return pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
