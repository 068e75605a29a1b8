"""What all methods share: `Method` sizes a run, and `PrivateMethod` adds its privacy plan."""

import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dpclip.config import BudgetConfig, DPConfig, flag
from dpclip.config.data import defined_unit, image_key_of
from dpclip.privacy.advantage import advantage, least_noise_for_advantage, nominal_epsilon
from dpclip.privacy.composition import Guarantee, Run, total
from dpclip.privacy.count import Count
from dpclip.privacy.events import Event, Gaussian, PlanError
from dpclip.privacy.mechanism import ClippingMechanism, Mechanism, NoMechanism
from dpclip.privacy.plan import Plan, SelectionTooCostly, usable_delta
from dpclip.privacy.selective import Selection
from dpclip.release.record import earlier_spelling
from dpclip.runs.accounts import Payment, refusing, scores_are_apart
from dpclip.utils.errors import UserError

if TYPE_CHECKING:
    from dpclip.data.units import Units
    from dpclip.encoding.pairs import PairEncoder
    from dpclip.methods.base.contrastive import ContrastiveObjective

logger = logging.getLogger(__name__)
LARGEST_BATCH = 8192
_NOMINAL_DELTA = 1e-5
_MIN_SELECTED_BATCHES = 8  # an epoch; the cost of selective release's test grows with the sampling rate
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
    """Return the names of the `STEP_SETTINGS` that are not at their defaults."""
    return [name for name in STEP_SETTINGS if getattr(config, name) != getattr(BudgetConfig, name)]


def _min_steps(config: BudgetConfig) -> int:
    return (config.adapter_steps or 1) + 1 if config.tune == "lora+head" else 1


