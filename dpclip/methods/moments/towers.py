"""A Gaussian model of one tower's embeddings, from four releases."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch.nn import functional

Embeddings = Mapping[str, torch.Tensor]  # by side: some pairs' rows, at length 1
Factors = Callable[[Embeddings], tuple[torch.Tensor, torch.Tensor]]
# Releases the mean over the units of left ⊗ right, and gives it with the standard deviation of an entry's noise.
Release = Callable[[Factors], tuple[torch.Tensor, float]]

_DAMPED_FROM = 5.0  # times the mean eigenvalue; whitening the weaker directions too would give them the whole norm
_LEAST_EIGENVALUE = 0.2  # times the mean one
_LEAST_SPREAD, _MOST_SPREAD = 1e-6, 0.95  # of an embedding's squared length, beside its mean
_SLACK = 6.0  # in the noise of the mean, which grows as that of N does
_LEAST_PRESENCE = 0.02
_TINY = 1e-9  # gives a mean of zero a direction
_SMOOTHING = 1.5  # of the noisy spectrum, in standard deviations of an entry's noise


@dataclass(frozen=True)
class Tower:
    """A tower's embeddings at length 1, as `mean` + `colouring` @ x, where x is standard normal."""

    mean: torch.Tensor
    colouring: torch.Tensor
    whitening: torch.Tensor  # embedding @ whitening is x
    shares: torch.Tensor  # of a pair's squared norm in a release, for each coordinate of x; the weak ones get less
    presence: float  # the units that have a usable pair, over N

    @property
    def constant(self) -> torch.Tensor:
        """Its product with an embedding is near 1, so it stands in for the bias that a projection lacks."""
        return self.mean / self.mean.square().sum()

    @property
    def second_moment(self) -> torch.Tensor:
        return torch.outer(self.mean, self.mean) + self.colouring @ self.colouring.T


def released_tower(side: str, release: Release) -> Tower:
    """Release a tower's mean, a rough covariance, a finer one in the coordinates that this gives, and their size."""
    mean, noise = release(lambda rows: (rows[side], torch.ones_like(rows[side][:, :1])))
    axis = functional.normalize(mean[:, 0] + _TINY, dim=0)
    centring = torch.eye(len(axis)).to(axis) - torch.outer(axis, axis)

    values, axes, _ = _covariance(side, centring, release)
    kept = (values * len(values) + _DAMPED_FROM) ** -0.5
    damping, undamping = centring @ axes * kept, axes / kept
    variances, axes, presence = _covariance(side, damping, release)
    # The mean's length gives the spread too, but an error of 1% in N would swamp a small one.
    rough = 1 - (float(mean.square().sum()) - len(mean) * noise**2) / presence**2
    spread = _spread(
        side, centring, min(1.0, 3 * (max(0.0, rough) + _SLACK * noise) + _LEAST_SPREAD), release, presence
    )
    colouring = undamping @ axes * variances.sqrt()
    size = math.sqrt(spread) / colouring.norm()
    whitening = damping @ axes / variances.sqrt() / size
    return Tower(axis * math.sqrt(1 - spread), colouring * size, whitening, variances, presence)


def _spread(side: str, centring: torch.Tensor, limit: float, release: Release, presence: float) -> float:
    """The mean squared length of embedding @ `centring`, each counted up to `limit`."""

    def factors(rows: Embeddings) -> tuple[torch.Tensor, torch.Tensor]:
        lengths = (rows[side] @ centring).norm(dim=1, keepdim=True) / math.sqrt(limit)
        return lengths, lengths

    moment, noise = release(factors)
    return min(_MOST_SPREAD, max(_LEAST_SPREAD, limit * max(float(moment), noise) / presence))


def _covariance(side: str, mapping: torch.Tensor, release: Release) -> tuple[torch.Tensor, torch.Tensor, float]:
    """For the directions of embedding @ `mapping`: eigenvalues that add up to 1, eigenvectors, and the presence."""

    def factors(rows: Embeddings) -> tuple[torch.Tensor, torch.Tensor]:
        directions = functional.normalize(rows[side] @ mapping, dim=1)
        return directions, directions

    moment, noise = release(factors)
    values, axes = torch.linalg.eigh((moment + moment.T) / 2)
    # The next release is in these axes, so a run that is resumed on another machine must find the same signs.
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    # Each unit adds 1 to the trace. So it shows a declared N that is off, and units that are empty.
    presence = max(_LEAST_PRESENCE, 1 + float(functional.softshrink(values.sum() - 1, 2 * noise * len(values) ** 0.5)))
    values = (_denoised(values, noise / math.sqrt(2)) / presence).clamp(min=_LEAST_EIGENVALUE / len(values))
    return values / values.sum(), axes, presence


def _denoised(values: torch.Tensor, noise: float) -> torch.Tensor:
    """Noise pushes eigenvalues apart, and this takes that back (Bun, Bouchaud and Potters, arXiv 1610.08104)."""
    gaps = values[:, None] - values
    return values - 2 * noise**2 * (gaps / (gaps.square() + (_SMOOTHING * noise) ** 2)).nan_to_num().sum(1)
