"""Scores that may be published: counts of hits and of units, as coordinates of one Gaussian release."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import maximum_flow

from dpclip.privacy.events import Gaussian
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.randomness import RandomStream, independent_groups

ITEM_CAPACITY = 2  # c: the most misses that one item may be blamed for
GALLERY_UNITS = 5_000  # expected, within a half; a flow has up to the square of that many edges
STAGE_WEIGHTS = {"count": 0.04, "choice": 0.56, "scores": 0.4}  # of a job's budget for scores, counted in 1/σ²
DIRECTIONS = ("image_retrieval_recall@1", "text_retrieval_recall@1")
MEAN_RECALL, ACCURACY = "mean_recall@1", "acc1"
_GRID, _DIRECTION_GRID = 2.0**18, 2.0**24  # sums of products of such whole numbers are exact in float64
_QUERIES_AT_ONCE, _Z_OF_95 = 512, 1.959964
Floats = NDArray[np.float64]


def stage_events(stages: Sequence[str], noise: float) -> dict[str, Gaussian]:
    """Return an event for each stage, such that all together cost what one `Gaussian(noise)` does."""
    whole = sum(STAGE_WEIGHTS[stage] for stage in stages)
    return {stage: Gaussian(noise * math.sqrt(whole / STAGE_WEIGHTS[stage])) for stage in stages}


@dataclass(frozen=True)
class Task:
    """The embeddings that each model gave for one task, with a row of `images` for each unit."""

    images: Sequence[torch.Tensor]  # by model
    texts: Sequence[torch.Tensor]  # retrieval: the units' captions; zero-shot: the public classes
    targets: NDArray[np.int64]  # retrieval: equal where captions are equal; zero-shot: each unit's class


@dataclass(frozen=True)
class Estimate:
    """A score as two noisy counts, with the standard deviation of each one's noise."""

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
        scores = np.linspace(0, 1, 10_001)
        hits = min(self.units, max(0.0, self.hits))
        variance = self.hits_noise**2 + (scores * self.units_noise) ** 2 + self.units * scores * (1 - scores)
        kept = [*scores[(hits - scores * self.units) ** 2 <= _Z_OF_95**2 * variance].tolist(), self.value]
        return min(kept), max(kept)


def release_count(units: int, event: Gaussian, ledger: Ledger | None, random: RandomStream) -> float:
    """Charge `event`, and return the noisy number of units to score. The sensitivity is 1."""
    _charge(event, ledger)
    return random.noisy(units, event.noise_multiplier)


def _charge(event: Gaussian, ledger: Ledger | None) -> None:
    assert ledger is not None, "an event is charged before its release"
    ledger.charge(event)


def gallery_count(expected_units: float) -> int:
    """Return how many galleries retrieval is scored in, from a public or released number of units."""
    return max(1, round(expected_units / GALLERY_UNITS))


def release_scores(
    tasks: Mapping[str, Task], galleries: int, event: Gaussian | None, ledger: Ledger | None, random: RandomStream
) -> list[dict[str, Estimate]]:
    """Charge `event`, and return each model's noisy scores by name.

    Args:
        tasks: "retrieval", "zeroshot" or both.
        galleries: How many galleries the units draw theirs from.
        event: The noise. With None the scores are exact, and nothing is charged.
        ledger: What pays for `event`.
        random: Draws the galleries and the noise.

    Guarantee:
        A unit adds 1 to each task's count of units, and 0 or 1 to each model's zero-shot hits. It joins one gallery, by
        its own draw, and moves each direction's `recall_hits` there by at most c. Each direction is weighted by 1/√2,
        so that both cost what their mean would. The sensitivity is the root of the sum of these squares, and all
        counts are one `Gaussian` event. Each embedding must follow from its own input alone, bit for bit.
    """
    rows = [row for name, task in tasks.items() for row in _exact_counts(name, task, galleries, random)]
    counts, sensitivities, weights = np.array(rows, dtype=np.float64).T
    if event is None:
        return _estimates(tasks, counts.tolist(), 0.0)
    _charge(event, ledger)
    std = math.hypot(*sensitivities * weights) * event.noise_multiplier
    noisy = torch.tensor(counts * weights)
    random.add_gaussian_(noisy, std)
    return _estimates(tasks, (noisy.numpy() / weights).tolist(), std)


def _exact_counts(name: str, task: Task, galleries: int, random: RandomStream) -> Iterator[tuple[int, int, float]]:
    """Yields the count of usable units and then each model's hits, each with its sensitivity and its weight."""
    models = [(on_grid(images), on_grid(texts)) for images, texts in zip(task.images, task.texts, strict=True)]
    usable = [images.any(1) & (texts.any(1) if name == "retrieval" else True) for images, texts in models]
    units = np.flatnonzero(np.logical_and.reduce(usable))
    yield len(units), 1, 1
    groups = independent_groups(units, galleries, random)
    for images, texts in models:
        if name == "retrieval":
            for queries, items in ((texts, images), (images, texts)):
                hits = sum(recall_hits(queries[own], items[own], task.targets[own]) for own in groups)
                yield hits, ITEM_CAPACITY, math.sqrt(0.5)
        else:
            chunks = np.split(units, range(_QUERIES_AT_ONCE, len(units), _QUERIES_AT_ONCE))
            yield sum(int(((images[own] @ texts.T).argmax(1) == task.targets[own]).sum()) for own in chunks), 1, 1


def _estimates(tasks: Mapping[str, Task], values: list[float], noise: float) -> list[dict[str, Estimate]]:
    """Names the counts, which are in the order of `_exact_counts`."""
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


def on_grid(embeddings: torch.Tensor) -> Floats:
    """Return each row's direction in whole numbers, or zeros if it has none.

    Every step is exact or rounded entry by entry, so no row or product of rows depends on the shape of the matrix.
    Otherwise one unit could flip a low bit of the others' similarities, and break many ties.
    """
    rows = embeddings.detach().cpu().double().numpy()
    rows = np.where(np.isfinite(rows).all(1, keepdims=True), rows, 0.0)
    largest = np.abs(rows).max(1, keepdims=True)
    rows = np.rint(rows / np.where(largest > 0, largest, 1.0) * _GRID)
    return np.rint(rows / np.sqrt(np.maximum(1.0, (rows * rows).sum(1, keepdims=True))) * _DIRECTION_GRID)


def recall_hits(queries: Floats, items: Floats, captions: NDArray[np.int64], capacity: int = ITEM_CAPACITY) -> int:
    """Return the hits of recall@1 among `on_grid` rows, where one item is blamed for `capacity` misses at most.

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
    return count - max_flow(rivals, capacity)


def max_flow(edges: NDArray[np.bool_], capacity: int) -> int:
    """Return the maximum flow along `edges` from the rows, which carry 1 each, to columns that carry `capacity`."""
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