class Method(ABC):
    """A run's sizes, its loss and its mechanism. The defaults here are those of a run with no guarantee.

    The class's attributes, `check`, `units_per_term` and `max_units_per_step` follow from the settings alone. All else
    follows from the settings and N, which is `units`. So a run builds its method twice: as a forecast, which may be
    refused and must not be published, and then from the count that it paid for, which is never refused.

    Args:
        config: The settings.
        population: The exact number of units, which is private. The sampler draws from all of them.
        count: The published count. With none, this is a forecast, and N is `population` unless it is declared.
        ancestors: The runs that made the base model, whose ε is part of this one's.
    """

    takes_budget = False
    takes_steps = True  # or its objective is a `ClosedForm`
    takes_negatives = False  # from --negatives
    takes_selective_release = False
    clips_cosines = False  # and no unit's or group's gradient
    min_temperature = 0.0  # of InfoNCE, unless one is given or trained
    texts_per_image = 1  # the most that are encoded for one pair
    share = 0.0  # of the cap of the account that pays
    release_noise = 0.0  # the standard deviation of the noise on each coordinate that the optimizer sees

    def __init__(
        self, config: BudgetConfig, population: int, count: Count | None = None, ancestors: Sequence[Run] = ()
    ) -> None:
        self.config, self.population, self.ancestors = config, population, ancestors
        self.payment = Payment.of(config)
        self.count = count or self._planned_count()
        self.units = self.count.units
        if (config.batch_size or 0) > self.units:
            if count is None:
                has = "--declared-units is" if self.count.kind == "declared" else "the data has only"
                raise UserError(
                    f"--batch-size is {config.batch_size}, but {has} {self.units} units. "
                    f"Use {self.units} or fewer, or leave it out."
                )
            logger.warning("N came out below --batch-size, so every unit is in every step.")
        self.batch_size = min(self.units, config.batch_size or self.default_batch_size())
        wanted = self.steps_for(config.epochs) if config.epochs else self.default_steps()
        self.steps = config.steps or max(wanted, _min_steps(config))

    def _planned_count(self) -> Count:
        return Count(self.population)

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        """Refuse settings that this method would ignore or cannot cover, before any data is read."""
        for name in () if cls.takes_negatives else ("negatives", "bank_size", "precondition"):
            if getattr(config, name):
                raise UserError(f"{flag(name)} is for --method anchored, not {config.method}. Drop one of them.")
        if config.adapter_steps and config.tune != "lora+head":
            raise UserError(f"--adapter-steps is for --tune lora+head, not {config.tune}. Drop one of them.")
        if config.steps and config.steps < _min_steps(config):
            raise UserError(
                f"--tune lora+head needs --steps {_min_steps(config)} or more, as the head trains after the adapter."
            )
        if config.spread_out and not cls.clips_cosines:
            raise UserError(f"--spread-out is for --method logit, not {config.method}. Drop one of them.")
        if config.selective_release and not cls.takes_selective_release:
            raise UserError(
                f"--selective-release is for gcl, batch and anchored, not {config.method}. Drop it, or change --method."
            )
        for name in () if config.selective_release else SELECTION_SETTINGS:
            if getattr(config, name) is not None:
                raise UserError(f"{flag(name)} is a setting of --selective-release. Add that, or drop it.")

    @property
    def units_per_term(self) -> int | None:
        """The expected number. None says that a step is one term, which then needs no passes of a fixed shape."""
        return 1

    @property
    def max_units_per_step(self) -> int:
        """A bound on the expected batch, whatever N is."""
        return self.config.batch_size or sys.maxsize

    @property
    def passes_per_pair(self) -> float:
        """About how often the trained layers are run for each pair of a step."""
        return 1

    @abstractmethod
    def default_batch_size(self) -> int:
        """Return the expected batch if --batch-size is not given. It is then capped at N."""

    def default_steps(self) -> int:
        """Return the number of steps if neither --steps nor --epochs is given."""
        return self.steps_for(10 if self.config.tune == "head" else 5)

    def default_adapter_steps(self) -> int:
        """Return the adapter's part of the steps of --tune lora+head, if --adapter-steps is not given."""
        return self.steps // 2

    def steps_for(self, epochs: float) -> int:
        """Return the steps in which a unit is expected to be sampled `epochs` times."""
        return math.ceil(epochs * self.units / self.batch_size)

    @property
    def tower_steps(self) -> range:
        """The first steps, in which the towers train. A head that came first would leave an adapter less to learn."""
        if self.config.tune != "lora+head":
            return range(self.steps if self.config.trained_towers else 0)
        return range(self.config.adapter_steps or min(self.default_adapter_steps(), self.steps // 2))

    @property
    def head_steps(self) -> range:
        """The other steps, in which the head trains on cached embeddings."""
        return range(self.tower_steps.stop, self.steps)

    @property
    def phase_starts(self) -> set[int]:
        """The steps before which the objective is prepared anew."""
        return {0, self.head_steps.start}

    def objective(
        self, pairs: "PairEncoder", config: DPConfig, units: "Units", scratch: Path | None
    ) -> "ContrastiveObjective":
        """Build the loss, with any copies of data in the private folder `scratch`.

        It is built from the forecast, so it must not keep anything that follows from N. Import the loss
        here: it brings in transformers and datasets, for which `dpclip plan` must not wait.
        """
        from dpclip.methods.base.contrastive import ContrastiveObjective

        return ContrastiveObjective(pairs, config, self.min_temperature)

    @abstractmethod
    def mechanism(self, ledger_path: Path, insecure_seed: int | None, *, resume: bool = False) -> Mechanism:
        """Build what samples, charges the ledger and adds the noise. With `resume`, the ledger may already exist."""

    def weights(self, norms: torch.Tensor) -> torch.Tensor:
        """Return each term's weight in the clipped sum, as the mechanism does. Only the main process has that."""
        return NoMechanism.weights(norms)

    def epsilon_after(self, steps: int) -> float:
        """Return the model's ε, with its ancestors and any account's cap. It is infinite with no guarantee."""
        return math.inf

    def planned_run(self) -> Run:
        """Return all that the run will spend."""
        return Run(False, None, False)

    @property
    def score_events(self) -> dict[str, Gaussian]:
        """The noisy scores after the last step, by stage."""
        return {}

    @property
    def releases(self) -> dict[str, Any]:
        """Further public fields of the run's record. The card quotes a sentence under "mechanism", if there is one."""
        return {"score_stages": list(self.score_events)} if self.score_events else {}

    @property
    def clip_to_noise(self) -> float:
        """The clip over the noise on a coordinate of the whole run's mean release."""
        return self.config.clip_norm * math.sqrt(self.steps) / self.release_noise if self.release_noise else math.inf

    def describe(self) -> dict[str, Any]:
        """Return the plan's figures, as `dpclip plan --json` has them."""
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


class PrivateMethod(Method):
    """A method with a guarantee, which follows from its `plan`. A subclass need only provide `create_plan`."""

    takes_budget = True
    takes_selective_release = True

    def __init__(
        self, config: BudgetConfig, population: int, count: Count | None = None, ancestors: Sequence[Run] = ()
    ) -> None:
        with refusing():
            super().__init__(config, population, count, ancestors)
            if self.payment and count is None:
                self.payment.require_small_delta(population)
            self.plan = self._plan(is_paid=count is not None)
            if self.payment:
                self.share = self.payment.share_for(None if self.plan.room else self.plan.events(self.steps))
                self.plan = replace(self.plan, room=self.plan.room or self.payment.account.cap.part(self.share))
            if self.payment and config.max_advantage and count is None:
                self._require_cap_within(config.max_advantage)
        self.release_noise = self.plan.noise_std / self.plan.divisor

    @abstractmethod
    def create_plan(self, **sizes_and_budget: Any) -> Plan:
        """Return the plan. Hand `sizes_and_budget` on to a `Plan`'s `create`, which finds the noise."""

    @cached_property
    def nominal_epsilon(self) -> float | None:
        """The ε that the settings stand for before N is known, and of which the count takes its part."""
        config = self.config
        if self.payment or config.max_advantage is None:
            return self.payment.nominal_epsilon if self.payment else config.epsilon
        run = replace(self._blank_run(), delta=config.delta or _NOMINAL_DELTA)
        return nominal_epsilon(config.max_advantage, self.ancestors, run, is_counted=config.declared_units is None)

    def _planned_count(self) -> Count:
        config = self.config
        return Count.planned(self.population, config.declared_units, self.nominal_epsilon, config.noise_multiplier)

    def _require_cap_within(self, most: float) -> None:
        if (allowed := advantage(self._guarantee_after(self.steps))) > most:
            raise UserError(
                f"The account's cap{', with the runs that made the base model,' * bool(self.ancestors)} allows an "
                f"advantage of {allowed:g}, however little this job spends, so --max-advantage {most:g} cannot be "
                "met. Nothing was spent. Raise it. Other data can have a stricter cap: `account open --max-advantage`."
            )

    def _within_advantage(self, most: float, create: Callable[..., Plan], **more: Any) -> Plan:
        """The plan with the least noise at which the count, the events, the scores and the ancestors meet `most`."""

        def runs_at(noise: float) -> list[Run]:
            return [*self.ancestors, self._run_of(create(noise_multiplier=noise, **more))]

        if (noise := least_noise_for_advantage(most, runs_at)) is None:
            raise (SelectionTooCostly if more else PlanError)(
                f"No amount of noise is certified at --max-advantage {most:g}. Raise it"
                f"{', or drop --selective-release' * bool(more)}."
            )
        *ancestors, own = runs_at(noise)

        def allows(events: Sequence[Event]) -> bool:  # those of a run that must replace a lost sketch
            return advantage(total([*ancestors, replace(own, events=tuple(events))])) <= most

        return create(noise_multiplier=noise, allows=allows, **more)

    def _plan(self, *, is_paid: bool) -> Plan:
        """Once the count is paid, a setting that does not fit N gives way, so that the run is never refused."""
        config = self.config
        delta = usable_delta(self.units, config.delta) if is_paid else config.delta
        if delta != config.delta:
            logger.warning("--delta is not below 1/N for the N that came out, so the default takes its place.")
        create: Callable[..., Plan] = partial(
            self.create_plan,
            units=self.units,
            batch_size=self.batch_size,
            steps=self.steps,
            clip_norm=config.clip_norm,
            epsilon=self.count.epsilon_left(config.epsilon),
            delta=delta,
            noise_multiplier=config.noise_multiplier,
            room=self.payment and self.payment.room(self.count.epsilon, is_public=not self.count.epsilon),
            score_stages=config.score_stages,
            scores_apart=scores_are_apart(config),
            scores_room=self.payment and self.payment.held_out_room,
        )
        if config.max_advantage and not self.payment:
            create = partial(self._within_advantage, config.max_advantage, create)
        if not config.selective_release:
            return create()
        given = {field: getattr(config, name) for name, field in SELECTION_SETTINGS.items()}
        try:
            return create(selection=Selection(**{field: value for field, value in given.items() if value is not None}))
        except SelectionTooCostly:
            if not is_paid:
                raise
            logger.warning("At the N that came out, ε cannot pay for selective release, so every batch is accepted.")
            return create()

    @classmethod
    def check(cls, config: BudgetConfig) -> None:
        super().check(config)
        cls.require_budget(config)

    @staticmethod
    def require_budget(config: BudgetConfig) -> None:
        """Refuse settings that have no budget."""
        if not config.has_budget:
            raise UserError(
                "Set a privacy budget: --epsilon (8 is a usual start), --max-advantage or --noise-multiplier."
            )

    def default_batch_size(self) -> int:
        # A step's terms share its noise, so batches must be large. On cached embeddings they cost little.
        size = LARGEST_BATCH if self.config.tune == "head" else min(LARGEST_BATCH, max(1024, self.units // 32))
        return min(size, max(1, self.units // _MIN_SELECTED_BATCHES)) if self.config.selective_release else size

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
            own = replace(own, events=tuple(self.plan.events(steps)), held_out_events=())
        return total([*self.ancestors, own])

    def planned_run(self) -> Run:
        return self._run_of(self.plan)

    def _blank_run(self) -> Run:
        config, earlier = self.config, [run.unit_column for run in self.ancestors]
        unit, account = earlier_spelling(defined_unit(config), earlier), self.payment.name if self.payment else None
        return Run(True, unit, config.disjoint_units, account=account, image_key=image_key_of(config))

    def _run_of(self, plan: Plan) -> Run:
        held_out = tuple(plan.score_events.values()) if plan.scores_apart else ()
        events = tuple(plan.events(self.steps))
        return replace(self._blank_run(), delta=plan.delta, count=self.count, events=events, held_out_events=held_out)

    @property
    def releases(self) -> dict[str, Any]:
        most = self.config.max_advantage
        return super().releases | ({"max_advantage": most} if most else {})

    @property
    def score_events(self) -> dict[str, Gaussian]:
        return self.plan.score_events

    def describe(self) -> dict[str, Any]:
        plan, guarantee = self.plan, self._guarantee_after(self.steps)
        return super().describe() | {
            "delta": guarantee.delta if guarantee else plan.delta,
            **({"advantage": advantage(guarantee)} if self.config.max_advantage else {}),
            "noise_multiplier": plan.noise_multiplier,
            "sampling_rate": plan.sampling_rate,
            "noise_std": plan.noise_std,
            **{name: value for name, value in plan.describe().items() if value is not None},
        }
