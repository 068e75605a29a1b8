"""Selective release (DPSR-CG, Huang and Xie, arXiv 2606.04384): batches with a large clipping bias are skipped."""

import math
from dataclasses import dataclass

import torch
from scipy.special import expit, log_ndtr, logit, ndtr

from dpclip.privacy.events import PlanError, PoissonGaussian, SelectiveGaussian
from dpclip.privacy.randomness import RandomStream

_MOST_ADVANTAGE = 2.0  # of a batch's bias over the reference, as the test sees it
_BIAS_CAP_IN_CLIPS, _BIAS_NOISE_IN_MULTIPLIERS = 11.0, 5.0
_LEAST_ACCEPTANCE = 1e-3


@dataclass(frozen=True)
class Selection:
    """The test's threshold β and noise s, the noise σ_E on a released bias (default: 5σ), and its cap M (11C).

    Guarantee:
        Adding or removing a unit moves a batch's `bias` by at most 1. Only accepted steps are charged, each as a
        `SelectiveGaussian` that covers the test, the gradient and the released bias. This holds only if attempts are
        never capped or forced, and a rejection leaves no trace outside the process.
    """

    threshold: float = 3.0
    test_noise: float = 10.0
    bias_noise: float | None = None
    bias_cap: float | None = None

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
        return float(ndtr(-(self.threshold + _MOST_ADVANTAGE) / self.test_noise))

    def event(self, plain: PoissonGaussian) -> SelectiveGaussian:
        bias_noise = self.bias_noise or _BIAS_NOISE_IN_MULTIPLIERS * plain.noise_multiplier
        return SelectiveGaussian(
            plain.sampling_rate, plain.noise_multiplier, bias_noise, self.threshold, self.test_noise, plain.steps
        )

    def bias(self, norms: torch.Tensor, clip_norm: float) -> float:
        """E. Each term adds between 0 and 1, and a unit changes one term, so the sensitivity is 1."""
        shares = (norms.double() / (self.bias_cap or _BIAS_CAP_IN_CLIPS * clip_norm)).clamp(max=1)
        return float(torch.where(norms.isfinite() & (norms > clip_norm), shares, 0.0).sum())


class BiasTest:
    """Holds E_ref, which is a released value. With none yet, a batch passes untested, at no higher cost."""

    def __init__(self, event: SelectiveGaussian, noise: RandomStream) -> None:
        self._event, self._noise = event, noise
        self.reference: float | None = None

    def accepts(self, bias: float) -> bool:
        """If so, this releases `bias` as the next reference."""
        if self.reference is not None:
            advantage = min(max(self.reference - bias, -_MOST_ADVANTAGE), _MOST_ADVANTAGE)
            if self._noisy(advantage, self._event.test_noise) <= self._event.threshold:
                return False
        self.reference = self._noisy(bias, self._event.bias_noise)
        return True

    def _noisy(self, value: float, std: float) -> float:
        cell = torch.tensor([value], dtype=torch.float64)
        self._noise.add_gaussian_(cell, std)
        return float(cell)


def as_gaussian_and_range(event: SelectiveGaussian) -> tuple[PoissonGaussian, float]:
    """An accepted step costs this Gaussian event (q', σ_eff), and α η² / 8 in Rényi DP for this range η.

    One unit changes a batch's chance of acceptance by a factor within [1/ρ, ρ]. Reveal the rest of the accepted batch:
    its log-likelihood ratio has a range of η. Given the rest, the unit is present with a probability of at most q'.
    """
    worst, rate = (event.threshold + _MOST_ADVANTAGE) / event.test_noise, event.sampling_rate
    log_ratio = float(log_ndtr(1 / event.test_noise - worst) - log_ndtr(-worst))
    if not log_ratio < 100:  # no guarantee to speak of, and what follows would overflow
        return PoissonGaussian(1.0, 0.0, event.steps), 0.0
    revealing_range = math.log((1 - rate + rate * math.exp(log_ratio)) / (1 - rate + rate * math.exp(-log_ratio)))
    noises = (event.noise_multiplier, event.bias_noise)
    noise = 1 / math.hypot(*(1 / each for each in noises)) if all(noises) else 0.0
    return PoissonGaussian(float(expit(logit(rate) + log_ratio)), noise, event.steps), revealing_range
