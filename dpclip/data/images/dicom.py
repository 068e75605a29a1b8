"""DICOM files, as a viewer shows them. pydicom is an extra, so it is imported late."""

import re
import warnings
import zlib
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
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
    values = pixels.apply_modality_lut(values, header)
    limits: tuple[float, float] | None = (0, 255) if values.dtype == np.uint8 else None
    if header.get("WindowCenter") is not None and header.get("WindowWidth") is not None:
        # pydicom's output range follows from several tags, so it is found by trying both extremes.
        with np.errstate(over="ignore"):
            low, high = pixels.apply_windowing(np.array([-np.inf, np.inf]), header)
            values, limits = pixels.apply_windowing(values, header), (low, high)
    elif tables := header.get("VOILUTSequence"):
        values, limits = pixels.apply_voi(values.astype(np.int64), header), (0, 2 ** tables[0].LUTDescriptor[2] - 1)
    grey = to_8_bits(values, limits)
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return 255 - grey if inverted else grey


def to_8_bits(values: NDArray[Any], limits: tuple[float, float] | None = None) -> NDArray[np.uint8]:
    """Scale values so that 0 to 255 spans the window `limits`, or else their own minimum to their maximum."""
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = limits or (scaled.min(), scaled.max())
    scaled -= low
    scaled /= (high - low) or 1
    scaled *= 255
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
