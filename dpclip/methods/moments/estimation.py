"""The mathematics of the moments method. It sees the data only through the `Release` that it is given.

1. `released_tower` models a tower's embeddings as a Gaussian. Call a pair's whitened embeddings x and y.
2. If they are jointly Gaussian, the best score for retrieval is the log of p(x, y) / p(x) p(y). In the axes of its
   bilinear part, that is Σ w (x y − ρ x² / 2 − ρ y² / 2), where an axis's weight w and correlation ρ obey
   w = ρ / (1 − ρ²). The base model's logits give a first w, and so a ρ.
3. `released_score` adds to w what the base model fails to predict of the cross moment, as far as its noise allows.
4. The squares mark down *hubs*, which are items that would score high with any query. A cosine has no room for them, so
   `maps_for_both_towers` adds a long constant part. Dividing by an embedding's length then subtracts them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from dpclip.gradients.objective import OTHER, SIDES
from dpclip.methods.moments.pool import Pool

Embeddings = Mapping[str, torch.Tensor]  # by side: some pairs' rows, at length 1
Factors = Callable[[Embeddings], tuple[torch.Tensor, torch.Tensor]]
# Releases the mean over the units of left ⊗ right, and gives it with the standard deviation of an entry's noise.
Release = Callable[[Factors], tuple[torch.Tensor, float]]
Maps = dict[str, torch.Tensor]  # by side, to be applied as embedding @ map

# For a tower
_DAMPED_FROM = 5.0  # times the mean eigenvalue; whitening the weaker directions too would give them the whole norm
_MIN_EIGENVALUE = 0.2  # times the mean one
_MIN_SPREAD, _MAX_SPREAD = 1e-6, 0.95  # of an embedding's squared length, beside its mean
_SLACK = 6.0  # in the noise of the mean, which grows as that of N does
_MIN_PRESENCE = 0.02
_TINY = 1e-9  # gives a mean of zero a direction
_SMOOTHING = 1.5  # of the noisy spectrum, in standard deviations of an entry's noise

# For the score
_SURPRISE = 0.01  # the expected size of a correlation that the base model does not predict
_USUAL_WIDTH = 512  # in fewer axes, each has more of the surprise
_GAIN, _MAX_UNLIKE = 1.5, 4.0
_USUAL_SURPRISE = 0.047  # on the strongest axes
_USUAL_NOISE = 0.058  # of an entry, times the width; under more, only those axes count, and the gain grows
_PREDICTED = 0.8  # of what the base model predicts of one side from the other
_CONVEXITY = 1.3
_HUB_WEIGHT = 0.9  # below 1, since dividing by an embedding's length marks hubs down too
_HUB_SHARE = 0.07  # of the last release's squared norm
_HUB_CLIP = 2.0  # standard deviations
_HUB_SHRINKAGE, _SKEW_WEIGHT = 2.0, 1.4  # the skew is noisy, and is of the base score's weaker squares

# For the maps
# What is kept of the base model's liking for some texts. Zero-shot needs it, since classes are not equally common.
_POPULARITY, _ONE_SIDED_POPULARITY = 0.8, 0.55
_CONSTANT = 1.5  # an embedding's constant part over the rest, in squared length
_DROP_COST = 2.0  # a weak axis tells more than its noisy weight shows
_MAX_COSINE = 0.9
_LEAST_STRETCH = 0.02  # of a map's usual one
_OFFSET = 0.25  # of a one-sided map, in the mean of the halved squares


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
        """A vector whose product with an embedding is near 1. It stands in for the bias that a projection lacks."""
        return self.mean / self.mean.square().sum()

    @property
    def second_moment(self) -> torch.Tensor:
        return torch.outer(self.mean, self.mean) + self.colouring @ self.colouring.T


def released_tower(side: str, release: Release, pool: Pool) -> Tower:
    """Release a tower's mean, a rough covariance, a finer one in the coordinates that this gives, and their size."""
    mean, noise = pool.add(f"{side}/mean", *release(lambda rows: (rows[side], torch.ones_like(rows[side][:, :1]))))
    axis = functional.normalize(mean[:, 0] + _TINY, dim=0)
    centring = torch.eye(len(axis)).to(axis) - torch.outer(axis, axis)

    values, axes, _ = _covariance(*pool.add(f"{side}/rough", *release(_directions(side, centring))))
    kept = (values * len(values) + _DAMPED_FROM) ** -0.5
    damping, undamping = centring @ axes * kept, axes / kept
    fine = pool.add(f"{side}/fine", *release(_directions(side, damping)), (undamping, undamping), keeps_trace=True)
    variances, axes, presence = _covariance(*fine)
    # The mean's length gives the spread too, but an error of 1% in N would swamp a small one.
    rough = 1 - (float(mean.square().sum()) - len(mean) * noise**2) / presence**2
    limit = min(1.0, 3 * (max(0.0, rough) + _SLACK * noise) + _MIN_SPREAD)
    spread = min(_MAX_SPREAD, max(_MIN_SPREAD, _spread(side, centring, limit, release, pool) / presence))
    colouring = undamping @ axes * variances.sqrt()
    size = math.sqrt(spread) / colouring.norm()
    whitening = damping @ axes / variances.sqrt() / size
    return Tower(axis * math.sqrt(1 - spread), colouring * size, whitening, variances, presence)


