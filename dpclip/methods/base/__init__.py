"""What a method provides. All of it follows from the settings and N, which are public."""

import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dpclip.config import BudgetConfig, DPConfig, flag
from dpclip.config.data import defined_unit, image_key_of
from dpclip.data.units import Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.methods.base.contrastive import ContrastiveObjective
from dpclip.privacy.composition import Guarantee, Run, total
from dpclip.privacy.count import Count
from dpclip.privacy.events import Gaussian
from dpclip.privacy.mechanism import ClippingMechanism, Mechanism
from dpclip.privacy.plan import Plan, SelectionTooCostly, usable_delta
from dpclip.privacy.selective import Selection
from dpclip.runs.accounts import Payment, refusing
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)
_DEFAULT_EPOCHS = {"head": 10, "lora": 5, "lora+head": 5, "full": 5}
SELECTION_SETTINGS = {  # and their fields in `Selection`
    "selective_threshold": "threshold",
    "selective_noise": "test_noise",
    "selective_bias_noise": "bias_noise",
    "selective_bias_cap": "bias_cap",
}
STEP_SETTINGS = (
    *("steps", "epochs", "batch_size", "adapter_steps", "clip_norm", "group_size", "views", "loss", "temperature"),
    *("learning_rate", "rate_factor", "optimizer", "schedule", "momentum", "weight_decay", "lora_rank", "last_layers"),
    *("negatives", "bank_size", "precondition", "sketch_share", "selective_release"),
)


def given_step_settings(config: BudgetConfig) -> list[str]:
    """Those of the `STEP_SETTINGS` that are not at their defaults."""
    return [name for name in STEP_SETTINGS if hasattr(config, name) and vars(config)[name] != getattr(DPConfig, name)]


def _least_steps(config: BudgetConfig) -> int:
    return (config.adapter_steps or 1) + 1 if config.tune == "lora+head" else 1


