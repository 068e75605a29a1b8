"""Decoding an image to upright 8-bit RGB, and making augmented views of it."""

import io
import math
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageEnhance, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from dpclip.data.images import dicom, jpeg
from dpclip.data.images.dicom import to_8_bits

MAX_PIXELS = 80_000_000
MAX_ASPECT_RATIO = 100  # CLIP scales the short side up, so a sliver would become gigabytes
NEEDS_DICOM_EXTRA = "DICOM, and pydicom is not installed"
REDUCED = "dpclip reduced"  # in an image's `info`
BURNED_IN = "dpclip burned in"  # likewise: the file says that its pixels show text that identifies the patient
NO_PIXELS = -1  # as a `least_side`: only the faults are wanted
LEAST_VIEW_SIDE = 0.6  # as a share of the image's
VIEW_DRAWS = 6
View = tuple[float, ...]  # VIEW_DRAWS uniform numbers, which fix the view

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")  # EPS would run Ghostscript
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_WHITE_IS_ZERO = 0
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(Exception):
    """An image cannot be used. The message says why, in a few words."""


def load(source: bytes | str | Path, *, least_side: int | None = None) -> Image.Image:
    """Return an image file's first frame in RGB, upright, with any transparency on white, or raise `Unreadable`.

    A JPEG may be reduced to no less than `least_side`, which is quicker and finds the same faults.
    """
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file, refusing_truncation():  # noqa: PTH123
            return _in_rgb(_load_dicom(file) if dicom.is_dicom(file) else _load_despite_metadata(file, least_side))
    except Unreadable:
        raise
    except Image.DecompressionBombError as error:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise Unreadable("not in a known image format") from error
    except PermissionError as error:
        raise Unreadable("no permission to read it") from error
    except Exception as error:  # decoders raise many kinds, and a crash that one record causes would reveal it
        raise Unreadable("truncated or damaged") from error


def as_loaded(image: Image.Image) -> Image.Image:
    """Return an image that the caller has opened as `load` would give its file, or raise `Unreadable`."""
    try:
        _require_modest(*image.size)
        return _in_rgb(Image.fromarray(to_8_bits(_deep_grey(image))) if _is_deep_grey(image) else _upright(image))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Unreadable("closed, damaged or too large") from error


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        is_marked = image.info.get(BURNED_IN, False)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image.info[BURNED_IN] = is_marked
    return image.convert("RGB")


@contextmanager
def refusing_truncation() -> Iterator[None]:
    """Keep Pillow from filling in the missing part of an image, as many scripts tell it to. All threads share this."""
    before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def _require_modest(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise Unreadable(f"more than {MAX_ASPECT_RATIO} times as long as it is wide")


def _load_dicom(file: IO[bytes]) -> Image.Image:
    try:
        header = dicom.read_header(file)
    except ImportError as error:
        raise Unreadable(NEEDS_DICOM_EXTRA) from error
    if header is None:
        raise Unreadable(f"deflated DICOM that expands past the limit of {dicom.MAX_INFLATED >> 20} MiB")
    if "Rows" not in header:
        raise Unreadable("DICOM that holds no image")
    _require_modest(header.Columns, header.Rows)
    try:
        image = Image.fromarray(dicom.displayed(file, header))
    except RuntimeError as error:
        if decoder := dicom.missing_decoder(header):
            raise Unreadable(f"DICOM whose compression needs a decoder: pip install {decoder}") from error
        raise
    image.info[BURNED_IN] = dicom.code(header, "BurnedInAnnotation") == "YES"
    return image


def _load_despite_metadata(file: IO[bytes], least_side: int | None) -> Image.Image:
    """Pillow refuses a PNG if any chunk is too large or has a wrong checksum, so try again with the pixels alone."""
    try:
        return _load_plain(file, least_side)
    except (ValueError, SyntaxError, UnidentifiedImageError):
        file.seek(0)
        if file.read(len(_PNG_SIGNATURE)) != _PNG_SIGNATURE:
            raise
    kept = [_PNG_SIGNATURE]
    while len(head := file.read(8)) == 8:
        size, kind = struct.unpack(">I4s", head)
        if kind in _PIXEL_CHUNKS:
            kept.append(head + file.read(size + 4))
        else:
            file.seek(size + 4, io.SEEK_CUR)
    return _load_plain(io.BytesIO(b"".join(kept)), least_side)


def _load_plain(file: IO[bytes], least_side: int | None) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    _require_modest(*image.size)
    if least_side == NO_PIXELS and isinstance(image, JpegImageFile) and (tiny := jpeg.stand_in(file)):
        image = Image.open(io.BytesIO(tiny), formats=_FORMATS)
    elif least_side:
        whole = image.size
        image.draft(None, (abs(least_side),) * 2)
        image.info[REDUCED] = image.size != whole
    values = _deep_values(image, file)
    if values is None:
        return _upright(image)
    if values.ndim == 3 and values.shape[2] in (2, 4):  # alpha has no range of its own to stretch
        return Image.fromarray(np.dstack([to_8_bits(values[..., :-1]), (values[..., -1] >> 8).astype(np.uint8)]))
    return Image.fromarray(to_8_bits(values))


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` writes all the tags again, and fails on any of the wrong type."""
    image.load()
    turn = None
    with suppress(Exception):  # Pillow raises many kinds for a malformed block
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _deep_values(image: ImageFile.ImageFile, file: IO[bytes]) -> NDArray[Any] | None:
    """Return the samples of an image of more than 8 bits. Pillow would clip grey to white, and cut colour to a byte."""
    if _is_deep_grey(image):
        return _deep_grey(image)
    layout = _DEEP_COLOUR.fullmatch(str(_tile_arguments(image.tile[0])[0])) if image.tile else None
    if layout is None:
        return None
    if layout[1] == "LA":  # its four bytes a pixel fit RGBA as they are
        return np.ascontiguousarray(_unpacked_as("RGBA", file)).view(">u2")
    high = np.asarray(_upright(image)).astype(np.uint16)
    # Told that the bytes are in the other order, Pillow keeps the low one.
    return high << 8 | _unpacked_as(f"{layout[1]};16{_OTHER_BYTE_ORDER[layout[2]]}", file)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _deep_grey(image: Image.Image) -> NDArray[Any]:
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    values = np.asarray(_upright(image))
    return -values.astype(np.float32) if is_inverted else values


def _tile_arguments(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _unpacked_as(raw_mode: str, file: IO[bytes]) -> NDArray[Any]:
    image = Image.open(file, formats=("PNG", "TIFF"))
    image.tile = [tile._replace(args=(raw_mode, *_tile_arguments(tile)[1:])) for tile in image.tile]
    return np.asarray(_upright(image))


def augment(image: Image.Image, view: View) -> Image.Image:
    """Return a crop of half to all of the image's area, with brightness and contrast within 20%, as `view` fixes them.

    There is no flip and no change of hue: captions name sides and colours.
    """
    area, stretch, across, down, brightness, contrast = view
    side = math.sqrt(0.5 + area / 2)
    ratio = (4 / 3) ** (stretch - 0.5)
    width = min(image.width, math.ceil(image.width * side * ratio))
    height = min(image.height, math.ceil(image.height * side / ratio))
    left, top = round(across * (image.width - width)), round(down * (image.height - height))
    image = image.crop((left, top, left + width, top + height))
    image = ImageEnhance.Brightness(image).enhance(0.8 + 0.4 * brightness)
    return ImageEnhance.Contrast(image).enhance(0.8 + 0.4 * contrast)
