"""From training pairs to their embeddings."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial

import torch
from tqdm.auto import tqdm

from dpclip.data.units import Pair
from dpclip.gradients.tape import Tape
from dpclip.models import towers
from dpclip.models.dual import DualEncoder, concatenate
from dpclip.models.frozen import FrozenLayers, content_key, pieces
from dpclip.models.pixels import Decoder, Pairs, PixelFeed, RowImages
from dpclip.models.tuning import Tuning
from dpclip.team import Team

Autocast = Callable[[], AbstractContextManager[object]]
_REMEMBERED_CAPTIONS = 1 << 16


class PairEncoder:
    """A tower sees `pairs_at_once` pairs at most, if `embed` is given no more or `is_looked_up`."""

    def __init__(
        self,
        tuning: Tuning,
        feed: PixelFeed,
        frozen: Mapping[str, FrozenLayers],
        autocast: Autocast,
        pairs_at_once: int,
    ) -> None:
        self.tuning, self.feed, self.frozen, self._autocast = tuning, feed, frozen, autocast
        self.pairs_at_once = pairs_at_once
        self._own_name = uuid.uuid4()
        self._caption_key = lru_cache(_REMEMBERED_CAPTIONS)(partial(_caption_key, tuning.encoder))

    @property
    def is_looked_up(self) -> bool:
        """Whether both towers' embeddings come from the cache."""
        return all(layers.depth is None and layers.store for layers in self.frozen.values())

    def reading(self, rows: RowImages) -> "PairEncoder":
        """The same for the rows of other data."""
        feed = PixelFeed(Decoder(rows, self.tuning.encoder.processor.image_processor))
        return PairEncoder(self.tuning, feed, self.frozen, self._autocast, self.pairs_at_once)

    def expect(self, passes: Iterable[Sequence[Pair]]) -> None:
        """Announce a step's calls of `embed`, in order, so that its images can be decoded ahead."""
        for layers in self.frozen.values():
            if layers.store:
                layers.store.refresh()
        if self.feed.workers:
            self.feed.expect(self._images_to_decode(passes))

    def embed(self, pairs: Sequence[Pair], tape: Tape) -> tuple[torch.Tensor, torch.Tensor]:
        """Images as (pairs, 1 + views, width) and captions as (pairs, width), in float32."""
        return self._through_heads(self.tower("image", pairs, tape), self.tower("text", pairs, tape), tape)

    def embed_plainly(self, pairs: Sequence[Pair]) -> tuple[torch.Tensor, torch.Tensor]:
        """The same by the transformers forward pass, with no cache and no workers."""
        embeddings = self.towers_plainly(pairs)
        return self._through_heads(embeddings["image"], embeddings["text"], None)

    def tower(self, side: str, pairs: Sequence[Pair], tape: Tape) -> torch.Tensor:
        """One side's embeddings before any head map, as (inputs, width) in float32."""
        with self._autocast():
            if side == "image":
                return self._images(tuple(pairs), tape).float()
            return self._texts([pair.caption for pair in pairs], tape).float()

    def fill_cache(self, side: str, pairs: Sequence[Pair]) -> None:
        """As `tower` does, without running the layers above the cached ones."""
        with self._autocast():
            if side == "image":
                self._image_states(pairs)
            else:
                self._text_states([pair.caption for pair in pairs])

    def towers_plainly(self, pairs: Sequence[Pair]) -> dict[str, torch.Tensor]:
        encoder = self.tuning.encoder
        with self._autocast():
            images = encoder.embed_images(concatenate(map(self.feed.decoder.inputs, pairs)))
            texts = encoder.embed_texts(encoder.text_inputs([pair.caption for pair in pairs]))
        return {"image": images.float(), "text": texts.float()}

    @torch.no_grad()
    def survey(self, pairs: Sequence[Pair], sides: Sequence[str], team: Team, title: str) -> dict[str, torch.Tensor]:
        """`tower` of any number of pairs, for each of `sides`. Each process encodes a share, and all get the whole."""
        passes = pieces(pairs[team.share(len(pairs))], self.pairs_at_once)
        self.expect(passes if "image" in sides else [])
        parts = {side: [torch.zeros(0, self.tuning.width, device=team.device)] for side in sides}
        for some in tqdm(passes, title, leave=False, delay=2, disable=not team.is_main):
            for side in sides:
                parts[side].append(self.tower(side, some, Tape()))
        return {side: team.gather(torch.cat(parts.pop(side))) for side in sides}

    def _through_heads(
        self, images: torch.Tensor, texts: torch.Tensor, tape: Tape | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        images = images.unflatten(0, (len(texts), -1))
        return self.tuning.through_head("image", images, tape), self.tuning.through_head("text", texts, tape)

    def _images(self, pairs: Pairs, tape: Tape) -> torch.Tensor:
        encoder, frozen = self.tuning.encoder, self.frozen["image"]
        if frozen.store is None:
            return towers.embed_images(encoder, self.feed.take(pairs), tape)
        states = self._on_device(self._image_states(pairs))
        return torch.cat(states) if frozen.depth is None else towers.finish_images(encoder, states, frozen.depth, tape)

    def _image_states(self, pairs: Sequence[Pair]) -> list[torch.Tensor]:
        encoder, frozen, slots = self.tuning.encoder, self.frozen["image"], 1 + len(pairs[0].views)

        def compute(places: Sequence[int]) -> Sequence[torch.Tensor]:
            inputs = self.feed.take(tuple(pairs[place] for place in places))
            if frozen.depth is None:
                return towers.embed_images(encoder, inputs, Tape()).split(slots)
            return towers.image_states(encoder, inputs, frozen.depth)

        return frozen.states(list(map(self._image_key, pairs)), compute, self.pairs_at_once)

    def _texts(self, captions: Sequence[str], tape: Tape) -> torch.Tensor:
        encoder, frozen = self.tuning.encoder, self.frozen["text"]
        if frozen.depth == 0:
            return towers.embed_texts(encoder, encoder.text_inputs(captions), tape)
        states = self._on_device(self._text_states(captions))
        if frozen.depth is None:
            return torch.cat(states)
        return towers.finish_texts(encoder, encoder.text_inputs(captions), states, frozen.depth, tape)

    def _text_states(self, captions: Sequence[str]) -> list[torch.Tensor]:
        encoder, frozen = self.tuning.encoder, self.frozen["text"]

        def compute(places: Sequence[int]) -> Sequence[torch.Tensor]:
            inputs = encoder.text_inputs([captions[place] for place in places])
            if frozen.depth is None:
                return towers.embed_texts(encoder, inputs, Tape()).split(1)
            return towers.text_states(encoder, inputs, frozen.depth)

        return frozen.states(list(map(self._caption_key, captions)), compute, self.pairs_at_once)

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

        return [tuple(new) for pairs in passes for new in pieces(list(filter(is_new, pairs)), self.pairs_at_once)]


def _caption_key(encoder: DualEncoder, caption: str) -> bytes:
    return content_key({name: tensor.tolist() for name, tensor in encoder.text_inputs([caption]).items()})
