"""Decoding an image, and making augmented views of it."""

import io
import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 100  # CLIP scales the short side up, so a sliver would become gigabytes
_FORMATS = (
    "JPEG",
    "PNG",
    "WEBP",
    "TIFF",
    "BMP",
    "GIF",
    "PPM",
    "JPEG2000",
    "AVIF",
)  # EPS would run Ghostscript

VIEW_DRAWS = 6
View = tuple[float, ...]  # VIEW_DRAWS uniform numbers, which fix the view


def decode(source: bytes | Path) -> Image.Image | None:
    """The image, upright and in RGB, or None if it is unreadable or oversized."""
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                return None
            return _to_rgb(ImageOps.exif_transpose(image))
    except Exception:  # Pillow raises many kinds, and a crash that one record causes would reveal it
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit values to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        values = (values - values.min()) / (np.ptp(values) or 1)
        image = Image.fromarray((values * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def augment(image: Image.Image, view: View) -> Image.Image:
    """A crop of half to all of the area, with brightness and contrast within 20%.

    No flip and no change of hue: captions name sides and colours.
    """
    area, stretch, across, down, brightness, contrast = view
    side, ratio = math.sqrt(0.5 + area / 2), (4 / 3) ** (stretch - 0.5)
    width = min(image.width, math.ceil(image.width * side * ratio))
    height = min(image.height, math.ceil(image.height * side / ratio))
    left, top = round(across * (image.width - width)), round(down * (image.height - height))
    image = image.crop((left, top, left + width, top + height))
    image = ImageEnhance.Brightness(image).enhance(0.8 + 0.4 * brightness)
    return ImageEnhance.Contrast(image).enhance(0.8 + 0.4 * contrast)
