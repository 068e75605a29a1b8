"""Anchored negatives: each pair meets a bank that holds no private pair, so each unit is clipped alone.

**The mean-field term.** Where both sides have a bank, the banks are constants. They push each pair away from the others
but never the reverse, which lets a tower drift. So the pair also serves as a negative for each item of a bank, against
that item's softmax over the other bank. That reads no other private pair.

**Renewals.** A bank goes stale as its tower trains. `head`, and one tower against the other's frozen bank, need one
sketch. `lora+head` takes one before the adapter trains and one after. Two towers take one for about every 2 epochs and
16 steps, and 2 to 8 in all.

**Preconditioning.** The few directions that all embeddings share would take most of each unit's clip. With M a tower's
second moment and d its width, that side of a head's gradient is multiplied by (I + dM/8)^−½ before the clip and the
noise, and once more for the optimizer.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch.nn import functional

from dpclip.config import BudgetConfig, DPConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients import bank_cosines
from dpclip.gradients.bank_cosines import Preconditioner, Side
from dpclip.gradients.objective import OTHER, SIDES, Outputs
from dpclip.gradients.tape import Tape
from dpclip.methods.anchored import banks
from dpclip.methods.base import LARGEST_BATCH, PrivateMethod
from dpclip.methods.base.contrastive import ContrastiveObjective, Matches
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.plan import UnitPlan
from dpclip.privacy.sketch import AnchoredMechanism, Sketch
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World

_PHASE_STEPS, _PHASE_EPOCHS, _MAX_PHASES = 16, 2, 8  # a phase in which towers train is the longer of the first two
_DAMPED_FROM = 8.0  # times the mean eigenvalue of the second moment
_USUAL_ENERGY, _MAX_GAIN = 0.3, 2.0


class Anchored(PrivateMethod):
    """A term is one unit, as in plain DP-SGD.

    With `lora+head`, the default batch is Nε/80, kept between N/20 and N/10, and between 256 and 8,192. The adapter
    gets an epoch and at least 16 steps. The head gets Nε/140 steps, kept between 40 and 400, and no fewer than that.
    """

    takes_negatives = True

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        if config.negatives == "classes" and "text" in config.trained_towers:
            raise UserError("Class prompts are negatives for images only. Use --freeze text, or --tune head.")
        if config.precondition and not config.trains_head:
            raise UserError("--precondition is for --tune head and lora+head. Drop one of them.")
        if config.views:
            raise UserError("Views are negatives within a group, and anchored has no groups. Drop --views.")

    @property
    def _rough_epsilon(self) -> float:
        if self.payment and self.config.share:  # a Rényi cost grows with the square of ε
            return self.payment.account.cap.epsilon * self.config.share**0.5
        return self.config.epsilon or 1

    def default_batch_size(self) -> int:
        if self.config.tune != "lora+head":
            return super().default_batch_size()
        # Small batches save the adapter time. But they bring σ below 1 at a high ε, where a step wastes half its cost.
        size = math.ceil(self.units * min(0.1, max(0.05, self._rough_epsilon * (1 / 80))))
        return min(LARGEST_BATCH, size if self.config.selective_release else max(256, size))

    def default_adapter_steps(self) -> int:
        return max(_PHASE_STEPS, self.steps_for(1))

    def default_steps(self) -> int:
        if self.config.tune != "lora+head":
            return super().default_steps()
        # Steps share the budget equally. An adapter needs little of a large one, so the head's cheap steps take it.
        adapter_steps = self.config.adapter_steps or self.default_adapter_steps()
        head_steps = min(400, max(40, round(self.units * self._rough_epsilon / 140)))
        return adapter_steps + max(adapter_steps, head_steps)

    @property
    def phase_starts(self) -> set[int]:
        return super().phase_starts | set(self._renewals())

    def _renewals(self) -> tuple[int, ...]:
        """How many steps come before each bank but the first."""
        if not set(banks.banked_sides(self.config)) & set(self.config.trained_towers):
            return ()
        tower_steps, longest = len(self.tower_steps), max(_PHASE_STEPS, self.steps_for(_PHASE_EPOCHS))
        parts = min(_MAX_PHASES, max(round(tower_steps / longest), 1 if self.head_steps else 2))
        ends = {tower_steps * part // parts for part in range(1, parts + 1)}
        return tuple(sorted(ends - {0, self.steps}))

    def create_plan(self, **sizes_and_budget: Any) -> UnitPlan:
        towers, share = len(banks.sketched_sides(self.config)), self.config.sketch_share
        return UnitPlan.create(
            sketched_towers=towers, sketch_share=share, renewals=self._renewals(), **sizes_and_budget
        )

    def objective(
        self, pairs: PairEncoder, config: DPConfig, units: Units, scratch: Path | None
    ) -> ContrastiveObjective:
        return AnchoredObjective(pairs, config, banks.create_bank(pairs.tuning.encoder, config, units, scratch))

    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> AnchoredMechanism:
        return AnchoredMechanism(
            cast(UnitPlan, self.plan),
            ledger_path,
            insecure_seed,
            resume=resume,
            population=self.population,
            negatives=banks.kind_of_negatives(self.config),
            has_sketch=resume and bool(SketchFile(ledger_path.parent).copies),
        )

    @property
    def releases(self) -> dict[str, Any]:
        return super().releases | ({"sketched": sides} if (sides := banks.sketched_sides(self.config)) else {})

    def describe(self) -> dict[str, Any]:
        noises = [event.noise_multiplier for event in self.plan.sketch_events]
        sketches = {"sketches": len(self.plan.phase_starts) if noises else 0, "sketch_noise_multipliers": noises}
        return super().describe() | {"negatives": banks.kind_of_negatives(self.config)} | sketches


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
