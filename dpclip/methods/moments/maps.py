"""Linear maps on the embeddings, as embedding @ map, whose cosines rank as a `Score` does. This reads no data."""

import math
from collections.abc import Mapping

import torch

from dpclip.gradients.bank_cosines import OTHER, SIDES
from dpclip.methods.moments.score import Score
from dpclip.methods.moments.towers import Tower

Maps = dict[str, torch.Tensor]  # by side
# What is kept of the base model's liking for some texts. Zero-shot needs it, since classes are not equally common.
_POPULARITY, _ONE_SIDED_POPULARITY = 0.8, 0.55
_CONSTANT = 1.5  # an embedding's constant part over the rest, in squared length
_DROP_COST = 2.0  # a weak axis tells more than its noisy weight shows
_MOST_COSINE = 0.9
_OFFSET = 0.25  # of a one-sided map, in the mean of the halved squares


def for_both_towers(score: Score) -> Maps:
    """Beside a long constant part, dividing by the length subtracts the squares, all times the usual cosine.

    A strong axis needs more than that. So it is stretched, and the two towers put it at an angle, which keeps its
    weight. That takes a second coordinate, for which one of the weakest axes is dropped.
    """
    width = len(score.weights)
    doubled = min(range(max(1, (width - 2) // 2)), key=lambda count: _error(score, count))
    kept = width - doubled - 2
    weights, hubs = score.weights[:kept], score.hub_weights[:kept]
    usual_cosine = min(_MOST_COSINE, float(score.hub_factors[doubled]))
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


def for_one_tower(score: Score, side: str, others_hubness: torch.Tensor) -> Maps:
    """The other tower stays as it is. `others_hubness` stands in for its squares."""
    towers, other = score.towers, OTHER[side]
    bilinear = (score.axes(side) * score.weights) @ score.axes(other).T
    offset = _OFFSET * score.hub_weights.sum() / 2 * towers[other].constant - others_hubness
    popularity = _ONE_SIDED_POPULARITY * torch.outer(_popularity(score), towers["image"].constant)
    whole = bilinear + torch.outer(towers[side].constant, offset) + (popularity if side == "text" else popularity.T)
    return {side: whole / score.scale}


def _popularity(score: Score) -> torch.Tensor:
    """Its product with a text's embedding is what the base model gives that text with the mean image."""
    image, text = score.towers["image"], score.towers["text"]
    return score.scale * (image.mean - text.constant * (text.mean @ image.mean))
