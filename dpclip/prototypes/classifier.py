"""What a release holds besides its encoder, and how it predicts."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from dpclip.evaluation.metrics import MAX_SCORES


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
