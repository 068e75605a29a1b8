"""Canaries with crafted gradients, and an attacker who sees every release."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from dpclip.audit.canaries import DEFAULT_CANARIES, Canaries, chance_of_being_sampled
from dpclip.config.commands import AuditConfig
from dpclip.data.units import Pair
from dpclip.gradients.objective import Objective, Outputs
from dpclip.gradients.tape import Tape
from dpclip.methods.base.contrastive import ContrastiveObjective
from dpclip.training.engine import Engine
from dpclip.utils.errors import UserError

_MOST_CANARIES = 10_000  # by default
_STRENGTH = 1e6  # so far above any real gradient that a canary takes its term's whole clip
_LEAST_SHIFT = 0.1  # in standard deviations; below this, a score is as good as the sum of the releases


class GradientCanaries(Canaries):
    """Each has a coordinate of its own, in an extra tensor that is clipped and noised with the model's."""

    def __init__(self, engine: Engine, config: AuditConfig) -> None:
        super().__init__(engine, config)
        if engine.method.clips_cosines or not engine.method.takes_steps:
            raise UserError(f"--method {config.method} clips no unit's or group's own gradient. Use --canary pair.")
        wanted = config.canaries or min(_MOST_CANARIES, round(DEFAULT_CANARIES / chance_of_being_sampled(engine)))
        slots = self._make_room(wanted)
        count = config.canaries or min(wanted, math.ceil(slots / 2))
        if count > slots:
            raise UserError(
                f"--canaries is {count}, but δ must stay below 1/N, which leaves room for {slots}. "
                "Use fewer, or a lower --delta."
            )
        stored = engine.world.on_main(lambda: self._choose(count, slots))
        self.pairs = list(map(Pair.from_json, stored))
        self._releases: list[torch.Tensor] = []

    def _make_room(self, canaries: int) -> int:
        """Canaries in one group share its clip, so add empty slots until that is rare. Gives the slots.

        N and the batch grow by one factor, which leaves the sampling rate, the noise and ε as they are.
        """
        method, config = self.engine.method, self.config
        factor = math.ceil(canaries * max(2, config.group_size) / method.units)
        if delta := method.describe().get("delta"):
            factor = max(1, min(factor, int(1 / delta - 1) // method.units))
        larger = replace(config, batch_size=factor * method.batch_size, steps=method.steps, epochs=None, delta=delta)
        larger = replace(larger, declared_units=factor * method.units)
        self.engine.method = type(method)(larger, factor * method.population)
        return self.engine.method.population

    def _choose(self, count: int, slots: int) -> list[object]:
        carrier = next(self.usable_pairs(), None)  # the loop needs a row; its own gradient is drowned
        if carrier is None:
            raise UserError("No unit has both a readable image and a caption or label. Check --data.")
        return [carrier._replace(unit=slot).to_json() for slot in self.shuffled(slots)[:count]]

    def watch(self) -> None:
        strength = _STRENGTH * max(1.0, self.config.clip_norm)
        crafted = CraftedObjective(self.engine.objective, [pair.unit for pair in self.pairs], strength)
        self.engine.objective = cast(Any, crafted)

        def take_release(*_: object) -> None:
            release, crafted.coordinates.grad = crafted.coordinates.grad, None
            assert release is not None, "the optimizer steps on a release for every tensor of the objective"
            self._releases.append(release.flatten().cpu())

        # At the optimizer, so that whatever reaches the weights is seen, with or without its noise.
        self.engine.optimizer.register_step_pre_hook(take_release)

    def scores(self) -> NDArray[np.float64]:
        method = self.engine.method
        return likelihood_scores(torch.stack(self._releases), method.batch_size / method.units).numpy()


def likelihood_scores(releases: torch.Tensor, sampling_rate: float) -> torch.Tensor:
    """From (steps, canaries): the log of how much likelier each column is with its canary than without.

    The sizes of the noise and of a canary's push come from the releases, since the stated ones may be false.
    """
    standardised = releases.double() / (releases.double().square().mean().sqrt() + math.ulp(0))
    shift = max(_LEAST_SHIFT, 2 * float(standardised.mean()) / sampling_rate)  # half are included
    if_sampled = math.log(sampling_rate) + shift * standardised - shift**2 / 2
    return if_sampled.logaddexp(if_sampled.new_tensor(1 - sampling_rate).log()).sum(0)


class CraftedObjective:
    """`objective`, in which the row in a canary's slot adds `strength` to the gradient of that canary's coordinate."""

    def __init__(self, objective: Objective[Pair], slots: Sequence[int], strength: float) -> None:
        self._objective, self._strength = objective, strength
        self._places = {slot: place for place, slot in enumerate(slots)}
        # No optimizer holds them, so they stay at zero and add nothing to the loss.
        self.coordinates = torch.nn.Parameter(objective.parameters[0].new_zeros(len(slots), 1))

    @property
    def parameters(self) -> list[torch.nn.Parameter]:
        return [*self._objective.parameters, self.coordinates]

    clipped_sum = ContrastiveObjective.clipped_sum  # of this objective, and not of the one inside

    def __getattr__(self, name: str) -> Any:
        return getattr(self._objective, name)

    def encode(self, rows: Sequence[Pair], tape: Tape | None) -> Outputs:
        places = torch.tensor([self._places.get(row.unit, -1) for row in rows], device=self.coordinates.device)
        own = self.coordinates[places]
        if tape:
            own = tape.tap(own, lambda grad: tape.add_looked_up(self.coordinates, places.clamp(min=0)[:, None], grad))
        return [*self._objective.encode(rows, tape), self._strength * (places >= 0)[:, None] * own]

    def losses(self, outputs: Outputs, rows: Sequence[Pair], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        yield from self._objective.losses(outputs[:-1], rows, terms)
        yield outputs[-1].sum()
