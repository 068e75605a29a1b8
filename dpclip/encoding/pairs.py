"""From training pairs to their embeddings, through the cache where layers are frozen."""

import copy
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from hashlib import sha256

import torch

from dpclip.data.stages import stage
from dpclip.data.units import Pair, Units
from dpclip.encoding.cache import FrozenLayers, KindOf, content_key, pieces, tower_states
from dpclip.encoding.pixels import Decoder, Pairs, PixelFeed, RowImages, ViewDecoder, explaining_dead_workers
from dpclip.gradients.tape import Tape
from dpclip.models import towers
from dpclip.models.encoder import Encoder, Inputs, bucket, concatenate
from dpclip.models.tuning import Tuning
from dpclip.utils import progress
from dpclip.utils.processes import World

_MOST_CAPTIONS = 1 << 20  # whose keys are remembered, in about 300 MB
_CHUNK = 1024  # captions to tokenise, or units to send out, at once


class CaptionKeys(dict[str, tuple[bytes, tuple[int, bool]]]):
    """Maps a caption to its key in the cache, and to its `Encoder.text_kind` in a pass of its own bucket."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def __missing__(self, caption: str) -> tuple[bytes, tuple[int, bool]]:
        self.learn([caption])
        return self[caption]

    def learn(self, captions: Iterable[str]) -> None:
        """Tokenise many captions at once, which is several times as quick as one by one."""
        if len(self) > _MOST_CAPTIONS:
            self.clear()
        encoder = self._encoder
        for some in pieces(list({caption for caption in captions if caption not in self}), _CHUNK):
            inputs = encoder.tokenised(some)
            ids, mask = inputs["input_ids"].numpy(), inputs.get("attention_mask")
            attended = [ids.shape[1]] * len(some) if mask is None else mask.sum(1).tolist()
            for caption, tokens, length, seen in zip(some, ids, encoder.lengths(inputs), attended, strict=True):
                size = min(bucket(length), len(tokens))
                key = sha256(seen.to_bytes(4) + tokens[:size].tobytes()).digest()
                self[caption] = key, (size, encoder.family.text != "causal" and seen < size)


class PairEncoder:
    """Embeds pairs. On images alone, a pair's last view stands for its "text" side.

    Args:
        tuning: The model, and what trains in it.
        feed: Decodes the images.
        frozen: Each side's frozen layers, from `frozen_layers`.
        autocast: Makes the context that sets a pass's precision.
        pairs_at_once: The most pairs that the caller gives in one call, unless both towers are cached whole.
        fixed_shapes: The caller gives exactly that many, all of one `kind_of`. Captions are padded to their bucket.
    """

    def __init__(
        self,
        tuning: Tuning,
        feed: PixelFeed,
        frozen: Mapping[str, FrozenLayers],
        autocast: Callable[[], AbstractContextManager[object]],
        pairs_at_once: int,
        *,
        fixed_shapes: bool = False,
    ) -> None:
        self.tuning, self.feed, self.frozen, self.autocast = tuning, feed, frozen, autocast
        self.pairs_at_once, self.fixed_shapes = pairs_at_once, fixed_shapes
        self._images_only = isinstance(feed.decoder, ViewDecoder)
        self._captions = CaptionKeys(tuning.encoder)
        self._image_keys: dict[Hashable, bytes] = {}  # for one step, since a file may change
        self._salt = uuid.uuid4()
        self._unfrozen: PairEncoder | None = None  # the one that `frozen_towers` made this from

    @property
    def is_fully_cached(self) -> bool:
        """Whether both towers' embeddings come from the cache."""
        return all(layers.depth is None and layers.store is not None for layers in self.frozen.values())

    @property
    def has_frozen_towers(self) -> bool:
        """Whether it treats towers that train as frozen."""
        return self._unfrozen is not None

    def frozen_towers(self, whole_towers: Mapping[str, FrozenLayers]) -> "PairEncoder":
        """Return a copy that treats these towers as frozen. It is valid until their weights change."""
        result = copy.copy(self)
        result.frozen = {**self.frozen, **whole_towers}
        result._unfrozen = copy.copy(self)
        result._unfrozen.fixed_shapes = True
        return result

    def reading(self, rows: RowImages) -> "PairEncoder":
        """Return a copy that takes its images from other data."""
        if self._unfrozen:
            return self._unfrozen.reading(rows).frozen_towers(self.frozen)
        feed = PixelFeed(Decoder(rows, self.tuning.encoder.image_processor, reduces=self.feed.decoder.reduces))
        return PairEncoder(self.tuning, feed, self.frozen, self.autocast, self.pairs_at_once)

    def kind_of(self, pairs: Sequence[Pair]) -> Hashable:
        """Return what decides the kernels of a fixed-shape text pass with these pairs, or None if none trains."""
        if self.frozen["text"].depth is None or self._images_only or not pairs:
            return None
        lengths, are_masked = zip(*(self._captions[pair.caption][1] for pair in pairs), strict=True)
        return max(lengths), any(are_masked)

    def preload(self, pairs: Iterable[Pair]) -> None:
        """Tokenise these pairs' captions together, to save time in `kind_of` and in the cache."""
        if not self._images_only and (self.fixed_shapes or self.frozen["text"].depth != 0):
            self._captions.learn(pair.caption for pair in pairs)

    def forget(self) -> None:
        """Free what is remembered of the pairs so far, which will not come again."""
        self._captions.clear()
        for layers in self.frozen.values():
            if layers.store:
                layers.store.forget()

    def prefetch(self, passes: Iterable[Sequence[Pair]], sides: Sequence[str] = ("image", "text")) -> None:
        """Prepare for a step's calls of `embed`, in their order: fill the cache, and start decoding images.

        What the cache lacks is encoded now, since a few misses in each call would cost a whole pass each.
        """
        passes = list(passes)
        self._image_keys.clear()
        for side in sides:
            self.frozen[side].unusable.clear()
            if (unfrozen := self._computed_by(side)) and self.frozen[side].store is None:
                unfrozen.prefetch(passes, [side])
            self._fill_cache(side, [pair for pairs in passes for pair in pairs])
        if "image" in sides and self.feed.workers and not self._computed_by("image"):
            self.feed.prefetch(self._images_to_decode(passes))

    def embed(self, pairs: Sequence[Pair], tape: Tape | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one pass's images as (pairs, 1 + views, width) and captions as (pairs, width), after any head.

        With no `tape`, this is the plain pass that the fast path is tested against, with no cache and no workers.
        """
        head = self.tuning.apply_head
        if self._images_only:  # both sides in one pass
            views = head("image", self._embed_views(pairs, slice(None), tape, use_feed=tape is not None), tape)
            return views[:, :-1], views[:, -1]
        images = head("image", self.tower("image", pairs, tape), tape)
        texts = head("text", self.tower("text", pairs, tape), tape)
        return images.unflatten(0, (len(pairs), -1)), texts

    def tower(self, side: str, pairs: Sequence[Pair], tape: Tape | None) -> torch.Tensor:
        """Return one side's embeddings before any head, as (inputs, width) in float32. The rest is as in `embed`."""
        encoder, frozen = self.tuning.encoder, self.frozen[side]
        if self._images_only:  # the feed expects only the image side's passes
            views = slice(-1) if side == "image" else slice(-1, None)
            return self._embed_views(pairs, views, tape, use_feed=tape is not None and side == "image").flatten(0, 1)
        is_uncached = side == "image" and frozen.store is None and not self._computed_by(side)
        uses_states = tape is not None and frozen.depth != 0 and not is_uncached
        with self.autocast():
            if uses_states and frozen.depth is None:
                stored = frozen.store.stacked(self._keys(side, pairs)) if frozen.store else None
                if stored is None:
                    return torch.cat(self._states(side, pairs))
                return stored.to(encoder.device, non_blocking=True)
            states = self._states(side, pairs) if uses_states else []
            texts = self._tokens(pairs, to_bucket=self.fixed_shapes) if side == "text" else None
            with self.tuning.cheaper_pass(side, tape, texts, fixed_shapes=self.fixed_shapes):
                if states and frozen.depth:
                    return towers.embed_from(encoder, side, frozen.depth, states, texts).float()
                return encoder.embed(side, texts or self._pixels(pairs, use_feed=tape is not None)).float()

    @torch.no_grad()
    @explaining_dead_workers()
    def embed_all(
        self, pairs: Sequence[Pair], sides: Sequence[str], world: World, title: str
    ) -> dict[str, torch.Tensor]:
        """Return the embeddings of any number of pairs by side, before any head, from passes of a fixed shape.

        Every process gives the same pairs, encodes a share and gets the whole. `title` names the progress bar.
        """
        own, embeddings = pairs[world.share(len(pairs))], {}
        for side in sides:
            if side == "text" and not self._images_only:
                self._captions.learn(pair.caption for pair in own)
            passes = self.frozen[side].passes(range(len(own)), self.pairs_at_once, self._kinds(side, own))
            rows = torch.empty(len(own), self.tuning.encoder.width, device=world.device)
            with self.tuning.unchanged_weights():
                self.prefetch([_at(own, places) for places in passes], [side])
                for places in progress.bar(passes, title, leave=False, delay=2, disable=not world.is_main):
                    real = torch.tensor(list(dict.fromkeys(places))).to(world.device, non_blocking=True)  # no dummies
                    rows.index_copy_(0, real, self.tower(side, _at(own, places), Tape())[: len(real)])
            embeddings[side] = world.gather(rows)
        return embeddings

    def complete_and_seal_cache(self, units: Units, world: World) -> None:
        """Cache every pair in the data's own order, and then write no more. Every process calls it.

        Selective release pays nothing for a rejected batch, so the cache must not show which batches were tried.
        """
        stores = {side: layers.store for side, layers in self.frozen.items() if layers.store}
        chunks = pieces(range(len(units)), _CHUNK) if stores else []
        for chunk in progress.bar(chunks, "Filling the cache", leave=False, delay=2, disable=not world.is_main):
            drawn = world.on_main(partial(_all_pairs, units, chunk))  # the main process draws the views
            own = list(map(Pair.from_json, drawn[world.share(len(drawn))]))
            self._image_keys.clear()
            self.preload(own)
            for side in stores:
                self.frozen[side].unusable.clear()
                self._fill_cache(side, own)
        for store in stores.values():
            store.seal()

    def _fill_cache(self, side: str, pairs: Sequence[Pair]) -> None:
        frozen = self.frozen[side]
        if frozen.store is None or not frozen.store.is_growing:
            return
        keys = self._keys(side, pairs)
        passes = frozen.passes(frozen.missing(keys), self.pairs_at_once, self._kinds(side, pairs))
        coming = [_at(pairs, places) for places in passes]
        if unfrozen := self._computed_by(side):
            unfrozen.prefetch(coming, [side])
        elif side == "image":
            self.feed.prefetch(coming)
        with self.autocast(), self.tuning.unchanged_weights():
            for places in stage(passes, f"Encoding {side}s"):
                if frozen.store.is_growing:
                    frozen.encode(keys, places, partial(self._compute_states, side, pairs))

    def _images_to_decode(self, passes: Sequence[Sequence[Pair]]) -> list[Pairs]:
        frozen = self.frozen["image"]
        if frozen.store is None:
            return list(map(tuple, passes))
        if frozen.store.is_growing:  # and so has them all by now
            return []
        return [
            _at(pairs, places)
            for pairs in passes
            for places in frozen.passes(frozen.missing(self._keys("image", pairs)), self.pairs_at_once, lambda _: None)
        ]

    def _states(self, side: str, pairs: Sequence[Pair]) -> list[torch.Tensor]:
        frozen, keys = self.frozen[side], self._keys(side, pairs)
        compute = partial(self._compute_states, side, pairs)
        states = frozen.states(keys, compute, self.pairs_at_once, self._kinds(side, pairs))
        if side == "image":
            self.feed.unreadable_rows |= {p.row for p, key in zip(pairs, keys, strict=True) if key in frozen.unusable}
        return [state.to(self.tuning.encoder.device, torch.float32, non_blocking=True) for state in states]

    def _compute_states(self, side: str, pairs: Sequence[Pair], places: Sequence[int]) -> Sequence[torch.Tensor]:
        some, depth = _at(pairs, places), self.frozen[side].depth
        if unfrozen := self._computed_by(side):
            return unfrozen.tower(side, some, Tape()).chunk(len(some))
        inputs = self._tokens(some, to_bucket=True) if side == "text" else self._pixels(some, use_feed=True)
        states = tower_states(self.tuning, side, depth, inputs)
        return torch.cat(list(states)).chunk(len(some)) if depth is None else states  # a pair's views stay together

    def _computed_by(self, side: str) -> "PairEncoder | None":
        """For a tower that is only treated as frozen: the encoder that has the cache of its lower layers."""
        return self._unfrozen if self._unfrozen and self._unfrozen.frozen[side].depth is not None else None

    def _tokens(self, pairs: Sequence[Pair], *, to_bucket: bool) -> Inputs:
        return self.tuning.encoder.text_inputs([pair.caption for pair in pairs], to_bucket=to_bucket)

    def _pixels(self, pairs: Sequence[Pair], *, use_feed: bool) -> Inputs:
        if use_feed:
            return self.feed.take(tuple(pairs), self.tuning.encoder.device)
        return concatenate(map(self.feed.decoder.inputs, pairs))

    def _embed_views(self, pairs: Sequence[Pair], views: slice, tape: Tape | None, *, use_feed: bool) -> torch.Tensor:
        pixels = self._pixels(pairs, use_feed=use_feed)["pixel_values"].unflatten(0, (len(pairs), -1))[:, views]
        with self.autocast(), self.tuning.cheaper_pass("image", tape):
            embeddings = self.tuning.encoder.embed("image", {"pixel_values": pixels.flatten(0, 1)})
        return embeddings.float().unflatten(0, (len(pairs), -1))

    def _kinds(self, side: str, pairs: Sequence[Pair]) -> KindOf:
        if side == "image" or self._images_only:
            return lambda _: None
        return lambda place: self._captions[pairs[place].caption][1]

    def _keys(self, side: str, pairs: Sequence[Pair]) -> list[bytes]:
        if side == "text":
            return [self._captions[pair.caption][0] for pair in pairs]
        known = self._image_keys.get
        return [known((pair.row, pair.views)) or self._image_key(pair) for pair in pairs]

    def _image_key(self, pair: Pair) -> bytes:
        decoder = self.feed.decoder
        # A missing file might turn up, so its key must mean nothing to other runs.
        digest = decoder.rows.image_digest(pair.row) or content_key(self._salt, pair.row)
        key = sha256(digest + f"{pair.views}{decoder.reduces}".encode()).digest()
        self._image_keys[pair.row, pair.views] = key
        return key


def _at(pairs: Sequence[Pair], places: Sequence[int]) -> Pairs:
    return tuple(pairs[place] for place in places)


def _all_pairs(units: Units, chunk: Sequence[int]) -> list[object]:
    return [pair.to_json() for unit in chunk for pair in units.all_pairs(unit)]
