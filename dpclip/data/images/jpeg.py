"""Finding out whether a JPEG can be decoded, at a small part of the cost of decoding it.

libjpeg makes pixels of any bits in a sequential Huffman scan. It fails only on a segment, or if the file ends before
the scan does. So a file that ends its only such scan properly fails exactly if a tiny one with the same segments does.
"""

import io
import struct
from typing import IO

import numpy as np

_SCAN, _END = b"\xff\xda", b"\xff\xd9"
_FRAMES = (b"\xff\xc0", b"\xff\xc1")
_SEGMENTS = {_SCAN, *_FRAMES, *(bytes([0xFF, code]) for code in (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)))}
_ENDS_A_SCAN = ~np.isin(np.arange(256), [0, *range(0xD0, 0xD8)])  # after 0xFF; the others are bits and restarts
_SIZE = struct.Struct(">5x2H")  # from a frame's marker on
_LONGEST_SIDE, _MOST_BYTES = 65_500, 1 << 26


def stand_in(file: IO[bytes]) -> bytes | None:
    """Return that tiny JPEG, which has an empty scan, for a JPEG that Pillow has opened. None if it has none."""
    if file.seek(0, io.SEEK_END) > _MOST_BYTES:
        return None
    file.seek(0)
    data, start, frame, marker = file.read(), 2, 0, b""
    while marker != _SCAN:
        if (marker := data[start : start + 2]) not in _SEGMENTS:
            return None
        frame = start if marker in _FRAMES else frame
        start += 2 + int.from_bytes(data[start + 2 : start + 4])
    scan = np.frombuffer(data, np.uint8)[start:]
    codes = scan[1:][(scan[:-1] == 0xFF).nonzero()]
    if codes[_ENDS_A_SCAN[codes]][:1].tobytes() != _END[1:] or max(_SIZE.unpack_from(data, frame)) > _LONGEST_SIDE:
        return None
    return data[: frame + 5] + b"\0\x08\0\x08" + data[frame + _SIZE.size : start] + _END
