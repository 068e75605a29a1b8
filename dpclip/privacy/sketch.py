"""A tower's embeddings as a Gaussian: released privately, or fitted to public data. Negatives are drawn from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from dpclip.privacy.randomness import RandomStream

_ROWS_AT_ONCE = 4096
_LEAST_SPREAD = 0.02  # of a variance that noise has made seem smaller, or negative
_EDGE_MARGIN = 1.7  # × width^(-2/3): how far the largest eigenvalue of pure noise may wander past its limit


@dataclass(frozen=True)
class Sketch:
    """An embedding of length 1 is `mean` plus an offset, whose direction has the second moment `shape`."""

    mean: torch.Tensor  # (width,)
    axes: torch.Tensor  # (width, width): the eigenvectors of `shape`, as columns
    variances: torch.Tensor  # (width,): its eigenvalues
    measured: torch.Tensor  # (width,): the same, before they were levelled; noise makes some negative

    @property
    def spread(self) -> torch.Tensor:
        """The mean squared length of an offset."""
        return (1 - self.mean.square().sum()).clamp(min=_LEAST_SPREAD)

    @property
    def second_moment(self) -> torch.Tensor:
        return torch.outer(self.mean, self.mean) + self.spread * (self.axes * self.variances) @ self.axes.T

    @property
    def unbiased_second_moment(self) -> torch.Tensor:
        """Far noisier, but right on average in the directions that were levelled."""
        return torch.outer(self.mean, self.mean) + self.spread * (self.axes * self.measured) @ self.axes.T

    @property
    def entry_noise(self) -> float:
        """About that of an entry of `unbiased_second_moment`, from how far noise took an eigenvalue below zero."""
        return float(self.spread * (-self.measured.min()).clamp(min=0)) / math.sqrt(2 * len(self.mean))

    def draw(self, count: int, random: RandomStream) -> torch.Tensor:
        """Made-up embeddings. This reads no private data, so it costs nothing."""
        normal = self.mean.new_zeros(count, len(self.mean))
        random.add_gaussian_(normal, 1.0)
        offsets = (normal * self.variances.sqrt()) @ self.axes.T
        return functional.normalize(self.mean + self.spread.sqrt() * offsets, dim=1)


def embedding_sum(embeddings: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """Σ over the units of the mean of their rows, each at length 1. One unit moves it by at most 1."""
    total = embeddings.new_zeros(embeddings.shape[1], dtype=torch.float64)
    for directions, weights in _usable(embeddings, owners):
        total += weights @ directions
    return total


def outer_product_sum(embeddings: torch.Tensor, owners: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """The same for c ⊗ c, c being the direction from `mean`, which must be released or public, to the row."""
    total = mean.new_zeros(len(mean), len(mean), dtype=torch.float64)
    for directions, weights in _usable(embeddings, owners):
        offsets = functional.normalize(directions - mean, dim=1)
        total += (offsets.T * weights) @ offsets
    return total


def _usable(embeddings: torch.Tensor, owners: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """In pieces: the finite rows at length 1, and each one's share of its unit."""
    finite = embeddings.isfinite().all(1).nonzero()[:, 0]
    counts = owners[finite].bincount().double()
    for rows in finite.split(_ROWS_AT_ONCE):
        yield functional.normalize(embeddings[rows].double(), dim=1), 1 / counts[owners[rows]]


def release(
    embeddings: torch.Tensor, owners: torch.Tensor, units: float, noise_stds: tuple[float, float], noise: RandomStream
) -> Sketch:
    """A private sketch of `embeddings`. `owners` gives each row's unit, and `units` is a public divisor.

    Guarantee:
        Adding or removing a unit moves `embedding_sum`, and then `outer_product_sum` about the noisy mean, by at most
        1 each in L2 norm. The caller charges a `Gaussian` event for each of `noise_stds`. The fit reads nothing else.
    """
    total = embedding_sum(embeddings, owners)
    noise.add_gaussian_(total, noise_stds[0])
    mean = total / max(units, float(total.norm()))  # no mean of directions is longer than 1
    products = outer_product_sum(embeddings, owners, mean)
    noise.add_gaussian_(products, noise_stds[1])
    floor = noise_stds[1] * math.sqrt(2 * len(mean)) / units
    return _fit(mean, (products + products.T) / (2 * units), floor)


def fit_public(embeddings: torch.Tensor) -> Sketch:
    owners = torch.arange(len(embeddings), device=embeddings.device)
    mean = embedding_sum(embeddings, owners) / len(embeddings)
    return _fit(mean, outer_product_sum(embeddings, owners, mean) / len(embeddings), 0.0)


def _fit(mean: torch.Tensor, shape: torch.Tensor, floor: float) -> Sketch:
    """Noise alone gives eigenvalues up to `floor`, and lifts a larger λ to λ + floor² / 4λ."""
    values, axes = torch.linalg.eigh(shape)
    measured = values.float()
    resolved = values > floor * (1 + _EDGE_MARGIN * len(values) ** (-2 / 3))
    values = torch.where(resolved, (values + (values.square() - floor**2).clamp(min=0).sqrt()) / 2, 0.0)
    leftover = (1 - values.sum()).clamp(min=_LEAST_SPREAD) / (~resolved).sum().clamp(min=1)
    values = torch.where(resolved, values, leftover)
    return Sketch(mean.float(), axes.float().contiguous(), (values / values.sum()).float(), measured)
