"""The settings that say where the data is, and what its columns mean."""

import io
import re
from dataclasses import dataclass

from dpclip.config.base import Lines, Settings, option
from dpclip.config.privacy import AcceptSettings
from dpclip.utils.errors import UserError

DELIMITERS = ("comma", "semicolon", "tab", "bar")


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Settings):
    """How any source is read."""

    data: str | None = option(
        "data", "a table, a folder of images, WebDataset shards, COCO captions or a Hub id", may_change=True
    )
    split: str | None = option(
        "data", "split of --data (default: train to train; held-out to evaluate)", may_change=True
    )
    image_column: str | None = option(
        "data", "images, as files or paths (default: found by type or name)", may_change=True
    )
    caption_column: str | Lines | None = option(
        "data",
        "one or more columns of captions, or of lists of them (default: found by name)",
        may_change=True,
        several=True,
    )
    label_column: str | None = option(
        "data", "class labels; prompts made from them stand in for captions", may_change=True
    )
    labels: str | Lines | None = option("data", "file of public class names: one a line, or JSON", may_change=True)
    templates: str | Lines | None = option(
        "data", "file of prompts with {} for the class, or the built-in set: varied", may_change=True
    )
    image_root: str | None = option("data", "folder that image paths are relative to", may_change=True)
    split_column: str | None = option(
        "data", "each row's split, or none to read every row (default: found by name)", may_change=True
    )
    columns: Lines = option("data", "names for the columns of a table that has no header", (), may_change=True)
    delimiter: str | None = option(
        "data", "with --columns (default: comma for .csv, else tab)", choices=DELIMITERS, may_change=True
    )
    encoding: str | None = option("data", "code page of the text files, such as cp1251 or gbk", may_change=True)
    eval_limit: int | None = option("data", "score only this many images", least=1, may_change=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter and not self.columns:
            raise UserError("--delimiter is for --columns. A header shows its own, so drop it.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"--encoding {self.encoding!r} is unknown. Give one such as cp1251, gbk or utf-8."
            ) from None


@dataclass(frozen=True, kw_only=True)
class UnitSettings(Settings):
    """Whom the guarantee protects."""

    unit_column: str | None = option("privacy", "rows that share a value here, such as a patient, are one unit")
    unit_pattern: str | None = option(
        "privacy", "in its place: a regex whose first group in an image's path is the key"
    )
    image_key: str | None = option(
        "privacy",
        "with neither, what tells images apart (default: bytes, or the rule of the run, account or base model)",
        choices=("bytes", "path"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            re.compile(self.unit_pattern or "")
        except re.error as error:
            raise UserError(
                f"--unit-pattern is no regular expression ({error}). Try one like '(patient\\d+)'."
            ) from None


def defined_unit(config: object) -> str | None:
    """The definition of a unit as one text, which cards, accounts and ledgers hold as `unit_column`."""
    pattern = getattr(config, "unit_pattern", None)
    return f"the match of {pattern} in the image's path" if pattern else getattr(config, "unit_column", None)


def image_key_of(config: object) -> str | None:
    """The rest of that definition: "bytes" or "path" where a unit is an image, and otherwise None."""
    return None if defined_unit(config) else getattr(config, "image_key", None) or "bytes"


@dataclass(frozen=True, kw_only=True)
class DataSettings(SourceSettings, UnitSettings, AcceptSettings):
    """How a run makes units and held-out data of its sources."""

    eval_data: str | None = option("data", "data to score on (default: a held-out split of --data)", may_change=True)
    eval_split: str | None = option("data", "split to score on (default: validation, else test)", may_change=True)
    eval_fraction: float | None = option(
        "data", "share of the units to hold out for scoring, by a hash of their keys", above=0, below=1
    )
    eval_public: bool = option(
        "data", "the evaluation data is public, so its scores may be published", False, may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction is not None and (self.eval_data or self.eval_split):
            raise UserError("--eval-fraction makes the evaluation data. Drop it, or drop --eval-data and --eval-split.")
        if self.eval_fraction is not None and self.eval_public:
            raise UserError(
                "--eval-fraction holds out private units, so their scores cannot be published. "
                "Drop --eval-public, or give public data with --eval-data."
            )
