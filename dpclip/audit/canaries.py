"""The two kinds of canary, and how canaries take the place of units.

Canaries are made and scored without a sight of the coins that include them. Every process has the same ones.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from dpclip.config.commands import AuditConfig
from dpclip.data.units import Pair, Units
from dpclip.gradients.objective import Objective, Outputs
from dpclip.gradients.tape import Tape
from dpclip.methods import Method
from dpclip.methods.base.contrastive import ContrastiveObjective
from dpclip.privacy.randomness import RandomStream
from dpclip.training.engine import Engine
from dpclip.utils.errors import UserError

_DEFAULT_CANARIES = 2000
_MOST_CANARIES = 10_000  # by default
_STRENGTH = 1e6  # so far above any real gradient that a canary takes its term's whole clip
_LEAST_SHIFT = 0.1  # in standard deviations; below this, a score is as good as the sum of the releases


class GradientCanaries:
    """Crafted gradients, for an attacker who sees every release.

    Each has a coordinate of its own, in an extra tensor that is clipped and noised with the model's.
    `pairs` has one pair a canary, whose `unit` is the slot that the canary takes.
    """

    def __init__(self, engine: Engine, config: AuditConfig) -> None:
        if engine.method.clips_cosines or not engine.method.takes_steps:
            raise UserError(f"--method {config.method} clips no unit's or group's own gradient. Use --canary pair.")
        self._engine, self._config = engine, config
        wanted = config.canaries or min(_MOST_CANARIES, round(_DEFAULT_CANARIES / chance_sampled(engine.method)))
        engine.method = _with_empty_slots(engine.method, config, wanted)
        slots = engine.method.population
        count = config.canaries or min(wanted, math.ceil(slots / 2))
        if count > slots:
            raise UserError(
                f"--canaries is {count}, but δ must stay below 1/N, which leaves room for {slots}. "
                "Use fewer, or a lower --delta."
            )
        self.pairs = list(map(Pair.from_json, engine.world.on_main(lambda: self._choose(count, slots))))
        self._releases: list[torch.Tensor] = []

    def _choose(self, count: int, slots: int) -> list[object]:
        seed = self._config.insecure_seed
        carrier = next(_usable_pairs(self._engine.units, seed), None)  # the loop needs a row; its gradient is drowned
        if carrier is None:
            raise UserError("No unit has both a readable image and a caption or label. Check --data.")
        return [carrier._replace(unit=slot).to_json() for slot in _shuffled(slots, seed)[:count]]

    def watch(self) -> None:
        """Add the canaries' coordinates to the objective, and record each release of them. Call before any step."""
        strength = _STRENGTH * max(1.0, self._config.clip_norm)
        crafted = CraftedObjective(self._engine.objective, [pair.unit for pair in self.pairs], strength)
        self._engine.objective = cast(Any, crafted)

        def take_release(*_: object) -> None:
            release = crafted.coordinates.grad
            assert release is not None, "the optimizer steps on a release for every tensor of the objective"
            self._releases.append(release.flatten().cpu())
            crafted.coordinates.grad = None

        # At the optimizer, so that whatever reaches the weights is seen, with or without its noise.
        self._engine.optimizer.register_step_pre_hook(take_release)

    def scores(self) -> NDArray[np.float64]:
        """Return a score for each canary: the higher, the likelier that it was included."""
        method = self._engine.method
        return likelihood_scores(torch.stack(self._releases), method.batch_size / method.units).numpy()


