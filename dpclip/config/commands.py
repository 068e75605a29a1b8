"""The config of each command, put together from the settings of each owner."""

from dataclasses import dataclass

from dpclip.config.base import Numbers, option
from dpclip.config.data import DataSettings, SourceSettings, UnitSettings
from dpclip.config.method import AUTO_TUNING, BudgetConfig
from dpclip.config.model import SMALL_NETWORK, ModelSettings
from dpclip.config.output import OutputSettings, ReleaseSettings
from dpclip.config.privacy import AcceptSettings, PrivacySettings, SpendingSettings
from dpclip.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(ModelSettings, SourceSettings):
    """A model and data to score it on, with what is scored besides that data as a whole."""

    by: str | None = option("also score each group of rows that share a value in this column", may_change=True)
    public_eval_data: str | None = option(
        "a second, public set to score, which shows what tuning forgot", may_change=True
    )
    own_size: bool = option("with --image-size, score the base at its own size too", True, may_change=True)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(ScoringSettings, UnitSettings, AcceptSettings, SpendingSettings):
    """The settings of `dpclip eval`. With a budget, its scores are noisy and may be published.

    Example:
        EvalConfig(model="runs/mine/model", data="pairs.parquet", eval_limit=1000)
    """

    epsilon: float | None = option("add noise for this budget (default: exact scores)", common=True, above=0)
    delta: float | None = option("below 1/N (default: the account's, or 1e-5)", above=0)
    baseline: str | None = option("a second model, such as the base, to compare with", common=True)
    run: str | None = option("score this run and its base on its held-out units, with its flags", common=True)
    queries: str | None = option("judged queries to search for. BEIR's or TREC's file, with --qrels", common=True)
    qrels: str | None = option("their judgements, for nDCG@10, MRR and mAP. BEIR's or TREC's file", common=True)
    id_column: str | None = option("the ids that --qrels uses (default: found by name, or else the images' files)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.queries) != bool(self.qrels) or (self.id_column and not self.qrels):
            raise UserError("Judged queries need both --queries, with their texts, and --qrels, with their grades.")
        if self.qrels and self.has_budget:
            flag = "--epsilon" if self.share is None else "--share"
            raise UserError(f"--qrels gives exact scores, which no budget covers. Drop {flag}, and keep them private.")
        if self.qrels and self.public_eval_data:
            raise UserError("--public-eval-data has no judged queries. Score it apart, without --queries and --qrels.")
        if self.qrels and self.by:
            raise UserError("--by groups images, and --qrels scores queries. Give each group's --queries in turn.")


@dataclass(frozen=True, kw_only=True)
class DPConfig(OutputSettings, ScoringSettings, DataSettings, BudgetConfig):
    """The settings of `DPTrainer` and `dpclip train`. Each field is also a flag and a YAML key.

    Example:
        DPConfig(data="pairs.parquet", unit_column="patient", epsilon=8, output="runs/mine")
    """

    workers: int | None = option(
        "processes that decode images (default: the spare cores; 0 on a CPU)", least=0, most=1024, may_change=True
    )
    reduce_jpegs: bool = option("in training, decode a large JPEG at near the model's size", True, may_change=True)

    def __post_init__(self) -> None:
        if self.tune == "auto" and self.model == SMALL_NETWORK and self.method not in AUTO_TUNING:
            object.__setattr__(self, "tune", "full")
        super().__post_init__()
        if self.tune == "head" and self.last_layers is not None:
            raise UserError("--tune head trains no layers. Drop --last-layers, or use another --tune.")
        if self.private_scores and self.eval_public:
            raise UserError("Scores on public data need no noise. Drop --private-scores or --eval-public.")

    @property
    def score_stages(self) -> tuple[str, ...]:
        """The noisy releases that follow the last step: none if the data that is scored is public."""
        return () if self.eval_public else super().score_stages


@dataclass(frozen=True, kw_only=True)
class PlanConfig(DPConfig):
    """The settings of `dpclip plan`: those of the run that is meant, with its sizes in place of any `data`.

    Example:
        PlanConfig(units=50_000, epsilon=3)
    """

    units: int | None = option("N: the number of images or of people, in place of --data", common=True, least=1)
    images: int | None = option("for the time, disk and memory (default: one a unit)", least=1)
    captions: int | None = option("for the time, disk and memory (default: one an image)", least=1)
    output: str | None = option("as for train; nothing is written there")
    resume: bool = option("as for train; the whole run is planned", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and (self.units or self.images or self.captions):
            raise UserError("--data is counted, so it takes no --units, --images or --captions. Drop those, or --data.")


@dataclass(frozen=True, kw_only=True)
class AuditConfig(DPConfig):
    """The settings of `dpclip audit`: those of the run to audit, and the canaries to plant in it.

    Example:
        AuditConfig(data="pairs.parquet", epsilon=2, canaries=1000, output="runs/audit")
    """

    canary: str = option(
        "what to plant. Crafted gradients are the strong test; pairs have the wrong caption",
        "gradient",
        common=True,
        choices=("gradient", "pair"),
    )
    canaries: int | None = option("how many, each included by a coin (default: from the plan)", least=1, most=10**6)
    guesses: int | None = option("canaries to name as included (default: from the plan)", least=1, most=10**6)


@dataclass(frozen=True, kw_only=True)
class PrototypeConfig(ReleaseSettings, DataSettings, ModelSettings, PrivacySettings):
    """The settings of `build_prototypes` and `dpclip prototypes`. Each field is also a flag and a YAML key.

    Example:
        PrototypeConfig(data="labelled/", labels=["cat", "dog"], epsilon=1, output="runs/pets")
    """

    model: str | None = option(
        "Hub id or folder of a CLIP or SigLIP. Other dual encoders work too, and a ViT, DINOv2 or ResNet", common=True
    )
    label_column: str | None = option("class labels (default: found by type or name)", common=True)
    variant: str = option(
        "the classifier. mean adds noise to each class's sum; public draws public images; probe trains a linear one",
        "probe",
        common=True,
        choices=("mean", "public", "probe"),
    )
    prior: bool | None = option(
        "for mean and probe: lean on the classes' text embeddings (default: on, if there are any)"
    )
    centre: bool = option("for mean: spend a tenth of the budget to remove what all images share", False)
    multi_label: bool = option("for probe: an image has any number of the classes, or none", False)
    candidates: str | None = option("for public: a SOURCE of public images")
    top_k: int | None = option("for public: candidates a class (default: 1)", least=1)
    cosine_range: Numbers | None = option(
        "for public: the low and high cosine between which a unit's vote grows (default: from the candidates)"
    )
    output: str | None = option("a new folder for the run", common=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, is_given, variants in (
            ("--noise-multiplier", self.noise_multiplier is not None, ["mean", "probe"]),
            ("--prior", self.prior is not None, ["mean", "probe"]),
            ("--candidates", self.candidates, ["public"]),
            ("--top-k", self.top_k, ["public"]),
            ("--cosine-range", self.cosine_range is not None, ["public"]),
            ("--centre", self.centre, ["mean"]),
            ("--multi-label", self.multi_label, ["probe"]),
        ):
            if is_given and self.variant not in variants:
                raise UserError(f"{name} is for --variant {' or '.join(variants)}. Drop it, or change --variant.")
        if self.caption_column:
            raise UserError("Prototypes read labels, and no captions. Drop --caption-column.")
        if not self.has_budget:
            raise UserError("Give the budget with --epsilon. Lower is more private, and 1 to 8 is usual.")
        if (span := self.cosine_range) is not None and not (len(span) == 2 and -1 <= span[0] < span[1] <= 1):
            raise UserError("--cosine-range takes two rising numbers from -1 to 1, such as 0.5 0.9.")


@dataclass(frozen=True, kw_only=True)
class AccountConfig(UnitSettings):
    """The settings of `dpclip account open`, which can never be changed."""

    epsilon: float | None = option("the cap on all jobs together", common=True, above=0)
    delta: float = option("below 1/N, for the most units that the data will have", 1e-5, common=True, above=0, below=1)
    max_advantage: float | None = option(
        "in place of --epsilon: the most by which a membership test's true positives may pass its false ones",
        above=0,
        below=1,
    )
    per_unit: bool = option(
        "give each person a cap of their own, so that newcomers pay for new jobs", False, common=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon is None and self.max_advantage is None:
            raise UserError("Give the cap with --epsilon. It is for all runs together, and 1 to 8 is usual.")
        if self.per_unit and not (self.unit_column or self.unit_pattern):
            raise UserError("--per-unit needs a person's key that lasts. Give --unit-column or --unit-pattern.")
