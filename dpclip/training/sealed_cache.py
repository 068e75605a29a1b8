"""Selective release pays nothing for a rejected batch, so the cache must not show which batches were tried."""

from collections.abc import Sequence
from functools import partial

import torch
from tqdm.auto import tqdm

from dpclip.data.units import Pair, Units
from dpclip.distributed import World
from dpclip.models.cache import pieces
from dpclip.models.pairs import PairEncoder

_UNITS_AT_ONCE = 1024


@torch.no_grad()
def complete_and_seal_cache(pairs: PairEncoder, units: Units, world: World) -> None:
    """Encode every pair in the data's own order, and then write no more. Every process calls it."""
    stores = {side: layers.store for side, layers in pairs.frozen.items() if layers.store}
    chunks = pieces(range(len(units)), _UNITS_AT_ONCE) if stores else []
    for chunk in tqdm(chunks, "Filling the cache", leave=False, delay=2, disable=not world.is_main):
        everyones = list(map(Pair.from_json, world.on_main(partial(_pairs_of, units, chunk))))
        for side in stores:
            pairs.frozen[side].refresh()
            pairs.fill_cache(side, everyones[world.share(len(everyones))])
    for store in stores.values():
        store.seal()


def _pairs_of(units: Units, chunk: Sequence[int]) -> list[object]:
    """The main process's, since it draws the views."""
    return [pair.to_json() for unit in chunk for pair in units.all_pairs(unit)]
