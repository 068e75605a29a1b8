"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence), from its four IDX files."""

import gzip
import io
import math
from pathlib import Path

import numpy as np
from datasets import ClassLabel, Dataset, Features
from datasets import Image as ImageFeature
from numpy.typing import NDArray
from PIL import Image

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot")
_PREFIXES = {"train": "train", "test": "t10k"}
_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path) -> NDArray[np.uint8]:
    data = gzip.decompress(path.read_bytes())
    if data[:3] != _UNSIGNED_BYTES:
        raise ValueError(f"{path} is not an IDX file of bytes.")
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
    return np.frombuffer(data, np.uint8, count=math.prod(shape), offset=4 + 4 * len(shape)).reshape(shape)


def read_split(folder: str | Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images, as (count, 28, 28), and the labels of "train" or "test"."""
    prefix = _PREFIXES[split]
    return (
        read_idx(Path(folder, f"{prefix}-images-idx3-ubyte.gz")),
        read_idx(Path(folder, f"{prefix}-labels-idx1-ubyte.gz")),
    )


def as_dataset(images: NDArray[np.uint8], labels: NDArray[np.uint8]) -> Dataset:
    """With the columns `image` and `label`."""
    columns = {"image": [{"bytes": _png(image), "path": None} for image in images], "label": labels.tolist()}
    return Dataset.from_dict(columns, Features(image=ImageFeature(), label=ClassLabel(names=list(CLASSES))))


def _png(pixels: NDArray[np.uint8]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=0)
    return file.getvalue()
