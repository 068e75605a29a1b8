"""One training step's privacy: one object samples, clips, adds noise and charges, so that the four cannot disagree."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from dpclip.privacy.accounting import compose
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, PlanError, SelectiveGaussian, Steps
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import Plan, clip_weights
from dpclip.privacy.randomness import RandomStream, Units, poisson_sample
from dpclip.privacy.selective import BiasTest


class ClippingMechanism:
    """Carries out a plan's steps. Of a run's processes, only the main one has a mechanism.

    A step is `draw`, a sum of the terms' gradients under `weights`, then `release_` of that sum. Under selective
    release, `draw` and the sum are repeated until the mechanism `accepts` one.

    Args:
        plan: The sampling rate, clip, noise and number of steps.
        ledger_path: Where the charges are written.
        insecure_seed: Makes the draws repeatable, and voids the guarantee.
        resume: Go on from the ledger that is there, with fresh randomness.
        population: The true number of units, all of which are sampled from. The plan knows only N.

    Guarantee:
        All that `release_` has given is (ε, δ)-DP for adding or removing one unit, at the figures of `statement`:
        `draw` charges the plan's event on disk before it samples, and a draw is released at most once. The caller
        must compute each term from its own units alone, sum under `weights`, and keep all else private.
    """

    def __init__(
        self,
        plan: Plan,
        ledger_path: Path,
        insecure_seed: int | None = None,
        *,
        resume: bool = False,
        population: int | None = None,
    ) -> None:
        self.plan = plan
        self.ledger = Ledger(ledger_path, resume=resume)
        self._population = population or plan.units
        self._count = self.ledger.count or Count(plan.units)
        others = (*plan.sketch_events, *plan.final_events)
        planned = all(event in (plan.event(event.steps), *others) for event in self.ledger.events)
        if not planned or self._count.units != plan.units:
            raise PlanError(
                f"{ledger_path} has another sampling rate or noise than these settings give. Resume with the "
                "settings and the versions of dpclip and opacus that the run started with."
            )
        self._secret = insecure_seed is None
        charges = sum(event.steps for event in self.ledger.events)
        resumed = f" after {charges}" if charges else ""  # even a seeded run must not replay its draws
        self._coins = RandomStream(f"sampling{resumed}", insecure_seed)
        self._noise = RandomStream(f"noise{resumed}", insecure_seed)
        event = plan.event(1)
        self._test = BiasTest(event, self._noise) if isinstance(event, SelectiveGaussian) else None
        self._last_draw: Literal["none", "untested", "rejected", "accepted"] = "none"

    @property
    def steps_charged(self) -> int:
        """The steps in the ledger, those that a crash lost included."""
        return sum(event.steps for event in self.ledger.events if isinstance(event, Steps))

    def draw(self) -> list[Units]:
        """Charge the next step, sample its batch, and return the units of each term. A batch may be empty."""
        if self._last_draw != "rejected":  # a step's attempts share one charge
            if self.steps_charged >= self.plan.steps:
                raise RuntimeError("Every planned step is spent.")
            self.ledger.charge(self.plan.event(1))
        self._last_draw = "untested" if self._test else "accepted"
        sample = poisson_sample(self._population, self.plan.sampling_rate, self._coins)
        return self.plan.terms(sample, self._coins)

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        """Return the factor that clips each term, given its gradient's norm over all trainable parameters."""
        return self.plan.weights(norms)

    def accepts(self, norms: torch.Tensor) -> bool:
        """Return whether the last draw may be released, given all of its terms' norms. If not, keep no trace of it."""
        if self._last_draw == "untested" and self._test and self.plan.selection:
            passed = self._test.accepts(self.plan.selection.bias(norms, self.plan.clip_norm))
            self._last_draw = "accepted" if passed else "rejected"
        return self._last_draw == "accepted"

    def release_(self, sums: Sequence[torch.Tensor]) -> None:
        """Add the noise to the clipped sum and divide it by the plan's divisor, in place, for the optimizer to see.

        Args:
            sums: The last draw's clipped sum over all processes: a float32 or wider tensor for each parameter.
        """
        if self._last_draw != "accepted":
            raise RuntimeError("Each drawn and accepted step is released once: any other release was not paid for.")
        if any(total.dtype not in (torch.float32, torch.float64) for total in sums):
            raise TypeError("Clipped sums must be float32 or wider.")
        self._last_draw = "none"
        self._noise.add_gaussian_to_all_(sums, self.plan.noise_std)
        for total in sums:
            total.div_(self.plan.divisor)

    def charge_remaining(self) -> None:
        """Charge the rest of the plan and end it. Only its whole ε covers a stop chosen from released values."""
        if events := self._uncharged():
            self.ledger.charge(*events)
        self._last_draw = "none"

    def _uncharged(self) -> list[Event]:
        left = self.plan.steps - self.steps_charged
        return [self.plan.event(left)] if left > 0 else []

    def statement(self) -> dict[str, Any]:
        """Return the guarantee for all that is charged so far, as `privacy.json` has it. All of it is public."""
        spent = compose(self.ledger.events, self.plan.delta).plus(self._count.epsilon)
        private = self._secret and math.isfinite(spent.epsilon)
        return {
            "private": private,
            "epsilon": spent.epsilon if private else None,
            "delta": self.plan.delta,
            "accountant": spent.accountant if private else None,
            **self.plan.describe(),
            "count": self._count.to_json(),
            "events": [event.to_json() for event in self.ledger.events],
        }


class NoMechanism:
    """Ordinary training behind the same methods: shuffled batches, each one term, with no clip, noise or guarantee."""

    steps_charged = ledger = None

    def __init__(self, units: int, batch_size: int, insecure_seed: int | None = None) -> None:
        self._units, self._batch_size = units, batch_size
        self._random = RandomStream("sampling", insecure_seed)
        self._queue: Units = np.empty(0, dtype=np.int64)

    def draw(self) -> list[Units]:
        if len(self._queue) < self._batch_size:
            self._queue = np.argsort(self._random.uniform(self._units))
        batch, self._queue = np.split(self._queue, [self._batch_size])
        return [batch]

    @staticmethod
    def weights(norms: torch.Tensor) -> torch.Tensor:
        return clip_weights(norms, math.inf)

    def accepts(self, norms: torch.Tensor) -> bool:
        return True

    def release_(self, sums: Sequence[torch.Tensor]) -> None:
        pass

    def charge_remaining(self) -> None:
        pass

    def statement(self) -> dict[str, Any]:
        unset = dict.fromkeys(["epsilon", "delta", "accountant", "groups", "clip_norm", "sensitivity"])
        return {"private": False, "units": self._units, "count": Count(self._units).to_json(), "events": [], **unset}


Mechanism = ClippingMechanism | NoMechanism
