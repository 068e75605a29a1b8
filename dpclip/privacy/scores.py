"""Scores that may be published: counts of hits and of units, as coordinates of one Gaussian release."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import maximum_flow

from dpclip.privacy.events import Gaussian
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.randomness import RandomStream, independent_groups

ITEM_CAPACITY = 2
GALLERY_UNITS = 5_000  # expected, within a half; a flow has up to the square of that many edges
STAGE_WEIGHTS = {"count": 0.04, "choice": 0.56, "scores": 0.4}  # of a job's budget for scores, counted in 1/σ²
DIRECTIONS = ("image_retrieval_recall@1", "text_retrieval_recall@1")
MEAN_RECALL, ACCURACY = "mean_recall@1", "acc1"
_GRID, _DIRECTION_GRID = 2.0**18, 2.0**24  # sums of products of such whole numbers are exact in float64
_QUERIES_AT_ONCE, _Z_OF_95 = 512, 1.959964
Floats = NDArray[np.float64]
Places = NDArray[np.int64]


def stage_events(stages: Sequence[str], noise: float) -> dict[str, Gaussian]:
    """Events that together are worth one `Gaussian(noise)`."""
    whole = sum(STAGE_WEIGHTS[stage] for stage in stages)
    return {stage: Gaussian(noise * math.sqrt(whole / STAGE_WEIGHTS[stage])) for stage in stages}


@dataclass(frozen=True)
class Task:
    """A row for each unit, in each model. For retrieval, `texts` are the units' captions, and units with equal
    `targets` have equal captions. For zero-shot, `texts` are the public classes, and `targets` are places among them.
    """

    images: Sequence[torch.Tensor]  # by model
    texts: Sequence[torch.Tensor]
    targets: Places


@dataclass(frozen=True)
class Estimate:
    """Noisy counts, with the standard deviation of their noise."""

    hits: float
    units: float
    hits_noise: float
    units_noise: float

    @property
    def value(self) -> float:
        return min(1.0, max(0.0, self.hits / max(1.0, self.units)))

    @property
    def interval(self) -> tuple[float, float]:
        """The scores that a 95% test does not reject, given the noise and the choice of units (Fieller, Wilson).

        Counts that no score could give would reject nearly all, so they are first moved to the nearest that one could.
        """
        if self.units <= _Z_OF_95 * self.units_noise:  # there may be no units at all
            return 0.0, 1.0
        scores, hits = np.linspace(0, 1, 10_001), min(self.units, max(0.0, self.hits))
        variance = self.hits_noise**2 + (scores * self.units_noise) ** 2 + self.units * scores * (1 - scores)
        kept = [*scores[(hits - scores * self.units) ** 2 <= _Z_OF_95**2 * variance].tolist(), self.value]
        return min(kept), max(kept)


def release_count(units: int, event: Gaussian, ledger: Ledger | None, random: RandomStream) -> float:
    """The number of units that may be scored, with sensitivity 1. It sets the galleries, and any limit's rate."""
    return float(_noisy(np.array([units], dtype=np.float64), 1.0, event, ledger, random)[0][0])


def gallery_count(expected_units: float) -> int:
    """From a public or released figure."""
    return max(1, round(expected_units / GALLERY_UNITS))


def release_scores(
    tasks: Mapping[str, Task], galleries: int, event: Gaussian | None, ledger: Ledger | None, random: RandomStream
) -> list[dict[str, Estimate]]:
    """Each model's scores on "retrieval" and "zeroshot". With no `event` they are exact, and nothing is charged.

    Guarantee:
        A unit adds 1 to each task's count of units, and 0 or 1 to each model's zero-shot hits. It joins one gallery, by
        its own draw, and moves each direction's `recall_hits` there by at most c. Each direction is weighted by 1/√2,
        so that both cost what their mean would. The sensitivity is the root of the sum of these squares, and all
        counts are one `Gaussian` event. Each embedding must follow from its own input alone, bit for bit.
    """
    counts: list[float] = []
    bounds: list[tuple[float, float]] = []  # each count's sensitivity and weight
    for name, task in tasks.items():
        rows = [(on_grid(images), on_grid(texts)) for images, texts in zip(task.images, task.texts, strict=True)]
        usable = np.logical_and.reduce(
            [images.any(1) & (texts.any(1) if name == "retrieval" else True) for images, texts in rows]
        )
        units = np.flatnonzero(usable)
        counts.append(len(units))
        bounds.append((1, 1))
        groups = independent_groups(units, galleries, random)
        for images, texts in rows:
            if name == "retrieval":
                for queries, items in ((texts, images), (images, texts)):
                    counts.append(sum(recall_hits(queries[own], items[own], task.targets[own]) for own in groups))
                    bounds.append((ITEM_CAPACITY, math.sqrt(0.5)))
            else:
                chunks = np.split(units, range(_QUERIES_AT_ONCE, len(units), _QUERIES_AT_ONCE))
                counts.append(sum(int(((images[x] @ texts.T).argmax(1) == task.targets[x]).sum()) for x in chunks))
                bounds.append((1, 1))
    values, (sensitivities, weights), noise = np.array(counts, dtype=np.float64), np.array(bounds).T, 0.0
    if event is not None:
        values, noise = _noisy(values * weights, math.hypot(*sensitivities * weights), event, ledger, random)
        values /= weights
    return _estimates(tasks, values.tolist(), noise)


