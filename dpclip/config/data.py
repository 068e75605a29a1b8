"""The settings that say where the data is, what its columns mean, and what a unit is."""

import io
import re
from dataclasses import dataclass
from itertools import cycle

from dpclip.config.base import Lines, Settings, option
from dpclip.config.privacy import AcceptSettings
from dpclip.utils.errors import UserError, explaining

DELIMITERS = ("comma", "semicolon", "tab", "bar")
_EQUALS = re.compile(r"(?<![=!<>])=(?!=)")  # a JMESPath may compare with ==
_SIDECAR_HINT = "It may have {dir}, {subdir}, {name}, {stem}, {key} and *."


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Settings):
    """How any source is read."""

    data: str | None = option(
        "a table, folder or Hub id. It may be images, WebDataset shards or COCO captions", common=True, may_change=True
    )
    split: str | None = option("split of --data (default: train to train; held-out to evaluate)", may_change=True)
    image_column: str | None = option("images, as files or paths (default: found by type or name)", may_change=True)
    caption_column: str | Lines | None = option(
        "captions, if not found by name. One or more columns of texts, or of lists of them",
        common=True,
        may_change=True,
        several=True,
    )
    label_column: str | None = option("class labels, whose prompts stand in for captions", common=True, may_change=True)
    labels: str | Lines | None = option("file of public class names: one a line, or JSON", common=True, may_change=True)
    templates: str | Lines | None = option(
        "file of prompts with {} for the class, or the built-in set: varied", may_change=True
    )
    image_root: str | None = option(
        "folder that image paths are relative to; 'FOLDER/**' for any below it", may_change=True
    )
    join: Lines = option(
        "a second table, whose columns are added to the rows with the same key", (), may_change=True, repeated="TABLE"
    )
    on: Lines = option("the key of each --join, as KEY or OURS=THEIRS", (), may_change=True, repeated="KEY")
    sidecar: str | None = option(
        "in a folder of images, each one's caption file, such as 'texts/{subdir}/{stem}.txt'", may_change=True
    )
    exclude: Lines = option("leave out files such as '*-mask.png'", (), may_change=True, repeated="GLOB")
    strip_html: bool = option("read captions as HTML, and keep only their text", False, may_change=True)
    fill_captions: bool = option("a row with no caption takes the nearest of its own unit", False, may_change=True)
    split_column: str | None = option(
        "each row's split, or none to read every row (default: found by name)", may_change=True
    )
    columns: Lines = option(
        "names for the columns of a table with no header; after a /, of another", (), may_change=True
    )
    delimiter: str | None = option(
        "with --columns (default: comma for .csv, else tab)", choices=DELIMITERS, may_change=True
    )
    encoding: str | None = option("code page of the text files, such as cp1251 or gbk", may_change=True)
    eval_limit: int | None = option("score only this many images", least=1, may_change=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter and not self.columns:
            raise UserError("--delimiter is for --columns. A header shows its own, so drop it.")
        if len(self.on) not in (len(self.join), min(1, len(self.join))):
            raise UserError("--join TABLE and --on KEY go together. Give one key for all tables, or one for each.")
        with explaining((KeyError, IndexError, ValueError, AttributeError), "--sidecar is no pattern", _SIDECAR_HINT):
            (self.sidecar or "").format(dir="", subdir="", name="", stem="", key="")
        with explaining((LookupError, ValueError), "--encoding is unknown", "Give one such as cp1251, gbk or utf-8."):
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")

    @property
    def joins(self) -> list[tuple[str, str, str]]:
        """Each table of --join, with the key's column in the data and in that table."""
        keys = (_EQUALS.split(key, 1) for key in cycle(self.on))
        return [(table, sides[0].strip(), sides[-1].strip()) for table, sides in zip(self.join, keys, strict=False)]


@dataclass(frozen=True, kw_only=True)
class UnitSettings(Settings):
    """Whom the guarantee protects."""

    unit_column: str | None = option(
        "whom to protect, such as a patient. Rows that share a value here are one unit", common=True
    )
    unit_pattern: str | None = option(
        "in place of --unit-column: a regex whose first group in an image's path is the key"
    )
    image_key: str | None = option(
        "what tells images apart, if they are the units (default: bytes, or as in the run, account or base model)",
        choices=("bytes", "path"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        with explaining(re.error, "--unit-pattern is no regular expression", "Try one like '(patient\\d+)'."):
            re.compile(self.unit_pattern or "")


def defined_unit(config: UnitSettings) -> str | None:
    """Return the definition of a unit as one text, which cards, accounts and ledgers hold as `unit_column`."""
    return f"the match of {config.unit_pattern} in the image's path" if config.unit_pattern else config.unit_column


def image_key_of(config: UnitSettings) -> str | None:
    """Return what tells images apart, "bytes" or "path", or None if a column or a pattern defines the unit."""
    return None if defined_unit(config) else config.image_key or "bytes"


@dataclass(frozen=True, kw_only=True)
class DataSettings(SourceSettings, UnitSettings, AcceptSettings):
    """A run's training data, its units and its held-out data."""

    eval_data: str | None = option("data to score on (default: a held-out split of --data)", may_change=True)
    eval_split: str | None = option("split to score on (default: validation, else test)", may_change=True)
    eval_fraction: float | None = option(
        "share of the units to hold out for scoring. A hash of each key picks them", common=True, above=0, below=1
    )
    eval_public: bool = option("the evaluation data is public, so its scores may be published", False, may_change=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction is not None and (self.eval_data or self.eval_split):
            raise UserError("--eval-fraction makes the evaluation data. Drop it, or drop --eval-data and --eval-split.")
        if self.eval_fraction is not None and self.eval_public:
            raise UserError(
                "--eval-fraction holds out private units, so their scores cannot be published. "
                "Drop --eval-public, or give public data with --eval-data."
            )


class IndexedImages(DataSettings):
    """How `embed` reads images. Its rows belong to no unit, so one may have no image."""
