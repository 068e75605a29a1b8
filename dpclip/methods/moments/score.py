"""The best score for retrieval, if a pair's whitened embeddings x and y are jointly Gaussian.

That score is the log of p(x, y) / p(x) p(y). In the axes of its bilinear part, it is Σ w (x y − ρ x² / 2 − ρ y² / 2),
where an axis's weight w and correlation ρ obey w = ρ / (1 − ρ²). The squares mark down hubs, which are items that
would score high with any query.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from dpclip.gradients.bank_cosines import OTHER, SIDES
from dpclip.methods.moments.towers import Embeddings, Release, Tower

_SURPRISE = 0.01  # the expected size of a correlation that the base model does not predict
_USUAL_WIDTH = 512  # in fewer axes, each has more of the surprise
_GAIN, _MOST_UNLIKE = 1.5, 4.0
_USUAL_SURPRISE = 0.047  # on the strongest axes
_USUAL_NOISE = 0.058  # of an entry, times the width; under more, only those axes count, and the gain grows
_PREDICTED = 0.8  # of what the base model predicts of one side from the other
_CONVEXITY = 1.3
_HUB_WEIGHT = 0.9  # below 1, since dividing by an embedding's length marks hubs down too
_HUB_SHARE = 0.07  # of the last release's squared norm
_HUB_CLIP = 2.0  # standard deviations
_HUB_SHRINKAGE, _SKEW_WEIGHT = 2.0, 1.4  # the skew is noisy, and is of the base score's weaker squares


@dataclass(frozen=True)
class Score:
    """Its axes come strongest first."""

    towers: Mapping[str, Tower]
    scale: float  # of the base model's cosines in it
    turns: Mapping[str, torch.Tensor]  # by side: from the tower's own x to the axes
    weights: torch.Tensor
    hub_factors: torch.Tensor  # in place of ρ before the squares

    @classmethod
    def of(cls, towers: Mapping[str, Tower], scale: float, bilinear: torch.Tensor) -> "Score":
        left, weights, right = torch.linalg.svd(bilinear)
        return cls(towers, scale, {"image": left, "text": right.T}, weights, _correlations(weights))

    def sharpened(self, noisiness: float) -> "Score":
        """Noise levels the spectra, and a linear correction falls short. Both understate the strong axes."""
        weights = self.weights * (1 + _CONVEXITY / noisiness * self.hub_factors)
        hub_factors = _HUB_WEIGHT * _correlations(noisiness**0.25 * weights)
        return replace(self, weights=weights, hub_factors=hub_factors)

    @property
    def hub_weights(self) -> torch.Tensor:
        """Of the squares, before they are halved."""
        return self.weights * self.hub_factors

    def axes(self, side: str) -> torch.Tensor:
        """An embedding times these is x, or y."""
        return self.towers[side].whitening @ self.turns[side]


def _correlations(weights: torch.Tensor) -> torch.Tensor:
    return 2 * weights / (1 + (1 + 4 * weights.square()).sqrt())


def released_score(
    towers: Mapping[str, Tower], scale: float, units: int, release: Release, unmapped: str | None = None
) -> tuple[Score, torch.Tensor | None]:
    """Release the cross moment, and correct the base model's score by what that fails to predict of it.

    Args:
        towers: By side.
        scale: What the base model multiplies its cosines by.
        units: The published N.
        release: Is called once.
        unmapped: A side that gets no map, and so cannot subtract its squares.

    Returns:
        The score. With `unmapped`, also a vector whose product with that side's embedding stands in for its squares.
        Real embeddings are skewed, so that comes close. It takes a small part of the same release.
    """
    first = unmapped or "image"
    second, share = OTHER[first], _HUB_SHARE if unmapped else 0.0
    bilinear = scale * towers["image"].colouring.T @ towers["text"].colouring
    base = Score.of(towers, scale, bilinear)
    rho, turns, axes = base.hub_factors, base.turns, {side: base.axes(side) for side in SIDES}
    # What the base model predicts of each side from the other is taken off, so that the norm goes to what is new.
    slopes = _PREDICTED * rho
    left_over = 1 - 2 * slopes * rho + slopes.square()
    shares = {side: own.shares / (own.shares @ turns[side].square() @ left_over) for side, own in towers.items()}
    halves = base.hub_weights / 2
    limit = _HUB_CLIP * float(2 * halves.square().sum()) ** 0.5

    def factors(rows: Embeddings) -> tuple[torch.Tensor, torch.Tensor]:
        white = {side: rows[side] @ axes[side] for side in SIDES}
        left, right = (
            functional.normalize((white[side] - slopes * white[OTHER[side]]) @ turns[side].T * shares[side].sqrt())
            for side in (first, second)
        )
        hubness = ((white[first].square() - 1) @ halves / limit).clamp(-1, 1)
        return left, torch.cat([math.sqrt(1 - share) * right, math.sqrt(share) * hubness[:, None]], dim=1)

    moment, noise = release(factors)
    presence = max(own.presence for own in towers.values())
    moment, noise = moment / presence, noise / presence
    cross, sizes = moment[:, :-1] if first == "image" else moment[:, :-1].T, shares["image"].outer(shares["text"])
    expected = (turns["image"] * (rho - 2 * slopes + slopes.square() * rho)) @ turns["text"].T
    surprise = cross / ((1 - share) * sizes).sqrt() - expected
    chance = noise**2 / (1 - share) / sizes + 1 / (units * presence)  # the variance from the noise and the sample
    prior = _SURPRISE**2 * max(1.0, _USUAL_WIDTH / len(cross))
    reliability = prior / (prior + chance)
    # The gain follows the surprises of the strongest axes, which are large where the data is unlike the base's own.
    energy = float((sizes.square() * (surprise.square() - chance)).sum() / sizes.square().sum())
    unlikeness = min(_MOST_UNLIKE, math.sqrt(max(1.0, energy / _USUAL_SURPRISE**2)))
    noisiness = max(1.0, noise * len(cross) / _USUAL_NOISE)
    gain = _GAIN * unlikeness * math.sqrt(noisiness)
    score = Score.of(towers, scale, bilinear + gain * reliability * surprise).sharpened(noisiness)
    if not unmapped:
        return score, None
    own, unreliable = shares[first], _HUB_SHRINKAGE * len(cross) * (_HUB_CLIP * noise) ** 2 / share
    skew = limit * moment[:, -1] / (share * own).sqrt() / (1 + unreliable / own)
    return score, towers[first].whitening @ skew * _SKEW_WEIGHT