class Method(ABC):
    takes_budget, takes_negatives, can_select, clips_cosines = True, False, False, False
    takes_steps = True
    least_temperature = 0.0  # of InfoNCE, unless one is given or trained
    share = 0.0  # of the cap of the account that pays
    ancestors: Sequence[Run] = ()  # the runs that made the base model

    def __init__(self, config: BudgetConfig, units: int, count: Count | None = None) -> None:
        """`units` is the exact number. With no `count` this is a forecast, which may still be refused."""
        self.config, self.population, self.payment = config, units, Payment.of(config)
        self.count = count or self.planned_count()
        units = self.units = self.count.units
        self.batch_size = min(units, config.batch_size or self.default_batch_size())
        if (config.batch_size or 0) > units and count is None:
            has = "--declared-units is" if self.count.kind == "declared" else "the data has only"
            raise UserError(
                f"--batch-size is {config.batch_size}, but {has} {units} units. Use {units} or fewer, or leave it out."
            )
        if (config.batch_size or 0) > units:
            logger.warning("N came out below --batch-size, so every unit is in every step.")
        wanted = self.steps_for(config.epochs) if config.epochs else self.default_steps()
        self.steps = config.steps or max(wanted, _least_steps(config))

    @property
    def rough_epsilon(self) -> float | None:
        """For defaults. A Rényi cost grows with the square of ε."""
        config = self.config
        return self.payment.account.cap.epsilon * config.share**0.5 if self.payment and config.share else config.epsilon

    def steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self.units / self.batch_size)

    def default_steps(self) -> int:
        return self.steps_for(_DEFAULT_EPOCHS[self.config.tune])

    def default_adapter_steps(self) -> int:
        return self.steps // 2

    @property
    def tower_steps(self) -> range:
        """The first steps, in which the towers train. A head that came first would leave an adapter less to learn."""
        if self.config.tune != "lora+head":
            return range(self.steps if self.config.trained_towers else 0)
        return range(self.config.adapter_steps or min(self.default_adapter_steps(), self.steps // 2))

    @property
    def head_steps(self) -> range:
        """The others, which read stored embeddings."""
        return range(self.tower_steps.stop, self.steps)

    @property
    def phase_starts(self) -> set[int]:
        """The steps before which the objective is prepared anew."""
        return {0, self.head_steps.start}

    def planned_count(self) -> Count:
        return Count(self.population)

    @property
    def units_per_term(self) -> int | None:
        """Expected, and from the settings alone. None where a step is one term."""
        return None

    @property
    def max_units_per_step(self) -> int:
        """Expected, and from the settings alone."""
        return self.config.batch_size or sys.maxsize

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        """Whatever can be said about the settings before any data is read."""
        for name in () if cls.takes_negatives else ("negatives", "bank_size", "precondition"):
            if getattr(config, name, None):
                raise UserError(f"{flag(name)} is for --method anchored, not {config.method}. Drop one of them.")
        if config.adapter_steps and config.tune != "lora+head":
            raise UserError(f"--adapter-steps is for --tune lora+head, not {config.tune}. Drop one of them.")
        if config.steps and config.steps < _least_steps(config):
            raise UserError(
                f"--tune lora+head needs --steps {_least_steps(config)} or more, as the head trains after the adapter."
            )
        if config.spread_out and not cls.clips_cosines:
            raise UserError(f"--spread-out is for --method logit, not {config.method}. Drop one of them.")
        if config.selective_release and not cls.can_select:
            raise UserError(
                f"--selective-release is for gcl, batch and anchored, not {config.method}. Drop it, or change --method."
            )
        for name in () if config.selective_release else SELECTION_SETTINGS:
            if getattr(config, name) is not None:
                raise UserError(f"{flag(name)} is a setting of --selective-release. Add that, or drop it.")

    def objective(
        self, pairs: PairEncoder, config: DPConfig, units: Units, scratch: Path | None
    ) -> ContrastiveObjective:
        """`scratch` is a private folder for copies of data."""
        return ContrastiveObjective(pairs, config, self.least_temperature)

    @property
    def passes_per_pair(self) -> float:
        """About how often the trained layers are run for each pair of a step."""
        return 1

    @abstractmethod
    def default_batch_size(self) -> int: ...

    @abstractmethod
    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> Mechanism: ...

    @abstractmethod
    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        """The mechanism's weights, for the processes that have no mechanism."""

    @abstractmethod
    def epsilon_after(self, steps: int) -> float:
        """The model's, with its `ancestors` and its account's cap. Infinite where there is no guarantee."""

    @property
    def score_events(self) -> dict[str, Gaussian]:
        """By stage. None has any where there is no guarantee."""
        return {}

    @property
    def releases(self) -> dict[str, list[str]]:
        """What its events are of besides the steps, so that the card can name them."""
        return {"score_stages": list(self.score_events)} if self.score_events else {}

    def planned_run(self) -> Run:
        """All that it will spend."""
        return Run(False, None, False)

    @property
    def release_noise(self) -> float:
        """The standard deviation of the noise on each coordinate that the optimizer sees."""
        return 0.0

    @property
    def signal(self) -> float:
        """The clip over the noise on a coordinate of the whole run's mean release."""
        return self.config.clip_norm * math.sqrt(self.steps) / self.release_noise if self.release_noise else math.inf

    def describe(self) -> dict[str, Any]:
        epsilon = self.epsilon_after(self.steps)
        return {
            "method": self.config.method,
            "tune": self.config.tune,
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            "units": self.units,
            "count": self.count.to_json(),
            "batch_size": self.batch_size,
            "steps": self.steps,
            **({"adapter_steps": len(self.tower_steps)} if self.config.tune == "lora+head" else {}),
            "epochs": self.steps * self.batch_size / self.units,
            "pairs": self.steps * self.batch_size,
        }


LARGEST_BATCH = 8192
_LEAST_SELECTED_BATCHES = 8  # an epoch; over one, the test's own cost grows with the sampling rate


class PrivateMethod(Method):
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
        delta = usable_delta(self.units, config.delta) if paid else config.delta
        if delta != config.delta:
            logger.warning("--delta is not below 1/N for the N that came out, so the default takes its place.")
        budget: dict[str, Any] = {
            "epsilon": self.count.epsilon_left(config.epsilon),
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
    def passes_per_pair(self) -> float:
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
