"""The metrics as `evaluate.Metric`s, for a user's own embeddings."""

from tempfile import TemporaryDirectory
from typing import Any

import datasets
import evaluate
import numpy as np
import torch

from dpclip.evaluation.intervals import Cohort
from dpclip.evaluation.metrics import Classification, Retrieval, Scores, estimates_of, values_of


def _matrix(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values, dtype=np.float32))


class _EmbeddingMetric(evaluate.Metric):
    """Needs no network and writes nothing. `references` index a matrix that is passed to `compute`."""

    def __init__(self, **options: Any) -> None:
        with TemporaryDirectory() as unused:  # `evaluate` makes a folder even when it keeps all in memory
            super().__init__(**options | {"keep_in_memory": True, "cache_dir": unused})

    def _info(self) -> evaluate.MetricInfo:
        features = {"predictions": datasets.List(datasets.Value("float32")), "references": datasets.Value("int64")}
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=datasets.Features(features))


class RetrievalRecall(_EmbeddingMetric):
    """Recall@1, 5 and 10, and MRR. In image retrieval a caption is the query; in text retrieval an image is, and any
    of its captions is a hit. These are the arguments of `compute`.

    Args:
        predictions: An embedding for each caption.
        references: The row of `images` that each caption belongs to.
        images: An embedding for each image.

    Example:
        RetrievalRecall().compute(predictions=[[1, 0], [0, 1]], references=[0, 1], images=[[9, 1], [1, 9]])
    """

    def _compute(self, *, predictions: Any, references: Any, images: Any) -> Scores:
        numbers = np.arange(len(images))
        outcomes = Retrieval.both(_matrix(predictions), _matrix(images), torch.tensor(references), numbers)
        return values_of(estimates_of(outcomes, Cohort.of_all(numbers)))


class ZeroShotAccuracy(_EmbeddingMetric):
    """`acc1`, `acc5` (None with fewer than five classes) and the mean recall over the classes that occur.
    These are the arguments of `compute`.

    Args:
        predictions: An embedding for each image.
        references: The row of `classes` that each image belongs to.
        classes: An embedding for each class.

    Example:
        ZeroShotAccuracy().compute(predictions=[[9, 1], [1, 9]], references=[0, 1], classes=[[1, 0], [0, 1]])
    """

    def _compute(self, *, predictions: Any, references: Any, classes: Any) -> Scores:
        numbers = np.arange(len(references))
        outcome = Classification.of(numbers, _matrix(predictions), torch.tensor(references), _matrix(classes))
        return values_of(outcome.estimates(Cohort.of_all(numbers)))
