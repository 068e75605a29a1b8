"""Images that are probably one picture, saved twice. For the owner's eyes only: units never depend on it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_SIDE, _COARSE_SIDE = 16, 4
_TOLERANCE = 10  # of 255, in every cell of the thumbnail
_COARSE_TOLERANCE = 3
_NEIGHBOURS = 4
_QUERIES_A_ROUND = 4096


def thumbnail(image: Image.Image) -> NDArray[np.uint8]:
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def group(thumbnails: Sequence[NDArray[np.uint8]]) -> list[int]:
    """A number for each, which it shares with those that match it after saving again or resizing."""
    first, second = np.array(list(_alike(np.stack(thumbnails)))).T
    links = coo_array((np.ones(len(first)), (first, second)), (len(thumbnails),) * 2)
    return connected_components(links, directed=False)[1].tolist()


def _alike(fine: NDArray[np.uint8]) -> Iterator[tuple[int, int]]:
    """Each is paired with its few nearest, itself among them, so that look-alike scans cost no more than others."""
    block = _SIDE // _COARSE_SIDE
    coarse = fine.reshape(-1, _COARSE_SIDE, block, _COARSE_SIDE, block, 3).mean((2, 4, 5)).reshape(len(fine), -1)
    tree = KDTree(coarse)
    for start in range(0, len(fine), _QUERIES_A_ROUND):
        queries = coarse[start : start + _QUERIES_A_ROUND]
        _, nearest = tree.query(queries, _NEIGHBOURS + 1, p=np.inf, distance_upper_bound=_COARSE_TOLERANCE)
        query, rank = np.nonzero(nearest < len(fine))
        first, second = start + query, nearest[query, rank]
        close = np.abs(fine[first].astype(np.int16) - fine[second]).max((1, 2, 3)) <= _TOLERANCE
        yield from zip(first[close].tolist(), second[close].tolist(), strict=True)
