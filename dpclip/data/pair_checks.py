"""Whether the rows give the pairs that their owner means: images and not masks, each with its own plain text."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np

from dpclip.config import Lines
from dpclip.config.base import as_flags
from dpclip.config.method import BudgetConfig
from dpclip.data.captions import count_texts, has_entities, has_tags, is_object
from dpclip.data.cells import quoted
from dpclip.data.names import MASK_WORDS, PLACEHOLDERS
from dpclip.data.paths import fields_of
from dpclip.data.records import Records
from dpclip.utils.errors import Refusal

_RARE_SHARE = 0.01  # of the rows
_LEAST_USABLE_SHARE = 0.1  # of the units
_CHECK_THE_FLAGS = "Check --caption-column, --label-column and --labels."
_MASK = re.compile(rf"(.+?)([._-](?:{MASK_WORDS}|masklabel|condlabel)[_-]?[0-9]*\.\w+)", re.IGNORECASE)


def layout_refusals(records: Records) -> Iterator[Refusal]:
    """Yield the signs that the rows are not what their owner takes them for: masks, or images with others' captions."""
    names = list(filter(None, dict.fromkeys(records.image_names)))
    if masks := [found for found in map(_MASK.fullmatch, map(posixpath.basename, names)) if found]:
        stems = {posixpath.basename(name).rpartition(".")[0] for name in names}
        if masks := [found for found in masks if found[1] in stems]:
            ends = sorted({"*" + found[2] for found in masks})
            flags: dict[str, object] = {"exclude": (*records.settings.exclude, *ends)}
            reason = f"{len(masks)} files such as {masks[0][0]!r} look like masks of other images, and would be read."
            yield Refusal("masks", f"{reason} Leave them out with {as_flags(flags, records.settings)}.", flags)
    table, columns = records.table, records.columns
    if table.samples is not None and not table.holds_its_images and len(columns.captions) == 1:
        _, samples, sizes = np.unique(table.samples[records.table_rows], return_inverse=True, return_counts=True)
        counts = count_texts(records.captions)[sizes[samples] > 1]
        if len(counts) and (counts == sizes[samples][sizes[samples] > 1]).all():
            image, caption = (name if fields_of(name) else quoted(name) for name in (columns.image, *columns.captions))
            pairs = f"zip({image}, {caption})[]"
            flags = {"image_column": f"{pairs}.first", "caption_column": f"{pairs}.second"}
            reason = "Each record lists as many captions as images, but every image would get them all."
            yield Refusal(
                "paired-lists", f"{reason} To pair them in order, give {as_flags(flags, records.settings)}.", flags
            )


def markup_refusals(records: Records) -> Iterator[Refusal]:
    """Yield a refusal if the captions are not plain text. Ordinary data has an entity here and there."""
    escaped, rows = 0, records.captions.rows_with("[&<{]")  # each kind of markup has one of these
    for row, text in ((own, text) for own in rows for text in records.captions[own]):
        escaped += has_entities(text)
        if is_object(text):
            remedy, flags = f"Name a field in it, as in --caption-column {records.columns.caption}.FIELD.", {}
        elif has_tags(text) or escaped > _RARE_SHARE * len(records):
            remedy, flags = "Clean it, or keep only the text of its HTML with --strip-html.", {"strip_html": True}
        else:
            continue
        reason = f"The caption at {records.place(row)} is not plain text: {text[:200]!r}."
        yield Refusal("markup", f"{reason} {remedy}", flags)
        return


def training_text_refusals(records: Records, texts: Sequence[Lines], config: BudgetConfig) -> Iterator[Refusal]:
    """Yield refusals of markup, of too little text, or of one text for all where there are no other negatives."""
    if not records.uses_labels:
        yield from markup_refusals(records)
    spends = config.epsilon or config.share or config.max_advantage
    if found := list(text_refusals(records, texts)):
        yield from found
    elif config.negatives in (None, "sketch") and spends and config.insecure_seed is None:
        first = next(own[0] for own in texts if own)
        if first and all(text == first for own in texts for text in own):
            reason = f"Every caption is {first[:60]!r}, so no pair has a negative, and the budget would go to noise."
            yield Refusal("no-text", f"{reason} {_CHECK_THE_FLAGS}")


def text_refusals(records: Records, texts: Sequence[Lines]) -> Iterator[Refusal]:
    """Yield a refusal if hardly any unit has a text. `texts` has each row's captions or prompts."""
    is_filler = all(text.casefold() in PLACEHOLDERS for own in texts for text in own)
    return usable_unit_refusals(records, () if is_filler else count_texts(texts), "a caption or a listed label")


def usable_unit_refusals(records: Records, is_usable: Iterable[object], what: str) -> Iterator[Refusal]:
    """Yield a refusal if hardly any unit has `what`. `is_usable` says for each row whether it has."""
    usable, units = len(set(compress(records.unit_keys, is_usable))), len(set(records.unit_keys))
    if usable < _LEAST_USABLE_SHARE * units:
        reason = f"Only {usable} of {units} units have {what}, so the budget would go to noise."
        yield Refusal("no-text", f"{reason} {_CHECK_THE_FLAGS}")


def missing_text_warning(records: Records, texts: Sequence[Lines]) -> str | None:
    """Return a warning about the rows that have no text, if there are any."""
    is_missing = count_texts(texts) == 0
    if not is_missing.any():
        return None
    return (
        f"{is_missing.sum()} rows have no caption or known label, such as {records.place(int(is_missing.argmax()))}. "
        "Their units count in N, but these rows teach nothing."
    )
