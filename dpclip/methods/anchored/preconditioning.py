"""The coordinates in which a head's gradient is clipped and gets its noise. They read public and released values."""

import math
from collections.abc import Mapping

import torch

from dpclip.gradients.bank_cosines import SIDES
from dpclip.privacy.sketch import Sketch
from dpclip.utils.processes import World

_DAMPED_FROM = 8.0  # times the mean eigenvalue of the second moment
_USUAL_ENERGY, _MOST_GAIN = 0.3, 2.0


def damping(sketches: Mapping[str, Sketch], width: int, world: World) -> tuple[dict[str, torch.Tensor], float]:
    """A matrix for each side, which shrinks the few directions that would take most of every unit's clip.

    Also a gain for the head's steps: where the embeddings differ less, the map must grow more to tell them apart.
    """
    matrices, energy = {side: torch.eye(width, device=world.device) for side in SIDES}, 1.0
    for side, sketch in sketches.items():
        values, axes = torch.linalg.eigh(sketch.second_moment.double())
        kept = 1 / (1 + values * width / _DAMPED_FROM)
        matrices[side] = ((axes * kept.sqrt()) @ axes.T).float()
        energy *= float(values @ kept)
    world.copy_from_main_(list(matrices.values()))  # all must clip in the same coordinates
    return matrices, min(_MOST_GAIN, _USUAL_ENERGY / math.sqrt(energy))
