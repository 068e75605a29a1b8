"""`--method auto`: a method and what it trains, from the settings and the model, or a refusal if no gain is likely.

No choice reads the data or its size. What follows from N is left to the method, which has the published one.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from dpclip.config import BudgetConfig, flag
from dpclip.methods import METHODS, Method
from dpclip.methods.base import PrivateMethod, given_step_settings
from dpclip.models.encoder import Encoder
from dpclip.privacy.plan import USEFUL_SIGNAL
from dpclip.utils.refusals import Refusal

logger = logging.getLogger(__name__)
Config = TypeVar("Config", bound=BudgetConfig)
_OF_ANCHORED = ("negatives", "bank_size", "precondition", "sketch_share", "adapter_steps")
_STORED = ("method", "tune", "last_layers", "negatives")  # what any release's auto has chosen


@dataclass(frozen=True)
class Choice:
    name: str  # of a field of `DPConfig`
    value: Any
    reason: str

    def __str__(self) -> str:
        return f"{flag(self.name)} {self.value}: {self.reason}"


def choices(config: BudgetConfig, encoder: Encoder | None = None, *, has_peft_config: bool = False) -> list[Choice]:
    """Only for settings that `config` leaves open. With no `encoder`, for a pretrained dual encoder."""
    given, of_steps = vars(config).get, given_step_settings(config)
    has_adapter = has_peft_config or bool(encoder and encoder.peft_model)
    has_head = not encoder or bool(set(encoder.family.projections) - {given("freeze")})
    if encoder and not encoder.has_text:
        method, reason = "gcl", "the model has no text tower, so a group's other images are the negatives"
    elif named := [name for name in of_steps if name in _OF_ANCHORED]:
        method, reason = "anchored", f"{flag(named[0])} is a setting of it"
    elif config.tune == "lora+head" and not given("views"):
        method, reason = "anchored", "it trains an adapter and then the head"
    elif has_adapter or not has_head or config.tune not in ("auto", "head"):
        method, reason = "gcl", "more than the head is to change"
    elif of_steps:
        method, reason = "gcl", f"{flag(of_steps[0])} is for a method that takes steps"
    elif given("canary") == "gradient":
        method, reason = "gcl", "moments has no gradients, so it is audited with --canary pair"
    else:
        method, reason = "moments", "it gains most, and encodes the data once"
    found = [Choice("method", method, reason)]
    if config.tune != "auto":
        return found
    if encoder and encoder.is_untrained:
        return [*found, Choice("tune", "full", "the network starts from random weights")]
    if has_adapter:
        return [*found, Choice("tune", "lora", "you gave an adapter")]
    if method == "gcl" or not has_head:
        return [*found, Choice("tune", "lora", "its few weights collect little noise")]
    if config.adapter_steps or given("last_layers"):
        return [*found, Choice("tune", "lora+head", "you gave a setting of its adapter")]
    return [*found, Choice("tune", "head", "the towers stay frozen")]


def applied(config: Config, found: list[Choice]) -> Config:
    return replace(config, **{choice.name: choice.value for choice in found})


def resolved(
    config: Config, encoder: Encoder, earlier: Mapping[str, Any] | None = None, *, has_peft_config: bool = False
) -> Config:
    """`config`, with any `--method auto` replaced by its choices, which are logged.

    `earlier` has the settings of a run that is resumed.
    """
    if config.method != "auto":
        return config
    if earlier:
        left_open = [name for name in _STORED if name in earlier and getattr(config, name) in ("auto", None)]
        found = [Choice(name, earlier[name], "as when the run started") for name in left_open]
    else:
        found = choices(config, encoder, has_peft_config=has_peft_config)
    logger.info("--method auto chose:\n  %s", "\n  ".join(map(str, found)))
    return applied(config, found)


def planned(config: BudgetConfig, units: int, encoder: Encoder | None = None) -> Method:
    """The method of `config` for that many units, with any `--method auto` resolved."""
    config = applied(config, choices(config, encoder)) if config.method == "auto" else config
    METHODS[config.method].check(config)
    return METHODS[config.method](config, units)


def no_gain(method: Method) -> Iterator[Refusal]:
    """Before the count is drawn. The refusal is private: it tells the exact number of units."""
    if not isinstance(method, PrivateMethod):
        return
    units = min(method.population, method.units)
    if (needed := USEFUL_SIGNAL * method.units / method.plan.signal) > units:
        yield Refusal(
            "no-gain",
            f"{units:,} units are too few to gain at this budget. It takes about "
            f"{float(f'{needed * 1.05:.2g}'):,.0f} units, or a higher --epsilon.",
        )
