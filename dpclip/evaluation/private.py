"""The inputs of private scores: one pair and one labelled image from each unit, each embedded apart from the rest."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from dpclip.config.data import SourceSettings
from dpclip.data.checks import key_refusals, require_every_key, require_private_scores_possible
from dpclip.data.keys import Key, is_held_out, number_units
from dpclip.data.labels import prompts
from dpclip.data.pair_checks import layout_refusals, markup_refusals, text_refusals, usable_unit_refusals
from dpclip.data.records import Records
from dpclip.data.row_checks import require_independent_units
from dpclip.encoding.embedder import Embedder
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import ACCURACY, MEAN_RECALL, Estimate, Task, gallery_count
from dpclip.utils.errors import Refusal, UserError, refuse

MAIN_SCORES = {"retrieval": MEAN_RECALL, "zeroshot": ACCURACY}
Embedded = dict[str, tuple[torch.Tensor, torch.Tensor]]  # by task: images, and captions or classes
Scored = Mapping[str, Estimate]  # by metric


class ScoredUnits:
    """The units of `records` that private scores on `tasks` are of. Building one refuses unsafe or unusable data.

    Data that is not `is_private` needs no check of its keys and classes. The units in `left_out` count as absent.
    """

    def __init__(
        self, records: Records, tasks: Collection[str], *, is_private: bool = True, left_out: Collection[object] = ()
    ) -> None:
        if is_private:
            require_every_key(records)
            refuse([*key_refusals(records), *layout_refusals(records)], records.accepted)
            require_independent_units(records)
            if len(set(records.unit_keys)) < 2:  # by bringing a split of its own, it may have displaced all the others
                raise UserError("The data to score privately is a single unit. Check --eval-data and its splits.")
        self.records = records
        self.tasks = tuple(tasks)
        self._captions = records.captions if "retrieval" in tasks else ()
        refuse(markup_refusals(records) if self._captions else (), records.accepted)
        if "zeroshot" in tasks:
            if is_private:
                refuse(records.class_refusals(), records.accepted)
            labelling = records.labelling(from_rows_if_unnamed=not is_private)
            self._labels = labelling.rows
            self.prompts = [prompts(name, records.templates) for name in labelling.names]
        self._rows: dict[Key, list[int]] = {}
        for row, key in enumerate(records.unit_keys):
            if key not in left_out:
                self._rows.setdefault(key, []).append(row)
        unusable = {task: list(self._text_refusals(task)) for task in tasks}
        if all(unusable.values()):
            refuse(unusable[self.tasks[0]], records.accepted)

    def _text_refusals(self, task: str) -> Iterator[Refusal]:
        if task == "retrieval":
            return text_refusals(self.records, self._captions)
        return usable_unit_refusals(self.records, (len(own or ()) == 1 for own in self._labels), "one listed label")

    @classmethod
    def held_out(cls, records: Records, tasks: Collection[str], training: Records) -> "ScoredUnits":
        """Return the units that have no row in `training`, so that none is both trained on and scored."""
        return cls(records, tasks, left_out=require_private_scores_possible(training, records))

    def __len__(self) -> int:
        return len(self._rows)

    def scored_rows(self) -> Records:
        """Return the rows of these units alone."""
        return self.records.subset(sorted(row for rows in self._rows.values() for row in rows))

    def draw(self, tasks: Collection[str], about: float, limit: int | None, random: RandomStream) -> "Sample":
        """Draw one pair, or one labelled image, from each unit's own rows, for each of `tasks`.

        About `limit` units are taken, by a hash of their keys. The rate of that must be public, so `about` must be a
        public or released number of these units.
        """
        rate = min(1.0, limit / max(1.0, about)) if limit else 1.0
        chosen = [rows for key, rows in self._rows.items() if rate == 1 or is_held_out(key, rate, b"scored")]
        drawn = {}
        for task in tasks:
            options = filter(None, ([(row, x) for row in rows for x in self._targets(task, row)] for rows in chosen))
            drawn[task] = [own[random.integers(1, len(own))[0]] for own in options]
        return Sample(self, drawn, gallery_count(rate * about))

    def _targets(self, task: str, row: int) -> Sequence[Any]:
        if task == "retrieval":
            return self._captions[row]
        own = self._labels[row] or ()
        return own if len(own) == 1 else ()


@dataclass(frozen=True)
class Sample:
    """What each unit brings to one release of scores, and the number of galleries that retrieval is split into."""

    units: ScoredUnits
    drawn: dict[str, list[tuple[int, Any]]]  # by task: each unit's row, and its caption or class
    galleries: int

    def embed(self, embedder: Embedder) -> Embedded:
        """Embed the sample by the model as it stands. `embedder` must be `batch_invariant`."""
        records = self.units.records
        tuning = embedder.tuning

        def mapped(side: str, rows: torch.Tensor) -> torch.Tensor:  # one by one: a product's bits follow its shape
            alone = (row[None].to(tuning.encoder.device, copy=True) for row in rows)
            return torch.cat([rows[:0], *(tuning.apply_head(side, row).detach().cpu() for row in alone)])

        rows = sorted({row for drawn in self.drawn.values() for row, _ in drawn})
        place_of = {row: place for place, row in enumerate(rows)}
        images = mapped("image", embedder.images(records, rows)[0])
        embedded = {}
        for task, drawn in self.drawn.items():
            if task == "retrieval":
                texts = mapped("text", embedder.texts(records, [caption for _, caption in drawn]))
            else:
                by_class = self.units.prompts
                texts = mapped("text", embedder.texts(records, [text for own in by_class for text in own]))
                texts = functional.normalize(texts, dim=1).unflatten(0, (len(by_class), -1)).mean(1)
            embedded[task] = images[[place_of[row] for row, _ in drawn]], texts
        return embedded

    def tasks(self, models: Sequence[Embedded]) -> dict[str, Task]:
        """Return what `release_scores` takes, from what `embed` gave for each model."""
        found = {}
        for task, drawn in self.drawn.items():
            if task == "retrieval":
                targets = number_units([" ".join(caption.lower().split()) for _, caption in drawn])
            else:
                targets = np.array([label for _, label in drawn], dtype=np.int64)
            found[task] = Task([own[task][0] for own in models], [own[task][1] for own in models], targets)
        return found

    def published(self, by_model: Mapping[str, Scored]) -> dict[str, Any]:
        """Return the released scores of each model as the `scores` of `privacy.json`. Nothing else goes into them."""
        first = next(iter(by_model.values()))
        sizes = {task: max(0, round(first[MAIN_SCORES[task]].units)) for task in self.drawn}
        gallery = round(sizes["retrieval"] / self.galleries) if "retrieval" in sizes else None
        values = {model: {name: score.value for name, score in own.items()} for model, own in by_model.items()}
        intervals = {model: {name: [*x.interval] for name, x in own.items()} for model, own in by_model.items()}
        return {"noisy": True, **values, "intervals": intervals, "n": sizes, "gallery_size": gallery}


def main_task(tasks: Sequence[str], training: Records) -> str:
    """Return the task that was trained for if it is among `tasks`, and otherwise the first."""
    trained_for = "zeroshot" if training.uses_labels else "retrieval"
    return trained_for if trained_for in tasks else tasks[0]


def public_tasks(records: Records, config: SourceSettings) -> list[str]:
    """Return the tasks that private scores can have. Class names that the user did not give are private."""
    has_classes = records.columns.label is not None and records.has_public_classes
    columns = {
        "caption": (records.columns.caption, config.caption_column),
        "label": (records.columns.label, config.label_column),
    }
    for name, (column, named) in columns.items():
        # One unit could have brought the column, and so a second score.
        if has_classes and records.columns.caption and column in records.table.partial_columns and not named:
            raise UserError(
                f"Only some rows have {column!r}, so one of them could decide which scores are published. "
                f"Name it with --{name}-column, or remove it."
            )
    if tasks := ["retrieval"] * bool(records.columns.caption) + ["zeroshot"] * has_classes:
        return tasks
    raise UserError(
        "Private scores need captions, or labels with public class names. See --caption-column or --labels."
    )
