"""The metrics. An outcome says how a model did on each query of a task, and the scores of any cohort follow from it.

Each kind of outcome has the image of each query, its `estimates` by metric and, if it has classes, those of one class.
"""

from dataclasses import dataclass

import numpy as np
import torch

from dpclip.evaluation.intervals import Cohort, Estimate, Floats, Mask, Places, mean_of
from dpclip.evaluation.ranking import ONE_PROCESS, Rows, first_hit_ranks, nearest, retrieval_ranks
from dpclip.utils.processes import World

Estimates = dict[str, Estimate | None]
Scores = dict[str, float | None]
NDCG = "ndcg@10"
_PRIOR_IMAGES = 2  # for the variance within a class, which one image alone would put at zero


@dataclass(frozen=True)
class Retrieval:
    """One direction of retrieval. A query counts in its image's cohort, but is searched among all the items."""

    side: str  # that is retrieved
    images: Places
    ranks: Floats

    @classmethod
    def both(
        cls, texts: Rows, images: torch.Tensor, owners: torch.Tensor, numbers: Places, world: World = ONE_PROCESS
    ) -> list["Outcome"]:
        """Rank in both directions. `owners` has each text's row of `images`, and `numbers` each row's image."""
        ranks = retrieval_ranks(texts, images, owners, world)
        asking = {"image": owners, "text": owners.unique()}
        return [cls(side, numbers[asking[side].numpy()], ranks[side].numpy()) for side in asking]

    def estimates(self, cohort: Cohort) -> Estimates:
        """Return recall at 1, 5 and 10, and the mean reciprocal rank."""
        found = {f"{self.side}_retrieval_recall@{k}": cohort.share(self.images, self.ranks < k) for k in (1, 5, 10)}
        return found | {f"{self.side}_retrieval_mrr": cohort.share(self.images, 1 / (self.ranks + 1))}


@dataclass(frozen=True)
class Judged:
    """Judged queries, which stand in a cohort for its `images`. The other fields have a cell a relevant document."""

    images: Places
    askers: Places
    grades: Places
    ranks: Floats

    def estimates(self, cohort: Cohort) -> Estimates:
        """Return trec_eval's `ndcg_cut_10`, `recip_rank` and `map`. A query with nothing relevant scores 0."""

        def by_query(values: Floats, divisors: Floats | None = None) -> Floats:
            shares = values if divisors is None else values / divisors[self.askers]
            return np.bincount(self.askers, shares, len(self.images)).astype(np.float64)

        def gains(ranks: Floats) -> Floats:
            return np.where(ranks < 10, self.grades / np.log2(ranks + 2), 0)

        found_before = self._places_by(self.ranks)
        precisions = (found_before + 1) / (self.ranks + 1)
        scores = {
            NDCG: by_query(gains(self.ranks), by_query(gains(self._places_by(-self.grades)))),
            "mrr": by_query(precisions * (found_before == 0)),
            "map": by_query(precisions, by_query(np.ones_like(precisions))),
        }
        return {name: cohort.share(self.images, own) for name, own in scores.items()}

    def _places_by(self, keys: Floats | Places) -> Floats:
        """Return each document's place among those of its query, in rising order of `keys`."""
        order = np.lexsort((keys, self.askers))
        return (order.argsort() - np.searchsorted(self.askers[order], self.askers)).astype(np.float64)


