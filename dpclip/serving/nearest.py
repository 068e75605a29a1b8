"""The highest scores of each query, among rows that pass by once."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]
Places = NDArray[np.int64]
Candidates = tuple[Places, Scores, Places]  # each one's query, score and row


def nearest(blocks: Iterable[Scores], queries: int, count: int) -> tuple[Scores, Places]:
    """Return each query's `count` highest scores, and their places among the rows of `blocks`.

    Each block is shaped (some rows, `queries`). The best is first, and of equal ones the earlier. Where the rows run
    out, the score is −∞.
    """
    owners = np.arange(queries).repeat(count)
    found = [(owners, np.full(len(owners), -np.inf, np.float32), np.zeros_like(owners))]
    worst, waiting, seen = np.full(queries, -np.inf, np.float32), 0, 0
    for scores in blocks:
        # Few rows beat a query's worst so far, so only those are ever sorted.
        is_better = scores > worst
        if not seen and len(scores) > count:
            is_better &= scores >= -np.partition(-scores.T.copy(), count - 1)[:, count - 1]
        if len(hits := np.flatnonzero(is_better)):
            rows, owners = np.divmod(hits, queries)
            found.append((owners, scores[rows, owners], seen + rows))
            if (waiting := waiting + len(hits)) >= queries * count:
                found, waiting = [_best(found, queries, count)], 0
                worst = found[0][1][count - 1 :: count].copy()
        seen += len(scores)
    _, best, places = _best(found, queries, count)
    return best.reshape(queries, count), places.reshape(queries, count)


def _best(found: Sequence[Candidates], queries: int, count: int) -> Candidates:
    owners, scores, places = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((-scores, owners))
    kept = order[(owners[order].searchsorted(np.arange(queries))[:, None] + np.arange(count)).ravel()]
    return owners[kept], scores[kept], places[kept]
