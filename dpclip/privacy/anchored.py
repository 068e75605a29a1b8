"""The mechanism of anchored negatives: plain DP-SGD, and a sketch of the embeddings before each phase."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from dpclip.privacy import sketch
from dpclip.privacy.events import Event, PlanError
from dpclip.privacy.mechanism import ClippingMechanism
from dpclip.privacy.plan import UnitPlan
from dpclip.privacy.randomness import Units, poisson_sample
from dpclip.privacy.sketch import Sketch

MOST_SKETCHED_UNITS = 65_536  # expected; bounds a sketch's time and memory, and its noise is small by then


class AnchoredMechanism(ClippingMechanism):
    """`negatives` is a word for the statement. `has_sketch` says that a sketch of this run is still at hand.

    Guarantee:
        As for `ClippingMechanism`, with the plan's `sketch_events` charged before each sketch is released. A renewal
        that is lost in a crash is not repeated. A run that has no sketch left takes the next planned one early, or
        else pays for one more and gives up steps, so that the total stays within the plan's ε.
    """

    plan: UnitPlan

    def __init__(
        self,
        plan: UnitPlan,
        ledger_path: Path,
        insecure_seed: int | None = None,
        *,
        resume: bool = False,
        population: int | None = None,
        negatives: str = "sketch",
        has_sketch: bool = False,
    ) -> None:
        self._negatives, self._has_sketch, self._steps_given_up = negatives, has_sketch, 0
        super().__init__(plan, ledger_path, insecure_seed, resume=resume, population=population)
        if plan.sketch_events and not self._sketches_charged and (has_sketch or self.steps_charged):
            raise PlanError(f"{ledger_path} lacks the charge for this run's sketch. Restore the latest ledger.")
        if (count := self._sketches_charged + self.needs_sketch) > len(plan.phase_starts):
            others, target = [*plan.sketch_events * count, *plan.final_events], plan.spent_after(plan.steps).epsilon
            affordable = bisect_right(
                range(1, plan.steps + 1), False, key=lambda n: not plan.affords([*others, plan.event(n)], target)
            )
            if self.needs_sketch and affordable <= self.steps_charged:
                raise PlanError(
                    "This run's sketch is missing, and what is left of its ε cannot pay for another. Restore "
                    "private/sketch.safetensors, or take the last checkpoint with `dpclip export`."
                )
            self._steps_given_up = plan.steps - max(affordable, self.steps_charged)

    @property
    def steps_charged(self) -> int:
        return super().steps_charged + self._steps_given_up

    @property
    def _sketches_charged(self) -> int:
        own = self.plan.sketch_events
        return math.ceil(sum(event in own for event in self.ledger.events) / len(own)) if own else 0

    @property
    def needs_sketch(self) -> bool:
        """Before the next step. This follows from the plan and the ledger, and never from the data."""
        plan, steps = self.plan, self.steps_charged
        is_due = not self._has_sketch or self._sketches_charged < bisect_right(plan.phase_starts, steps)
        return bool(plan.sketch_events) and steps < plan.steps and is_due

    def units_to_sketch(self) -> Units:
        """Each by its own coin. The sketch is charged as if all took part, so this draw claims nothing."""
        return poisson_sample(self._population, MOST_SKETCHED_UNITS / self.plan.units, self._coins)

    def release_sketches(self, embeddings: Mapping[str, torch.Tensor], owners: torch.Tensor) -> dict[str, Sketch]:
        """`embeddings` has, for each tower, rows of `units_to_sketch`. `owners` gives each row's unit."""
        events = self.plan.sketch_events
        if not self.needs_sketch or 2 * len(embeddings) != len(events):
            raise RuntimeError("The plan pays for one sketch of each of its towers a phase, and no other.")
        self.ledger.charge(*events)
        self._has_sketch = True
        units, stds = min(self.plan.units, MOST_SKETCHED_UNITS), [event.noise_multiplier for event in events]
        return {
            side: sketch.release(rows, owners, units, (stds[2 * place], stds[2 * place + 1]), self._noise)
            for place, (side, rows) in enumerate(embeddings.items())
        }

    def _uncharged(self) -> list[Event]:
        sketches = max(len(self.plan.phase_starts) - self._sketches_charged, self.needs_sketch)
        return [*self.plan.sketch_events * sketches, *super()._uncharged()]

    def statement(self) -> dict[str, Any]:
        return super().statement() | {"negatives": self._negatives}
