"""How a model did on each query of a task, from which the scores of any cohort of images follow."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from dpclip.evaluation.intervals import Cohort, Estimate, Floats, Mask, Places, mean_of
from dpclip.evaluation.metrics import RECALL_AT
from dpclip.evaluation.ranking import ONE_PROCESS, Rows, first_hit_ranks, nearest
from dpclip.utils.processes import World

Estimates = dict[str, Estimate | None]
_PRIOR_IMAGES = 2  # for the variance within a class, which one image alone would put at zero


@dataclass(frozen=True)
class Retrieval:
    """One direction. A query belongs to its image's cohort, and is always searched among all the items."""

    side: str  # that is retrieved
    images: Places
    ranks: Floats

    def estimates(self, cohort: Cohort) -> Estimates:
        return {f"{self.side}_retrieval_recall@{k}": cohort.share(self.images, self.ranks < k) for k in RECALL_AT}


@dataclass(frozen=True)
class Classification:
    """A query is an image and its class."""

    images: Places
    labels: Places
    ranks: Floats
    predicted: Places
    class_count: int
    prefix: str = ""

    @classmethod
    def of(
        cls, images: Places, embeddings: Rows, labels: torch.Tensor, classes: torch.Tensor, world: World = ONE_PROCESS
    ) -> "Classification":
        ranks = first_hit_ranks(embeddings, classes, labels, torch.arange(len(classes)), world)
        return cls(images, labels.numpy(), ranks.numpy(), nearest(embeddings, classes, world).numpy(), len(classes))

    @classmethod
    def of_scores(cls, images: Places, scores: torch.Tensor, labels: torch.Tensor, prefix: str) -> "Classification":
        """From a score for each image and class. A label beyond the classes is missed."""
        order = scores.argsort(dim=1, descending=True, stable=True)
        is_known, ranks = (order == labels[:, None]).max(1)
        ranks = ranks.double().where(is_known, torch.inf)
        return cls(images, labels.numpy(), ranks.numpy(), scores.argmax(1).numpy(), scores.shape[1], prefix)

    def estimates(self, cohort: Cohort) -> Estimates:
        found = {"acc1": cohort.share(self.images, self.ranks < 1)}
        if not self.prefix:
            found["acc5"] = cohort.share(self.images, self.ranks < 5) if self.class_count >= 5 else None
        found["mean_per_class_recall"] = self._balanced(cohort)
        return {self.prefix + name: estimate for name, estimate in found.items()}

    def of_class(self, cohort: Cohort, label: int) -> Estimates:
        own = self.labels == label
        return {"acc1": cohort.share(self.images[own], self.ranks[own] < 1)}

    def _balanced(self, cohort: Cohort) -> Estimate | None:
        if not (kept := cohort.chosen[self.images]).any():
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
    """An image has any number of classes, and each class ranks the images by their cosine with it."""

    images: Places
    truth: Mask  # (images, classes)
    cosines: Floats

    def estimates(self, cohort: Cohort) -> Estimates:
        labels = range(self.truth.shape[1])
        return {
            "mean_average_precision": mean_of(self._ranked(cohort, label).precision() for label in labels),
            "mean_auroc": mean_of(self._ranked(cohort, label).auroc() for label in labels),
        }

    def of_class(self, cohort: Cohort, label: int) -> Estimates:
        ranked = self._ranked(cohort, label)
        return {"auroc": ranked.auroc(), "average_precision": ranked.precision()}

    def _ranked(self, cohort: Cohort, label: int) -> "_Ranking":
        kept = cohort.chosen[self.images]
        _, levels = np.unique(np.nan_to_num(-self.cosines[kept, label], nan=np.inf), return_inverse=True)
        return _Ranking(cohort, self.images[kept], self.truth[kept, label], levels)


@dataclass(frozen=True)
class _Ranking:
    cohort: Cohort
    images: Places
    truth: Mask
    levels: Places  # 0 for the best score, and shared by ties

    def auroc(self) -> Estimate | None:
        """With DeLong's influences."""
        truth, levels = self.truth, self.levels
        if truth.all() or not truth.any():
            return None
        present, absent = (np.bincount(levels, side / side.sum()) for side in (truth, ~truth))
        wins = np.where(truth, 1 - (absent.cumsum() - absent / 2)[levels], (present.cumsum() - present / 2)[levels])
        value = float(np.clip(wins[truth].mean(), 0, 1))
        influence = (wins - value) / np.where(truth, truth.sum(), (~truth).sum())
        units = min(self.cohort.count_units(self.images[side]) for side in (truth, ~truth))
        return replace(self.cohort.estimate(value, self.images, influence), units=units)

    def precision(self) -> Estimate | None:
        """Averaged over the images that have the class. An image moves the precision at each of those below it."""
        truth, levels = self.truth, self.levels
        if not truth.any():
            return None
        present, reached = np.bincount(levels, truth), np.bincount(levels).cumsum()
        precisions = present.cumsum() / reached
        value = float(precisions[levels][truth].mean())
        gains, losses = ((present / reached * factor)[::-1].cumsum()[::-1][levels] for factor in (1, precisions))
        influence = (truth * (precisions[levels] - value + gains) - losses) / truth.sum()
        units = self.cohort.count_units(self.images[truth])
        return replace(self.cohort.estimate(value, self.images, influence), units=units)


Outcome = Retrieval | Classification | MultiLabel


def estimates_of(outcomes: list[Outcome], cohort: Cohort) -> Estimates:
    return {name: estimate for outcome in outcomes for name, estimate in outcome.estimates(cohort).items()}


def values_of(estimates: Estimates) -> dict[str, float | None]:
    return {name: estimate.value if estimate else None for name, estimate in estimates.items()}
