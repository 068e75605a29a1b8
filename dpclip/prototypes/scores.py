"""How well prototypes classify."""

import math

import torch

from dpclip.evaluation.metrics import Scores

RAREST = "rarest_quarter_accuracy"  # private even on public data: it depends on which classes are rare


def score(predictions: torch.Tensor, labels: torch.Tensor, class_sizes: torch.Tensor) -> Scores:
    """Means of recall are over the classes that occur in `labels`. `class_sizes` are those of the private data."""
    right, classes = (predictions == labels).double(), labels.unique()
    recalls = torch.stack([right[labels == label].mean() for label in classes])
    rarest = class_sizes[classes].argsort(stable=True)[: math.ceil(len(classes) / 4)]
    return {
        "balanced_accuracy": float(recalls.mean()),
        RAREST: float(recalls[rarest].mean()),
        "accuracy": float(right.mean()),
    }


def publishable(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if name != RAREST}
