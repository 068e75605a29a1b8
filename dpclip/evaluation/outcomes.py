"""The earlier place of these names of `metrics`."""

from dpclip.evaluation.metrics import Classification, MultiLabel, Retrieval, values_of

__all__ = ["Classification", "MultiLabel", "Retrieval", "values_of"]
