"""What training would see, for the data's owner. None of it has a guarantee."""

import base64
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from dpclip.config import DPConfig, Lines
from dpclip.data import copies, row_checks
from dpclip.data.checks import data_refusals, missing_text_warning, trained_on, training_text_refusals
from dpclip.data.images import Unreadable
from dpclip.data.keys import number_units
from dpclip.data.readers.hub import NoCacheFolder
from dpclip.data.readers.text import MAX_CELL
from dpclip.data.records import Records
from dpclip.data.splits import read_splits
from dpclip.utils.errors import UserError
from dpclip.utils.files import atomic_write, make_private_folder
from dpclip.utils.refusals import Refusal

FORMAT_VERSION = 1
_STOP = "Training would stop here. {}"
NOTICE = "This output is private: no guarantee covers it. Share it only as you would share the data."
_DEFAULT_OUTPUT = "runs/inspect"
_LISTED = 10
_MOST_WORDS = 63  # SigLIP reads 64 tokens, of which one ends the text
_TEXTS_A_BATCH = 1024


@dataclass(frozen=True)
class Inspection:
    columns: dict[str, str | None]
    rows: int
    units: int
    pairs: int
    rows_per_unit: dict[str, float]
    held_out: dict[str, int] | None
    unreadable: list[dict[str, str | None]]
    likely_copies: list[list[str]]
    cut_captions: list[str]
    cut_share: float
    caption_limit: str
    refusals: list[str]  # the codes of those that --accept could overrule, and does not
    warnings: list[str]
    contact_sheet: str

    def refusing(self, found: Sequence[Refusal]) -> "Inspection":
        """With further refusals."""
        codes, stops = [refusal.code for refusal in found], map(_STOP.format, found)
        return replace(self, refusals=[*self.refusals, *codes], warnings=[*self.warnings, *stops])

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "notice": NOTICE, **asdict(self)}

    def __str__(self) -> str:
        columns = ", ".join(f"{role} in {name!r}" for role, name in self.columns.items() if name)
        key = repr(self.columns["key"]) if self.columns["key"] else "image"
        spread = "{least} to {most}, median {median:g}".format(**self.rows_per_unit)
        held_out = (
            "{units} units, in {rows} rows, with {pairs} pairs".format(**self.held_out) if self.held_out else "none"
        )
        lines = [
            NOTICE,
            "",
            f"Columns: {columns}",
            f"Units: {self.units}, one for each {key}, in {self.rows} rows, with {self.pairs} image-caption pairs",
            f"Rows a unit: {spread}",
            f"Held out: {held_out}",
            f"Unreadable images: {len(self.unreadable)}",
            *(f"  {entry['description']}" for entry in self.unreadable),
            f"Likely copies under different keys: {len(self.likely_copies)}",
            *_some([" = ".join(group[:4]) + " = …" * (len(group) > 4) for group in self.likely_copies]),
            f"Long captions ({self.caption_limit}): {self.cut_share:.1%}, in {len(self.cut_captions)} rows",
            *_some(self.cut_captions),
            f"Contact sheet: {self.contact_sheet}",
        ]
        return "\n".join([*lines, *(f"\nWarning: {warning}" for warning in self.warnings)])


def _some(lines: Sequence[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:_LISTED])
    if len(lines) > _LISTED:
        yield f"  and {len(lines) - _LISTED} more, which --json lists"


def inspect_data(
    config: DPConfig, tokenizer: Any = None, *, lower_case: bool = True, base_run: Path | None = None
) -> Inspection:
    """With the model's `tokenizer`, captions are measured in tokens. `base_run` is as for `data_refusals`."""
    try:
        return _inspect(config, tokenizer, lower_case, base_run, config.cache_folder)
    except NoCacheFolder:  # download it as a run would, so that the report is true of training
        with TemporaryDirectory(dir=_own_folder(config)) as scratch:
            return _inspect(config, tokenizer, lower_case, base_run, Path(scratch))


def _own_folder(config: DPConfig) -> Path:
    """A run ignores its folders named cache-*, and deletes them at its end, so it can share this --output."""
    private = make_private_folder(Path(config.output or _DEFAULT_OUTPUT).expanduser() / "private")
    return make_private_folder(private / "cache-inspect")


