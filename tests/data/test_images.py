"""Images as cameras and scanners write them."""

import io
import struct
import zlib

import numpy as np
import pydicom
import pytest
import tiny
from PIL import Image, ImageFile, PngImagePlugin
from scans import dicom

from dpclip.data import images


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(data):
    return np.asarray(images.load(data))


def decode(data):
    try:
        return images.load(data)
    except images.Unreadable:
        return None


def raw_png(width, height, colour_type, lines):
    """16 bits a sample, which Pillow cannot write in colour."""
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + line for line in lines)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def raw_tiff(values, photometric, deflate=False):
    """One strip of 16-bit samples."""
    height, width, samples = np.atleast_3d(values).shape
    data = zlib.compress(values.astype("<u2").tobytes()) if deflate else values.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: photometric, 273: 8, 277: samples}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def test_an_ordinary_jpeg_is_what_pillow_decodes():
    data = saved(tiny.picture(0).resize((300, 200)), "JPEG")
    assert decode(data).tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize(("kind", "deep"), [("PNG", False), ("TIFF", False), ("PNG", True), ("TIFF", True)])
def test_every_exif_orientation_comes_upright(kind, deep):
    upright = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.T, np.rot90(upright), upright[::-1, ::-1].T, np.rot90(upright, -1)]
    for orientation, values in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = Image.fromarray(values.astype(np.uint16) * 10 if deep else values)
        assert pixels(saved(image, kind, exif=exif))[..., 0].tolist() == upright.tolist(), orientation


def test_cmyk_palettes_and_alpha_give_their_colours_on_white():
    cmyk = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    for kind in ("JPEG", "TIFF"):
        assert pixels(saved(cmyk, kind))[0, 0].tolist() == pytest.approx([255, 0, 0], abs=2)
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([10, 20, 30, 0, 0, 0])
    for kind in ("PNG", "GIF"):
        assert pixels(saved(palette, kind, transparency=1)).tolist() == [[[10, 20, 30], [255, 255, 255]]]
    assert pixels(saved(Image.new("RGBA", (1, 1), (255, 0, 0, 51)))).tolist() == [[[255, 204, 204]]]
    assert pixels(saved(Image.new("LA", (1, 1), (0, 0)))).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize("seed", range(3))
def test_sixteen_bits_span_their_own_range(seed):
    random = np.random.default_rng(seed)
    wanted = random.integers(256, size=(4, 5, 3))
    wanted[0, :2] = [[0], [255]]
    colour = wanted * random.integers(1, 17) + random.integers(60_000)  # as 12 bits fill 16
    grey, opaque = colour[..., 0].astype(np.uint16), np.full((4, 5), 65535)

    def png(values, colour_type):
        return raw_png(5, 4, colour_type, [line.astype(">u2").tobytes() for line in values])

    for data in (png(colour, 2), png(np.dstack([colour, opaque]), 6), raw_tiff(colour, 2), raw_tiff(colour, 2, True)):
        assert pixels(data).tolist() == wanted.tolist()
    files = [saved(Image.fromarray(grey), kind) for kind in ("PNG", "TIFF", "PPM")]
    files += [saved(Image.fromarray(grey.astype(np.float32)), "TIFF"), png(np.dstack([grey, opaque]), 4), dicom(grey)]
    for data in (*files, raw_tiff(65535 - grey, 0)):
        assert pixels(data)[..., 0].tolist() == wanted[..., 0].tolist()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "DICOM"])
def test_a_truncated_image_is_unreadable_even_where_pillow_would_fill_it_in(monkeypatch, kind):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    picture = tiny.picture(1).resize((300, 200))
    data = dicom(np.asarray(picture), "RGB") if kind == "DICOM" else saved(picture, kind)
    assert decode(data) is not None
    for share in (0, 0.01, 0.5, 0.9):
        cut = data[: int(share * len(data))]
        assert decode(cut) is None
        with pytest.raises(images.Unreadable):
            images.load(cut, least_side=32)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_oversized_image_is_refused_from_its_header(monkeypatch):
    small = np.eye(2, dtype=np.uint16)
    for data in (raw_png(9000, 9000, 0, []), raw_png(10**5, 10**5, 0, []), dicom(small, Rows=60_000, Columns=60_000)):
        with pytest.raises(images.Unreadable, match="over the limit of 80,000,000 pixels"):
            images.load(data)
    monkeypatch.setattr("dpclip.data.images.dicom.MAX_INFLATED", 100)
    with pytest.raises(images.Unreadable, match="deflated"):
        images.load(dicom(small, syntax=pydicom.uid.DeflatedExplicitVRLittleEndian))


def test_odd_metadata_costs_no_picture():
    picture, text = tiny.picture(0), PngImagePlugin.PngInfo()
    text.add_text("note", "x" * 2_000_000, zip=True)
    plain = saved(picture, "PNG")
    wrong_sum = plain[:33] + struct.pack(">I", 3) + b"tEXta\0b" + struct.pack(">I", zlib.crc32(b"other")) + plain[33:]
    for data in (saved(picture, "PNG", pnginfo=text), saved(picture, "PNG", exif=b"not exif"), wrong_sum):
        assert images.load(data).tobytes() == picture.tobytes()
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"ab")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    turned = Image.open(io.BytesIO(saved(picture, "JPEG"))).transpose(Image.Transpose.ROTATE_270)
    assert images.load(saved(picture, "JPEG", exif=exif)).tobytes() == turned.tobytes()
    with pytest.raises(images.Unreadable, match="damaged"):
        images.load(wrong_sum[:-200])


def fault_of(data, least_side):
    try:
        images.load(data, least_side=least_side)
    except images.Unreadable as fault:
        return str(fault)
    return None


JPEG_OPTIONS = [{}, {"optimize": True, "subsampling": 0}, {"restart_marker_blocks": 2}, {"progressive": True}]


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", JPEG_OPTIONS)
def test_a_check_with_no_pixels_finds_the_faults_that_decoding_does(mode, options):
    random = np.random.default_rng(0)
    data = saved(Image.fromarray(random.integers(0, 256, (24, 40, 3), np.uint8)).convert(mode), "JPEG", **options)
    if not options.get("progressive"):
        assert images.load(data + b"more", least_side=images.NO_PIXELS).size == (8, 8)  # the stand-in
    files = [data, data + b"\xff\xc4\0\0", data[:-2] + b"\xff\xff\xd9", *(data[:-cut] for cut in (1, 2, 3, 200))]
    for place in random.integers(len(data), size=150).tolist():
        for new in (random.bytes(1), b"\xff" + random.bytes(1), bytes([0xFF, random.integers(0xC0, 0xE0)])):
            files.append(data[:place] + new + data[place + len(new) :])
    size = data.index(b"\0\x18\0\x28")
    sizes = [(0, 40), (1, 900), (900, 65_501), (20_000, 20_000), (200, 300)]
    files += [data[:size] + struct.pack(">2H", *own) + data[size + 4 :] for own in sizes]
    expected = [fault_of(file, None) for file in files]
    assert [fault_of(file, images.NO_PIXELS) for file in files] == expected
    assert len(set(expected)) == 5
