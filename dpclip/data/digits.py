"""The demo's images: the UCI handwritten digits (Alpaydin and Kaynak), as scikit-learn ships them."""

import hashlib
import io

import numpy as np
from datasets import ClassLabel, Dataset, Features, Image
from PIL.Image import fromarray

from dpclip.errors import UserError

_HELD_OUT_SHARE = 2 / 9  # about 400 of 1,797


def load_digits() -> dict[str, Dataset]:
    """A train and a test split, divided by a hash of each image."""
    try:
        from sklearn import datasets
    except ImportError as error:
        raise UserError("The demo's images come with scikit-learn: pip install scikit-learn") from error
    digits = datasets.load_digits()
    splits: dict[str, dict[str, list[object]]] = {name: {"image": [], "label": []} for name in ("train", "test")}
    for pixels, label in zip((digits.images * 255 / 16).round().astype(np.uint8), digits.target, strict=True):
        file = io.BytesIO()
        fromarray(pixels).save(file, "PNG")
        held_out = hashlib.sha256(pixels.tobytes()).digest()[0] < 256 * _HELD_OUT_SHARE
        split = splits["test" if held_out else "train"]
        split["image"].append({"bytes": file.getvalue(), "path": None})
        split["label"].append(label)
    features = Features(image=Image(), label=ClassLabel(names=[str(digit) for digit in range(10)]))
    return {name: Dataset.from_dict(columns, features) for name, columns in splits.items()}
