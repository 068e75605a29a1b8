"""One object that samples, clips, adds noise and charges, so that the four cannot disagree."""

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
    """Carries out a `Plan`, or with `resume` what its ledger leaves of it. One process of a run has one.

    A step is `draw`, a sum of the terms' gradients under `weights`, then `release_` of that sum. Under selective
    release, `draw` and the sum are repeated until it `accepts` one.

    It samples from all `population` units that there are. The plan knows only N, the published figure.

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
        self.plan, self._population = plan, population or plan.units
        self.ledger = Ledger(ledger_path, resume=resume)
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
        sitting = f" after {charges}" if charges else ""  # a seed must not replay either
        self._coins = RandomStream(f"sampling{sitting}", insecure_seed)
        self._noise = RandomStream(f"noise{sitting}", insecure_seed)
        event = plan.event(1)
        self._test = BiasTest(event, self._noise) if isinstance(event, SelectiveGaussian) else None
        self._last_draw: Literal["none", "untested", "rejected", "accepted"] = "none"

    @property
    def steps_charged(self) -> int:
        """Over all sittings, finished or not."""
        return sum(event.steps for event in self.ledger.events if isinstance(event, Steps))

    def draw(self) -> list[Units]:
        """The units of each term of the next step."""
        if self._last_draw != "rejected":
            if self.steps_charged >= self.plan.steps:
                raise RuntimeError("Every planned step is spent.")
            self.ledger.charge(self.plan.event(1))
        self._last_draw = "untested" if self._test else "accepted"
        sample = poisson_sample(self._population, self.plan.sampling_rate, self._coins)
        return self.plan.terms(sample, self._coins)

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        return self.plan.weights(norms)

    def accepts(self, norms: torch.Tensor) -> bool:
        """Whether the last draw may be released, from the norms of all of its terms. If not, keep no trace of it."""
        if self._last_draw == "untested" and self._test and self.plan.selection:
            passed = self._test.accepts(self.plan.selection.bias(norms, self.plan.clip_norm))
            self._last_draw = "accepted" if passed else "rejected"
        return self._last_draw == "accepted"

    def release_(self, sums: Sequence[torch.Tensor]) -> None:
        """Turn the sum, in place, into what the optimizer may see."""
        if self._last_draw != "accepted":
            raise RuntimeError("Each drawn and accepted step is released once: any other release was not paid for.")
        if any(total.dtype not in (torch.float32, torch.float64) for total in sums):
            raise TypeError("Clipped sums must be float32 or wider.")
        self._last_draw = "none"
        self._noise.add_gaussian_to_all_(sums, self.plan.noise_std)
        for total in sums:
            total.div_(self.plan.divisor)

    def charge_remaining(self) -> None:
        """Charge the rest of the plan, and end it: only its whole ε covers a stop chosen from released values."""
        if events := self._uncharged():
            self.ledger.charge(*events)
        self._last_draw = "none"

    def _uncharged(self) -> list[Event]:
        left = self.plan.steps - self.steps_charged
        return [self.plan.event(left)] if left > 0 else []

    def statement(self) -> dict[str, Any]:
        """The guarantee for all steps drawn so far. It holds public values only."""
        plan, spent = self.plan, compose(self.ledger.events, self.plan.delta).plus(self._count.epsilon)
        private = self._secret and math.isfinite(spent.epsilon)
        return {
            "private": private,
            "epsilon": spent.epsilon if private else None,
            "delta": plan.delta,
            "accountant": spent.accountant if private else None,
            **plan.describe(),
            "count": self._count.to_json(),
            "events": [event.to_json() for event in self.ledger.events],
        }


class NoMechanism:
    """Ordinary training: shuffled batches of one size, each a single term, with no clip and no noise.

    Guarantee:
        None, and nothing is charged.
    """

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
