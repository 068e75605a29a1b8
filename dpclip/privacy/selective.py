"""Selective release (DPSR-CG, Huang and Xie, arXiv 2606.04384): batches with a large clipping bias are skipped."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import scipy

from dpclip.privacy.events import PlanError, PoissonGaussian, SelectiveGaussian

if TYPE_CHECKING:
    import torch

    from dpclip.privacy.randomness import RandomStream

_MOST_ADVANTAGE = 2.0  # the test clips the reference less the batch's bias to ± this
_LEAST_ACCEPTANCE = 1e-3


@dataclass(frozen=True)
class Selection:
    """The settings of selective release.

    Guarantee:
        Adding or removing a unit moves a batch's `bias` E by at most 1. Only accepted steps are charged, each as a
        `SelectiveGaussian` that covers the test, the gradient and the released bias. This holds only if attempts are
        never capped or forced, and a rejection leaves no trace outside the process.
    """

    threshold: float = 3.0  # β
    test_noise: float = 10.0  # s
    bias_noise: float | None = None  # σ_E, on a released bias; by default 5σ
    bias_cap: float | None = None  # M, the norm at which a term's bias reaches 1; by default 11C

    def __post_init__(self) -> None:
        if self.threshold < 0 or not all(x is None or x > 0 for x in (self.test_noise, self.bias_noise, self.bias_cap)):
            raise PlanError("Selective release needs a threshold of 0 or more, and noises and a cap above 0.")
        if self.least_acceptance < _LEAST_ACCEPTANCE:
            raise PlanError(
                "Selective release might reject thousands of batches for one step. "
                "Lower --selective-threshold, or raise --selective-noise."
            )

    @property
    def least_acceptance(self) -> float:
        """The chance that the worst possible batch is accepted."""
        return float(scipy.special.ndtr(-(self.threshold + _MOST_ADVANTAGE) / self.test_noise))

    def event(self, plain: PoissonGaussian) -> SelectiveGaussian:
        """Return what accepted steps with this rate and noise are charged as."""
        bias_noise = self.bias_noise or 5.0 * plain.noise_multiplier
        return SelectiveGaussian(
            plain.sampling_rate, plain.noise_multiplier, bias_noise, self.threshold, self.test_noise, plain.steps
        )

    def bias(self, norms: "torch.Tensor", clip_norm: float) -> float:
        """Return E, the sum of min(norm / M, 1) over the finite terms that are clipped. A unit changes one term."""
        shares = (norms.double() / (self.bias_cap or 11.0 * clip_norm)).clamp(max=1)
        return float(shares.where(norms.isfinite() & (norms > clip_norm), 0.0).sum())


class BiasTest:
    """Accepts a batch if clip(`reference` − its bias, ±2) + N(0, s²) > β, and the very first one untested."""

    def __init__(self, event: SelectiveGaussian, noise: "RandomStream") -> None:
        self._event, self._noise = event, noise
        self.reference: float | None = None

    def accepts(self, bias: float) -> bool:
        """Test a batch. If it passes, release its `bias` with noise σ_E as the next reference."""
        if self.reference is not None:
            advantage = min(max(self.reference - bias, -_MOST_ADVANTAGE), _MOST_ADVANTAGE)
            if self._noise.noisy(advantage, self._event.test_noise) <= self._event.threshold:
                return False
        self.reference = self._noise.noisy(bias, self._event.bias_noise)
        return True


def as_gaussian_and_range(event: SelectiveGaussian) -> tuple[PoissonGaussian, float]:
    """Return a Gaussian event (q', σ_eff) and a range η. An accepted step costs that event plus α η² / 8 in Rényi DP.

    One unit changes a batch's chance of acceptance by a factor within [1/ρ, ρ], where ρ = Q((β + 1) / s) /
    Q((β + 2) / s) and Q is the normal upper tail. Reveal the rest of the accepted batch: its log-likelihood ratio has
    a range of η = log((1 − q + qρ) / (1 − q + q/ρ)). Given the rest, the unit is present with a probability of at most
    q' = qρ / (1 − q + qρ), and meets the noise of the gradient and the bias together: σ_eff⁻² = σ⁻² + σ_E⁻².
    """
    rate, special = event.sampling_rate, scipy.special
    worst = (event.threshold + _MOST_ADVANTAGE) / event.test_noise
    log_ratio = float(special.log_ndtr(1 / event.test_noise - worst)) - float(special.log_ndtr(-worst))  # log ρ
    if not log_ratio < 100:  # no guarantee to speak of, and what follows would overflow
        return PoissonGaussian(1.0, 0.0, event.steps), 0.0
    loss_range = math.log((1 - rate + rate * math.exp(log_ratio)) / (1 - rate + rate * math.exp(-log_ratio)))
    noises = (event.noise_multiplier, event.bias_noise)
    noise = 1 / math.hypot(*(1 / each for each in noises)) if all(noises) else 0.0
    return PoissonGaussian(float(special.expit(special.logit(rate) + log_ratio)), noise, event.steps), loss_range
