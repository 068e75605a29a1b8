"""Inputs that reveal nothing, for trying a model and a device before any budget is spent."""

import numpy as np
from PIL import Image

from dpclip.data.images import VIEW_DRAWS
from dpclip.data.units import Pair
from dpclip.data.views import PAIRED_VIEW_DRAWS, VIEWS_A_PAIR
from dpclip.models.encoder import Encoder, Inputs

WORDS = (1024, 130, 40, 0)  # captions for each kind of text pass, from more than fits to the shortest
_COLOURS = ("black", "white", "red")
_VARIED_ROWS, _VARIED_TOKENS = 6, 3


class MadeUpImages:
    """Noise, of several shapes. Row -1 is unreadable."""

    def image(self, row: int, least_side: int | None = None) -> Image.Image | None:
        return None if row == -1 else _image(row)

    def image_digest(self, row: int) -> bytes:
        return str(row).encode()


def made_up_inputs(encoder: Encoder, side: str, rows: int, words: int = 0) -> Inputs:
    if side == "image":
        return encoder.image_inputs(list(map(_image, range(rows))))
    return encoder.text_inputs([_caption(row, words) for row in range(rows)], to_bucket=True)


def varied_inputs(encoder: Encoder, side: str) -> Inputs:
    """A few inputs that any working tower tells apart. Captions come from its own vocabulary, whatever the language."""
    if side == "image":
        plain = [Image.new("RGB", (8, 8), colour) for colour in _COLOURS]
        return encoder.image_inputs([*plain, *map(_image, range(len(plain), _VARIED_ROWS))])
    tokenizer = encoder.processor.tokenizer
    ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    tokens = np.random.default_rng(0).choice(ordinary, (_VARIED_ROWS, _VARIED_TOKENS))
    return encoder.text_inputs(tokenizer.batch_decode(tokens.tolist()))


def made_up_pair(encoder: Encoder, unit: int, row: int, words: int, extra_views: int) -> Pair:
    draws, own_views = (VIEW_DRAWS, 0) if encoder.has_text else (PAIRED_VIEW_DRAWS, VIEWS_A_PAIR)
    return Pair(unit, row, _caption(max(0, row), words), unit, ((0.5,) * draws,) * (own_views + extra_views))


def _image(row: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(row).integers(0, 256, (8, 4 + 4 * (row % 7), 3), np.uint8))


def _caption(row: int, words: int) -> str:
    return str(row) + " a" * (words + row % 5)
