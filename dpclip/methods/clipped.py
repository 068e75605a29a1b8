"""What the private methods share: a plan, from which all else follows."""

import logging
import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dpclip.config import BudgetConfig
from dpclip.config.data import defined_unit, image_key_of
from dpclip.methods.base import SELECTION_SETTINGS, Method
from dpclip.privacy.composition import Guarantee, Run, total
from dpclip.privacy.count import Count
from dpclip.privacy.events import Gaussian
from dpclip.privacy.mechanism import ClippingMechanism
from dpclip.privacy.plan import Plan, SelectionTooCostly, delta_for
from dpclip.privacy.selective import Selection
from dpclip.runs.accounts import refusing
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)
LARGEST_BATCH = 8192
_LEAST_SELECTED_BATCHES = 8  # an epoch; over one, the test's own cost grows with the sampling rate


class ClippedMethod(Method):
    can_select = True

    def __init__(self, config: BudgetConfig, units: int, count: Count | None = None) -> None:
        with refusing():
            super().__init__(config, units, count)
            if self.payment and count is None:
                self.payment.require_small_delta(units)
            self.plan = self._plan(paid=count is not None)
            if self.payment:
                self.share = self.payment.share_for(None if self.plan.room else self.plan.events(self.steps))
                self.plan = replace(self.plan, room=self.plan.room or self.payment.account.cap.part(self.share))

    def planned_count(self) -> Count:
        config = self.config
        epsilon = self.payment.nominal_epsilon if self.payment else config.epsilon
        return Count.planned(self.population, config.declared_units, epsilon, config.noise_multiplier)

    def _plan(self, *, paid: bool) -> Plan:
        """Once its count is `paid`, a run gives way and is never refused."""
        config = self.config
        settings = {"units": self.units, "batch_size": self.batch_size, "steps": self.steps}
        delta = delta_for(self.units, config.delta) if paid else config.delta
        if delta != config.delta:
            logger.warning("--delta is not below 1/N for the N that came out, so the default takes its place.")
        budget: dict[str, Any] = {
            "epsilon": self.count.left_of(config.epsilon),
            "noise_multiplier": config.noise_multiplier,
            "room": self.payment and self.payment.room(self.count.epsilon, is_public=not self.count.epsilon),
            "score_stages": config.score_stages,
            "scores_apart": config.private_scores and not self.payment,
        }
        create = partial(self.create_plan, clip_norm=config.clip_norm, delta=delta, **settings, **budget)
        if not config.selective_release:
            return create()
        given = {field: getattr(config, name) for name, field in SELECTION_SETTINGS.items()}
        try:
            return create(selection=Selection(**{field: value for field, value in given.items() if value is not None}))
        except SelectionTooCostly:
            if not paid:
                raise
            logger.warning("At the N that came out, ε cannot pay for selective release, so every batch is accepted.")
            return create()

    @abstractmethod
    def create_plan(self, **sizes_and_budget: Any) -> Plan: ...

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        cls.require_budget(config)

    @staticmethod
    def require_budget(config: BudgetConfig) -> None:
        if not config.has_budget:
            raise UserError("Set a privacy budget: --epsilon (8 is a usual start) or --noise-multiplier.")

    def default_batch_size(self) -> int:
        """A step's terms share its noise, so batches must be large. On cached embeddings they cost little."""
        size = LARGEST_BATCH if self.config.tune == "head" else min(LARGEST_BATCH, max(1024, self.units // 32))
        return min(size, max(1, self.units // _LEAST_SELECTED_BATCHES)) if self.config.selective_release else size

    @property
    def passes_a_pair(self) -> float:
        return 1 / self.plan.selection.least_acceptance if self.plan.selection else 1

    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> ClippingMechanism:
        return ClippingMechanism(self.plan, ledger_path, insecure_seed, resume=resume, population=self.population)

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        return self.plan.weights(norms)

    def epsilon_after(self, steps: int) -> float:
        guarantee = self._guarantee_after(steps)
        return guarantee.epsilon if guarantee else math.inf

    def _guarantee_after(self, steps: int) -> Guarantee | None:
        own = self.planned_run()
        if steps < self.steps:
            own = replace(own, events=(*self.plan.events(steps),), held_out_events=())
        return total([*self.ancestors, own])

    @property
    def score_events(self) -> dict[str, Gaussian]:
        return self.plan.score_events

    def planned_run(self) -> Run:
        plan, given = self.plan, vars(self.config).get
        held_out = tuple(plan.score_events.values()) if plan.scores_apart else ()
        spent = (*plan.events(self.steps),), self.count, held_out, self.payment.name if self.payment else None
        column, disjoint = defined_unit(self.config), given("disjoint_units", False)
        return Run(True, column, disjoint, plan.delta, *spent, image_key_of(self.config))

    @property
    def release_noise(self) -> float:
        return self.plan.noise_std / self.plan.divisor

    def describe(self) -> dict[str, Any]:
        names = ("delta", "noise_multiplier", "sampling_rate", "noise_std")
        own = {name: value for name, value in self.plan.describe().items() if value is not None}
        own |= {"delta": guarantee.delta} if (guarantee := self._guarantee_after(self.steps)) else {}
        return super().describe() | {name: getattr(self.plan, name) for name in names} | own
