"""Canaries that are images with the wrong caption, and an attacker who has only the base and the tuned model."""

from collections.abc import Sequence
from itertools import chain, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from dpclip.audit.canaries import DEFAULT_CANARIES, Canaries
from dpclip.config.commands import AuditConfig
from dpclip.data.units import Pair
from dpclip.gradients.tape import Tape
from dpclip.training.engine import Engine
from dpclip.utils.errors import UserError


class MismatchedPairs(Canaries):
    """Each is one of the data's own units, with the caption of another."""

    def __init__(self, engine: Engine, config: AuditConfig) -> None:
        super().__init__(engine, config)
        self.pairs = list(map(Pair.from_json, engine.world.on_main(self._choose)))

    def _choose(self) -> list[object]:
        count = self.config.canaries or min(DEFAULT_CANARIES, max(2, len(self.engine.units) // 2))
        chosen = list(islice(self.usable_pairs(), count))
        if self.config.canaries and len(chosen) < count:
            raise UserError(
                f"--canaries is {count}, but only {len(chosen)} units have a readable image and a caption or "
                "label. Use fewer, or --canary gradient."
            )
        return [pair.to_json() for pair in mismatched(chosen)]

    def watch(self) -> None:
        if self.engine.world.is_main:
            self._base_margins = self._margins()

    def scores(self) -> NDArray[np.float64]:
        """The part of each margin that the base model's does not predict."""
        base, tuned = self._base_margins - self._base_margins.nanmean(), self._margins()
        carried_over = (base * tuned).nansum() / base.square().nansum()
        return (tuned - carried_over * base).double().cpu().numpy()

    @torch.no_grad()
    def _margins(self) -> torch.Tensor:
        """How much nearer each image is to its planted caption than to the average one."""
        size = max(1, self.engine.micro_batch // (1 + self.config.views))
        batches = (self.pairs[start : start + size] for start in range(0, len(self.pairs), size))
        embedded = [self.engine.objective.pairs.embed(batch, Tape()) for batch in batches]
        images, texts = (functional.normalize(torch.cat(parts), dim=-1) for parts in zip(*embedded, strict=True))
        return (images[:, 0] * (texts - texts.nanmean(0))).sum(1)


def mismatched(pairs: Sequence[Pair]) -> list[Pair]:
    """Each pair with the caption of the next one that means something else."""
    if len({pair.meaning for pair in pairs}) < 2:
        raise UserError(
            "Mismatched pairs need at least two different captions or labels among the canaries. "
            "Raise --canaries, or use --canary gradient."
        )

    def with_wrong_caption(place: int, pair: Pair) -> Pair:
        others = (pairs[i] for i in chain(range(place, len(pairs)), range(place)))
        donor = next(other for other in others if other.meaning != pair.meaning)
        return pair._replace(caption=donor.caption, meaning=donor.meaning)

    return [with_wrong_caption(place, pair) for place, pair in enumerate(pairs)]
