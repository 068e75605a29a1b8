"""A model that only embeds. Nothing here feeds a guarantee, so passes take whatever shape is quickest."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from dpclip.config.model import ModelSettings
from dpclip.data.images import Unreadable, as_loaded, load
from dpclip.data.readers.text import storable
from dpclip.data.stages import in_threads
from dpclip.encoding.preprocessing import Preprocessing
from dpclip.gradients.tape import Tape
from dpclip.models.encoder import Encoder, Inputs, concatenate
from dpclip.models.loading import load_encoder
from dpclip.utils.devices import default_micro_batch, exact_float32
from dpclip.utils.errors import UserError, explaining

if TYPE_CHECKING:
    from dpclip.models.tuning import Tuning

Item = TypeVar("Item")
ImageSource = str | os.PathLike[str] | bytes | Image.Image
Vectors = NDArray[np.float32]
_FEW = {"image": 8, "text": 64}  # inputs that do not repay the search for short cuts
_IMAGES_DECODED_AT_ONCE, _TEXTS_SORTED_AT_ONCE = 128, 8192
_TRIED_TEXT = "a red shoe and 2 green things"
_IMAGE_SETTINGS = (
    "resample",
    "do_center_crop",
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "image_mean",
    "image_std",
)
_TOKENS_FOR_AN_IMAGE = 32  # in sizing a pass of texts


class Model:
    """A release, or any other model that dpclip loads, which embeds as `dpclip embed` does. Threads may share it.

    Args:
        model: A folder or a Hub id.
        device: By default, a GPU if there is one.
        **settings: `revision`, `allow_bin`, `image_size`, `long_text` or `micro_batch_size`, as in `DPConfig`.

    Example:
        model = Model("runs/mine/model")
        cosines = model.embed_texts(["a red shoe"]) @ model.embed_images(["1.jpg", "2.jpg"]).T
    """

    def __init__(
        self, model: str | os.PathLike[str], device: str | torch.device | None = None, **settings: Any
    ) -> None:
        settings["model"] = model
        self.settings = own = ModelSettings(**settings)
        self.encoder = load_encoder(own.model, image_size=own.image_size, any_kind=True, how=own)
        self.encoder.model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.fingerprints = self.encoder.fingerprints()
        self.preprocessing = {side: _preprocessing(self.encoder, side) for side in self.encoder.sides}
        self._at_once = own.micro_batch_size or default_micro_batch(self.encoder.device)
        self._halves = Preprocessing.of(self.encoder.image_processor)
        self._tried: set[str] = set()
        self._lock = threading.Lock()  # the tokenizer and the short cuts both hold state

    def embed_images(self, images: ImageSource | Iterable[ImageSource]) -> Vectors:
        """Return a row of length 1 for each path, file's bytes or Pillow image. One image alone gives one vector."""
        if isinstance(images, str | os.PathLike | bytes | Image.Image):
            return self.embed_images([images])[0]
        return self.embed_read(_opened, list(images))

    def embed_read(self, read: Callable[[Item], Image.Image | None], items: Sequence[Item]) -> Vectors:
        """Embed the RGB image that `read` gives for each item. It runs in threads, and None gives a row of NaN."""
        embeddings = torch.full((len(items), self.encoder.width), torch.nan, device=self.encoder.device)
        for start in range(0, len(items), at_once := max(self._at_once, _IMAGES_DECODED_AT_ONCE)):
            decoded = in_threads(lambda item: self._pixels(read(item)), items[start : start + at_once])
            readable = [(place, inputs) for place, inputs in enumerate(decoded, start) if inputs]
            with self._passes("image", len(items)) as embed:
                for first in range(0, len(readable), self._at_once):
                    places, parts = zip(*readable[first : first + self._at_once], strict=True)
                    inputs = concatenate(parts)
                    if self._halves:
                        inputs["pixel_values"] = self._halves.normalised(inputs["pixel_values"].to(embeddings.device))
                    embeddings[list(places)] = embed(inputs)
        return functional.normalize(embeddings).cpu().numpy()

    def _pixels(self, image: Image.Image | None) -> Inputs | None:
        if image is None:
            return None
        return {"pixel_values": self._halves.resized(image)} if self._halves else self.encoder.image_inputs([image])

    def embed_texts(self, texts: str | Iterable[str], long_text: str | None = None) -> Vectors:
        """Return a row of length 1 for each text, or one vector for one text. `long_text` replaces the setting."""
        if isinstance(texts, str):
            return self.embed_texts([texts], long_text)[0]
        encoder, texts = self.encoder, list(texts)
        long_text = ModelSettings(long_text=long_text).long_text if long_text else self.settings.long_text
        if not encoder.has_text:
            raise UserError(f"{encoder.name} has no text tower. Give it images, or use a CLIP or SigLIP.")
        for other in (text for text in texts if not isinstance(text, str)):
            raise UserError(f"{other!r:.60} is no text. Give strings, and leave out the missing ones.")
        sums = torch.zeros(len(texts), encoder.width, device=encoder.device)
        for start in range(0, len(texts), _TEXTS_SORTED_AT_ONCE):
            with self._passes("text", len(texts)) as embed:
                split, some = encoder.splitter(long_text), texts[start : start + _TEXTS_SORTED_AT_ONCE]
                windows = [(place, own) for place, text in enumerate(some, start) for own in split(storable(text))]
                owners, tokens = torch.tensor([own[0] for own in windows]), encoder.tokenised([w[1] for w in windows])
                lengths, order = torch.tensor(encoder.lengths(tokens)).clamp(min=1).sort(descending=True, stable=True)
                while len(order):  # texts of like length share a pass, so that little of it is padding
                    length = int(lengths[-len(order)])
                    places, order = order.tensor_split([max(1, self._at_once * _TOKENS_FOR_AN_IMAGE // length)])
                    inputs = {name: tensor[places, :length] for name, tensor in tokens.items()}
                    sums.index_add_(0, owners[places].to(sums.device), embed(inputs))
        return functional.normalize(sums).cpu().numpy()

    @contextmanager
    def _passes(self, side: str, count: int) -> Iterator[Callable[[Inputs], torch.Tensor]]:
        """Yield the tower's forward pass, with short cuts if `count` inputs are worth them."""
        with self._lock, torch.no_grad(), exact_float32(self.encoder.device):
            if count <= _FEW[side]:
                yield partial(self.encoder.embed, side)
                return
            if side not in self._tried:
                self._tuning.find_shortcuts([side])
                self._tried.add(side)
            with self._tuning.unchanged_weights():
                yield partial(self._cheaper_pass, side)

    def _cheaper_pass(self, side: str, inputs: Inputs) -> torch.Tensor:
        with self._tuning.cheaper_pass(side, Tape(), inputs if side == "text" else None):
            return self.encoder.embed(side, inputs)

    @cached_property
    def _tuning(self) -> "Tuning":
        from dpclip.models.tuning import Tuning  # with peft, which one query should not wait for

        return Tuning(self.encoder)


def _preprocessing(encoder: Encoder, side: str) -> list[float]:
    """What weights do not show: a text's tokens, or settings, since pixels differ between transformers' backends."""
    if side == "text":
        return encoder.text_inputs([_TRIED_TEXT])["input_ids"][0].tolist()
    settings = [getattr(encoder.image_processor, name, None) or 0 for name in _IMAGE_SETTINGS]
    sizes = [getattr(encoder.image_processor, name, None) or {} for name in ("size", "crop_size")]
    sides = [size.get(side) or 0 for size in sizes for side in ("shortest_edge", "height", "width")]
    return np.hstack([sides, *settings]).astype(float).round(6).tolist()


def _opened(source: ImageSource) -> Image.Image:
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise UserError(f"A {type(source).__name__} is no image. Give a path, a file's bytes or a Pillow image.")
    name = f"the image {source}" if isinstance(source, str | os.PathLike) else "an image"
    with explaining((OSError, ValueError, Unreadable), f"Cannot read {name}", "Give a whole image file."):
        if isinstance(source, Image.Image):
            return as_loaded(source)
        return load(source if isinstance(source, bytes) else Path(source).expanduser().read_bytes())
