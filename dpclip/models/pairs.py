"""From training pairs to their embeddings."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from PIL import Image
from tqdm.auto import tqdm

from dpclip.data.units import Pair
from dpclip.gradients.tape import Tape
from dpclip.models import towers
from dpclip.models.dual import Inputs, concatenate
from dpclip.models.tuning import Tuning

Autocast = Callable[[], AbstractContextManager[object]]


class PairImages(Protocol):
    def images(self, pair: Pair) -> list[Image.Image] | None: ...

    def image_key(self, pair: Pair) -> Hashable: ...


class PairEncoder:
    """Puts each pair through the towers. With no tape it uses the transformers forward pass."""

    def __init__(self, tuning: Tuning, source: PairImages, autocast: Autocast) -> None:
        self.tuning, self._source, self._autocast = tuning, source, autocast

    def prepare(self, pairs: Sequence[Pair], micro_batch: int) -> None:
        """Do ahead of a step what is better done for its whole batch."""

    def embed(self, pairs: Sequence[Pair], tape: Tape | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Images as (pairs, 1 + views, width) and captions as (pairs, width), in float32."""
        return self._images(pairs, tape), self._texts([pair.caption for pair in pairs], tape)

    def _images(self, pairs: Sequence[Pair], tape: Tape | None) -> torch.Tensor:
        encoder, inputs = self.tuning.encoder, concatenate(map(self._pixels, pairs))
        with self._autocast():
            embeddings = towers.embed_images(encoder, inputs, tape) if tape else encoder.embed_images(inputs)
        return embeddings.float().unflatten(0, (len(pairs), -1))

    def _texts(self, captions: Sequence[str], tape: Tape | None) -> torch.Tensor:
        encoder = self.tuning.encoder
        inputs = encoder.text_inputs(captions)
        with self._autocast():
            return (towers.embed_texts(encoder, inputs, tape) if tape else encoder.embed_texts(inputs)).float()

    def _pixels(self, pair: Pair) -> Inputs:
        images = self._source.images(pair)
        inputs = self.tuning.encoder.image_inputs(images or [Image.new("RGB", (32, 32))] * (1 + len(pair.views)))
        if images is None:  # so it is dropped like any pair whose embedding is not finite
            inputs["pixel_values"] = torch.full_like(inputs["pixel_values"], torch.nan)
        return inputs


class HeadPairEncoder(PairEncoder):
    """For `--tune head`: an input passes the frozen towers when first drawn, and is then kept in memory."""

    def __init__(self, tuning: Tuning, source: PairImages, autocast: Autocast) -> None:
        super().__init__(tuning, source, autocast)
        self._frozen_images: dict[Hashable, torch.Tensor] = {}
        self._frozen_texts: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def prepare(self, pairs: Sequence[Pair], micro_batch: int) -> None:
        by_key = {self._source.image_key(pair): pair for pair in pairs}
        keys = [key for key in by_key if key not in self._frozen_images]
        captions = [text for text in dict.fromkeys(p.caption for p in pairs) if text not in self._frozen_texts]
        if not keys and not captions:
            return
        with tqdm(desc="Encoding", total=len(keys) + len(captions), leave=False, delay=2) as bar:
            for start in range(0, max(len(keys), len(captions)), micro_batch):
                some_keys, some_captions = (
                    keys[start : start + micro_batch],
                    captions[start : start + micro_batch],
                )
                if some_keys:
                    images = self._images([by_key[key] for key in some_keys], Tape()).cpu()
                    self._frozen_images.update(zip(some_keys, images, strict=True))
                if some_captions:
                    texts = self._texts(some_captions, Tape()).cpu()
                    self._frozen_texts.update(zip(some_captions, texts, strict=True))
                bar.update(len(some_keys) + len(some_captions))

    def embed(self, pairs: Sequence[Pair], tape: Tape | None) -> tuple[torch.Tensor, torch.Tensor]:
        if tape is None:
            images, texts = super().embed(pairs, None)
        else:
            self.prepare(pairs, len(pairs))
            device = self.tuning.encoder.device
            images = torch.stack([self._frozen_images[self._source.image_key(pair)] for pair in pairs]).to(device)
            texts = torch.stack([self._frozen_texts[pair.caption] for pair in pairs]).to(device)
        return self.tuning.through_head("image", images, tape), self.tuning.through_head("text", texts, tape)


def pair_encoder(tuning: Tuning, source: PairImages, autocast: Autocast) -> PairEncoder:
    return (HeadPairEncoder if tuning.head_maps else PairEncoder)(tuning, source, autocast)
