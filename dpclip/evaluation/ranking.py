"""Ranking by cosine similarity, tile by tile, on the devices of all processes.

Directions are rounded to whole numbers whose sums of products are exact in float64. So a similarity is the same in any
tile, and equal items tie however the work is divided. The rounding is finer than that of a product in float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from dpclip.utils.processes import World

ONE_PROCESS = World(torch.device("cpu"))
_GRID = 2.0**26
_TILE_ON_A_CPU, _TILE_ON_A_GPU = 512, 4096  # queries, and as many items: 2 MB and 134 MB of similarities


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


def _tiles(rows: Rows, device: torch.device, within: slice = slice(None)) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield each tile's places, and its rounded directions on the device."""
    size = _TILE_ON_A_CPU if device.type == "cpu" else _TILE_ON_A_GPU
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
