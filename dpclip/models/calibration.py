"""Refitting the logits' scale and SigLIP's bias, so that a threshold on probabilities keeps its meaning.

Tuning shifts and spreads all cosines. The refit gives unrelated pairs the mean and the spread of logits that they had.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from dpclip.models.encoder import Encoder, Inputs
from dpclip.models.synthetic import unrelated_inputs
from dpclip.privacy.sketch import Sketch
from dpclip.utils.devices import exact_float32

Cosines = list[float]  # the mean and the standard deviation, over all images with all texts
Moments = tuple[torch.Tensor, torch.Tensor]  # the first and the second, of a side's embeddings at length 1
Head = Callable[[str, torch.Tensor], torch.Tensor]  # maps a side's embeddings
FIELD = "calibration"  # of a run's statement
_MOST_ERROR = 0.15  # of a variance that is worth acting on
_LEAST_SPREAD = 1e-4
_ROWS_AT_ONCE = 4096
_INPUTS_AT_ONCE = 6
_LEAST_SHIFT = 2.0  # of the synthetic pairs' cosines, in standard deviations of their moves


class Start:
    """A model's scale and bias before tuning, and how it embedded synthetic inputs.

    Args:
        encoder: A model that is not yet tuned.
        embed: Gives a tower's embeddings as it stands.
        towers_train: If they do not, those embeddings are computed only once, and only if they are needed.
    """

    def __init__(self, encoder: Encoder, embed: Callable[[str, Inputs], torch.Tensor], *, towers_train: bool) -> None:
        self._encoder, self._embed, model = encoder, embed, encoder.model
        self.scale: float = model.logit_scale.exp().item()
        self.bias: float | None = model.logit_bias.item() if hasattr(model, "logit_bias") else None
        self._before = self._synthetic_embeddings() if towers_train else None

    @torch.no_grad()
    def synthetic_cosines(self, head: Head) -> tuple[Cosines, Cosines] | None:
        """Return the cosines before and after tuning. None unless all moved together, as unseen data then did too."""
        now = self._synthetic_embeddings()
        with exact_float32(self._encoder.device):
            mapped = {side: head(side, rows) for side, rows in now.items()}
        before, after = _all_cosines(**self._before or now), _all_cosines(**mapped)
        if not (after - before).mean().abs() > _LEAST_SHIFT * (after - before).std():
            return None
        return [float(before.mean()), float(before.std())], [float(after.mean()), float(after.std())]

    @torch.no_grad()
    def _synthetic_embeddings(self) -> dict[str, torch.Tensor]:
        with exact_float32(self._encoder.device):
            return {
                side: torch.cat([self._embed(side, x) for x in unrelated_inputs(self._encoder, side, _INPUTS_AT_ONCE)])
                for side in self._encoder.sides
            }


def _all_cosines(image: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
    return functional.normalize(image.cpu().double()) @ functional.normalize(text.cpu().double()).T


def of_sketches(sketches: Mapping[str, Sketch], maps: Mapping[str, torch.Tensor]) -> Cosines | None:
    """Return the cosines that the sketches imply after the head's `maps`. None if noise leaves the spread in doubt."""
    moments = {side: (sketch.mean, sketch.unbiased_second_moment) for side, sketch in sketches.items()}
    image, text = _mapped(moments, maps)
    mean, spread = _cosines(image, text)
    image_noise = sketches["image"].entry_noise * float(text[1].norm())
    text_noise = sketches["text"].entry_noise * float(image[1].norm())
    return [mean, spread] if math.hypot(image_noise, text_noise) < _MOST_ERROR * spread**2 else None


def of_moments(moments: Mapping[str, Moments], maps: Mapping[str, torch.Tensor]) -> Cosines:
    """Return the cosines that each side's moments imply after the head's `maps`."""
    return _cosines(*_mapped(moments, maps))


def _mapped(moments: Mapping[str, Moments], maps: Mapping[str, torch.Tensor]) -> Iterator[Moments]:
    """The images' and then the texts', at a mean squared length of 1."""
    for side in ("image", "text"):
        mean, second = moments[side]
        mapping = torch.eye(len(mean)).to(mean) + (maps[side].detach() if side in maps else 0)
        second = mapping @ second @ mapping.T
        yield mapping @ mean / second.trace().sqrt(), second / second.trace()


def _cosines(image: Moments, text: Moments) -> Cosines:
    mean, square = float(image[0] @ text[0]), float((image[1] * text[1]).sum())
    return [mean, math.sqrt(max(0.0, square - mean**2))]


def of_embeddings(images: torch.Tensor, texts: torch.Tensor) -> Cosines:
    """Return the exact cosines of these embeddings, which must be public."""
    return _cosines(_moments(images), _moments(texts))


def _moments(embeddings: torch.Tensor) -> Moments:
    width = embeddings.shape[1]
    first = embeddings.new_zeros(width, dtype=torch.float64)
    second = embeddings.new_zeros(width, width, dtype=torch.float64)
    for some in embeddings.split(_ROWS_AT_ONCE):
        directions = functional.normalize(some.double(), dim=1)
        first += directions.sum(0)
        second += directions.T @ directions
    return first / len(embeddings), second / len(embeddings)


def refit(start: Start, base: Cosines, tuned: Cosines, source: str, share: float = 1.0) -> dict[str, Any]:
    """Return a statement's field with a new scale and bias, for the blend that has this `share` of the tuned model.

    `source` tells the card where the cosines come from. There is no field if nothing moved, or they have no spread.
    """
    mean, spread = (before + share * (after - before) for before, after in zip(base, tuned, strict=True))
    if [mean, spread] == base or not (spread > _LEAST_SPREAD and base[1] > _LEAST_SPREAD):
        return {}
    scale, bias = start.scale, start.bias
    new_scale = scale * base[1] / spread
    new = {"scale": new_scale, "bias": None if bias is None else bias + scale * base[0] - new_scale * mean}
    moved = {"cosines_before": base, "cosines_after": [mean, spread], "scale_before": scale, "bias_before": bias}
    return {FIELD: {"source": source, **moved, **new}}


@torch.no_grad()
def apply(model: Any, statement: Mapping[str, Any]) -> None:
    """Give `model` the scale and bias that `refit` put in a run's statement, if it has them."""
    if fitted := statement.get(FIELD):
        model.logit_scale.fill_(math.log(fitted["scale"]))
        if fitted["bias"] is not None:
            model.logit_bias.fill_(fitted["bias"])