def _estimates(tasks: Mapping[str, Task], values: list[float], noise: float) -> list[dict[str, Estimate]]:
    models: list[dict[str, Estimate]] = [{} for _ in next(iter(tasks.values())).images]
    for name in tasks:
        units = values.pop(0)
        for scores in models:
            if name == "retrieval":
                both = values.pop(0), values.pop(0)
                scores[MEAN_RECALL] = Estimate(sum(both) / 2, units, noise, noise)
                for direction, hits in zip(DIRECTIONS, both, strict=True):
                    scores[direction] = Estimate(hits, units, noise * math.sqrt(2), noise)
            else:
                scores[ACCURACY] = Estimate(values.pop(0), units, noise, noise)
    return models


def _noisy(
    values: Floats, sensitivity: float, event: Gaussian, ledger: Ledger | None, random: RandomStream
) -> tuple[Floats, float]:
    assert ledger is not None, "an event is charged before its release"
    ledger.charge(event)
    noisy, std = torch.tensor(values), sensitivity * event.noise_multiplier
    random.add_gaussian_(noisy, std)
    return noisy.numpy(), std


def on_grid(embeddings: torch.Tensor) -> Floats:
    """Each row's direction in whole numbers, or zeros if it has none. One flipped bit could break many ties.

    Every step is exact or rounded entry by entry, so no row or product of rows depends on the shape of the matrix.
    """
    rows = embeddings.detach().cpu().double().numpy()
    rows = np.where(np.isfinite(rows).all(1, keepdims=True), rows, 0.0)
    largest = np.abs(rows).max(1, keepdims=True)
    rows = np.rint(rows / np.where(largest > 0, largest, 1.0) * _GRID)
    return np.rint(rows / np.sqrt(np.maximum(1.0, (rows * rows).sum(1, keepdims=True))) * _DIRECTION_GRID)


def recall_hits(queries: Floats, items: Floats, captions: Places, capacity: int = ITEM_CAPACITY) -> int:
    """The units less the misses, where one item may be blamed for `capacity` misses at most. The rows are `on_grid`.

    Guarantee:
        A query is joined to each item with another caption that scores at least as high as its own. The misses are
        the maximum flow in which a query carries 1 and an item `capacity`. A new unit adds one query and one item and
        changes no other edge, so the flow rises by 0 to 1 + `capacity`, and the sensitivity is `capacity`.
    """
    count = len(queries)
    rivals = np.empty((count, count), dtype=bool)
    for start in range(0, count, _QUERIES_AT_ONCE):
        some = slice(start, start + _QUERIES_AT_ONCE)
        scores = queries[some] @ items.T
        rivals[some] = (scores >= scores.diagonal(start)[:, None]) & (captions[some, None] != captions)
    return count - most_flow(rivals, capacity)


def most_flow(edges: NDArray[np.bool_], capacity: int) -> int:
    """From the rows, which carry 1 each, to the columns."""
    degrees = edges.sum(1)
    rising = np.argsort(degrees)[int((degrees == 0).sum()) :]
    # A row whose columns hold more than all the rows before it can fill is served whatever those do.
    in_doubt = np.flatnonzero(capacity * degrees[rising] <= np.arange(len(rising)))
    if not len(in_doubt):
        return len(rising)
    rows = rising[: in_doubt[-1] + 1]
    sources, sinks = np.ones((1, len(rows))), np.full((edges.shape[1], 1), capacity)
    forward = block_array([[sources, None, None], [None, csr_array(edges[rows]), None], [None, None, sinks]])
    graph = block_array([[None, forward], [csr_array((1, 1)), None]], format="csr", dtype=np.int32)
    return len(rising) - len(rows) + int(maximum_flow(graph, 0, graph.shape[0] - 1).flow_value)
