"""Scoring a model: retrieval and zero-shot classification, by CLIP_benchmark's definitions, and probes."""

from dpclip.evaluation.metrics import RetrievalRecall, ZeroShotAccuracy
from dpclip.evaluation.run import evaluate_model

__all__ = ["RetrievalRecall", "ZeroShotAccuracy", "evaluate_model"]
