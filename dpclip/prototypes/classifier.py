"""What a release holds besides its encoder, how it predicts, and how well."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

from dpclip.config import Lines
from dpclip.evaluation.intervals import Cohort
from dpclip.evaluation.metrics import Scores
from dpclip.evaluation.outcomes import MultiLabel, values_of
from dpclip.privacy.prototypes import BIAS_INPUT, Drawn
from dpclip.utils.files import write_json

FORMAT_VERSION = 1
_IMAGES_AT_ONCE = 1024
RAREST = "rarest_quarter_accuracy"  # private even on public data: it depends on which classes are rare


class _Released(ABC):
    file_name: ClassVar[str]

    @abstractmethod
    def scores(self, embeddings: torch.Tensor) -> torch.Tensor: ...

    def predict(self, embeddings: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.scores(some).argmax(1) for some in embeddings.split(_IMAGES_AT_ONCE)])

    def save(self, folder: Path, classes: Lines) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in vars(self).items()}
        save_file(tensors, folder / self.file_name, {"format_version": str(FORMAT_VERSION)})
        write_json(folder / "classes.json", {"format_version": FORMAT_VERSION, "classes": classes})


@dataclass(frozen=True)
class Classifier(_Released):
    file_name: ClassVar[str] = "prototypes.safetensors"
    prototypes: torch.Tensor  # (classes, prototypes a class, width), in float32
    centre: torch.Tensor  # (width,)

    @classmethod
    def of_texts(cls, texts: torch.Tensor) -> "Classifier":
        """Zero-shot."""
        return cls(texts[:, None], torch.zeros(texts.shape[1]))

    def scores(self, embeddings: torch.Tensor) -> torch.Tensor:
        """With prototypes of length 1 and no centre, each class's mean cosine."""
        return (functional.normalize(embeddings, dim=1) - self.centre) @ self.prototypes.mean(1).T


@dataclass(frozen=True)
class Probe(_Released):
    file_name: ClassVar[str] = "probe.safetensors"
    weight: torch.Tensor  # (classes, width), in float32
    bias: torch.Tensor
    centre: torch.Tensor

    @classmethod
    def of(cls, drawn: Drawn) -> "Probe":
        weight, bias = drawn.by_class[:, :-1] * math.sqrt(1 - BIAS_INPUT**2), drawn.by_class[:, -1] * BIAS_INPUT
        return cls(weight.float(), bias.float(), drawn.centre.float())

    def scores(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Logits."""
        directions = functional.normalize(functional.normalize(embeddings, dim=1) - self.centre, dim=1)
        return directions @ self.weight.T + self.bias


def score_tags(scores: torch.Tensor, truth: torch.Tensor) -> Scores:
    """Both are (images, classes). The means are over the classes that some of the images have."""
    images = np.arange(len(truth))
    return values_of(MultiLabel(images, truth.numpy(), scores.numpy()).estimates(Cohort.of_all(images)))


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
