"""What a release holds besides its encoder, how it predicts, and how well."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

from dpclip.config import Lines
from dpclip.evaluation.intervals import Cohort
from dpclip.evaluation.metrics import MultiLabel, Scores, values_of
from dpclip.privacy.prototypes import BIAS_INPUT, Drawn
from dpclip.release.result import SCORES_ARE_PRIVATE, RunResult
from dpclip.utils.files import write_json
from dpclip.utils.tables import side_by_side

FORMAT_VERSION = 1
_IMAGES_AT_ONCE = 1024
RAREST = "rarest_quarter_accuracy"  # private even on public data: it depends on which classes are rare


class _Released(ABC):
    file_name: ClassVar[str]

    @abstractmethod
    def scores(self, embeddings: torch.Tensor) -> torch.Tensor: ...

    def predict(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Return each image's best class."""
        return torch.cat([self.scores(some).argmax(1) for some in embeddings.split(_IMAGES_AT_ONCE)])

    def save(self, folder: Path, classes: Lines) -> None:
        """Write the tensors and the names of the `classes` into a release."""
        tensors = {name: tensor.contiguous() for name, tensor in vars(self).items()}
        save_file(tensors, folder / self.file_name, {"format_version": str(FORMAT_VERSION)})
        write_json(folder / "classes.json", {"format_version": FORMAT_VERSION, "classes": classes})


@dataclass(frozen=True)
class Classifier(_Released):
    """Predicts the class whose prototypes are nearest."""

    file_name: ClassVar[str] = "prototypes.safetensors"
    prototypes: torch.Tensor  # (classes, prototypes a class, width), in float32
    centre: torch.Tensor  # (width,)

    @classmethod
    def of_texts(cls, texts: torch.Tensor) -> "Classifier":
        """Return the zero-shot classifier of the classes' text embeddings."""
        return cls(texts[:, None], torch.zeros(texts.shape[1]))

    def scores(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Return (images, classes). With prototypes of length 1 and no centre, these are mean cosines."""
        return (functional.normalize(embeddings, dim=1) - self.centre) @ self.prototypes.mean(1).T


@dataclass(frozen=True)
class Probe(_Released):
    """A linear classifier of centred embeddings."""

    file_name: ClassVar[str] = "probe.safetensors"
    weight: torch.Tensor  # (classes, width), in float32
    bias: torch.Tensor
    centre: torch.Tensor

    @classmethod
    def of(cls, drawn: Drawn) -> "Probe":
        """Return the probe whose weights were released."""
        weight, bias = drawn.by_class[:, :-1] * math.sqrt(1 - BIAS_INPUT**2), drawn.by_class[:, -1] * BIAS_INPUT
        return cls(weight.float(), bias.float(), drawn.centre.float())

    def scores(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Return logits, of shape (images, classes)."""
        directions = functional.normalize(functional.normalize(embeddings, dim=1) - self.centre, dim=1)
        return directions @ self.weight.T + self.bias


def score_tags(scores: torch.Tensor, truth: torch.Tensor) -> Scores:
    """Score a multi-label classifier. Both are (images, classes), and means are over the classes that occur."""
    images = np.arange(len(truth))
    return values_of(MultiLabel(images, truth.numpy(), scores.numpy()).estimates(Cohort.of_all(images)))


def score(predictions: torch.Tensor, labels: torch.Tensor, class_sizes: torch.Tensor) -> Scores:
    """Score `predictions`, by means over the classes in `labels`. `class_sizes` are those of the private data."""
    right, classes = (predictions == labels).double(), labels.unique()
    recalls = torch.stack([right[labels == label].mean() for label in classes])
    rarest = class_sizes[classes].argsort(stable=True)[: math.ceil(len(classes) / 4)]
    return {
        "balanced_accuracy": float(recalls.mean()),
        RAREST: float(recalls[rarest].mean()),
        "accuracy": float(right.mean()),
    }


def _publishable(scores: Scores) -> Scores:
    return {name: value for name, value in scores.items() if name != RAREST}


@dataclass(frozen=True)
class PrototypeResult(RunResult):
    """What `build_prototypes` returns. Its other fields are those of `TrainResult`.

    Args:
        metrics: The classifier's scores, or None with no held-out data.
        zero_shot: The encoder's own, if it has a text tower.

    Example:
        print(result.epsilon, result.metrics["balanced_accuracy"])
    """

    metrics: Scores | None
    zero_shot: Scores | None
    scores_are_public: bool
    scored_on: str | None = None
    pushed: dict[str, Any] | None = None

    def published(self) -> dict[str, Any]:
        """Return the scores of `privacy.json`."""
        return {"scores": self.public_scores()}

    def public_scores(self) -> dict[str, Any] | None:
        """Return the held-out scores that may be published, if there are any."""
        if not (self.scores_are_public and self.metrics):
            return None
        base = self.zero_shot and _publishable(self.zero_shot)
        return {"dataset": self.scored_on, "base": base, "tuned": _publishable(self.metrics)}

    def __str__(self) -> str:
        lines, name = [], "probe" if self.privacy["variant"] == "probe" else "prototypes"
        if self.metrics:
            lines += [side_by_side({"zero-shot": self.zero_shot, name: self.metrics}), ""]
            if not self.scores_are_public:
                lines.append(SCORES_ARE_PRIVATE)
            elif RAREST in self.metrics:
                lines.append("Which classes are rare is private, so the card omits the score on the rarest quarter.")
        return "\n".join([*lines, super().__str__()])
