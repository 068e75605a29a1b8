"""DICOM files, as a viewer shows them. pydicom is an extra, so it is imported late."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dpclip.data.images.depth import stretched

_PREAMBLE = 128
_MAGIC = b"DICM"
_FILE_META_GROUP = 2


def is_dicom(file: IO[bytes]) -> bool:
    found = file.read(_PREAMBLE + len(_MAGIC))[_PREAMBLE:] == _MAGIC
    file.seek(0)
    return found


def read_header(file: IO[bytes]) -> Any:
    """None if the whole file is deflated: pydicom would inflate it with no bound."""
    from pydicom import dcmread, filereader, uid

    file.seek(_PREAMBLE + len(_MAGIC))
    stream: Any = file
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        return None
    file.seek(0)
    return dcmread(stream, stop_before_pixels=True)


def displayed(file: IO[bytes], header: Any) -> NDArray[np.uint8]:
    """The first frame, through the file's rescaling, its first window, and its inversion."""
    from pydicom import pixels

    file.seek(0)
    stream: Any = file
    values = pixels.pixel_array(stream, index=0)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
    if values.ndim == 3:
        return values if values.dtype == np.uint8 else stretched(values)
    values = pixels.apply_modality_lut(values, header)
    limits: tuple[float, float] | None = (0, 255) if values.dtype == np.uint8 else None
    if header.get("WindowCenter") is not None and header.get("WindowWidth") is not None:
        # pydicom's output range follows from several tags, so it is found by trying both extremes.
        with np.errstate(over="ignore"):
            low, high = pixels.apply_windowing(np.array([-np.inf, np.inf]), header)
            values, limits = pixels.apply_windowing(values, header), (low, high)
    elif tables := header.get("VOILUTSequence"):
        values, limits = pixels.apply_voi(values.astype(np.int64), header), (0, 2 ** tables[0].LUTDescriptor[2] - 1)
    grey = stretched(values, limits)
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return 255 - grey if inverted else grey
