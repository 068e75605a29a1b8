"""Weights between the base model's and the tuned one's."""

import re

import torch

from dpclip.models.tuning import Tuning
from dpclip.utils.errors import UserError

_FACTOR = re.compile(r"(lora_(?:embedding_)?)([AB])(?=\.)")


class Blend:
    """Build it before training, and before a checkpoint is loaded. It keeps two copies of the trained tensors."""

    def __init__(self, tuning: Tuning) -> None:
        self._trained = tuning.trained
        self._start, self._tuned = self._copies(), dict[str, torch.Tensor]()
        partners = {name: _FACTOR.sub(lambda found: found[1] + "AB"[found[2] == "A"], name) for name in self._start}
        factors = {name: other for name, other in partners.items() if other != name and other in self._start}
        # A LoRA's change is a product. Where one factor starts at zero, scaling that one alone scales the product.
        self._kept_whole = {name for name, other in factors.items() if not self._start[other].any()}
        is_product = any(self._kept_whole.isdisjoint(pair) for pair in factors.items())
        self._is_linear = not (is_product or any("lora_magnitude" in name for name in self._start))

    def require_linear(self) -> None:
        if not self._is_linear:
            raise UserError(
                "A blend of this adapter is no adapter of its kind: it has DoRA, or does not start at zero. "
                "Drop --blend, or use a new LoRA with the default start."
            )

    @torch.no_grad()
    def set(self, share: float) -> None:
        """The model becomes base + `share` × (tuned − base). The tuned one is that of the first call."""
        self._tuned = self._tuned or self._copies()
        for name, tensor in self._trained.items():
            own_share = 1.0 if share and name in self._kept_whole else share
            tensor.copy_(self._start[name].lerp(self._tuned[name], own_share))

    def _copies(self) -> dict[str, torch.Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._trained.items()}