def _spread(side: str, centring: torch.Tensor, limit: float, release: Release, pool: Pool) -> float:
    """The mean squared length of embedding @ `centring`, each counted up to `limit`."""

    def factors(rows: Embeddings) -> tuple[torch.Tensor, torch.Tensor]:
        lengths = (rows[side] @ centring).norm(dim=1, keepdim=True) / math.sqrt(limit)
        return lengths, lengths

    moment, noise = release(factors)
    moment, noise = pool.add(f"{side}/spread", limit * moment, limit * noise)
    return max(float(moment), noise)


def _directions(side: str, mapping: torch.Tensor) -> Factors:
    """For the covariance of the directions of embedding @ `mapping`."""

    def factors(rows: Embeddings) -> tuple[torch.Tensor, torch.Tensor]:
        directions = functional.normalize(rows[side] @ mapping, dim=1)
        return directions, directions

    return factors


def _covariance(moment: torch.Tensor, noise: float) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Eigenvalues that add up to 1, eigenvectors, and the presence."""
    values, axes = torch.linalg.eigh((moment + moment.T) / 2)
    # The next release is in these axes, so a run that is resumed on another machine must find the same signs.
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    # Each unit adds 1 to the trace. So it shows a declared N that is off, and units that are empty.
    presence = max(_MIN_PRESENCE, 1 + float(functional.softshrink(values.sum() - 1, 2 * noise * len(values) ** 0.5)))
    values = (_denoised(values, noise / math.sqrt(2)) / presence).clamp(min=_MIN_EIGENVALUE / len(values))
    return values / values.sum(), axes, presence


def _denoised(values: torch.Tensor, noise: float) -> torch.Tensor:
    """Noise pushes eigenvalues apart, and this takes that back (Bun, Bouchaud and Potters, arXiv 1610.08104)."""
    gaps = values[:, None] - values
    return values - 2 * noise**2 * (gaps / (gaps.square() + (_SMOOTHING * noise) ** 2)).nan_to_num().sum(1)


@dataclass(frozen=True)
class Score:
    """The score of the module's docstring, with its axes strongest first."""

    towers: Mapping[str, Tower]
    scale: float  # of the base model's cosines in it
    turns: Mapping[str, torch.Tensor]  # by side: from the tower's own x to the axes
    weights: torch.Tensor
    hub_factors: torch.Tensor  # in place of ρ before the squares

    @classmethod
    def of(cls, towers: Mapping[str, Tower], scale: float, bilinear: torch.Tensor) -> "Score":
        """Build the score whose bilinear part is x @ `bilinear` @ y."""
        left, weights, right = torch.linalg.svd(bilinear)
        return cls(towers, scale, {"image": left, "text": right.T}, weights, _correlations(weights))

    def sharpened(self, noisiness: float) -> "Score":
        """Return the score with more weight on the strong axes, which noise and a linear correction understate."""
        weights = self.weights * (1 + _CONVEXITY / noisiness * self.hub_factors)
        hub_factors = _HUB_WEIGHT * _correlations(noisiness**0.25 * weights)
        return replace(self, weights=weights, hub_factors=hub_factors)

    @property
    def hub_weights(self) -> torch.Tensor:
        """The weights of the squares, before they are halved."""
        return self.weights * self.hub_factors

    def axes(self, side: str) -> torch.Tensor:
        """Return the matrix that takes an embedding to x, or to y."""
        return self.towers[side].whitening @ self.turns[side]


def _correlations(weights: torch.Tensor) -> torch.Tensor:
    return 2 * weights / (1 + (1 + 4 * weights.square()).sqrt())


