"""A DP-SGD linear probe on fixed embeddings, as a baseline. Every unit is in every step, which suits a probe best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
_SIDE_SHARE = 0.05  # of the budget, counted in 1/σ², for the mean and again for the class sizes
_BIAS_INPUT = 0.1
_RATES = [100.0 * 3**power for power in range(7)]


@dataclass(frozen=True)
class Probe:
    centred: bool = False  # on a noisy mean
    balanced: bool = False  # by logit adjustment, with noisy class sizes
    text_scale: float = 0.0  # it starts as the zero-shot classifier, with this logit scale
    rate: float = 1.0  # summed over the steps, for gradients of length 1
    steps: int = 40
    clip: float = 1.0
    momentum: float = 0.9

    def predictions(
        self, images: Array, labels: NDArray[np.int64], texts: Array, test_images: Array, noise: float, seeds: range
    ) -> list[NDArray[np.int64]]:
        """For each seed. All of one seed's releases together equal one Gaussian release with multiplier `noise`."""
        side_noise = noise / _SIDE_SHARE**0.5
        step_noise = noise * (self.steps / (1 - _SIDE_SHARE * (self.centred + self.balanced))) ** 0.5
        targets, results = np.eye(len(texts), dtype=np.float32)[:, labels], []
        for random in map(np.random.default_rng, seeds):
            mean = (images.sum(0) + random.normal(0, side_noise, images.shape[1])) / len(images)
            sizes = (targets.sum(1) + random.normal(0, side_noise, len(texts))).clip(min=side_noise)
            inputs, test_inputs = (_inputs(rows, mean * self.centred) for rows in (images, test_images))
            offsets = (np.log(sizes)[:, None] * self.balanced).astype(np.float32)
            weights = np.pad(self.text_scale * (texts - texts.mean(0)), ((0, 0), (0, 1)))
            velocity = np.zeros_like(weights)
            for _ in range(self.steps):
                total = clipped_sum(weights @ inputs.T + offsets, targets, inputs, self.clip)
                total += step_noise * random.standard_normal(total.shape, np.float32)
                velocity += (1 - self.momentum) * (total / len(images) - velocity)
                weights -= self.rate / self.steps * velocity
            results.append((test_inputs @ weights.T).argmax(1))
        return results


def clipped_sum(logits: Array, targets: Array, inputs: Array, clip: float) -> Array:
    """Of the cross-entropy's gradients, each clipped and divided by `clip`. `logits` is (classes, examples).

    An example's gradient is its error times its input, which has length 1. So the error's length is its norm.
    """
    odds = np.exp(np.maximum(logits - logits.max(0), -30))  # subnormal numbers are slow
    errors = odds / odds.sum(0) - targets
    return (errors / np.maximum(np.sqrt((errors**2).sum(0)), clip)) @ inputs


def tuned(probe: Probe, quality: Callable[[Probe], float]) -> Probe:
    """The best rate; then the best of each other setting in turn; then the rate again, more finely."""
    quality = cache(quality)

    def best(name: str, values: Sequence[float]) -> Probe:
        return max((replace(probe, **{name: value}) for value in values), key=quality)  # type: ignore[arg-type]

    probe = best("rate", _RATES)
    probe = best("text_scale", [probe.text_scale * factor for factor in (0.5, 1, 2)])
    probe = best("clip", [0.1, 0.5, 1.0])
    probe = best("momentum", [0.0, 0.9])
    probe = best("steps", [10, 40, 160])
    return best("rate", [probe.rate * factor for factor in (0.6, 1, 1.7)])


def _inputs(images: Array, centre: NDArray[np.float64]) -> Array:
    rows = images - centre.astype(np.float32)
    rows *= (1 - _BIAS_INPUT**2) ** 0.5 / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return np.pad(rows, ((0, 0), (0, 1)), constant_values=_BIAS_INPUT)