def _inspect(
    config: DPConfig, tokenizer: Any, lower_case: bool, base_run: Path | None, cache_dir: Path | None
) -> Inspection:
    if config.data is None:
        raise UserError("Name the data to inspect with --data.")
    with _collecting_warnings() as of_reading:
        records, held_out = read_splits(config, config.data, config.eval_data, cache_dir)
    faults, likely_copies = _look_at_images(records)
    found, stops = list(data_refusals(records, held_out, config, cache_dir, base_run)), list[object]()
    try:
        texts, _ = records.training_texts()
        found += training_text_refusals(records, texts, config)
        if records.uses_labels and (config.negatives == "classes" or config.private_scores or config.blend == "auto"):
            found += records.class_refusals()
        notes = [missing_text_warning(records, texts)]
    except UserError as error:  # the rest of the report helps to mend it
        texts, notes, stops = [()] * len(records), [], [error]
    if config.private_scores and held_out is None:
        stops.append("--private-scores needs held-out data. Give --eval-data or --eval-fraction.")
    standing = [refusal for refusal in found if refusal.code not in config.accept]
    if held_out and (shared := trained_on(records, held_out)):
        notes.append(f"{len(shared)} held-out units are trained on too, and so are not scored.")
    warnings = [*map(_STOP.format, [*stops, *standing]), *filter(None, notes)]
    unreadable = _unreadable(records, faults)
    if held_out:
        unreadable += _unreadable(
            held_out, row_checks.find_unreadable(held_out, row_checks.first_rows(held_out)), "held out, "
        )
    too_long, limit = _too_long(list({text for lines in texts for text in lines}), tokenizer, lower_case)

    sheet = _own_folder(config) / "contact-sheet.html"
    write_contact_sheet(sheet, records, texts)
    sizes, columns = np.bincount(number_units(records.unit_keys)), records.columns
    return Inspection(
        columns={
            "images": columns.image,
            "captions": None if records.uses_labels else ", ".join(columns.captions) or None,
            "labels": columns.label if records.uses_labels else None,
            "key": columns.key,
        },
        rows=len(records),
        units=len(sizes),
        pairs=_pairs(records, texts),
        rows_per_unit={"least": int(sizes.min()), "median": float(np.median(sizes)), "most": int(sizes.max())},
        held_out=_sizes(held_out) if held_out else None,
        unreadable=unreadable,
        likely_copies=likely_copies,
        cut_captions=[records.place(row) for row, lines in enumerate(texts) if not too_long.isdisjoint(lines)],
        cut_share=sum(text in too_long for lines in texts for text in lines) / max(1, sum(map(len, texts))),
        caption_limit=limit,
        refusals=list(dict.fromkeys(refusal.code for refusal in standing)),
        warnings=list(dict.fromkeys([*of_reading, *warnings])),
        contact_sheet=str(sheet),
    )


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    """The readers', which belong in the report too."""
    found, handler, readers = list[str](), logging.Handler(logging.WARNING), logging.getLogger("dpclip.data")
    handler.emit = lambda record: found.append(record.getMessage())  # type: ignore[method-assign]
    readers.addHandler(handler)
    try:
        yield found
    finally:
        readers.removeHandler(handler)


def _pairs(records: Records, texts: Sequence[Lines]) -> int:
    """The prompts for one label of an image are one pair."""
    return sum(map(len, texts)) // (len(records.templates) if records.uses_labels else 1)


def _sizes(records: Records) -> dict[str, int]:
    pairs = 0
    with suppress(UserError):
        pairs = _pairs(records, records.training_texts()[0])
    return {"units": len(set(records.unit_keys)), "rows": len(records), "pairs": pairs}


def _unreadable(records: Records, faults: row_checks.Faults, prefix: str = "") -> list[dict[str, str | None]]:
    return [
        {
            "image": records.image_name(row),
            "reason": fault,
            "description": prefix + row_checks.describe(records, row, fault),
        }
        for row, fault in faults.items()
    ]


def _look_at_images(records: Records) -> tuple[row_checks.Faults, list[list[str]]]:
    """The unreadable images, and groups of rows that show one picture under different keys."""
    rows = row_checks.first_rows(records)
    faults, thumbnails = {}, {}
    for row, outcome in row_checks.look_at(records, rows, copies.thumbnail):
        if isinstance(outcome, Unreadable):
            faults[row] = str(outcome)
        else:
            thumbnails[records.image_keys[row][1]] = outcome
    row_checks.require_mostly_readable(records, faults, len(rows))
    group_of = dict(zip(thumbnails, copies.group(list(thumbnails.values())), strict=True))
    groups: dict[int, dict[object, int]] = {}  # the first row of each unit that has the picture
    for row, (unit, image) in enumerate(records.image_keys):
        if image in group_of:
            groups.setdefault(group_of[image], {}).setdefault(unit, row)
    return faults, [list(map(records.place, group.values())) for group in groups.values() if len(group) > 1]


def _too_long(texts: Sequence[str], tokenizer: Any, lower_case: bool) -> tuple[set[str], str]:
    """The texts that do not fit the tower at once, and by which measure."""
    if tokenizer is None:
        measure = f"over {_MOST_WORDS} words; --model counts tokens, and may find more"
        return {text for text in texts if len(text.split()) > _MOST_WORDS}, measure
    limit, found = tokenizer.model_max_length, set[str]()
    for start in range(0, len(texts), _TEXTS_A_BATCH):
        batch = texts[start : start + _TEXTS_A_BATCH]
        cut = [text[:MAX_CELL].lower() if lower_case else text[:MAX_CELL] for text in batch]
        tokens = tokenizer(cut, truncation=True, max_length=limit + 1)["input_ids"]
        found.update(text for text, ids in zip(batch, tokens, strict=True) if len(ids) > limit)
    return found, f"over {limit} tokens"


IMAGES_SHOWN = 48
_SIDE = 224
_TEXTS_SHOWN, _CHARACTERS_SHOWN = 5, 400


def write_contact_sheet(path: Path, records: Records, texts: Sequence[Lines]) -> None:
    """Of rows spread evenly through the data."""
    count = min(IMAGES_SHOWN, len(records))
    tiles = [_tile(records, row, texts[row]) for row in (place * len(records) // count for place in range(count))]
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("contact_sheet.jinja")
    try:
        with atomic_write(path) as draft:
            draft.write_text(template.render(tiles=tiles, rows=len(records), side=_SIDE), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error


def _tile(records: Records, row: int, texts: Lines) -> dict[str, object]:
    tile: dict[str, object] = {
        "place": records.place(row),
        "key": f"{records.columns.key}: {records.unit_keys[row]!s}" if records.columns.key else None,
        "texts": [text[:_CHARACTERS_SHOWN] + "…" * (len(text) > _CHARACTERS_SHOWN) for text in texts[:_TEXTS_SHOWN]],
    }
    try:
        image = records.load_image(row)
    except Unreadable as fault:
        return tile | {"fault": str(fault)}
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # training ignores colour profiles, so the browser must too
    file = io.BytesIO()
    image.save(file, "PNG")
    return tile | {"png": base64.b64encode(file.getvalue()).decode()}
