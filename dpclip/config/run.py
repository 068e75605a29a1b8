"""The settings of planning, scoring and training."""

from dataclasses import dataclass
from pathlib import Path

from dpclip.config.accepting import AcceptSettings
from dpclip.config.base import option
from dpclip.config.data import SourceSettings, TrainingDataSettings, UnitSettings
from dpclip.config.loading import LoadingSettings
from dpclip.config.release import ReleaseSettings, checked_blend
from dpclip.config.spending import SpendingSettings
from dpclip.errors import UserError
from dpclip.files import private_part

SMALL_NETWORK = "small-resnet"  # the --model that trains from scratch
METHOD_NAMES = ("auto", "moments", "gcl", "anchored", "batch", "logit", "nonprivate")
TUNINGS = ("lora", "head", "lora+head", "full")
_AUTO_TUNING = {"moments": "head", "anchored": "head", "auto": "auto"}
_CACHE_LIMIT = 50.0
_MOST_STEPS = 10**7
_FIXED_TEMPERATURES = {"logit": 1.0}  # its sensitivity grows with exp(2 / temperature)


@dataclass(frozen=True, kw_only=True)
class PrivacySettings(SpendingSettings):
    noise_multiplier: float | None = option(
        "privacy", "noise std ÷ sensitivity, in place of --epsilon; 0 gives no guarantee", least=0, most=1e6
    )
    declared_units: int | None = option(
        "privacy", "a public number of units, N, at no cost (default: a noisy count, for 2% of ε)", least=1
    )


@dataclass(frozen=True, kw_only=True)
class BudgetConfig(PrivacySettings):
    """The settings that fix the guarantee, together with the number of units.

    Example:
        BudgetConfig(epsilon=3, method="anchored", batch_size=4096)
    """

    clip_norm: float = option(
        "privacy", "bound on the gradient norm of each group, unit or cosine", 0.1, least=1e-12, most=1e9
    )
    method: str = option(
        "method",
        "auto picks one, as a rule moments, a closed form; anchored clips each unit's gradient; gcl, small groups'; "
        "batch, the batch's; logit, each cosine's; nonprivate, nothing",
        "auto",
        choices=METHOD_NAMES,
    )
    group_size: int = option("method", "expected units in a gcl group", 4, least=1)
    negatives: str | None = option(
        "method", "for anchored: sketch, classes, or a SOURCE of public pairs (default: sketch)", may_change=True
    )
    sketch_share: float = option("privacy", "part of the budget that anchored's sketch takes", 0.15, above=0, below=1)
    temperature: float | None = option(
        "method", "fixed for the loss (default: the model's own; at least 1/30 for gcl; 1 for logit)", above=0
    )
    spread_out: float = option("method", "weight of logit's penalty on the squared cosines of negatives", 0.0, least=0)
    selective_release: bool = option("method", "skip batches that clipping distorts most, and pay for the rest", False)
    selective_threshold: float | None = option("method", "β, which a batch's test must pass (default: 3)", least=0)
    selective_noise: float | None = option("method", "s, the noise std of that test (default: 10)", above=0)
    selective_bias_noise: float | None = option("method", "noise std of the released bias (default: 5σ)", above=0)
    selective_bias_cap: float | None = option("method", "the norm of a term with full bias (default: 11 C)", above=0)
    tune: str = option(
        "model",
        "what trains; auto is lora, head for moments and anchored, or the choice of --method auto",
        "auto",
        choices=("auto", *TUNINGS),
    )
    batch_size: int | None = option("optimisation", "expected units a step (default: from N)", least=1)
    steps: int | None = option("optimisation", "optimizer steps, in place of --epochs", least=1, most=_MOST_STEPS)
    epochs: float | None = option(
        "optimisation", "expected passes over the units (default: 5; 10 for head)", above=0, most=1e5
    )
    adapter_steps: int | None = option(
        "optimisation",
        "first steps, in which lora+head's adapter trains (default: half, or from N)",
        least=1,
        most=_MOST_STEPS,
    )
    private_scores: bool = option("privacy", "score the held-out units with noise, for the card", False)
    blend: str | float | None = option(
        "model", "export base + F × (tuned − base), for F from 0 to 1; auto chooses F by private scores"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "blend", self.blend if self.blend == "auto" else checked_blend(self.blend, "auto, or ")
        )
        if self.tune == "auto":
            object.__setattr__(self, "tune", _AUTO_TUNING.get(self.method, "lora"))

    @property
    def fixed_temperature(self) -> float | None:
        """None leaves it to the model, whose own may then train."""
        return self.temperature or _FIXED_TEMPERATURES.get(self.method)

    @property
    def score_stages(self) -> tuple[str, ...]:
        """The noisy releases after the last step."""
        choice = ("choice",) * (self.blend == "auto" and not getattr(self, "eval_public", False))
        return ("count", *choice, "scores") if self.private_scores else choice

    @property
    def trains_head(self) -> bool:
        return self.tune in ("head", "lora+head")

    @property
    def trained_towers(self) -> list[str]:
        """Those that change below the head. lora+head adapts one: two can drift away from their banks together."""
        free = [side for side in ("image", "text") if side != getattr(self, "freeze", None)]
        return {"head": [], "lora+head": free[:1]}.get(self.tune, free)

    @property
    def preconditions(self) -> bool:
        """Whether a method that can precondition does."""
        return self.trains_head


