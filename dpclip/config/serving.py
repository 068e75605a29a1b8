"""The settings of `dpclip embed` and `dpclip search`."""

from dataclasses import dataclass

from dpclip.config.base import Lines, option
from dpclip.config.data import SourceSettings
from dpclip.config.model import LoadingSettings, ModelSettings
from dpclip.config.privacy import AcceptSettings
from dpclip.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(ModelSettings, SourceSettings, AcceptSettings):
    """The settings of `build_index` and `dpclip embed`.

    Example:
        EmbedConfig(model="runs/mine/model", data="shop.csv", keep=["sku", "price"], output="index.parquet")
    """

    output: str | None = option("the index, a .parquet file", common=True)
    keep: Lines = option("columns of the data to carry along, such as an id and a price", (), common=True, several=True)
    keep_numbers: Lines = option("as --keep, for text that is to be stored as numbers", (), several=True)
    append: bool = option("update the index, and embed only what is new or changed", False, common=True)
    prune: bool = option("with --append, also remove the rows and columns that the data no longer has", False)
    id_column: str | None = option("tells --append which rows are the same (default: a kept column such as id or sku)")
    side: str | None = option("embed each image (the default), or each caption", common=True, choices=("image", "text"))
    long_text: str | None = option(  # type: ignore[assignment]
        "embed a text that is too long as the mean of its windows (the default), or cut its end off",
        choices=("windows", "cut"),
    )
    eval_limit: int | None = option("embed only this many", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prune and not self.append:
            raise UserError("--prune is for --append. Add that, or drop --prune.")
        if self.prune and self.eval_limit:
            raise UserError("--prune would remove all rows past --eval-limit. Drop one of them.")


@dataclass(frozen=True, kw_only=True)
class SearchConfig(LoadingSettings):
    """The settings of `dpclip search`."""

    text: str | None = option("a text to search by", common=True)
    image: str | None = option("an image file to search by", common=True)
    queries: str | None = option("a file of texts to search by: one a line, or BEIR's or TREC's", common=True)
    encoding: str | None = option("code page of --queries, such as cp1251 or gbk")
    top_k: int = option("results to show", 5, common=True, least=1)
    model: str | None = option("a model with the tower that made the index (default: the index's own)", common=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.text, self.image, self.queries].count(None) != 2:
            raise UserError("Give one query with --text or --image, or a file of them with --queries.")
