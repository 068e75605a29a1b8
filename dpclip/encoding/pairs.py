"""What a caption's tokens decide: its key in the cache, and the kind of pass that it may share."""

import copy
import hashlib
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from hashlib import sha256

import torch

from dpclip.data.units import Pair, Units
from dpclip.encoding.cache import FrozenLayers, content_key, pieces, tower_states
from dpclip.encoding.pixels import Decoder, Pairs, PixelFeed, RowImages, ViewDecoder, explaining_dead_workers
from dpclip.gradients.tape import Tape
from dpclip.models import towers
from dpclip.models.encoder import Encoder, Inputs, bucket, concatenate
from dpclip.models.tuning import Tuning
from dpclip.utils import progress
from dpclip.utils.processes import World, is_main

Kind = tuple[int, bool]  # as `Encoder.text_kind` gives it
_MOST_REMEMBERED, _AT_ONCE = 1 << 20, 1024  # about 300 MB


class CaptionKeys(dict[str, tuple[bytes, Kind]]):
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def __missing__(self, caption: str) -> tuple[bytes, Kind]:
        self.learn([caption])
        return self[caption]

    def learn(self, captions: Iterable[str]) -> None:
        """Tokenising many at once is several times as quick."""
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        encoder, new = self._encoder, list({caption for caption in captions if caption not in self})
        for some in (new[start : start + _AT_ONCE] for start in range(0, len(new), _AT_ONCE)):
            inputs = encoder.tokenised(some)
            ids, mask = inputs["input_ids"].numpy(), inputs.get("attention_mask")
            attended = [ids.shape[1]] * len(some) if mask is None else mask.sum(1).tolist()
            for caption, own, length, seen in zip(some, ids, encoder.lengths(inputs), attended, strict=True):
                size = min(bucket(length), len(own))
                key = hashlib.sha256(seen.to_bytes(4) + own[:size].tobytes()).digest()
                self[caption] = key, (size, encoder.family.text != "causal" and seen < size)


Autocast = Callable[[], AbstractContextManager[object]]
_UNITS_AT_ONCE = 1024


