"""The highest scores of each query, among rows that pass by once."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]
_LEAST_ROWS, _LEAST_SCORES = 4096, 1 << 15  # that are sifted together


def nearest(blocks: Iterable[Scores], queries: int, count: int) -> tuple[Scores, NDArray[np.int64]]:
    """Return each query's `count` highest scores, and their places among the rows of `blocks`.

    Each block is shaped (some rows, `queries`), and there must be `count` rows in all. The best is first, and of
    equal ones the earlier.
    """
    best = np.full((queries, count), -np.inf, np.float32)
    places, seen = np.zeros(best.shape, np.int64), 0
    for scores in _joined(blocks, max(_LEAST_ROWS, _LEAST_SCORES // queries, count)):
        # Few rows beat a query's worst so far, so only those are sorted.
        is_better = scores > best[:, -1] if seen else scores >= -np.partition(-scores, count - 1, axis=0)[count - 1]
        rows, owners = np.divmod(np.flatnonzero(is_better), queries)
        changed = np.unique(owners)
        found = np.concatenate([best[changed].ravel(), scores[rows, owners]])
        at = np.concatenate([places[changed].ravel(), seen + rows])
        owners = np.concatenate([changed.repeat(count), owners])
        order = np.lexsort((-found, owners))
        kept = order[owners[order].searchsorted(changed)[:, None] + np.arange(count)]
        best[changed], places[changed] = found[kept], at[kept]
        seen += len(scores)
    return best, places


def _joined(blocks: Iterable[Scores], least: int) -> Iterator[Scores]:
    """Yield at least `least` rows at a time, but for the last."""
    parts, rows = [], 0
    for block in blocks:
        parts.append(block)
        if (rows := rows + len(block)) >= least:
            yield np.concatenate(parts) if len(parts) > 1 else block
            parts, rows = [], 0
    if parts:
        yield np.concatenate(parts)
