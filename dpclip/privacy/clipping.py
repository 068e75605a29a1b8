"""The weight that bounds one term's gradient."""

import torch


def clip_weights(norms: torch.Tensor, clip_norm: float) -> torch.Tensor:
    """min(1, C / norm) for each term, and 0 where the norm is not finite.

    A weight of 0 means "leave this term out". Callers select by it, because 0 × NaN is NaN.
    """
    weights = torch.where(norms > clip_norm, clip_norm / norms, 1.0)
    return torch.where(norms.isfinite(), weights, 0.0)
