"""Synthetic inputs, which reveal nothing, for trying a model and a device before any budget is spent."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from dpclip.data.images import VIEW_DRAWS
from dpclip.data.units import PAIRED_VIEW_DRAWS, VIEWS_A_PAIR, Pair
from dpclip.models.encoder import Encoder, Inputs

WORDS = (1024, 130, 40, 0)  # caption lengths that reach each kind of text pass, the longest first
_COLOURS = ("black", "white", "red")
_VARIED_ROWS, _VARIED_TOKENS = 6, 3
_EVERYDAY_CAPTIONS = (
    "a dog running on a beach", "a bowl of soup", "two people riding bicycles", "an old stone bridge",
    "a blue cotton jacket", "a chest x-ray", "a map of a city", "a wooden chair", "a mountain lake at sunset",
    "a laptop on a desk", "a child playing football", "a bunch of yellow flowers", "a pair of leather boots",
    "a train at a station", "a cat asleep on a sofa", "an invoice with a signature", "a gold ring",
    "a field of wheat", "a portrait of a woman", "a red sports car", "a bird in a tree",
    "a kitchen with white cabinets", "a bottle of wine", "a painting of a ship",
)  # fmt: skip
_DRAWING_SIDE = 224


class SyntheticImages:
    """Stands in for a data set's images, with noise of several shapes. Row -1 is unreadable."""

    def image(self, row: int, least_side: int | None = None) -> Image.Image | None:
        return None if row == -1 else _noise(row)

    def image_digest(self, row: int) -> bytes:
        return str(row).encode()


def synthetic_inputs(encoder: Encoder, side: str, rows: int, words: int = 0) -> Inputs:
    """Return one pass of `rows` different inputs: noise, or captions of about `words` words."""
    if side == "image":
        return encoder.image_inputs(list(map(_noise, range(rows))))
    return encoder.text_inputs([_caption(encoder, row, words) for row in range(rows)], to_bucket=True)


def varied_inputs(encoder: Encoder, side: str) -> Inputs:
    """Return a few inputs that any working tower tells apart. Captions come from its own vocabulary."""
    if side == "image":
        plain = [Image.new("RGB", (8, 8), colour) for colour in _COLOURS]
        return encoder.image_inputs([*plain, *map(_noise, range(len(plain), _VARIED_ROWS))])
    tokenizer = encoder.processor.tokenizer
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    tokens = np.random.default_rng(0).choice(ordinary, (_VARIED_ROWS, _VARIED_TOKENS))
    return encoder.text_inputs(tokenizer.batch_decode(tokens.tolist()))


def unrelated_inputs(encoder: Encoder, side: str, at_once: int) -> Iterator[Inputs]:
    """Yield drawings of shapes, or everyday captions that describe none of them, in passes of `at_once`."""
    for start in range(0, len(_EVERYDAY_CAPTIONS), at_once):
        captions = _EVERYDAY_CAPTIONS[start : start + at_once]
        drawings = map(_drawing, range(start, start + len(captions)))
        yield encoder.image_inputs(list(drawings)) if side == "image" else encoder.text_inputs(captions)


def synthetic_pair(encoder: Encoder, unit: int, row: int, words: int, extra_views: int) -> Pair:
    """Return a training pair for a row of `SyntheticImages`, with a caption of about `words` words."""
    draws, own_views = (VIEW_DRAWS, 0) if encoder.has_text else (PAIRED_VIEW_DRAWS, VIEWS_A_PAIR)
    return Pair(unit, row, _caption(encoder, max(0, row), words), unit, ((0.5,) * draws,) * (own_views + extra_views))


def _noise(row: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(row).integers(0, 256, (8, 4 + 4 * (row % 7), 3), np.uint8))


def _drawing(row: int) -> Image.Image:
    random = np.random.default_rng(row)

    def colour() -> tuple[int, ...]:
        return tuple(random.integers(0, 256, 3).tolist())

    image = Image.new("RGB", (_DRAWING_SIDE, _DRAWING_SIDE), "white" if row % 2 else colour())
    pen = ImageDraw.Draw(image)
    for _ in range(random.integers(1, 12)):
        box, kind = np.sort(random.integers(0, _DRAWING_SIDE, (2, 2)), 0).flatten().tolist(), random.integers(3)
        points = random.integers(0, _DRAWING_SIDE, 10).tolist() if kind == 2 else box
        (pen.ellipse, pen.rectangle, pen.polygon)[kind](points, fill=colour())
    return image


def _caption(encoder: Encoder, row: int, words: int) -> str:
    if encoder.has_text:  # more words than fit give the same tokens, and are slow to tokenise
        words = min(words, encoder.processor.tokenizer.model_max_length)
    return str(row) + " a" * (words + row % 5)
