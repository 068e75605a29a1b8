"""The config of each command, put together from the settings of each owner."""

from dataclasses import dataclass
from typing import Any, ClassVar

from dpclip.config.base import Numbers, flag, option
from dpclip.config.data import DataSettings, SourceSettings, UnitSettings
from dpclip.config.method import _AUTO_TUNING, BudgetConfig
from dpclip.config.model import SMALL_NETWORK, LoadingSettings, ModelSettings
from dpclip.config.output import CardSettings, OutputSettings, ReleaseSettings, checked_blend
from dpclip.config.privacy import AcceptSettings, PrivacySettings, SpendingSettings
from dpclip.utils.errors import UserError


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


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(ModelSettings, SourceSettings):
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
    baseline: str | None = option("model", "a second model to score, such as the base, with the paired difference")
    run: str | None = option("run", "a run's folder: score its model and base on its held-out units, with its flags")


@dataclass(frozen=True, kw_only=True)
class DPConfig(OutputSettings, ScoringSettings, DataSettings, BudgetConfig):
    """The settings of `DPTrainer` and `dpclip train`. Each field is also a flag and a YAML key.

    Example:
        DPConfig(data="pairs.parquet", unit_column="patient", epsilon=8, output="runs/mine")
    """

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

    def __post_init__(self) -> None:
        if self.tune == "auto" and self.model == SMALL_NETWORK and self.method not in _AUTO_TUNING:
            object.__setattr__(self, "tune", "full")
        super().__post_init__()
        if self.tune == "head" and self.last_layers is not None:
            raise UserError("--tune head trains no layers. Drop --last-layers, or use another --tune.")
        if self.private_scores and self.eval_public:
            raise UserError("Scores on public data need no noise. Drop --private-scores or --eval-public.")

    @property
    def score_stages(self) -> tuple[str, ...]:
        """A blend that public data chooses needs no noisy release."""
        return () if self.eval_public else super().score_stages


@dataclass(frozen=True, kw_only=True)
class AuditConfig(DPConfig):
    """The settings of `dpclip audit`: those of the run to audit, and the canaries to plant in it.

    Example:
        AuditConfig(data="pairs.parquet", epsilon=2, canaries=1000, output="runs/audit")
    """

    canary: str = option(
        "privacy",
        "gradient plants crafted gradients, the strong test; pair plants mismatched pairs",
        "gradient",
        choices=("gradient", "pair"),
    )
    canaries: int | None = option(
        "privacy", "how many, each included by a coin (default: from the plan)", least=1, most=10**6
    )
    guesses: int | None = option(
        "privacy", "canaries to name as included (default: from the plan)", least=1, most=10**6
    )


_VARIANTS_OF = {
    **dict.fromkeys(("noise_multiplier", "prior"), ("mean", "probe")),
    **dict.fromkeys(("candidates", "top_k", "cosine_range"), ("public",)),
    "centre": ("mean",),
    "multi_label": ("probe",),
}


@dataclass(frozen=True, kw_only=True)
class PrototypeConfig(ReleaseSettings, DataSettings, ModelSettings, PrivacySettings):
    """The settings of `build_prototypes` and `dpclip prototypes`. Each field is also a flag and a YAML key.

    Example:
        PrototypeConfig(data="labelled/", labels=["cat", "dog"], epsilon=1, output="runs/pets")
    """

    model: str | None = option(
        "model", "Hub id or folder of a dual encoder such as CLIP or SigLIP, or of a ViT, DINOv2 or ResNet"
    )
    label_column: str | None = option("data", "class labels (default: found by type or name)")
    variant: str = option(
        "method",
        "mean adds noise to each class's sum; public draws public images; probe trains a linear classifier",
        "probe",
        choices=("mean", "public", "probe"),
    )
    prior: bool | None = option(
        "method", "for mean and probe: lean on the classes' text embeddings (default: on, if there are any)"
    )
    centre: bool = option("method", "for mean: spend a tenth of the budget to remove what all images share", False)
    multi_label: bool = option("method", "for probe: an image has any number of the classes, or none", False)
    candidates: str | None = option("method", "for public: a SOURCE of public images")
    top_k: int | None = option("method", "for public: candidates a class (default: 1)", least=1)
    cosine_range: Numbers | None = option(
        "method", "for public: the low and high cosine between which a unit's vote grows (default: from the candidates)"
    )
    output: str | None = option("run", "a new folder for the run")

    # Not settings here: there are no steps to bring pairs to, or to track.
    method: ClassVar[str] = "prototypes"
    pairs_per_unit: ClassVar[Any] = None
    report_to: ClassVar[Any] = ()  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, variants in _VARIANTS_OF.items():
            if self.variant not in variants and getattr(self, name) is not getattr(PrototypeConfig, name):
                raise UserError(f"{flag(name)} is for --variant {' or '.join(variants)}. Drop it, or change --variant.")
        if self.caption_column:
            raise UserError("Prototypes read labels, and no captions. Drop --caption-column.")
        if not self.has_budget:
            raise UserError("Give the budget with --epsilon. Lower is more private, and 1 to 8 is usual.")
        if (span := self.cosine_range) is not None and not (len(span) == 2 and -1 <= span[0] < span[1] <= 1):
            raise UserError("--cosine-range takes two rising numbers from -1 to 1, such as 0.5 0.9.")


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(ModelSettings, SourceSettings):
    """The settings of `dpclip embed`."""

    output: str | None = option("run", "a new .parquet file")
    side: str = option("data", "embed each image, or each caption", "image", choices=("image", "text"))
    eval_limit: int | None = option("data", "embed only this many", least=1)


@dataclass(frozen=True, kw_only=True)
class SearchConfig(LoadingSettings):
    """The settings of `dpclip search`."""

    text: str | None = option("data", "a text to search by")
    image: str | None = option("data", "an image file to search by")
    top_k: int = option("run", "results to show", 5, least=1)
    model: str | None = option("model", "the model that wrote the file, if it has moved")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.text is None) == (self.image is None):
            raise UserError("Give one query: --text or --image.")


@dataclass(frozen=True, kw_only=True)
class AccountConfig(UnitSettings):
    """The settings of `dpclip account open`, which can never be changed."""

    epsilon: float | None = option("privacy", "the cap on all jobs together", above=0)
    delta: float = option("privacy", "below 1/N, for the most units that the data will have", 1e-5, above=0, below=1)


@dataclass(frozen=True, kw_only=True)
class ExportConfig(LoadingSettings, CardSettings, AcceptSettings):
    """The settings of `dpclip export`."""

    model: str | None = option("model", "the run's base model, if it has moved (default: the run's --model)")
    output: str | None = option("run", "a new folder for the release")
    blend: float | None = option("model", "export base + F × (tuned − base) (default: the run's own F)")

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_blend(self.blend)