@dataclass(frozen=True)
class Classification:
    """One class an image. `ranks` has how many other classes came before the true one."""

    images: Places
    labels: Places
    ranks: Floats
    predicted: Places
    class_count: int
    prefix: str = ""  # of its metrics' names

    @classmethod
    def of(
        cls, images: Places, embeddings: Rows, labels: torch.Tensor, classes: torch.Tensor, world: World = ONE_PROCESS
    ) -> "Classification":
        """Classify by the cosine with each class's embedding."""
        ranks = first_hit_ranks(embeddings, classes, labels, torch.arange(len(classes)), world)
        return cls(images, labels.numpy(), ranks.numpy(), nearest(embeddings, classes, world).numpy(), len(classes))

    @classmethod
    def of_scores(cls, images: Places, scores: torch.Tensor, labels: torch.Tensor, prefix: str) -> "Classification":
        """Classify by a score for each image and class. A label beyond the classes is missed."""
        order = scores.argsort(dim=1, descending=True, stable=True)
        is_known, ranks = (order == labels[:, None]).max(1)
        ranks = ranks.double().where(is_known, torch.inf)
        return cls(images, labels.numpy(), ranks.numpy(), scores.argmax(1).numpy(), scores.shape[1], prefix)

    def estimates(self, cohort: Cohort) -> Estimates:
        """Return the accuracies, and the mean recall of the classes that occur."""
        found = {"acc1": cohort.share(self.images, self.ranks < 1)}
        if not self.prefix:
            found["acc5"] = cohort.share(self.images, self.ranks < 5) if self.class_count >= 5 else None
        found["mean_per_class_recall"] = self._mean_recall(cohort)
        return {self.prefix + name: estimate for name, estimate in found.items()}

    def of_class(self, cohort: Cohort, label: int) -> Estimates:
        """Return the accuracy on one class's images."""
        own = self.labels == label
        return {"acc1": cohort.share(self.images[own], self.ranks[own] < 1)}

    def _mean_recall(self, cohort: Cohort) -> Estimate | None:
        kept = cohort.chosen[self.images]
        if not kept.any():
            return None
        hits = self.ranks[kept] < 1
        _, labels, sizes = np.unique(self.labels[kept], return_inverse=True, return_counts=True)
        right = np.bincount(labels, hits)
        value = sum((right / sizes).tolist()) / len(sizes)
        expected = (right + _PRIOR_IMAGES * value) / (sizes + _PRIOR_IMAGES)
        influence = (hits - expected[labels]) / sizes[labels] / len(sizes)
        return cohort.estimate(value, self.images[kept], influence)


@dataclass(frozen=True)
class MultiLabel:
    """Any number of classes an image. Each class ranks the images by their cosine with it."""

    images: Places
    truth: Mask  # (images, classes)
    cosines: Floats

    def estimates(self, cohort: Cohort) -> Estimates:
        """Return the means, over the classes that occur, of average precision and AUROC."""
        labels = range(self.truth.shape[1])
        return {
            "mean_average_precision": mean_of(_average_precision(cohort, *self._ranked(cohort, x)) for x in labels),
            "mean_auroc": mean_of(_auroc(cohort, *self._ranked(cohort, x)) for x in labels),
        }

    def of_class(self, cohort: Cohort, label: int) -> Estimates:
        """Return one class's AUROC and average precision."""
        ranked = self._ranked(cohort, label)
        return {"auroc": _auroc(cohort, *ranked), "average_precision": _average_precision(cohort, *ranked)}

    def _ranked(self, cohort: Cohort, label: int) -> tuple[Places, Mask, Places]:
        """Return the cohort's images, whether each has the class, and its level: 0 is the best, and ties share one."""
        kept = cohort.chosen[self.images]
        _, levels = np.unique(np.nan_to_num(-self.cosines[kept, label], nan=np.inf), return_inverse=True)
        return self.images[kept], self.truth[kept, label], levels


def _auroc(cohort: Cohort, images: Places, truth: Mask, levels: Places) -> Estimate | None:
    """The influences are DeLong's."""
    if truth.all() or not truth.any():
        return None
    present, absent = (np.bincount(levels, side / side.sum()) for side in (truth, ~truth))
    wins = np.where(truth, 1 - (absent.cumsum() - absent / 2)[levels], (present.cumsum() - present / 2)[levels])
    value = float(np.clip(wins[truth].mean(), 0, 1))
    influence = (wins - value) / np.where(truth, truth.sum(), (~truth).sum())
    units = min(cohort.count_units(images[side]) for side in (truth, ~truth))
    return cohort.estimate(value, images, influence, units)


def _average_precision(cohort: Cohort, images: Places, truth: Mask, levels: Places) -> Estimate | None:
    """An image's influence is on the precision at each image below it that has the class."""
    if not truth.any():
        return None
    present = np.bincount(levels, truth)
    reached = np.bincount(levels).cumsum()
    precisions = present.cumsum() / reached
    value = float(precisions[levels][truth].mean())
    gains, losses = ((present / reached * factor)[::-1].cumsum()[::-1][levels] for factor in (1, precisions))
    influence = (truth * (precisions[levels] - value + gains) - losses) / truth.sum()
    return cohort.estimate(value, images, influence, cohort.count_units(images[truth]))


Outcome = Retrieval | Judged | Classification | MultiLabel


def estimates_of(outcomes: list[Outcome], cohort: Cohort) -> Estimates:
    """Return every metric of the outcomes. One that has no query in the cohort is None."""
    return {name: estimate for outcome in outcomes for name, estimate in outcome.estimates(cohort).items()}


def values_of(estimates: Estimates) -> Scores:
    """Return the scores without their intervals."""
    return {name: estimate.value if estimate else None for name, estimate in estimates.items()}
