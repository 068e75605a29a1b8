"""Which column is which. The choice rests on the header and the flags, never on a row."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
from datasets import ClassLabel, Dataset, Image

from dpclip.config import EvalConfig
from dpclip.errors import UserError, listing

_IMAGE_NAMES = ("image", "img", "jpg", "png", "image_path", "file_name", "filename", "filepath", "path")
_CAPTION_NAMES = ("caption", "captions", "text", "txt", "sentences")
_LABEL_NAMES = ("label", "labels", "class", "category")
_COCO_ID_NAMES = ("cocoid", "coco_id", "image_id")  # never a bare "id", which may count captions


@dataclass(frozen=True)
class Columns:
    header: tuple[str, ...]
    image: str
    caption: str | None
    label: str | None
    coco_id: str | None

    def missing(self, what: str, flag: str) -> UserError:
        return _missing(self.header, f"Found no {what} column", flag)


def choose_columns(rows: Dataset, config: EvalConfig) -> Columns:
    header, schema = tuple(rows.column_names), rows.data.schema

    def by_name(usual: Sequence[str]) -> str | None:
        return next((name for wanted in usual for name in header if name.strip().lower() == wanted), None)

    def choose(given: str | None, flag: str, usual: Sequence[str], feature: type | None = None) -> str | None:
        if given is not None and given not in header:
            raise _missing(header, f"There is no column {given!r}", flag)
        typed = [name for name in header if feature and isinstance(rows.features[name], feature)]
        return given or (typed[0] if len(typed) == 1 else by_name(usual))

    image = choose(config.image_column, "--image-column", _IMAGE_NAMES, Image)
    caption = choose(config.caption_column, "--caption-column", _CAPTION_NAMES)
    label = choose(config.label_column, "--label-column", _LABEL_NAMES, ClassLabel)
    if image is None:
        raise _missing(header, "Found no image column", "--image-column")
    if not _holds_images(schema.field(image).type):
        raise _missing(header, f"Column {image!r} holds {schema.field(image).type}, not images", "--image-column")
    if caption and not _holds_captions(schema.field(caption).type):
        fault = f"Column {caption!r} holds {schema.field(caption).type}, not text or lists of text"
        raise _missing(header, fault, "--caption-column")
    if label and not _holds_labels(schema.field(label).type):
        if config.label_column:
            fault = f"Column {label!r} holds {schema.field(label).type}, not one class name or index a row"
            raise _missing(header, fault, "--label-column")
        label = None
    return Columns(header, image, caption, label, by_name(_COCO_ID_NAMES))


def _missing(header: Sequence[str], fault: str, flag: str) -> UserError:
    return UserError(f"{fault}. The columns are: {listing(header)}. Name the right one with {flag}.")


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool({"bytes", "path"} & {field.name for field in kind})
    return _is_text(kind) or kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _holds_captions(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return _is_text(kind.value_type if is_list else kind)


def _holds_labels(kind: pa.DataType) -> bool:
    return _is_text(kind) or pa.types.is_integer(kind)
