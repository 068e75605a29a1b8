"""The loss of each pair against a bank of negatives. It reads no other private pair, not even of its own unit."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

import torch

from dpclip.config import DPConfig
from dpclip.data.units import Pair, Units
from dpclip.distributed import World
from dpclip.gradients import banked
from dpclip.gradients.banked import OTHER, SIDES, Coordinates, Side
from dpclip.gradients.objective import Outputs
from dpclip.gradients.tape import Tape
from dpclip.methods.anchored.banks import Bank, Negatives
from dpclip.methods.anchored.sketch_file import SketchFile
from dpclip.methods.contrastive import ContrastiveObjective, codes, infonce, sigmoid_loss
from dpclip.models.pairs import PairEncoder
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.sketch import Sketch

_DAMPED_FROM = 8.0  # times the mean eigenvalue of the second moment


class AnchoredObjective(ContrastiveObjective):
    """A row's outputs: its cosines, as `banked.cosines` orders them, the log of the scale, and the bias."""

    def __init__(self, pairs: PairEncoder, config: DPConfig, bank: Bank) -> None:
        super().__init__(pairs, config)
        self._bank, self._maps = bank, pairs.tuning.head_maps
        self._preconditions = config.preconditions
        self._coordinates: dict[str, Coordinates] = {}

    def public_inputs(self) -> Iterable[object]:
        return self._bank.contents()

    @torch.no_grad()
    def prepare(
        self, units: Units, mechanism: Mechanism | None, world: World, folder: Path, run_id: str, *, at_start: bool
    ) -> None:
        self._bank.prepare(units, mechanism, world, SketchFile(folder, run_id))
        if not self._preconditions:
            return
        sketches, identity = self._bank.sketches, torch.eye(self.pairs.tuning.encoder.width, device=world.device)
        damping = {side: _damping(sketches[side]) if side in sketches else identity for side in SIDES}
        world.copy_from_main_(list(damping.values()))  # all must clip in the same coordinates
        self._coordinates = {side: Coordinates(damping[OTHER[side]], damping[side]) for side in self._maps}
        if at_start and "text" in self._maps and "image" in sketches:
            # Along the mean image, a caption scores with every image alike, which only makes some captions hubs.
            direction = torch.nn.functional.normalize(sketches["image"].mean, dim=0)
            self._maps["text"].copy_(-torch.outer(direction, direction))

    def begin_step(self, world: World) -> None:
        self._use(self._bank.draw(world))

    def stand_in(self, pairs: PairEncoder) -> "AnchoredObjective":
        other = cast(AnchoredObjective, super().stand_in(pairs))
        other._use(self._bank.made_up())
        return other

    def _use(self, negatives: Negatives) -> None:
        encoder = self.pairs.tuning.encoder
        none = torch.zeros(0, encoder.width, device=encoder.device)
        self._meanings = negatives.meanings
        self._sides = {
            side: Side(negatives.embeddings.get(side, none), self._maps.get(side), self._coordinates.get(side))
            for side in SIDES
        }

    def gradient_from(self, release: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        for side, coordinates in self._coordinates.items():
            if parameter is self._maps[side]:
                return coordinates.scale(release)
        return release

    def encode(self, rows: Sequence[Pair], tape: Tape | None) -> Outputs:
        embeddings = {side: self.pairs.tower(side, rows, tape) for side in SIDES}
        if self._maps and tape:
            return banked.cosines(self._sides, embeddings, tape), *self._scalars(len(rows), tape)
        return banked.plain_cosines(self._sides, embeddings), *self._scalars(len(rows), tape)

    def losses(self, outputs: Outputs, rows: Sequence[Pair], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        cosines, log_scale, bias = outputs
        logits = log_scale.exp() * cosines + (bias if self._sigmoid else 0)
        own, *by_bank = logits.split([1, *(len(self._sides[side].bank) for side in SIDES)], dim=1)
        meanings = codes([*(row.meaning for row in rows), *self._meanings], cosines.device)
        losses = []
        for against in filter(torch.numel, by_bank):
            candidates = torch.cat([own, against], dim=1)
            positive = (torch.arange(candidates.shape[1], device=own.device) == 0).expand_as(candidates)
            negative = ~positive
            if self._meanings:
                negative[:, 1:] = meanings[: len(rows), None] != meanings[len(rows) :]
            losses.append((sigmoid_loss if self._sigmoid else infonce)(candidates, positive, negative))
        share = (1 / terms.bincount()[terms]).to(own.device, non_blocking=True)
        yield (torch.stack(losses).mean(0) * share).sum()


def _damping(sketch: Sketch) -> torch.Tensor:
    """Shrinks the few directions that all embeddings share, which would take most of every unit's clip."""
    values, axes = torch.linalg.eigh(sketch.second_moment.double())
    return ((axes * (1 + values * len(values) / _DAMPED_FROM).rsqrt()) @ axes.T).float()
