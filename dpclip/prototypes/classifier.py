"""What a release holds besides its encoder, how it predicts, and how well."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from dpclip.config import Lines
from dpclip.evaluation.metrics import MAX_SCORES, Scores
from dpclip.files import write_json

FORMAT_VERSION = 1
RAREST = "rarest_quarter_accuracy"  # private even on public data: it depends on which classes are rare


@dataclass(frozen=True)
class Classifier:
    prototypes: torch.Tensor  # (classes, prototypes a class, width), in float32
    centre: torch.Tensor  # (width,)

    @classmethod
    def of_texts(cls, texts: torch.Tensor) -> "Classifier":
        """Zero-shot."""
        return cls(texts[:, None], torch.zeros(texts.shape[1]))

    def predict(self, embeddings: torch.Tensor) -> torch.Tensor:
        """With prototypes of length 1 and no centre, the class with the highest mean cosine."""
        weights = self.prototypes.mean(1)
        chunks = (functional.normalize(embeddings, dim=1) - self.centre).split(max(1, MAX_SCORES // len(weights)))
        return torch.cat([(chunk @ weights.T).argmax(1) for chunk in chunks])

    def save(self, folder: Path, classes: Lines) -> None:
        tensors = {"prototypes": self.prototypes.contiguous(), "centre": self.centre}
        save_file(tensors, folder / "prototypes.safetensors", {"format_version": str(FORMAT_VERSION)})
        write_json(folder / "classes.json", {"format_version": FORMAT_VERSION, "classes": classes})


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
