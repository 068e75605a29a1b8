"""The mechanism of the moments method: nine noisy sums over all units, and no steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from dpclip.privacy.events import Gaussian, PlanError, Steps
from dpclip.privacy.mechanism import ClippingMechanism
from dpclip.privacy.plan import Plan
from dpclip.privacy.randomness import RandomStream, Units

Factors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # left and right, with a row for each pair, and its unit
# Shares of the budget, counted in 1/σ², for a tower's mean, rough covariance, fine covariance and spread. The cross
# moment gets the rest. Under much noise the covariances limit the gain, so they get more.
_SHARES, _SHARES_IF_NOISY = (0.02, 0.045, 0.135, 0.005), (0.02, 0.055, 0.18, 0.005)
_NOISY, _CLEAR = 2000.0, 5000.0  # N / σ, between which the shares are interpolated
_TOWERS = 2


@dataclass(frozen=True)
class MomentsPlan(Plan):
    """Nine Gaussian releases: four for each tower (the `sketch_events`), then the cross moment (the one step).

    Guarantee:
        Each is a sum over all units of a matrix of Frobenius norm at most 1, so its sensitivity is 1.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.batch_size, self.steps, self.clip_norm, self.selection) != (self.units, 1, 1, None):
            raise PlanError("The moments are released once, of all units, each at a norm of 1.")

    @property
    def sensitivity(self) -> float:
        return 1.0

    def terms(self, sample: Units, coins: RandomStream) -> list[Units]:
        return list(sample[:, None])

    def noise_for(self, ratio: float) -> float:
        """Return the noise of a release that costs `ratio` times what all nine do."""
        return self.noise_multiplier * math.sqrt((1 - _TOWERS * sum(self._shares)) / ratio)

    @property
    def sketch_events(self) -> tuple[Gaussian, ...]:
        return tuple(Gaussian(self.noise_for(share)) for share in self._shares) * _TOWERS

    @property
    def _shares(self) -> list[float]:
        ratio = self.units / self.noise_multiplier if self.noise_multiplier else math.inf
        clearness = min(1.0, max(0.0, (ratio - _NOISY) / (_CLEAR - _NOISY)))
        return [noisy + clearness * (clear - noisy) for noisy, clear in zip(_SHARES_IF_NOISY, _SHARES, strict=True)]


class MomentsMechanism(ClippingMechanism):
    """Carries out a `MomentsPlan`, by one call of `release_products` for each of its events in turn.

    Guarantee:
        All that `release_products` has given is (ε, δ)-DP for adding or removing one unit, at the figures of
        `statement`. It bounds each unit's term itself, and charges each event on disk before it draws the noise. The
        caller must compute a pair's factors from that pair and from public or released values alone, and keep each
        unit's pairs in one piece.
    """

    @property
    def noise_stds(self) -> list[float]:
        """The noise on an entry of each release, in their order."""
        return [event.noise_multiplier / self.plan.units for event in self._events]

    @property
    def releases_charged(self) -> int:
        """The releases in the ledger, those before a crash included."""
        return sum(event in self._events for event in self.ledger.events)

    @property
    def _events(self) -> list[Gaussian | Steps]:
        return [*self.plan.sketch_events, self.plan.event(1)]

    def draw(self) -> list[Units]:
        raise RuntimeError("The moments take no sample.")

    def release_products(self, pieces: Iterable[Factors]) -> torch.Tensor:
        """Charge the next release, and return (the `product_sum` of `pieces` + its Gaussian noise) / N."""
        if self.releases_charged >= len(self._events):
            raise RuntimeError("Every planned release is spent.")
        event = self._events[self.releases_charged]
        total = product_sum(pieces)
        self.ledger.charge(event)
        self._noise.add_gaussian_(total, event.noise_multiplier)
        return total / self.plan.units


def product_sum(pieces: Iterable[Factors]) -> torch.Tensor:
    """Return Σ over the units of the mean of left ⊗ right over their finite rows, each clipped to a norm of 1.

    Args:
        pieces: At least one, which may have no rows. All of a unit's rows are in one piece.
    """
    total: torch.Tensor | int = 0
    for left, right, owners in pieces:
        left, right = left.double(), right.double()
        norms = left.norm(dim=1) * right.norm(dim=1)
        finite = norms.isfinite()
        _, places, counts = owners[finite].unique(return_inverse=True, return_counts=True)
        total = total + (left[finite].T / (norms[finite].clamp(min=1) * counts[places])) @ right[finite]
    assert isinstance(total, torch.Tensor), "there is at least one piece"
    return total.contiguous()
