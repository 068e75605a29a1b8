"""DICOM files, as a viewer shows them. pydicom is an extra, so it is imported late."""

import re
import warnings
import zlib
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
import scipy
from numpy.typing import NDArray

_PREAMBLE = 128
_MAGIC = b"DICM"
_FILE_META_GROUP = 2
_FIRST_TAG = re.compile(rb"[\x02\x08]\x00[\x00-\x18]\x00(?:UL|UI|CS|OB|DA|TM|.\x00\x00\x00)", re.DOTALL)
MAX_INFLATED = 256 << 20
warnings.filterwarnings("ignore", "Expected (ex|im)plicit VR, but found")  # pydicom reads such a file rightly


def is_dicom(file: IO[bytes]) -> bool:
    """Say whether a file is DICOM. Old ones have no preamble and no mark, and start with a tag of the first groups."""
    start = file.read(_PREAMBLE + len(_MAGIC))
    file.seek(0)
    return start[_PREAMBLE:] == _MAGIC or bool(_FIRST_TAG.match(start))


def read_header(file: IO[bytes]) -> Any:
    """Return the file's tags, or None if it is deflated and too large: pydicom would inflate it with no bound."""
    from pydicom import dcmread, filereader, uid

    file.seek(_PREAMBLE + len(_MAGIC) if file.read(_PREAMBLE + len(_MAGIC))[_PREAMBLE:] == _MAGIC else 0)
    stream: Any = file
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while data := file.read(1 << 14):
            if (size := size + len(inflater.decompress(data))) > MAX_INFLATED:
                return None
    file.seek(0)
    return dcmread(stream, stop_before_pixels=True, force=True)


def missing_decoder(header: Any) -> str | None:
    """Return the packages that read the file's compression, unless they are installed."""
    from pydicom import uid

    syntax = header.file_meta.get("TransferSyntaxUID")
    for syntaxes, module, packages in (
        (uid.JPEGTransferSyntaxes, "libjpeg", "pylibjpeg pylibjpeg-libjpeg"),
        (uid.JPEGLSTransferSyntaxes, "jpeg_ls", "pyjpegls"),
        (uid.JPEG2000TransferSyntaxes, "openjpeg", "pylibjpeg pylibjpeg-openjpeg"),
    ):
        if syntax in syntaxes and syntax != uid.JPEGBaseline8Bit and not find_spec(module):
            return packages
    return None


def _first_frame(file: IO[bytes], header: Any) -> NDArray[Any]:
    """Reading that frame alone spares memory, but only works for a file that is encoded as it says."""
    from pydicom import dcmread, pixels, uid

    stream: Any = file
    if header.preamble and header.file_meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        with suppress(Exception):
            file.seek(0)
            return pixels.pixel_array(stream, index=0)
    file.seek(0)
    whole = dcmread(stream, force=True)
    whole.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    return pixels.pixel_array(whole, index=0)


def displayed(file: IO[bytes], header: Any) -> NDArray[np.uint8]:
    """Return the first frame, through the file's rescaling, its first window, and its inversion."""
    from pydicom import pixels

    values = _first_frame(file, header)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
    if values.ndim == 3:
        return values if values.dtype == np.uint8 else to_8_bits(values)
    grey = _to_grey(values, header)
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or code(header, "PresentationLUTShape") == "INVERSE"
    return 255 - grey if inverted else grey


def _to_grey(values: NDArray[Any], header: Any) -> NDArray[np.uint8]:
    """Follow PS3.3 C.11.1 and C.11.2. An empty or invalid tag counts as absent, where pydicom would raise."""
    rescale, view = _group(header, "PixelValueTransformationSequence"), _group(header, "FrameVOILUTSequence")
    slope, intercept = _number(rescale, "RescaleSlope") or 1, _number(rescale, "RescaleIntercept") or 0
    if tables := rescale.get("ModalityLUTSequence"):
        values = _looked_up(values, tables[0])
    elif (slope, intercept) != (1, 0):
        values = values.astype(np.float64) * slope + intercept
    centre, width, function = _number(view, "WindowCenter"), _number(view, "WindowWidth"), code(view, "VOILUTFunction")
    is_exact = function in ("LINEAR_EXACT", "SIGMOID")
    if centre is not None and width is not None and (width > 0 if is_exact else width >= 1):
        centre, width = (centre, width) if is_exact else (centre - 0.5, width - 1)
        offsets = values.astype(np.float64) - centre
        if function == "SIGMOID":
            return to_8_bits(scipy.special.expit(4 * offsets / width), (0, 1))
        return to_8_bits((offsets / width + 0.5).clip(0, 1) if width else offsets > 0, (0, 1))
    if tables := view.get("VOILUTSequence"):
        return to_8_bits(_looked_up(values, tables[0]), (0, 2 ** tables[0].LUTDescriptor[2] - 1))
    return to_8_bits(values, (0, 255) if values.dtype == np.uint8 else None)


def _group(header: Any, name: str) -> Any:
    """Return the first frame's tags in a functional group, as enhanced CT and MR have them, or else the header."""
    for groups in map(header.get, ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")):
        if groups and groups[0].get(name):
            return groups[0].get(name)[0]
    return header


def _number(tags: Any, name: str) -> float | None:
    with suppress(TypeError, ValueError):
        number = float(np.ravel(tags.get(name))[0])
        return number if np.isfinite(number) else None
    return None


def code(tags: Any, name: str) -> str:
    """Return a tag's text in upper case, without its padding."""
    return str(tags.get(name)).strip(" \0").upper()


def _looked_up(values: NDArray[Any], table: Any) -> NDArray[Any]:
    """pydicom's indices overflow in a table that is longer than the pixels' or the entries' type can count."""
    (count, first, bits), entries = table.LUTDescriptor, table.LUTData
    count = count or 1 << 16
    if isinstance(entries, bytes):  # 8-bit entries come one or two to a word
        word = "<u2" if table.original_encoding[1] else ">u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * count else "u1")
    return np.array(entries, np.uint8 if bits == 8 else np.uint16)[(values.astype(np.int64) - first).clip(0, count - 1)]


def to_8_bits(values: NDArray[Any], limits: tuple[float, float] | None = None) -> NDArray[np.uint8]:
    """Scale values so that 0 to 255 spans the window `limits`, or else their own minimum to their maximum."""
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = limits or (scaled.min(), scaled.max())
    scaled -= low
    scaled /= (high - low) or 1
    scaled *= 255
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