def _with_empty_slots(method: Method, config: AuditConfig, canaries: int) -> Method:
    """Add empty slots until two canaries rarely meet in a group, where they would share its clip.

    N and the batch grow by one factor, which leaves the sampling rate, the noise and ε as they are.
    """
    factor = math.ceil(canaries * max(2, config.group_size) / method.units)
    if delta := method.describe().get("delta"):
        factor = max(1, min(factor, int(1 / delta - 1) // method.units))
    larger = replace(config, batch_size=factor * method.batch_size, steps=method.steps, epochs=None, delta=delta)
    larger = replace(larger, declared_units=factor * method.units)
    return type(method)(larger, factor * method.population)


def likelihood_scores(releases: torch.Tensor, sampling_rate: float) -> torch.Tensor:
    """Return the log of how much likelier each column of `releases` is with its canary than without.

    `releases` has the shape (steps, canaries).
    The sizes of the noise and of a canary's push come from the releases, since the stated ones may be false.
    """
    standardised = releases.double() / (releases.double().square().mean().sqrt() + math.ulp(0))
    shift = max(_LEAST_SHIFT, 2 * float(standardised.mean()) / sampling_rate)  # half are included
    if_sampled = math.log(sampling_rate) + shift * standardised - shift**2 / 2
    return if_sampled.logaddexp(if_sampled.new_tensor(1 - sampling_rate).log()).sum(0)


class CraftedObjective:
    """Wraps `objective`, so that the row in a canary's slot adds `strength` to that canary's gradient."""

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


class PairCanaries:
    """The data's own units, each with another's caption, for an attacker who has only the base and the tuned model."""

    def __init__(self, engine: Engine, config: AuditConfig) -> None:
        self._engine, self._config = engine, config
        self.pairs = list(map(Pair.from_json, engine.world.on_main(self._choose)))

    def _choose(self) -> list[object]:
        units, config = self._engine.units, self._config
        count = config.canaries or min(_DEFAULT_CANARIES, max(2, len(units) // 2))
        chosen = list(islice(_usable_pairs(units, config.insecure_seed), count))
        if config.canaries and len(chosen) < count:
            raise UserError(
                f"--canaries is {count}, but only {len(chosen)} units have a readable image and a caption or "
                "label. Use fewer, or --canary gradient."
            )
        return [pair.to_json() for pair in mismatched(chosen)]

    def watch(self) -> None:
        """Record how near the base model puts each image to its planted caption. Call before any step."""
        if self._engine.world.is_main:
            self._base_margins = self._margins()

    def scores(self) -> NDArray[np.float64]:
        """Return the part of each canary's margin that its margin under the base model does not predict."""
        base = self._base_margins - self._base_margins.nanmean()
        tuned = self._margins()
        slope = (base * tuned).nansum() / base.square().nansum()
        return (tuned - slope * base).double().cpu().numpy()

    @torch.no_grad()
    def _margins(self) -> torch.Tensor:
        """How much nearer each image is to its planted caption than to the average one."""
        size = max(1, self._engine.micro_batch // (1 + self._config.views))
        batches = (self.pairs[start : start + size] for start in range(0, len(self.pairs), size))
        embedded = [self._engine.objective.pairs.embed(batch, Tape()) for batch in batches]
        images, texts = (functional.normalize(torch.cat(parts), dim=-1) for parts in zip(*embedded, strict=True))
        return (images[:, 0] * (texts - texts.nanmean(0))).sum(1)


def mismatched(pairs: Sequence[Pair]) -> list[Pair]:
    """Return each pair with the caption of the next one that means something else."""
    if len({pair.meaning for pair in pairs}) < 2:
        raise UserError(
            "Mismatched pairs need at least two different captions or labels among the canaries. "
            "Raise --canaries, or use --canary gradient."
        )
    changed = []
    for place, pair in enumerate(pairs):
        others = (pairs[i] for i in chain(range(place, len(pairs)), range(place)))
        donor = next(other for other in others if other.meaning != pair.meaning)
        changed.append(pair._replace(caption=donor.caption, meaning=donor.meaning))
    return changed


def chance_sampled(method: Method) -> float:
    """Return the chance that at least one step of the run samples a given unit."""
    return 1 - (1 - method.batch_size / method.units) ** method.steps


def _shuffled(count: int, seed: int | None) -> list[int]:
    return np.argsort(RandomStream("canary slots", seed).uniform(count)).tolist()


def _usable_pairs(units: Units, seed: int | None) -> Iterator[Pair]:
    """Yield a pair with a readable image from each unit that gives one, in random order."""
    for unit in _shuffled(len(units), seed):
        for pair in units.draw_pairs(unit)[:1]:
            if units.records.image(pair.row) is not None:
                yield pair


class PlantedUnits:
    """Wraps `units` in `slots` slots. The `planted` ones hold other pairs, or none; those past the data are empty."""

    def __init__(self, units: Units, slots: int, planted: Mapping[int, list[Pair]]) -> None:
        self._units, self._slots, self._planted = units, slots, planted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._units, name)

    def __len__(self) -> int:
        return self._slots

    def draw(self, units: Sequence[int]) -> list[list[Pair]]:
        return list(map(self.draw_pairs, units))

    def texts_of_image(self, pair: Pair, most: int) -> list[str]:
        return [pair.caption] if pair.unit in self._planted else self._units.texts_of_image(pair, most)

    def draw_pairs(self, unit: int) -> list[Pair]:
        if unit in self._planted:
            return self._planted[unit]
        return self._units.draw_pairs(unit) if unit < len(self._units) else []
