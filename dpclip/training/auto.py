"""`--method auto`: a method and what it trains, from the settings and the model, or a refusal if no gain is likely.

No choice reads the data or its size. What follows from N is left to the method, which has the published one.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from dpclip.config import BudgetConfig, DPConfig, flag
from dpclip.config.commands import AuditConfig
from dpclip.methods import METHODS, Method
from dpclip.methods.base import PrivateMethod, given_step_settings
from dpclip.privacy.composition import Run
from dpclip.privacy.plan import USEFUL_SIGNAL
from dpclip.release.towers import OFFER
from dpclip.runs.accounts import with_share
from dpclip.utils.errors import Refusal, UserError

if TYPE_CHECKING:
    from dpclip.models.encoder import Encoder

logger = logging.getLogger(__name__)
Config = TypeVar("Config", bound=DPConfig)
_OF_ANCHORED = ("negatives", "bank_size", "precondition", "sketch_share", "adapter_steps")
_STORED = ("method", "tune", "last_layers", "negatives")  # what any release's auto has chosen


@dataclass(frozen=True)
class Choice:
    """A setting that auto fills in, and why."""

    name: str  # of a field of `DPConfig`
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"{flag(self.name)} {self.value}: {self.reason}"


def choices(config: BudgetConfig, encoder: Encoder | None = None, *, has_peft_config: bool = False) -> list[Choice]:
    """Choose the settings that `config` leaves open. With no `encoder`, choose for a pretrained dual encoder."""
    of_steps = given_step_settings(config)
    has_adapter = has_peft_config or bool(encoder and encoder.peft_model)
    has_head = not encoder or bool(set(encoder.family.projections) - {config.freeze})
    if encoder and not encoder.has_text:
        method, reason = "gcl", "the model has no text tower, so a group's other images are the negatives"
    elif named := [name for name in of_steps if name in _OF_ANCHORED]:
        method, reason = "anchored", f"{flag(named[0])} is a setting of it"
    elif config.tune == "lora+head" and not config.views:
        method, reason = "anchored", "it trains an adapter and then the head"
    elif has_adapter or not has_head or config.tune not in ("auto", "head"):
        method, reason = "gcl", "more than the head is to change"
    elif of_steps:
        method, reason = "gcl", f"{flag(of_steps[0])} is for a method that takes steps"
    elif isinstance(config, AuditConfig) and config.canary == "gradient":
        method, reason = "gcl", "moments has no gradients, so it is audited with --canary pair"
    else:
        method, reason = "moments", "it gains most, and encodes the data once"
    found = [Choice("method", method, reason)]
    if config.tune != "auto":
        return found
    if encoder and encoder.is_untrained:
        tune, reason = "full", "the network starts from random weights"
    elif has_adapter:
        tune, reason = "lora", "you gave an adapter"
    elif method == "gcl" or not has_head:
        tune, reason = "lora", "its few weights collect little noise"
    elif config.adapter_steps or config.last_layers:
        tune, reason = "lora+head", "you gave a setting of its adapter"
    else:
        tune, reason = "head", "only the final projections change"
    can_keep = not encoder or (encoder.has_text and not encoder.is_resized)
    reaches_images = not encoder or tune != "head" or "image" in encoder.family.projections
    if can_keep and reaches_images and not config.freeze:
        reason += f"; {OFFER}"
    return [*found, Choice("tune", tune, reason)]


def _applied(config: Any, found: list[Choice]) -> Any:
    return replace(config, **{choice.name: choice.value for choice in found})


def check_settings(config: BudgetConfig) -> None:
    """Refuse what is wrong whatever the model. Any method that auto picks is private, and is checked once known."""
    if config.method == "auto":
        PrivateMethod.require_budget(config)
    else:
        METHODS[config.method].check(config)


def resolved(
    config: Config, encoder: Encoder, stored: Mapping[str, Any] | None = None, *, has_peft_config: bool = False
) -> Config:
    """Replace any `--method auto` by its choices, which are logged, and refuse settings that do not fit the model.

    Args:
        config: The settings, which have passed `check_settings`.
        encoder: The model.
        stored: The settings of a run that is resumed, whose choices hold.
        has_peft_config: Whether the user gave an adapter's config.
    """
    if config.method == "auto":
        if stored:
            left_open = [name for name in _STORED if name in stored and getattr(config, name) in ("auto", None)]
            found = [Choice(name, stored[name], "as when the run started") for name in left_open]
        else:
            found = choices(config, encoder, has_peft_config=has_peft_config)
        logger.info("--method auto chose:\n  %s", "\n  ".join(map(str, found)))
        config = _applied(config, found)
        check_settings(config)
    _require_fitting(config, encoder, has_peft_config)
    return config


def planned(config: BudgetConfig, units: int, encoder: Encoder | None = None, ancestors: Sequence[Run] = ()) -> Method:
    """Return the method of `config` for that many units, with any `--method auto` resolved."""
    config = _applied(config, choices(config, encoder)) if config.method == "auto" else config
    METHODS[config.method].check(config)
    return METHODS[config.method](with_share(config), units, None, ancestors)


def no_gain(method: Method) -> Iterator[Refusal]:
    """Refuse too few units, before the count is drawn. The refusal is private: it tells their exact number."""
    units = min(method.population, method.units)
    if isinstance(method, PrivateMethod) and (needed := units_to_gain(method)) > units:
        yield Refusal("no-gain", f"{units:,} units are too few to gain at this budget. {enough(needed)}")


def units_to_gain(method: PrivateMethod) -> float:
    """Return the N at which the plan's signal would be useful."""
    return USEFUL_SIGNAL * method.units / method.plan.signal


def enough(needed: float) -> str:
    """Say how many units a gain takes, with a margin for the count's noise."""
    return f"It takes about {float(f'{needed * 1.05:.2g}'):,.0f} units, or a higher --epsilon."


def _require_fitting(config: DPConfig, encoder: Encoder, has_peft_config: bool) -> None:
    if has_peft_config and encoder.peft_model is not None:
        raise UserError("The model is a PeftModel, so it has its adapter. Drop peft_config, or merge that one first.")
    if has_peft_config or encoder.peft_model is not None:
        if config.tune != "lora":
            raise UserError(f"An adapter of your own needs tune='lora', but this run has tune={config.tune!r}. Set it.")
        if config.lora_rank != DPConfig.lora_rank:
            raise UserError("An adapter of your own has its rank, r. Drop lora_rank.")
    if encoder.has_text:
        return
    if config.public_eval_data:
        raise UserError("--public-eval-data needs a text tower. Score that set with `dpclip eval probe` instead.")
    if config.private_scores or config.blend == "auto":
        raise UserError(
            "This model has no text tower, and so no private scores. Drop --private-scores or --blend auto."
        )
    if METHODS[config.method].takes_negatives or not METHODS[config.method].takes_steps:
        raise UserError(
            f"--method {config.method} needs a text tower, and this model has none. Use gcl, batch or logit."
        )
    if config.trains_head:
        raise UserError(f"This model has no final projection for --tune {config.tune}. Use --tune lora or full.")
    if encoder.is_untrained and config.tune != "full":
        raise UserError("This network starts from random weights, so all of them must train. Use --tune full.")
    if config.freeze:
        raise UserError("This model has one tower, which sees both views. Drop --freeze, or use --last-layers.")
    if config.caption_column or config.templates:
        raise UserError(
            "This model has no text tower, so it reads no text. Drop --caption-column and --templates, "
            "or name a CLIP or SigLIP with --model."
        )
