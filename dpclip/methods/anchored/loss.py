"""The loss of each pair against a bank of negatives. It reads no other private pair, not even of its own unit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
from torch.nn import functional

from dpclip.config import DPConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients import bank_cosines
from dpclip.gradients.bank_cosines import OTHER, SIDES, Coordinates, Side
from dpclip.gradients.objective import Outputs
from dpclip.gradients.tape import Tape
from dpclip.methods.anchored import preconditioning
from dpclip.methods.anchored.banks import Bank, Negatives
from dpclip.methods.base.contrastive import ContrastiveObjective, Meanings
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.sketch import Sketch
from dpclip.utils.processes import World


class AnchoredObjective(ContrastiveObjective):
    """A row's outputs: its cosines, as `banked.cosines` orders them, the log of the scale, and the bias.

    Where both sides have a bank, the banks are constants, and a mean-field term stands in for their gradient.
    """

    def __init__(self, pairs: PairEncoder, config: DPConfig, bank: Bank) -> None:
        super().__init__(pairs, config)
        self._bank, self._preconditions = bank, config.preconditions
        self._clipped_in: dict[str, Coordinates] = {}
        self._stepped_in: dict[str, Coordinates] = {}

    @property
    def _maps(self) -> dict[str, torch.Tensor]:
        """Until they train, they are zero."""
        return {side: weight for side, weight in self.pairs.tuning.head_maps.items() if weight.requires_grad}

    @property
    def sketches(self) -> Mapping[str, Sketch]:
        return self._bank.sketches

    def public_inputs(self) -> Iterable[object]:
        return self._bank.contents()

    def prepare(
        self,
        frozen_towers: PairEncoder,
        units: Units,
        mechanism: Mechanism | None,
        world: World,
        folder: Path,
        run_id: str,
    ) -> None:
        self._bank.prepare(frozen_towers, units, mechanism, world, SketchFile(folder, run_id))
        if not (self._preconditions and self._maps):
            return
        damping, gain = preconditioning.damping(self._bank.sketches, self.pairs.tuning.encoder.width, world)
        self._clipped_in = {side: Coordinates(damping[OTHER[side]], damping[side]) for side in self._maps}
        self._stepped_in = {side: Coordinates(gain * damping[OTHER[side]], damping[side]) for side in self._maps}

    def begin_step(self, world: World) -> None:
        self._use(self._bank.draw(world))

    def stand_in(self, pairs: PairEncoder) -> "AnchoredObjective":
        other = cast(AnchoredObjective, super().stand_in(pairs))
        other._use(self._bank.made_up())
        return other

    def _use(self, negatives: Negatives) -> None:
        encoder, banks = self.pairs.tuning.encoder, negatives.embeddings
        none, has_both = torch.zeros(0, encoder.width, device=encoder.device), len(banks) == len(SIDES)
        self._meanings = negatives.meanings
        self._sides = {
            side: Side(banks.get(side, none), self._maps.get(side), self._clipped_in.get(side), is_constant=has_both)
            for side in SIDES
        }
        self._log_partitions: dict[str, torch.Tensor] = {}  # log Z of each item of a bank, over the other bank
        if has_both:
            cosines = self._sides["image"].negatives @ self._sides["text"].negatives.T
            logits = self._to_log_scale(self._scale.detach()).exp() * cosines
            self._log_partitions = {"image": logits.logsumexp(1), "text": logits.logsumexp(0)}

    def optimizer_gradient(self, release: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        for side, coordinates in self._stepped_in.items():
            if parameter is self._maps[side]:
                return coordinates.scale(release)
        return release

    def encode(self, rows: Sequence[Pair], tape: Tape | None) -> Outputs:
        embeddings = {side: self.pairs.tower(side, rows, tape) for side in SIDES}
        if self._maps and tape:
            return bank_cosines.cosines(self._sides, embeddings, tape), *self._scalars(len(rows), tape)
        return bank_cosines.plain_cosines(self._sides, embeddings), *self._scalars(len(rows), tape)

    def losses(self, outputs: Outputs, rows: Sequence[Pair], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        cosines, log_scale, bias = outputs
        alike = Meanings(rows, self._meanings, cosines.device).shown(slice(None), slice(len(rows), None))

        def logits(log_scale: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
            every = log_scale.exp() * cosines + (bias if self._sigmoid else 0)
            own, *by_bank = every.split([1, *(len(self._sides[side].bank) for side in SIDES)], dim=1)
            met = {side: some for side, some in zip(SIDES, by_bank, strict=True) if some.numel()}
            return own, {side: x.masked_fill(alike, -torch.inf) if self._meanings else x for side, x in met.items()}

        own, by_bank = logits(log_scale, bias)
        losses = {side: self._as_query(own, against) for side, against in by_bank.items()}
        total = torch.stack(list(losses.values())).sum(0)
        if self._log_partitions:  # Z is a constant, so a trained scale would only shrink to escape this term
            for side, against in logits(log_scale.detach(), bias.detach())[1].items():
                total = total + self._as_negative(side, against, losses[OTHER[side]].detach())
        share = (1 / terms.bincount()[terms]).to(own.device, non_blocking=True)
        yield (total / len(losses) * share).sum()

    def _as_query(self, own: torch.Tensor, against: torch.Tensor) -> torch.Tensor:
        if self._sigmoid:
            return functional.softplus(torch.cat([-own, against], dim=1)).sum(1)
        return -torch.cat([own, against], dim=1).log_softmax(1)[:, 0]

    def _as_negative(self, side: str, against: torch.Tensor, own_loss: torch.Tensor) -> torch.Tensor:
        """The mean-field term: what the pair adds to the loss of the items of `side`'s bank, as their negative.

        An item has no true partner to take its share of the softmax. So the term is weighted by the share that the
        pair's own partner leaves in that direction, 1 − exp(−`own_loss`). Otherwise solved pairs would only repel.
        """
        if self._sigmoid:
            return functional.softplus(against).sum(1)
        return -torch.expm1(-own_loss) * functional.softplus(against - self._log_partitions[side]).sum(1)