@dataclass(frozen=True, kw_only=True)
class PlanConfig(BudgetConfig):
    """The settings of `dpclip plan`.

    Example:
        PlanConfig(units=50_000, epsilon=3)
    """

    units: int | None = option("data", "N: the number of images, or of people with --unit-column", least=1)
    images: int | None = option("data", "for the disk and memory (default: one a unit)", least=1)
    captions: int | None = option("data", "for the disk and memory (default: one an image)", least=1)
    image_size: int = option("model", "side in pixels, for the cache's size", 224, least=1, most=4096)
    last_layers: int | None = option("model", "train only this many top layers of each tower", least=1)
    cache_limit: float = option("run", "the most gigabytes for the cache of frozen layers", _CACHE_LIMIT, above=0)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(LoadingSettings, SourceSettings):
    """A model, and data to put through it."""

    model: str | None = option(
        "model",
        "Hub id or folder of a dual encoder such as CLIP or SigLIP; "
        f"for images alone, of a ViT, DINOv2 or ResNet, or {SMALL_NETWORK}",
        may_change=True,
    )
    image_size: int | None = option("model", "side in pixels (default: the model's own)", least=1, most=4096)
    long_text: str = option(
        "data",
        "past the text tower's length: train on random windows and score on their mean, or cut the end off",
        "windows",
        choices=("windows", "cut"),
        may_change=True,
    )
    eval_limit: int | None = option("data", "score only this many images", least=1, may_change=True)
    micro_batch_size: int | None = option(
        "run",
        "images in one forward pass, which sets memory (default: 32; 128 on a GPU)",
        least=1,
        most=2**16,
        may_change=True,
    )
    cache_dir: str | None = option("run", "keeps data and frozen layers between runs; mode 0700", may_change=True)

    @property
    def cache_folder(self) -> Path | None:
        return private_part(Path(self.cache_dir).expanduser()) if self.cache_dir else None


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(ModelSettings):
    """What is scored besides the held-out data as a whole."""

    by: str | None = option("data", "also score each group of rows that share a value in this column", may_change=True)
    public_eval_data: str | None = option(
        "data", "a second, public set to score, which shows what tuning forgot", may_change=True
    )
    own_size: bool = option(
        "model", "with --image-size, score the base at its own size too (default: on)", True, may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(ScoringSettings, UnitSettings, AcceptSettings, SpendingSettings):
    """The settings of `dpclip eval`. With a budget, its scores are noisy and may be published.

    Example:
        EvalConfig(model="runs/mine/model", data="pairs.parquet", eval_limit=1000)
    """

    epsilon: float | None = option("privacy", "add noise for this budget (default: exact scores)", above=0)
    delta: float | None = option("privacy", "below 1/N (default: the account's, or 1e-5)", above=0)
    disjoint_units: bool = option(
        "privacy", "no unit here trained or scored the models, so their ε is not added", False
    )
    insecure_seed: int | None = option("privacy", "makes the noise repeatable, and voids the guarantee")
    baseline: str | None = option("model", "a second model to score, such as the base, with the paired difference")
    run: str | None = option("run", "a run's folder: score its model and base on its held-out units, with its flags")


@dataclass(frozen=True, kw_only=True)
class DPConfig(ReleaseSettings, TrainingDataSettings, ScoringSettings, BudgetConfig):
    """The settings of `DPTrainer` and `dpclip train`. Each field is also a flag and a YAML key.

    Example:
        DPConfig(data="pairs.parquet", unit_column="patient", epsilon=8, output="runs/mine")
    """

    insecure_seed: int | None = option("privacy", "makes the run repeatable, and voids the guarantee")
    views: int = option("method", "augmented copies of each image, as extra negatives", 0, least=0, most=256)
    loss: str = option("method", "the contrastive loss", "infonce", choices=("infonce", "sigmoid"))
    bank_size: int | None = option(
        "method", "anchored negatives a step (default: 256; 1,024 if public)", least=1, most=2**20
    )
    precondition: bool | None = option(
        "optimisation", "damp the main directions of anchored's head (default: on, but for constant SGD)"
    )
    lora_rank: int = option("model", "rank of each LoRA", 8, least=1, most=4096)
    last_layers: int | None = option("model", "train only this many top layers of each tower", least=1)
    freeze: str | None = option("model", "a tower to leave as it is", choices=("image", "text"))
    learning_rate: float | None = option("optimisation", "peak rate (default: from the plan)", least=0, most=1e30)
    rate_factor: float = option("optimisation", "multiplies the learning rate", 1.0, above=0, most=1e6)
    optimizer: str = option("optimisation", "the optimizer", "adamw", choices=("adamw", "sgd"))
    schedule: str = option("optimisation", "decay of the rate", "linear", choices=("cosine", "linear", "constant"))
    momentum: float | None = option(
        "optimisation", "SGD's momentum (default: 0), or AdamW's β₁ (default: 0.5; 0.9 with no noise)", least=0, below=1
    )
    weight_decay: float = option("optimisation", "decay of weight matrices", 0.0, least=0)
    output: str | None = option("run", "a new folder for the run", may_change=True)
    precision: str = option(
        "run",
        "of forward and backward; auto is bf16 on a GPU that has it",
        "auto",
        choices=("auto", "bf16", "fp32"),
        may_change=True,
    )
    gradient_checkpointing: bool = option(
        "run", "recompute each layer in the backward pass, to save memory", False, may_change=True
    )
    workers: int | None = option(
        "run",
        "processes that decode images (default: the spare cores; 0 on a CPU)",
        least=0,
        most=1024,
        may_change=True,
    )
    reduce_jpegs: bool = option(
        "run", "in training, decode a large JPEG at near the model's size (default: on)", True, may_change=True
    )
    cache: bool = option(
        "run", "compute frozen layers once, and keep their output on disk (default: on)", True, may_change=True
    )
    cache_limit: float = option("run", "the most gigabytes for that cache", _CACHE_LIMIT, above=0, may_change=True)
    checkpoint_every: int | None = option(
        "run", "steps between checkpoints (default: 1; 10 for full)", least=1, may_change=True
    )
    resume: bool = option("run", "continue the run in --output, if there is one", False, may_change=True)

    def __post_init__(self) -> None:
        if self.tune == "auto" and self.model == SMALL_NETWORK and self.method not in _AUTO_TUNING:
            object.__setattr__(self, "tune", "full")
        super().__post_init__()
        if self.tune == "head" and self.last_layers is not None:
            raise UserError("--tune head trains no layers. Drop --last-layers, or use another --tune.")
        if self.private_scores and self.eval_public:
            raise UserError("Scores on public data need no noise. Drop --private-scores or --eval-public.")

    @property
    def is_plain_sgd(self) -> bool:
        """Whether a step is exactly w ← w − rate × release, unless more is asked for."""
        return self.optimizer == "sgd" and self.schedule == "constant"

    @property
    def preconditions(self) -> bool:
        return super().preconditions and (not self.is_plain_sgd if self.precondition is None else self.precondition)
