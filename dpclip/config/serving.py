"""The settings of `dpclip embed` and `dpclip search`."""

from dataclasses import dataclass

from dpclip.config.base import option
from dpclip.config.data import SourceSettings
from dpclip.config.model import LoadingSettings, ModelSettings
from dpclip.config.privacy import AcceptSettings
from dpclip.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(ModelSettings, SourceSettings, AcceptSettings):
    """The settings of `dpclip embed`."""

    output: str | None = option("a new .parquet file", common=True)
    side: str = option("embed each image, or each caption", "image", common=True, choices=("image", "text"))
    eval_limit: int | None = option("embed only this many", least=1)


@dataclass(frozen=True, kw_only=True)
class SearchConfig(LoadingSettings):
    """The settings of `dpclip search`."""

    text: str | None = option("a text to search by", common=True)
    image: str | None = option("an image file to search by", common=True)
    top_k: int = option("results to show", 5, common=True, least=1)
    model: str | None = option("the model that wrote the file, if it has moved")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.text is None) == (self.image is None):
            raise UserError("Give one query: --text or --image.")
