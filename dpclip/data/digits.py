"""The demo's images: the UCI handwritten digits (Alpaydin and Kaynak), as scikit-learn ships them."""

import hashlib

import numpy as np
from datasets import ClassLabel, Dataset, Features, Image

_HELD_OUT_SHARE = 2 / 9  # about 400 of 1,797


def load_digits() -> dict[str, Dataset]:
    """Return the demo's data, scikit-learn's copy of the UCI digits (Alpaydin and Kaynak), split by a hash of each."""
    from sklearn.datasets import load_digits as load_arrays  # slow to import

    digits = load_arrays()
    splits: dict[str, list[dict[str, object]]] = {"train": [], "test": []}
    for pixels, label in zip((digits.images * 255 / 16).round().astype(np.uint8), digits.target, strict=True):
        held_out = hashlib.sha256(pixels.tobytes()).digest()[0] < 256 * _HELD_OUT_SHARE
        splits["test" if held_out else "train"].append({"image": pixels, "label": label})
    features = Features(image=Image(), label=ClassLabel(names=[str(digit) for digit in range(10)]))
    return {name: Dataset.from_list(rows, features) for name, rows in splits.items()}