class PairEncoder:
    """A tower sees `pairs_at_once` pairs at most, if `embed` is given no more or `is_fully_cached`.

    With `fixed_shapes`, the caller gives it exactly that many, all of one `kind_of`. Where a pair is two views of
    an image, its last view stands for the "text" side, and the others are the "image" side.
    """

    _moving: "PairEncoder | None" = None  # see `frozen_towers`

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
        self._captions = CaptionKeys(tuning.encoder)
        self._image_keys: dict[Hashable, bytes] = {}  # for one step, since a file may change
        self._pairs_views = isinstance(feed.decoder, ViewDecoder)

    @property
    def is_fully_cached(self) -> bool:
        """Whether both towers' embeddings come from the cache."""
        return all(layers.depth is None and layers.store is not None for layers in self.frozen.values())

    @property
    def has_frozen_towers(self) -> bool:
        return self._moving is not None

    def frozen_towers(self, whole_towers: Mapping[str, FrozenLayers]) -> "PairEncoder":
        """The same, with the towers that train taken as frozen. It is good until their weights change."""
        resting, moving = copy.copy(self), copy.copy(self)
        resting.frozen, resting._moving, moving.fixed_shapes = {**self.frozen, **whole_towers}, moving, True
        return resting

    def preload(self, pairs: Iterable[Pair]) -> None:
        """Saves time before many calls of `kind_of`, or of the cache."""
        if not self._pairs_views and (self.fixed_shapes or self.frozen["text"].depth != 0):
            self._captions.learn(pair.caption for pair in pairs)

    def forget(self) -> None:
        """Free what is remembered of the pairs so far, which will not come again."""
        self._captions.clear()
        for store in filter(None, (layers.store for layers in self.frozen.values())):
            store.forget()

    def kind_of(self, pairs: Sequence[Pair]) -> Hashable:
        """Of a text pass of fixed shape that has these pairs, where that trains."""
        if self.frozen["text"].depth is None or self._pairs_views or not pairs:
            return None
        lengths, are_masked = zip(*(self._captions[pair.caption][1] for pair in pairs), strict=True)
        return max(lengths), any(are_masked)

    def reading(self, rows: RowImages) -> "PairEncoder":
        """The same for the rows of other data."""
        if self._moving:
            return self._moving.reading(rows).frozen_towers(self.frozen)
        feed = PixelFeed(Decoder(rows, self.tuning.encoder.image_processor, reduces=self.feed.decoder.reduces))
        return PairEncoder(self.tuning, feed, self.frozen, self.autocast, self.pairs_at_once)

    def expect(self, passes: Iterable[Sequence[Pair]], sides: Sequence[str] = ("image", "text")) -> None:
        """Announce a step's calls of `embed`, in order, so that its images can be decoded ahead.

        What the cache lacks is encoded now: a few misses in each call would cost a whole pass each.
        """
        passes = list(passes)
        self._image_keys.clear()
        for side in sides:
            self.frozen[side].refresh()
            if (moving := self._through(side)) and self.frozen[side].store is None:
                moving.expect(passes, [side])
            self.fill_cache(side, [pair for pairs in passes for pair in pairs])
        if "image" in sides and self.feed.workers and not self._through("image"):
            self.feed.expect(self._images_to_decode(passes))

    def embed(self, pairs: Sequence[Pair], tape: Tape | None) -> tuple[torch.Tensor, torch.Tensor]:
        """What the loss compares: images as (pairs, 1 + views, width) and captions as (pairs, width), in float32."""
        if self._pairs_views:  # both sides in one pass
            by_view = self.tuning.apply_head("image", self._views(pairs, slice(None), plainly=tape is None), tape)
            return by_view[:, :-1], by_view[:, -1]
        images, texts = (self.tuning.apply_head(side, self.tower(side, pairs, tape), tape) for side in self.frozen)
        return images.unflatten(0, (len(pairs), -1)), texts

    def tower(self, side: str, pairs: Sequence[Pair], tape: Tape | None) -> torch.Tensor:
        """One side's embeddings before any head, as (inputs, width) in float32.

        With no `tape` it is the plain pass that the fast path is tested against, with no cache and no workers.
        """
        encoder, frozen = self.tuning.encoder, self.frozen[side]
        if self._pairs_views:  # only the image side's passes are announced to the feed
            views = slice(-1) if side == "image" else slice(-1, None)
            return self._views(pairs, views, plainly=tape is None or side == "text").flatten(0, 1)
        is_uncached = side == "image" and frozen.store is None and not self._through(side)
        is_whole = tape is None or frozen.depth == 0 or is_uncached
        if not is_whole and frozen.depth is None and (stored := frozen.stacked(self._keys(side, pairs))) is not None:
            return stored.to(encoder.device, non_blocking=True)
        with self.autocast():
            states = [] if is_whole else self._states(side, pairs)
            if states and frozen.depth is None:
                return torch.cat(states)
            texts = None
            if side == "text":
                texts = encoder.text_inputs([pair.caption for pair in pairs], to_bucket=self.fixed_shapes)
            with self.tuning.cheaper_pass(side, texts) if tape else nullcontext():
                if states:
                    return towers.embed_from(encoder, side, frozen.depth or 0, states, texts).float()
                return encoder.embed(side, texts or self._pixels(pairs, plainly=tape is None)).float()

    def fill_cache(self, side: str, pairs: Sequence[Pair]) -> None:
        """As `tower` does, without running the layers above the cached ones."""
        frozen = self.frozen[side]
        if frozen.store is None or not frozen.store.is_growing:
            return
        keys = self._keys(side, pairs)
        passes = frozen.passes(frozen.missing(keys), self.pairs_at_once, partial(self._kind_at, side, pairs))
        announced = [tuple(pairs[place] for place in places) for places in passes]
        if moving := self._through(side):
            moving.expect(announced, [side])
        elif side == "image":
            self.feed.expect(announced)
        with self.autocast():
            for places in progress.bar(passes, f"Encoding {side}s", leave=False, delay=2, disable=not is_main()):
                if frozen.store.is_growing:
                    frozen.encode(keys, places, partial(self._compute, side, pairs))

    def complete_and_seal_cache(self, units: Units, world: World) -> None:
        """Encode every pair in the data's own order, and then write no more. Every process calls it.

        Selective release pays nothing for a rejected batch, so the cache must not show which batches were tried.
        """
        stores = {side: layers.store for side, layers in self.frozen.items() if layers.store}
        chunks = pieces(range(len(units)), _UNITS_AT_ONCE) if stores else []
        for chunk in progress.bar(chunks, "Filling the cache", leave=False, delay=2, disable=not world.is_main):
            drawn = world.on_main(partial(_all_pairs, units, chunk))  # the main process draws the views
            own = list(map(Pair.from_json, drawn[world.share(len(drawn))]))
            self._image_keys.clear()
            self.preload(own)
            for side in stores:
                self.frozen[side].refresh()
                self.fill_cache(side, own)
        for store in stores.values():
            store.seal()

    @torch.no_grad()
    @explaining_dead_workers()
    def survey(self, pairs: Sequence[Pair], sides: Sequence[str], world: World, title: str) -> dict[str, torch.Tensor]:
        """`tower` of any number of pairs, for each of `sides`, in passes of a fixed shape.

        Each process encodes a share, and all get the whole.
        """
        own, surveyed = pairs[world.share(len(pairs))], {}
        for side in sides:
            if side == "text" and not self._pairs_views:
                self._captions.learn(pair.caption for pair in own)
            members = self.frozen[side].passes(range(len(own)), self.pairs_at_once, partial(self._kind_at, side, own))
            passes = [[own[place] for place in places] for places in members]
            self.expect(passes, [side])
            rows = torch.empty(len(own), self.tuning.encoder.width, device=world.device)
            for i, some in enumerate(progress.bar(passes, title, leave=False, delay=2, disable=not world.is_main)):
                real = len(set(members[i]))
                rows[members[i][:real]] = self.tower(side, some, Tape())[:real]
            surveyed[side] = world.gather(rows)
        return surveyed

    def _pixels(self, pairs: Sequence[Pair], *, plainly: bool) -> Inputs:
        if plainly:
            return concatenate(map(self.feed.decoder.inputs, pairs))
        return self.feed.take(tuple(pairs), self.tuning.encoder.device)

    def _views(self, pairs: Sequence[Pair], views: slice, *, plainly: bool) -> torch.Tensor:
        """As (pairs, views, width)."""
        pixels = self._pixels(pairs, plainly=plainly)["pixel_values"].unflatten(0, (len(pairs), -1))[:, views]
        with self.autocast(), towers.recomputing(self.tuning.recomputed_blocks):
            embeddings = self.tuning.encoder.embed("image", {"pixel_values": pixels.flatten(0, 1)})
        return embeddings.float().unflatten(0, (len(pairs), -1))

    def _states(self, side: str, pairs: Sequence[Pair]) -> list[torch.Tensor]:
        frozen, keys = self.frozen[side], self._keys(side, pairs)
        compute, kind_at = partial(self._compute, side, pairs), partial(self._kind_at, side, pairs)
        states = frozen.states(keys, compute, self.pairs_at_once, kind_at)
        if side == "image":
            self.feed.unreadable_rows |= {p.row for p, key in zip(pairs, keys, strict=True) if key in frozen.unusable}
        return [state.to(self.tuning.encoder.device, torch.float32, non_blocking=True) for state in states]

    def _compute(self, side: str, pairs: Sequence[Pair], places: Sequence[int]) -> Sequence[torch.Tensor]:
        encoder, depth, some = self.tuning.encoder, self.frozen[side].depth, tuple(pairs[place] for place in places)
        if moving := self._through(side):
            return moving.tower(side, some, Tape()).chunk(len(some))
        inputs = encoder.text_inputs([p.caption for p in some], to_bucket=True) if side == "text" else None
        states = tower_states(self.tuning, side, depth, inputs or self._pixels(some, plainly=False))
        return torch.cat(list(states)).chunk(len(some)) if depth is None else states  # a pair's views stay together

    def _through(self, side: str) -> "PairEncoder | None":
        """What computes a tower that is only at rest, from the cache of its lower layers."""
        return self._moving if self._moving and self._moving.frozen[side].depth is not None else None

    def _kind_at(self, side: str, pairs: Sequence[Pair], place: int) -> Hashable:
        return self._captions[pairs[place].caption][1] if side == "text" and not self._pairs_views else None

    def _keys(self, side: str, pairs: Sequence[Pair]) -> list[bytes]:
        if side == "text":
            return [self._captions[pair.caption][0] for pair in pairs]
        known = self._image_keys.get
        return [known((pair.row, pair.views)) or self._image_key(pair) for pair in pairs]

    def _image_key(self, pair: Pair) -> bytes:
        decoder = self.feed.decoder
        # A missing file might turn up, so its key must mean nothing to other runs.
        digest = decoder.rows.image_digest(pair.row) or content_key(self._own_name, pair.row)
        key = self._image_keys[pair.row, pair.views] = sha256(
            digest + f"{pair.views}{decoder.reduces}".encode()
        ).digest()
        return key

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


def _all_pairs(units: Units, chunk: Sequence[int]) -> list[object]:
    return [pair.to_json() for unit in chunk for pair in units.all_pairs(unit)]
