"""The loss of anchored negatives.

**The mean-field term.** Where both sides have a bank, the banks are constants. They push each pair away from the others
but never the reverse, which lets a tower drift. So the pair also serves as a negative for each item of a bank, against
that item's softmax over the other bank. That reads no other private pair.

**Preconditioning.** The few directions that all embeddings share would take most of each unit's clip. With M a tower's
second moment and d its width, that side of a head's gradient is multiplied by (I + dM/8)^−½ before the clip and the
noise, and once more for the optimizer.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, cast

import torch
from torch.nn import functional

from dpclip.config import BudgetConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients import bank_cosines
from dpclip.gradients.bank_cosines import Preconditioner, Side
from dpclip.gradients.objective import OTHER, SIDES, Outputs
from dpclip.gradients.tape import Tape
from dpclip.methods.anchored import banks
from dpclip.methods.base.contrastive import ContrastiveObjective, Matches
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.sketch import AnchoredMechanism, Sketch
from dpclip.utils.processes import World

_DAMPED_FROM = 8.0  # times the mean eigenvalue of the second moment
_USUAL_ENERGY, _MAX_GAIN = 0.3, 2.0


class AnchoredObjective(ContrastiveObjective):
    """The loss of each pair against the step's banks. It reads no other private pair, not even of its own unit."""

    def __init__(self, pairs: PairEncoder, config: BudgetConfig, bank: banks.Bank) -> None:
        super().__init__(pairs, config)
        self._bank, self._preconditions = bank, config.preconditions
        self.sketches = bank.sketches  # which the bank renews in place
        self._for_clipping: dict[str, Preconditioner] = {}
        self._for_optimizer: dict[str, Preconditioner] = {}

    @property
    def _maps(self) -> dict[str, torch.Tensor]:
        """The head's maps, if they train in this phase. Until they do, they are zero."""
        return {side: weight for side, weight in self.pairs.tuning.head_maps.items() if weight.requires_grad}

    def public_inputs(self) -> Iterable[object]:
        return self._bank.contents()

    def prepare(
        self, frozen: PairEncoder, units: Units, mechanism: Mechanism | None, world: World, folder: Path, run_id: str
    ) -> None:
        self._bank.encode(frozen, world)
        self._bank.sketch(frozen, units, cast(AnchoredMechanism, mechanism), world, SketchFile(folder, run_id))
        if self._preconditions and self._maps:
            damping, gain = _damping(self.sketches, self.pairs.tuning.encoder.width, world)
            for side in self._maps:
                self._for_clipping[side] = Preconditioner(damping[OTHER[side]], damping[side])
                self._for_optimizer[side] = Preconditioner(gain * damping[OTHER[side]], damping[side])

    def begin_step(self, world: World) -> None:
        self._set_negatives(self._bank.draw(world))

    def for_dry_run(self, pairs: PairEncoder) -> Self:
        other = copy.copy(self)
        other.pairs = pairs
        other._set_negatives(self._bank.synthetic())
        return other

    def _set_negatives(self, negatives: banks.Negatives) -> None:
        encoder, embeddings = self.pairs.tuning.encoder, negatives.embeddings
        no_bank = torch.zeros(0, encoder.width, device=encoder.device)
        has_both = len(embeddings) == len(SIDES)
        self._meanings = negatives.meanings
        self._sides = {
            side: Side(embeddings.get(side, no_bank), self._maps.get(side), self._for_clipping.get(side), has_both)
            for side in SIDES
        }
        self._log_partitions: dict[str, torch.Tensor] = {}  # log Z of each item of a bank, over the other bank
        if has_both:
            cosines = self._sides["image"].negatives @ self._sides["text"].negatives.T
            logits = self._to_log_scale(self._scale.detach()).exp() * cosines
            self._log_partitions = {"image": logits.logsumexp(1), "text": logits.logsumexp(0)}

    def optimizer_gradient(self, release: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        for side, preconditioner in self._for_optimizer.items():
            if parameter is self._maps[side]:
                return preconditioner(release)
        return release

    def encode(self, rows: Sequence[Pair], tape: Tape | None) -> Outputs:
        """Return each row's cosines, as `bank_cosines.cosines` orders them, the log of the scale, and the bias."""
        embeddings = {side: self.pairs.tower(side, rows, tape) for side in SIDES}
        if self._maps and tape:
            return bank_cosines.cosines(self._sides, embeddings, tape), *self._scale_and_bias(len(rows), tape)
        return bank_cosines.plain_cosines(self._sides, embeddings), *self._scale_and_bias(len(rows), tape)

    def losses(self, outputs: Outputs, rows: Sequence[Pair], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        cosines, log_scale, bias = outputs
        is_match = Matches(rows, self._meanings, cosines.device).between(slice(None), slice(len(rows), None))

        def logits(log_scale: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
            every = log_scale.exp() * cosines + (bias if self._sigmoid else 0)
            own, *by_bank = every.split([1, *(len(self._sides[side].bank) for side in SIDES)], dim=1)
            met = {side: some for side, some in zip(SIDES, by_bank, strict=True) if some.numel()}
            return own, {side: x.masked_fill(is_match, -torch.inf) if self._meanings else x for side, x in met.items()}

        own, by_bank = logits(log_scale, bias)
        losses = {side: self._as_query(own, against) for side, against in by_bank.items()}
        total = torch.stack(list(losses.values())).sum(0)
        if self._log_partitions:  # Z is a constant, so a trained scale would only shrink to escape this term
            for side, against in logits(log_scale.detach(), bias.detach())[1].items():
                total = total + self._mean_field(side, against, losses[OTHER[side]].detach())
        share = (1 / terms.bincount()[terms]).to(own.device, non_blocking=True)
        yield (total / len(losses) * share).sum()

    def _as_query(self, own: torch.Tensor, against: torch.Tensor) -> torch.Tensor:
        if self._sigmoid:
            return functional.softplus(torch.cat([-own, against], dim=1)).sum(1)
        return -torch.cat([own, against], dim=1).log_softmax(1)[:, 0]

    def _mean_field(self, side: str, against: torch.Tensor, own_loss: torch.Tensor) -> torch.Tensor:
        """What the pair adds to the loss of the items of `side`'s bank, as their negative.

        An item has no true partner to take its share of the softmax. So the term is weighted by the pair's own chance
        of a miss in that direction, 1 − exp(−`own_loss`). Otherwise solved pairs would only repel.
        """
        if self._sigmoid:
            return functional.softplus(against).sum(1)
        return -torch.expm1(-own_loss) * functional.softplus(against - self._log_partitions[side]).sum(1)


def _damping(sketches: Mapping[str, Sketch], width: int, world: World) -> tuple[dict[str, torch.Tensor], float]:
    """Each side's (I + dM/8)^−½, and a gain for the optimizer: where embeddings differ less, a map must grow more."""
    matrices, energy = {side: torch.eye(width, device=world.device) for side in SIDES}, 1.0
    for side, sketch in sketches.items():
        values, axes = torch.linalg.eigh(sketch.second_moment.double())
        kept = 1 / (1 + values * width / _DAMPED_FROM)
        matrices[side] = ((axes * kept.sqrt()) @ axes.T).float()
        energy *= float(values @ kept)
    world.copy_from_main_(list(matrices.values()))  # all must clip in the same coordinates
    return matrices, min(_MAX_GAIN, _USUAL_ENERGY / math.sqrt(energy))
