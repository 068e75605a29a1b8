"""Prototypes from noisy class sums and the classes' text embeddings. It sees released and public values only.

Images lie near one direction, and a class is a small offset from it. A rare class's noisy offset is mostly noise, so
it is pulled towards its text's offset, and towards the classes that have like texts (Gaussian process regression).
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
_TEXT_WEIGHT = 0.5  # a text's offset, as a share of a usual class's
_LIKENESS = 0.75  # the share of an offset's variance that like texts have in common
_USED_WIDTH = 1 / 6  # images vary in few directions, and noise in the others changes no prediction
_TINY = 1e-6


def with_prior(sums: Array, noise_std: float, texts: Array) -> Array:
    """Return a prototype for each class, from its noisy sum and its text's embedding. All are (classes, width).

    Each would have length 1 but for its noise, which must not count against a rare class.
    """
    classes, width = sums.shape
    noise_std = max(noise_std, _TINY)
    shared, sizes = _shared_direction(sums, noise_std)
    offsets, noise = _across(sums, shared) / sizes[:, None], (noise_std / sizes) ** 2
    texts = _across(texts - texts.mean(0), shared)
    texts /= max(np.linalg.norm(texts) / classes**0.5, _TINY)
    spread = _spread(offsets, noise)
    expected = _TEXT_WEIGHT * spread**0.5 * texts
    covariance = spread * (1 + _LIKENESS * texts @ texts.T + (1 - _LIKENESS) * np.eye(classes))
    trust = np.linalg.solve(covariance + np.diag(_USED_WIDTH * width * noise), covariance).T
    offsets = expected + trust @ (offsets - expected)
    idle_noise = (1 - _USED_WIDTH) * width * (trust**2 @ noise)
    return (shared + offsets) / np.sqrt(1 + ((offsets**2).sum(1) - idle_noise).clip(min=0))[:, None]


def _shared_direction(sums: Array, noise_std: float) -> tuple[Array, Array]:
    """The direction, and how far each sum goes along it, which stands in for the class's private size."""
    noise_energy, total = sums.shape[1] * noise_std**2, sums.sum(0)
    for _ in range(2):
        sizes = (sums @ total / max(np.linalg.norm(total), _TINY)).clip(min=0)
        weights = sizes / (sizes**2 + noise_energy)
        total = weights @ sums
    length = max(float(np.linalg.norm(total)), _TINY)
    own_noise = weights * noise_energy  # a sum's noise is in the direction too, and lengthens it
    return total / length, ((sums @ total - own_noise) / length).clip(min=noise_std)


def _across(rows: Array, direction: Array) -> Array:
    return rows - np.outer(rows @ direction, direction)


def _spread(offsets: Array, noise: Array) -> float:
    """The true offsets' variance, summed over the width. Two standard errors low, so that doubt favours the text."""
    width, spread, error = offsets.shape[1], 1.0, 0.0
    for _ in range(5):
        weights = 1 / (spread + width * noise)
        weights /= weights.sum()
        freedom, noise_shares = max(1 - weights @ weights, _TINY), weights * (1 - weights) * noise
        seen = weights @ ((offsets - weights @ offsets) ** 2).sum(1)
        spread = max((seen - width * noise_shares.sum()) / freedom, _TINY)
        error = (2 * width) ** 0.5 * np.linalg.norm(noise_shares) / freedom
    return max(spread - 2 * error, _TINY)
