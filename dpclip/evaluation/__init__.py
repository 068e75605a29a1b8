"""Retrieval and zero-shot classification, by CLIP_benchmark's definitions."""

from dpclip.evaluation.metrics import RetrievalRecall, ZeroShotAccuracy
from dpclip.evaluation.tasks import evaluate_model

__all__ = ["RetrievalRecall", "ZeroShotAccuracy", "evaluate_model"]
