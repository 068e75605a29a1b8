"""Images that are probably one picture, saved twice. This only informs or refuses: units never depend on it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

Thumbnail = NDArray[np.uint8]
_SIDE, _COARSE_SIDE = 16, 4
_TOLERANCE, _COARSE_TOLERANCE = 10, 5  # of 255, in every cell
_OF_CONTRAST = 0.25  # or all plain images of nearly one shade would match
_BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)  # JPEG keeps it, and blurs colour
_NEIGHBOURS = 5
_QUERIES_A_ROUND = 2048


def thumbnail(image: Image.Image) -> Thumbnail:
    """Return the 16 × 16 pixels by which an image is compared."""
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def group(thumbnails: Sequence[Thumbnail]) -> list[int]:
    """Return a number for each thumbnail, which it shares with those that match it after saving again or resizing."""
    first, second, _ = np.array(list(matches(enumerate(thumbnails), thumbnails))).T
    links = coo_array((np.ones(len(first)), (first, second)), (len(thumbnails),) * 2)
    return connected_components(links, directed=False)[1].tolist()


def matches(queries: Iterable[tuple[int, Thumbnail]], known: Sequence[Thumbnail]) -> Iterator[tuple[int, int, bool]]:
    """Yield a query's number, the place of a match among `known`, and whether the two are equal.

    Each is compared with its few nearest only, so that look-alike scans cost no more than others.
    """
    queries = iter(queries)
    fine = np.stack(known)
    tree = KDTree(_coarse(fine))
    while some := list(islice(queries, _QUERIES_A_ROUND)):
        numbers, own = (np.array(part) for part in zip(*some, strict=True))
        _, nearest = tree.query(_coarse(own), _NEIGHBOURS, p=np.inf, distance_upper_bound=_COARSE_TOLERANCE)
        query, rank = np.nonzero(nearest < len(fine))
        places = nearest[query, rank]
        first, second = own[query], fine[places]
        equal = (first == second).all((1, 2, 3))
        grey = first @ _BRIGHTNESS
        change = grey - second @ _BRIGHTNESS
        is_small = np.abs(change).max((1, 2)) <= _TOLERANCE
        is_faint = change.std((1, 2)) + 0.5 < _OF_CONTRAST * grey.std((1, 2))
        close = equal | (is_small & is_faint)
        yield from zip(numbers[query][close].tolist(), places[close].tolist(), equal[close].tolist(), strict=True)


def _coarse(fine: Thumbnail) -> NDArray[np.float64]:
    block = _SIDE // _COARSE_SIDE
    return fine.reshape(-1, _COARSE_SIDE, block, _COARSE_SIDE, block, 3).mean((2, 4)).reshape(len(fine), -1)
