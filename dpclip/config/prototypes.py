"""The settings of `dpclip prototypes`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from dpclip.config.base import Numbers, flag, option
from dpclip.config.data import TrainingDataSettings
from dpclip.config.release import ReleaseSettings
from dpclip.config.run import ModelSettings, PrivacySettings
from dpclip.errors import UserError

_VARIANTS_OF = {
    **dict.fromkeys(("noise_multiplier", "prior"), ("mean", "probe")),
    **dict.fromkeys(("candidates", "top_k", "cosine_range"), ("public",)),
    "centre": ("mean",),
    "multi_label": ("probe",),
}


@dataclass(frozen=True, kw_only=True)
class PrototypeConfig(ReleaseSettings, TrainingDataSettings, ModelSettings, PrivacySettings):
    """The settings of `build_prototypes` and `dpclip prototypes`. Each field is also a flag and a YAML key.

    Example:
        PrototypeConfig(data="labelled/", labels=["cat", "dog"], epsilon=1, output="runs/pets")
    """

    model: str | None = option(
        "model", "Hub id or folder of a dual encoder such as CLIP or SigLIP, or of a ViT, DINOv2 or ResNet"
    )
    label_column: str | None = option("data", "class labels (default: found by type or name)")
    insecure_seed: int | None = option("privacy", "makes the run repeatable, and voids the guarantee")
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
    pairs_per_unit: ClassVar[Any] = None  # type: ignore[misc]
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
