"""Ranking by cosine similarity, tile by tile, on the devices of all processes.

Directions are rounded to whole numbers whose sums of products are exact in float64. So a similarity is the same in any
tile, and equal items tie however the work is divided. The rounding is finer than that of a product in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from dpclip.utils.processes import World

ONE_PROCESS = World(torch.device("cpu"))
_GRID = 2.0**26
_TILE_ON_A_CPU, _TILE_ON_A_GPU = 512, 4096  # queries, and as many items: 2 MB and 134 MB of similarities
_NO_SCORE = -1.5 * _GRID**2  # below any similarity
_TIE_STEPS = 1024  # a similarity times this still fits int64, with room for a document's place within a tile


@dataclass(frozen=True)
class SelectedRows:
    """Stands for `rows[places]`, without making the copy."""

    rows: "Rows"
    places: torch.Tensor

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, some: slice | torch.Tensor) -> torch.Tensor:
        return self.rows[self.places[some]]


Rows = torch.Tensor | SelectedRows  # on the CPU, as are all results


def first_hit_ranks(
    queries: Rows, gallery: Rows, query_ids: torch.Tensor, gallery_ids: torch.Tensor, world: World = ONE_PROCESS
) -> torch.Tensor:
    """Return, for each query, how many gallery items come before the first with its id. Every process calls it.

    Ties go to the earlier item, so a model that scores everything alike gets chance. A query with no
    match, or with a score that is not finite, ranks at infinity.
    """
    own = world.share(len(queries))
    by_id = gallery_ids.sort()
    ranks = torch.empty(len(queries), dtype=torch.float64)
    for some, asked in _tiles(queries, world.device, own):
        best, first = _best_matches(asked, gallery, *_matches(query_ids[some], by_id.values, by_id.indices))
        ahead = torch.zeros_like(best)
        for part, items in _tiles(gallery, world.device):
            places = torch.arange(part.start, part.stop, device=world.device, dtype=torch.float64)
            is_earlier = (first[:, None].double() - places).clamp_(0, 1)  # adding booleans takes twice as long
            ahead += (asked @ items.T).add_(is_earlier).gt_(best[:, None]).sum(1)  # 1 more wins a tie, and no more
        ranks[some] = ahead.where(best.isfinite(), torch.inf).cpu()
    return world.gather(ranks[own])


def retrieval_ranks(
    texts: Rows, images: torch.Tensor, owners: torch.Tensor, world: World = ONE_PROCESS
) -> dict[str, torch.Tensor]:
    """Return the ranks by the side that is retrieved: for each text, and for each image that `owners` gives one."""
    captioned = owners.unique()
    return {
        "image": first_hit_ranks(texts, images, owners, torch.arange(len(images)), world),
        "text": first_hit_ranks(SelectedRows(images, captioned), texts, captioned, owners, world),
    }


def document_ranks(
    queries: Rows,
    gallery: Rows,
    documents: torch.Tensor,
    askers: torch.Tensor,
    wanted: torch.Tensor,
    world: World = ONE_PROCESS,
) -> torch.Tensor:
    """Return how many documents come before each `wanted` one for its query, in `askers`. Every process calls it.

    `documents` has each gallery item's, in rising order. A document scores as its best item, and ties go to the lower
    number. One with no item, or with no finite score, ranks at infinity. No ranking is held: each tile is only counted.
    """
    documents, best = documents.contiguous(), torch.empty(len(wanted), dtype=torch.float64)
    items = torch.arange(len(documents))
    for some, asked in _tiles(SelectedRows(queries, askers), world.device):
        best[some] = _best_matches(asked, gallery, *_matches(wanted[some], documents, items))[0].cpu()
    order = torch.from_numpy(np.lexsort((-wanted.numpy(), best.numpy(), askers.numpy())))  # each query's, worst first
    askers, wanted, scores = askers[order], wanted[order], best[order].clamp(min=_NO_SCORE).long()
    # A query has one row of its wanted documents, or several rows if they are more than a tile is wide.
    columns = (torch.arange(len(order)) - torch.searchsorted(askers, askers)) % _tile_size(world.device)
    rows = (columns == 0).cumsum(0) - 1
    of_rows = SelectedRows(queries, askers[columns == 0])
    found = [best[:0]]
    for some, asked in _tiles(of_rows, world.device, world.share(len(of_rows))):
        pairs = (rows >= some.start) & (rows < some.stop)
        cells = rows[pairs] - some.start, columns[pairs]
        padded = torch.full((2, len(asked), int(cells[1].max()) + 1), -int(_NO_SCORE))
        padded[:, *cells] = torch.stack([scores[pairs], wanted[pairs]])
        found.append(_count_ahead(asked, gallery, documents, *padded.to(world.device)).cpu()[cells].double())
    return world.gather(torch.cat(found))[order.argsort()].where(best.isfinite(), torch.inf)


def _count_ahead(
    asked: torch.Tensor, gallery: Rows, documents: torch.Tensor, scores: torch.Tensor, wanted: torch.Tensor
) -> torch.Tensor:
    """Count the documents that beat each of `wanted`, which has a row for each query, from its worst to its best."""
    size = min(_tile_size(asked.device), _TIE_STEPS - 2)
    places = torch.arange(size, device=asked.device)
    beating = scores.new_zeros(len(asked), scores.shape[1] + 1)  # how many documents beat just so many of a row
    for first in range(0, int(documents[-1]) + 1, size):
        items = slice(*torch.searchsorted(documents, torch.tensor([first, first + size])).tolist())
        best = asked.new_full((size, len(asked)), _NO_SCORE)
        for part, tile in _tiles(gallery, asked.device, items):
            owners = (documents[part] - first).to(asked.device)[:, None].expand(-1, len(asked))
            best.scatter_reduce_(0, owners, (tile @ asked.T).nan_to_num_(nan=_NO_SCORE), "amax")
        keys = best.T.long().contiguous().mul_(_TIE_STEPS).sub_(places)
        beaten = torch.searchsorted(scores * _TIE_STEPS - (wanted - first).clamp_(-1, size), keys)
        beating.scatter_add_(1, beaten, beaten.new_ones(1).expand_as(beaten))
    return beating.sum(1, keepdim=True) - beating.cumsum(1)[:, :-1]


def nearest(queries: Rows, gallery: Rows, world: World = ONE_PROCESS) -> torch.Tensor:
    """Return the place of each query's best item. Every process calls it."""
    own = world.share(len(queries))
    places = torch.empty(len(queries), dtype=torch.long)
    for some, asked in _tiles(queries, world.device, own):
        best = torch.full_like(asked[:, 0], -torch.inf)
        found = asked.new_zeros(len(asked), dtype=torch.long)
        for part, items in _tiles(gallery, world.device):
            scores, within = (asked @ items.T).nan_to_num_(nan=-torch.inf).max(1)
            found = torch.where(scores > best, part.start + within, found)
            best = best.maximum(scores)
        places[some] = found.cpu()
    return world.gather(places[own])


