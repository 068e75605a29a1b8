"""From training pairs to their embeddings."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial

import torch

from dpclip.data.units import Pair
from dpclip.gradients.tape import Tape
from dpclip.models import towers
from dpclip.models.dual import DualEncoder, concatenate
from dpclip.models.frozen import FrozenLayers, content_key
from dpclip.models.pixels import Pairs, PixelFeed
from dpclip.models.tuning import Tuning

Autocast = Callable[[], AbstractContextManager[object]]
_REMEMBERED_CAPTIONS = 1 << 16


class PairEncoder:
    def __init__(self, tuning: Tuning, feed: PixelFeed, frozen: Mapping[str, FrozenLayers], autocast: Autocast) -> None:
        self.tuning, self.feed, self.frozen, self._autocast = tuning, feed, frozen, autocast
        self._own_name = uuid.uuid4()
        self._caption_key = lru_cache(_REMEMBERED_CAPTIONS)(partial(_caption_key, tuning.encoder))

    def expect(self, passes: Iterable[Sequence[Pair]]) -> None:
        """Announce a step's calls of `embed`, in order, so that its images can be decoded ahead."""
        for layers in self.frozen.values():
            if layers.store:
                layers.store.refresh()
        if self.feed.workers:
            self.feed.expect(self._images_to_decode(passes))

    def embed(self, pairs: Sequence[Pair], tape: Tape) -> tuple[torch.Tensor, torch.Tensor]:
        """Images as (pairs, 1 + views, width) and captions as (pairs, width), in float32."""
        with self._autocast():
            images, texts = self._images(tuple(pairs), tape), self._texts([pair.caption for pair in pairs], tape)
        return self._through_heads(images, texts, tape)

    def embed_plainly(self, pairs: Sequence[Pair]) -> tuple[torch.Tensor, torch.Tensor]:
        """The same by the transformers forward pass, with no cache and no workers."""
        encoder = self.tuning.encoder
        with self._autocast():
            images = encoder.embed_images(concatenate(map(self.feed.decoder.inputs, pairs)))
            texts = encoder.embed_texts(encoder.text_inputs([pair.caption for pair in pairs]))
        return self._through_heads(images, texts, None)

    def _through_heads(
        self, images: torch.Tensor, texts: torch.Tensor, tape: Tape | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        images, texts = images.float().unflatten(0, (len(texts), -1)), texts.float()
        return self.tuning.through_head("image", images, tape), self.tuning.through_head("text", texts, tape)

    def _images(self, pairs: Pairs, tape: Tape) -> torch.Tensor:
        encoder, frozen = self.tuning.encoder, self.frozen["image"]
        if frozen.store is None:
            return towers.embed_images(encoder, self.feed.take(pairs), tape)
        slots = 1 + len(pairs[0].views)

        def compute(places: list[int]) -> Sequence[torch.Tensor]:
            inputs = self.feed.take(tuple(pairs[place] for place in places))
            if frozen.depth is None:
                return towers.embed_images(encoder, inputs, tape).split(slots)
            return towers.image_states(encoder, inputs, frozen.depth)

        states = self._on_device(frozen.states(list(map(self._image_key, pairs)), compute))
        return torch.cat(states) if frozen.depth is None else towers.finish_images(encoder, states, frozen.depth, tape)

    def _texts(self, captions: Sequence[str], tape: Tape) -> torch.Tensor:
        encoder, frozen = self.tuning.encoder, self.frozen["text"]
        if frozen.depth == 0:
            return towers.embed_texts(encoder, encoder.text_inputs(captions), tape)

        def compute(places: list[int]) -> Sequence[torch.Tensor]:
            inputs = encoder.text_inputs([captions[place] for place in places])
            if frozen.depth is None:
                return towers.embed_texts(encoder, inputs, tape).split(1)
            return towers.text_states(encoder, inputs, frozen.depth)

        states = self._on_device(frozen.states(list(map(self._caption_key, captions)), compute))
        if frozen.depth is None:
            return torch.cat(states)
        return towers.finish_texts(encoder, encoder.text_inputs(captions), states, frozen.depth, tape)

    def _on_device(self, states: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self.tuning.encoder.device
        return [state.to(device, torch.float32, non_blocking=True) for state in states]

    def _image_key(self, pair: Pair) -> bytes:
        # A missing file might turn up, so its key must mean nothing to other runs.
        return content_key(self.feed.decoder.rows.image_digest(pair.row) or (self._own_name, pair.row), pair.views)

    def _images_to_decode(self, passes: Iterable[Sequence[Pair]]) -> list[Pairs]:
        store = self.frozen["image"].store
        if store is None:
            return list(map(tuple, passes))
        seen: set[bytes] = set()

        def is_new(pair: Pair) -> bool:
            key = self._image_key(pair)
            new = key not in store and key not in seen
            seen.add(key)
            return new

        return [new_pairs for pairs in passes if (new_pairs := tuple(filter(is_new, pairs)))]


def _caption_key(encoder: DualEncoder, caption: str) -> bytes:
    return content_key({name: tensor.tolist() for name, tensor in encoder.text_inputs([caption]).items()})
