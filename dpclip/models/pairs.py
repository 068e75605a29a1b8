"""From training pairs to their embeddings."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial

import torch
from tqdm.auto import tqdm

from dpclip.data.units import Pair
from dpclip.distributed import World, is_main
from dpclip.gradients.tape import Tape
from dpclip.models import towers
from dpclip.models.dual import DualEncoder, concatenate
from dpclip.models.frozen import FrozenLayers, content_key, tower_states
from dpclip.models.pixels import Decoder, Pairs, PixelFeed, RowImages
from dpclip.models.tuning import Tuning

Autocast = Callable[[], AbstractContextManager[object]]
_REMEMBERED_CAPTIONS = 1 << 16


class PairEncoder:
    """A tower sees `pairs_at_once` pairs at most, if `embed` is given no more or `is_looked_up`.

    With `fixed_shapes`, the caller gives it exactly that many, all of one `kind_of`.
    """

    def __init__(
        self,
        tuning: Tuning,
        feed: PixelFeed,
        frozen: Mapping[str, FrozenLayers],
        autocast: Autocast,
        pairs_at_once: int,
        *,
        fixed_shapes: bool = False,
    ) -> None:
        self.tuning, self.feed, self.frozen, self.autocast = tuning, feed, frozen, autocast
        self.pairs_at_once, self.fixed_shapes = pairs_at_once, fixed_shapes
        self._own_name = uuid.uuid4()
        self._key_and_bucket = lru_cache(_REMEMBERED_CAPTIONS)(partial(_key_and_bucket, tuning.encoder))

    @property
    def is_looked_up(self) -> bool:
        """Whether both towers' embeddings come from the cache."""
        return all(layers.depth is None and layers.store is not None for layers in self.frozen.values())

    def kind_of(self, pairs: Sequence[Pair]) -> int:
        """The length of a text pass of fixed shape that has these pairs, where that can vary and trains."""
        if self.frozen["text"].depth is None:
            return 0
        return max((self._bucket("text", pair) for pair in pairs), default=0)

    def reading(self, rows: RowImages) -> "PairEncoder":
        """The same for the rows of other data."""
        feed = PixelFeed(Decoder(rows, self.tuning.encoder.processor.image_processor))
        return PairEncoder(self.tuning, feed, self.frozen, self.autocast, self.pairs_at_once)

    def expect(self, passes: Iterable[Sequence[Pair]], sides: Sequence[str] = ("image", "text")) -> None:
        """Announce a step's calls of `embed`, in order, so that its images can be decoded ahead.

        What the cache lacks is encoded now: a few misses in each call would cost a whole pass each.
        """
        passes = list(passes)
        for side in sides:
            self.frozen[side].refresh()
            self.fill_cache(side, [pair for pairs in passes for pair in pairs])
        if "image" in sides and self.feed.workers:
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
        with self.autocast():
            return (self._images if side == "image" else self._texts)(pairs, tape).float()

    def fill_cache(self, side: str, pairs: Sequence[Pair]) -> None:
        """As `tower` does, without running the layers above the cached ones."""
        frozen = self.frozen[side]
        if frozen.store is None or not frozen.store.is_growing:
            return
        keys = self._keys(side, pairs)
        passes = frozen.passes(frozen.missing(keys), self.pairs_at_once, partial(self._kind_at, side, pairs))
        if side == "image":
            self.feed.expect([tuple(pairs[place] for place in places) for places in passes])
        with self.autocast():
            for places in tqdm(passes, f"Encoding {side}s", leave=False, delay=2, disable=not is_main()):
                if frozen.store.is_growing:
                    frozen.encode(keys, places, partial(self._compute, side, pairs))

    def towers_plainly(self, pairs: Sequence[Pair]) -> dict[str, torch.Tensor]:
        encoder = self.tuning.encoder
        with self.autocast():
            images = encoder.embed_images(concatenate(map(self.feed.decoder.inputs, pairs)))
            texts = encoder.embed_texts(encoder.text_inputs([pair.caption for pair in pairs]))
        return {"image": images.float(), "text": texts.float()}

    @torch.no_grad()
    def survey(self, pairs: Sequence[Pair], sides: Sequence[str], world: World, title: str) -> dict[str, torch.Tensor]:
        """`tower` of any number of pairs, for each of `sides`, in passes of a fixed shape.

        Each process encodes a share, and all get the whole.
        """
        own, surveyed = pairs[world.share(len(pairs))], {}
        for side in sides:
            members = self.frozen[side].passes(range(len(own)), self.pairs_at_once, partial(self._kind_at, side, own))
            passes = [[own[place] for place in places] for places in members]
            self.expect(passes, [side])
            rows = torch.empty(len(own), self.tuning.width, device=world.device)
            for i, some in enumerate(tqdm(passes, title, leave=False, delay=2, disable=not world.is_main)):
                real = len(set(members[i]))
                rows[members[i][:real]] = self.tower(side, some, Tape())[:real]
            surveyed[side] = world.gather(rows)
        return surveyed

    def _through_heads(
        self, images: torch.Tensor, texts: torch.Tensor, tape: Tape | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        images = images.unflatten(0, (len(texts), -1))
        return self.tuning.through_head("image", images, tape), self.tuning.through_head("text", texts, tape)

    def _images(self, pairs: Sequence[Pair], tape: Tape) -> torch.Tensor:
        encoder, frozen = self.tuning.encoder, self.frozen["image"]
        if frozen.store is None:
            return towers.embed_images(encoder, self.feed.take(tuple(pairs)), tape)
        states = self._states("image", pairs)
        return torch.cat(states) if frozen.depth is None else towers.finish_images(encoder, states, frozen.depth, tape)

    def _texts(self, pairs: Sequence[Pair], tape: Tape) -> torch.Tensor:
        encoder, depth = self.tuning.encoder, self.frozen["text"].depth
        if depth is None:
            return torch.cat(self._states("text", pairs))
        inputs = encoder.text_inputs([pair.caption for pair in pairs])
        inputs = towers.cut_texts(encoder, inputs, to_bucket=self.fixed_shapes)
        if depth == 0:
            return towers.embed_texts(encoder, inputs, tape)
        return towers.finish_texts(encoder, inputs, self._states("text", pairs), depth, tape)

    def _states(self, side: str, pairs: Sequence[Pair]) -> list[torch.Tensor]:
        frozen, keys = self.frozen[side], self._keys(side, pairs)
        compute, kind_at = partial(self._compute, side, pairs), partial(self._kind_at, side, pairs)
        states = frozen.states(keys, compute, self.pairs_at_once, kind_at)
        if side == "image":
            self.feed.unreadable_rows |= {p.row for p, key in zip(pairs, keys, strict=True) if key in frozen.unusable}
        return [state.to(self.tuning.encoder.device, torch.float32, non_blocking=True) for state in states]

    def _compute(self, side: str, pairs: Sequence[Pair], places: Sequence[int]) -> Sequence[torch.Tensor]:
        encoder, depth, some = self.tuning.encoder, self.frozen[side].depth, tuple(pairs[place] for place in places)
        if side == "text":
            return tower_states(encoder, side, depth, encoder.text_inputs([pair.caption for pair in some]))
        states = tower_states(encoder, side, depth, self.feed.take(some))
        return torch.cat(list(states)).chunk(len(some)) if depth is None else states  # a pair's views stay together

    def _kind_at(self, side: str, pairs: Sequence[Pair], place: int) -> int:
        return self._bucket(side, pairs[place])

    def _bucket(self, side: str, pair: Pair) -> int:
        return self._key_and_bucket(pair.caption)[1] if side == "text" and self.tuning.encoder.is_clip else 0

    def _keys(self, side: str, pairs: Sequence[Pair]) -> list[bytes]:
        if side == "text":
            return [self._key_and_bucket(pair.caption)[0] for pair in pairs]
        # A missing file might turn up, so its key must mean nothing to other runs.
        digest = self.feed.decoder.rows.image_digest
        return [content_key(digest(pair.row) or (self._own_name, pair.row), pair.views) for pair in pairs]

    def _images_to_decode(self, passes: Sequence[Sequence[Pair]]) -> list[Pairs]:
        frozen = self.frozen["image"]
        if frozen.store is None:
            return list(map(tuple, passes))
        if frozen.store.is_growing:
            return []
        return [
            tuple(pairs[place] for place in places)
            for pairs in passes
            for places in frozen.passes(frozen.missing(self._keys("image", pairs)), self.pairs_at_once)
        ]


def _key_and_bucket(encoder: DualEncoder, caption: str) -> tuple[bytes, int]:
    inputs = encoder.text_inputs([caption])
    return content_key({name: x.tolist() for name, x in inputs.items()}), towers.text_bucket(encoder, inputs)