def cosines(queries: Rows, gallery: Rows, device: torch.device = ONE_PROCESS.device) -> torch.Tensor:
    """Return the cosine of every query with every item, in float64, so one side must be small."""
    found = torch.empty(len(queries), len(gallery), dtype=torch.float64)
    for some, asked in _tiles(queries, device):
        for part, items in _tiles(gallery, device):
            found[some, part] = (asked @ items.T).div_(_GRID**2).cpu()
    return found


def _tile_size(device: torch.device) -> int:
    return _TILE_ON_A_CPU if device.type == "cpu" else _TILE_ON_A_GPU


def _tiles(rows: Rows, device: torch.device, within: slice = slice(None)) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield each tile's places, and its rounded directions on the device."""
    size = _tile_size(device)
    first, end, _ = within.indices(len(rows))
    for start in range(first, end, size):
        some = slice(start, min(end, start + size))
        yield some, functional.normalize(rows[some].to(device).double(), dim=1).mul_(_GRID).round_()


def _matches(ids: torch.Tensor, sorted_ids: torch.Tensor, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the query and the item of every pair that shares an id."""
    starts, ends = (torch.searchsorted(sorted_ids, ids.contiguous(), right=right) for right in (False, True))
    askers = torch.repeat_interleave(ends - starts)
    return askers, places[torch.arange(len(askers)) + (ends - (ends - starts).cumsum(0))[askers]]


def _best_matches(
    asked: torch.Tensor, gallery: Rows, askers: torch.Tensor, places: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return, for each query, the best score among its matches, and the first place that has it."""
    matched = SelectedRows(gallery, places)
    askers, places = askers.to(asked.device), places.to(asked.device)
    scores = asked.new_empty(len(places))
    for some, items in _tiles(matched, asked.device):
        scores[some] = (asked[askers[some]] * items).sum(1).nan_to_num(nan=-torch.inf)
    best = torch.full_like(asked[:, 0], -torch.inf).scatter_reduce_(0, askers, scores, "amax")
    of_best = places.where(scores == best[askers], len(gallery))
    return best, places.new_full(best.shape, len(gallery)).scatter_reduce_(0, askers, of_best, "amin")
