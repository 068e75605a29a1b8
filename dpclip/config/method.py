"""The settings of a method and its optimizer."""

import pkgutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dpclip.config.base import Settings, option
from dpclip.config.data import UnitSettings
from dpclip.config.model import TuningSettings
from dpclip.config.privacy import PrivacySettings
from dpclip.utils.errors import UserError

_FIXED_TEMPERATURES = {"logit": 1.0}  # its sensitivity grows with exp(2 / temperature)
_MOST_STEPS = 10**7
AUTO_TUNING = {"moments": "head", "anchored": "head", "auto": "auto"}
# Each module of methods/ is the method of its name. Importing them would load torch.
_METHOD_MODULES = pkgutil.iter_modules([str(Path(__file__).parent.with_name("methods"))])
METHOD_NAMES = ("auto", *(module.name for module in _METHOD_MODULES if module.name != "base"))


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """How released gradients move the weights."""

    learning_rate: float | None = option("peak rate (default: from the plan)", least=0, most=1e30)
    rate_factor: float = option("multiplies the learning rate", 1.0, above=0, most=1e6)
    optimizer: str = option("the optimizer", "adamw", choices=("adamw", "sgd"))
    schedule: str = option("decay of the rate", "linear", choices=("cosine", "linear", "constant"))
    momentum: float | None = option(
        "SGD's momentum (default: 0), or AdamW's β₁ (default: 0.5; 0.9 with no noise)", least=0, below=1
    )
    weight_decay: float = option("decay of weight matrices", 0.0, least=0)

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is exactly w ← w − rate × release, unless more is asked for."""
        return self.optimizer == "sgd" and self.schedule == "constant"


@dataclass(frozen=True, kw_only=True)
class BudgetConfig(PrivacySettings, UnitSettings, TuningSettings, OptimizerSettings):
    """A method's settings. With the number of units, they fix the plan and the guarantee.

    Example:
        BudgetConfig(epsilon=3, method="anchored", batch_size=4096)
    """

    max_advantage: float | None = option(
        "in place of --epsilon: the most by which any membership test's true-positive rate may pass its "
        "false-positive rate, such as 0.2",
        above=0,
        below=1,
    )
    clip_norm: float = option("bound on the gradient norm of each group, unit or cosine", 0.1, least=1e-12, most=1e9)
    method: str = option(
        "how to train. auto picks one, as a rule moments, a closed form; anchored clips each unit's gradient; "
        "gcl, small groups'; batch, the batch's; logit, each cosine's; nonprivate, nothing",
        "auto",
        common=True,
        choices=METHOD_NAMES,
    )
    group_size: int = option("expected units in a gcl group", 4, least=1)
    negatives: str | None = option(
        "for anchored: sketch, classes, or a SOURCE of public pairs (default: sketch)", may_change=True
    )
    sketch_share: float = option("part of the budget that anchored's sketch takes", 0.15, above=0, below=1)
    temperature: float | None = option(
        "fixed for the loss (default: the model's own; at least 1/30 for gcl; 1 for logit)", above=0
    )
    spread_out: float = option("weight of logit's penalty on the squared cosines of negatives", 0.0, least=0)
    selective_release: bool = option("skip batches that clipping distorts most, and pay for the rest", False)
    selective_threshold: float | None = option("β, which a batch's test must pass (default: 3)", least=0)
    selective_noise: float | None = option("s, the noise std of that test (default: 10)", above=0)
    selective_bias_noise: float | None = option("noise std of the released bias (default: 5σ)", above=0)
    selective_bias_cap: float | None = option("the norm of a term with full bias (default: 11 C)", above=0)
    batch_size: int | None = option("expected units a step (default: from N)", least=1)
    steps: int | None = option("optimizer steps, in place of --epochs", least=1, most=_MOST_STEPS)
    epochs: float | None = option("expected passes over the units (default: 5; 10 for head)", above=0, most=1e5)
    adapter_steps: int | None = option(
        "first steps, in which lora+head's adapter trains (default: half, or from N)", least=1, most=_MOST_STEPS
    )
    pairs_per_unit: int = option("the most pairs that a sampled unit brings to a step", 1, least=1)
    views: int = option("augmented copies of each image, as extra negatives", 0, least=0, most=256)
    loss: str = option("the contrastive loss", "infonce", choices=("infonce", "sigmoid"))
    bank_size: int | None = option("anchored negatives a step (default: 256; 1,024 if public)", least=1, most=2**20)
    precondition: bool | None = option(
        "damp the main directions of anchored's head (default: on, but for constant SGD)"
    )
    private_scores: bool = option("score the held-out units with noise, for the card", False)
    blend: str | float | None = option(
        "export base + F × (tuned − base), for F from 0 to 1; auto chooses F by private scores"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blend is not None and self.blend != "auto":
            object.__setattr__(self, "blend", _blend_share(self.blend))
        if self.tune == "auto":
            object.__setattr__(self, "tune", AUTO_TUNING.get(self.method, "lora"))

    @property
    def has_budget(self) -> bool:
        return super().has_budget or self.max_advantage is not None

    @property
    def fixed_temperature(self) -> float | None:
        """The loss's temperature, or None to use the model's own, which may then train."""
        return self.temperature or _FIXED_TEMPERATURES.get(self.method)

    @property
    def score_stages(self) -> tuple[str, ...]:
        """The names of the noisy releases that follow the last step, in their order."""
        choice = ("choice",) if self.blend == "auto" else ()
        return ("count", *choice, "scores") if self.private_scores else choice

    @property
    def preconditions(self) -> bool:
        """Whether to precondition the head's gradient, if the method can."""
        return self.trains_head and (not self.is_plain_sgd if self.precondition is None else self.precondition)

    def _voiding_flag(self) -> str | None:
        return "--method nonprivate" if self.method == "nonprivate" else super()._voiding_flag()


def _blend_share(given: str | float) -> float:
    with suppress(ValueError):
        if 0 <= float(given) <= 1:
            return float(given)
    raise UserError(f"--blend must be auto, or a number from 0 to 1, but is {given!r}.")
