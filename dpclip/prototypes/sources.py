"""The labelled data, the held-out data and the candidates of a run."""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from dpclip.config import Lines
from dpclip.config.commands import PrototypeConfig
from dpclip.config.data import SourceSettings
from dpclip.data import row_checks
from dpclip.data.checks import data_refusals
from dpclip.data.keys import number_units
from dpclip.data.names import may_be_dicom
from dpclip.data.overlap import drop_trained_units
from dpclip.data.pair_checks import missing_text_warning, usable_unit_refusals
from dpclip.data.records import Records
from dpclip.data.sources import Data, open_source
from dpclip.data.splits import read_splits
from dpclip.utils.errors import UserError, listing, refuse

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labelled:
    """The rows of `records` that have a label. An image counts once in a class, whatever its captions."""

    records: Records
    rows: list[int]
    targets: torch.Tensor  # (rows, classes), true for each of a row's classes

    @classmethod
    def of(cls, records: Records, classes: Lines, *, multi_label: bool, limit: int | None = None) -> "Labelled":
        """Match labels to `classes` by name, since two sources may number theirs differently. Keep `limit` rows.

        With `multi_label`, an image is one row with the classes of all its rows, which may be none.
        """
        names, labels = _labels_of(records, multi_label)
        by_name = {name: place for place, name in enumerate(classes)}
        places = range(len(classes)) if names == classes else list(map(by_name.get, names))  # a name may be there twice
        found: dict[Hashable, tuple[int, set[int]]] = {}
        for row, (image, own) in enumerate(zip(records.image_keys, labels, strict=True)):
            known = {place for label in own or () if (place := places[label]) is not None}
            if known or (multi_label and own is not None):
                found.setdefault(image if multi_label else (image, *known), (row, set()))[1].update(known)
        kept = dict(islice(found.values(), limit))
        targets = np.zeros((len(kept), len(classes)), bool)
        for target, known in zip(targets, kept.values(), strict=True):
            target[list(known)] = True
        return cls(records, list(kept), torch.from_numpy(targets))

    @property
    def labels(self) -> torch.Tensor:
        """Each row's class, where it has one."""
        return self.targets.view(torch.uint8).argmax(1)


def _labels_of(records: Records, multi_label: bool) -> tuple[Lines, Sequence[tuple[int, ...] | None]]:
    """Names that come from the rows of held-out data go no further than `Labelled.of`."""
    if multi_label:
        labelling = records.labelling(from_rows_if_unnamed=True)
        return labelling.names, labelling.rows
    names, labels = records.classes(from_rows_if_unnamed=True)
    return names, [None if label is None else (label,) for label in labels]


@dataclass(frozen=True)
class Sources:
    """All the data of a run."""

    classes: Lines
    units: int  # exact, and so private; those with nothing usable count too
    private: Labelled
    owners: list[int]  # the unit of each of its rows
    held_out: Labelled | None
    candidates: Records | None

    def identity(self) -> list[object]:
        """Return what decides the rows that are encoded, and whose they are. Private, like the data."""
        labelled = [(part.rows, part.records.image_digests()) for part in (self.private, self.held_out) if part]
        candidates = self.candidates and self.candidates.image_digests()
        return [self.classes, self.private.records.templates, self.owners, labelled, candidates]


def read_sources(
    config: PrototypeConfig,
    train_data: Data,
    eval_data: Data | None,
    candidates: Data | None,
    cache_dir: Path | None,
    base_run: Path | None = None,
    admit: Callable[[Records, Records | None], tuple[Records, Records | None]] = lambda *given: given,
) -> Sources:
    """Read the data, and refuse what is unsafe.

    `base_run` is the private folder of the base model's run, and `admit` leaves out the units that cannot pay.
    """
    records, held_out = read_splits(config, train_data, eval_data, cache_dir)
    labelling, multi_label = records.labelling(from_rows_if_unnamed=False), config.multi_label
    classes = labelling.names
    if multi_label and labelling.unmatched:
        commonest = listing(label for label, _ in labelling.unmatched.most_common(5))
        logger.warning("Labels that are not listed count as none of the classes. The commonest are %s.", commonest)
    if multi_label and None in labelling.rows:
        logger.warning("Rows with a blank label are left out. For an image with none of the classes, write [].")
    if records.has_several_labels and not multi_label:
        logger.warning("Rows with several labels need --variant probe --multi-label. Without that, they are left out.")
    if len(classes) < 2:
        raise UserError("A classifier needs two classes or more. List them with --labels.")
    public = None if candidates is None else _read_candidates(config, candidates, cache_dir)
    found = [*records.class_refusals(), *data_refusals(records, held_out, config, cache_dir, base_run, public)]
    records, held_out = admit(records, held_out and drop_trained_units(records, held_out))
    texts = [
        () if own is None else tuple(classes[label] for label in own) or ("",)
        for own in _labels_of(records, multi_label)[1]
    ]
    found += usable_unit_refusals(records, texts, "a listed label")
    dicom = [row for row in row_checks.first_rows(records) if may_be_dicom(records.image_names[row])]
    found += row_checks.burned_in_refusals(records, row_checks.find_unreadable(records, dicom))
    refuse(found, config.accept)
    if unused := missing_text_warning(records, texts):
        logger.warning("%s", unused)
    if held_out is None:
        logger.warning("There is no held-out split, and so no scores. Give --eval-data or --eval-fraction for them.")
    scored = None if held_out is None else _held_out(held_out, classes, config)
    private, unit_of_row = Labelled.of(records, classes, multi_label=multi_label), number_units(records.unit_keys)
    return Sources(classes, int(unit_of_row.max()) + 1, private, unit_of_row[private.rows].tolist(), scored, public)


def _held_out(records: Records, classes: Lines, config: PrototypeConfig) -> Labelled:
    try:
        return Labelled.of(records, classes, multi_label=config.multi_label, limit=config.eval_limit)
    except UserError as error:
        raise UserError(f"Cannot read the held-out data's labels. {error}") from error


def _read_candidates(config: PrototypeConfig, data: Data, cache_dir: Path | None) -> Records:
    """Only the images are read. They come from elsewhere, so the images' column may have another name."""

    def read(image_column: str | None) -> Records:
        own = SourceSettings(image_column=image_column, split_column="none")
        source = open_source(data, cache_dir, own)
        return Records(source.splits[source.training_split(None)](), own, needs_unit_column=False)

    try:
        if config.image_column:
            with suppress(UserError):
                return read(config.image_column)
        return read(None)
    except UserError as error:
        raise UserError(f"Cannot read --candidates. {error}") from error