def released_score(
    towers: Mapping[str, Tower], scale: float, units: int, release: Release, pool: Pool, unmapped: str | None = None
) -> tuple[Score, torch.Tensor | None]:
    """Release the cross moment, and correct the base model's score by what that fails to predict of it.

    The base model multiplies its cosines by `scale`, and `units` is N. An `unmapped` side gets no map, and so cannot
    subtract its squares. A small part of the release then goes to the second result: a vector whose product with that
    side's embedding stands in for them. Real embeddings are skewed, so that comes close.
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
    colourings = towers["image"].colouring, towers["text"].colouring
    hub_noise, (surprise, noise) = noise, pool.add("surprise", surprise, noise, colourings)
    chance = noise**2 / (1 - share) / sizes + 1 / (units * presence)  # the variance from the noise and the sample
    prior = _SURPRISE**2 * max(1.0, _USUAL_WIDTH / len(cross))
    reliability = prior / (prior + chance)
    # The gain follows the surprises of the strongest axes, which are large where the data is unlike the base's own.
    energy = float((sizes.square() * (surprise.square() - chance)).sum() / sizes.square().sum())
    unlikeness = min(_MAX_UNLIKE, math.sqrt(max(1.0, energy / _USUAL_SURPRISE**2)))
    noisiness = max(1.0, noise * len(cross) / _USUAL_NOISE)
    gain = _GAIN * unlikeness * math.sqrt(noisiness)
    score = Score.of(towers, scale, bilinear + gain * reliability * surprise).sharpened(noisiness)
    if not unmapped:
        return score, None
    own, frames = shares[first], (towers[first].colouring, moment.new_ones(1, 1))
    skew, noise = pool.add(f"{first}/skew", (limit * moment[:, -1] / (share * own).sqrt())[:, None], hub_noise, frames)
    skew = skew[:, 0] / (1 + _HUB_SHRINKAGE * len(cross) * (_HUB_CLIP * noise) ** 2 / share / own)
    return score, towers[first].whitening @ skew * _SKEW_WEIGHT


def maps_for_both_towers(score: Score) -> Maps:
    """Return a map for each tower, so that their cosines rank as `score` does.

    Beside a long constant part, dividing by the length subtracts the squares, all times the usual cosine. A strong
    axis needs more than that. So it is stretched, and the two towers put it at an angle, which keeps its weight. That
    takes a second coordinate, for which one of the weakest axes is dropped.
    """
    width = len(score.weights)
    doubled = min(range(max(1, (width - 2) // 2)), key=lambda count: _error(score, count))
    kept = width - doubled - 2
    weights, hubs = score.weights[:kept], score.hub_weights[:kept]
    usual_cosine = min(_MAX_COSINE, float(score.hub_factors[doubled]))
    squares = weights.maximum(hubs / usual_cosine)
    squares[doubled:] = weights[doubled:]
    total = float(squares.sum())
    constant = math.sqrt(_CONSTANT * total)
    gap = max(-1.0, min(1.0, (usual_cosine * (constant**2 + total) - float(hubs.sum()) / 2) / constant**2))

    image, text = (score.axes(side)[:, :kept] * squares.sqrt() for side in SIDES)
    image_constant, text_constant = (constant * score.towers[side].constant[:, None] for side in SIDES)
    cosines = (weights / squares).nan_to_num(1.0)
    parts = {
        "image": [image, image_constant, image.new_zeros(width, doubled + 1)],
        "text": [
            text * cosines,
            text_constant * gap + _POPULARITY * _popularity(score)[:, None] / constant,
            text_constant * math.sqrt(1 - gap**2),
            (text * (1 - cosines.square()).sqrt())[:, :doubled],
        ],
    }
    maps = {side: torch.cat(own, dim=1) / math.sqrt(constant**2 + total) for side, own in parts.items()}
    return _nearest_to_identity(maps, score.towers)


def _error(score: Score, doubled: int) -> float:
    """The variance of the error in the score: from the dropped axes, and from too large squares of the single ones."""
    weights, hubs, kept = score.weights, score.hub_weights, len(score.weights) - doubled - 2
    too_large = (weights * score.hub_factors[doubled] - hubs)[doubled:kept]
    return float(_DROP_COST * weights[kept:].square().sum() + too_large.square().sum())


def _nearest_to_identity(maps: Maps, towers: Mapping[str, Tower]) -> Maps:
    """Turning both towers alike changes no cosine. This turn moves the embeddings least, which a blend needs."""
    left, _, right = torch.linalg.svd(torch.stack([maps[side].T @ towers[side].second_moment for side in SIDES]).sum(0))
    return {side: own @ left @ right for side, own in maps.items()}


def maps_for_one_tower(score: Score, side: str, others_hubness: torch.Tensor) -> Maps:
    """Return a map for `side` alone. `others_hubness`, from `released_score`, replaces the other tower's squares."""
    towers, other = score.towers, OTHER[side]
    bilinear = (score.axes(side) * score.weights) @ score.axes(other).T
    offset = _OFFSET * score.hub_weights.sum() / 2 * towers[other].constant - others_hubness
    popularity = _ONE_SIDED_POPULARITY * torch.outer(_popularity(score), towers["image"].constant)
    whole = bilinear + torch.outer(towers[side].constant, offset) + (popularity if side == "text" else popularity.T)
    return {side: whole / score.scale}


def invertible(mapping: torch.Tensor) -> torch.Tensor:
    """Return the map with a trace of each axis that it drops, from which a later run recovers the embeddings."""
    left, values, right = torch.linalg.svd(mapping)
    return left * values.clamp(min=_LEAST_STRETCH * values.square().mean().sqrt()) @ right


def _popularity(score: Score) -> torch.Tensor:
    """A vector whose product with a text's embedding is what the base model gives that text with the mean image."""
    image, text = score.towers["image"], score.towers["text"]
    return score.scale * (image.mean - text.constant * (text.mean @ image.mean))
