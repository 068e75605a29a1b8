"""The inputs of private scores: a pair and a labelled image from each unit, embedded alike in any company."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from dpclip.config.data import SourceSettings
from dpclip.data.checks import (
    key_refusals,
    require_every_key,
    require_private_scores_possible,
    text_refusals,
    usable_unit_refusals,
)
from dpclip.data.keys import Key, is_held_out, number_units
from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.data.row_checks import require_independent_units
from dpclip.encoding.embedder import Embedder
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import ACCURACY, MEAN_RECALL, Estimate, Task, gallery_count
from dpclip.utils.errors import UserError
from dpclip.utils.refusals import Refusal, refuse

MAIN_SCORES = {"retrieval": MEAN_RECALL, "zeroshot": ACCURACY}
Embedded = dict[str, tuple[torch.Tensor, torch.Tensor]]  # by task: images, and captions or classes
Scored = Mapping[str, Estimate]


class ScoredUnits:
    """Building one checks the data. A unit that is `left_out` is treated as absent."""

    def __init__(
        self, records: Records, tasks: Collection[str], *, is_private: bool = True, left_out: Collection[object] = ()
    ) -> None:
        if is_private:
            require_every_key(records)
            refuse(key_refusals(records), records.accepted)
            require_independent_units(records)
            if len(set(records.unit_keys)) < 2:  # by bringing a split of its own, it may have displaced all the others
                raise UserError("The data to score privately is a single unit. Check --eval-data and its splits.")
        self.records, self.tasks = records, tuple(tasks)
        self._captions = records.captions if "retrieval" in tasks else ()
        if is_private and "zeroshot" in tasks:
            refuse(records.class_refusals(), records.accepted)
        labelling = records.labelling(from_rows_if_unnamed=not is_private) if "zeroshot" in tasks else None
        names, self._labels = (labelling.names, labelling.rows) if labelling else ((), [])
        self.prompts = [prompts(name, records.templates) for name in names]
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
        """A unit with rows on both sides is a training unit, so no unit is both trained on and scored."""
        return cls(records, tasks, left_out=require_private_scores_possible(training, records))

    def __len__(self) -> int:
        return len(self._rows)

    def draw(self, tasks: Collection[str], about: float, limit: int | None, random: RandomStream) -> "Sample":
        """`about` is a public or released number of these units, so the rate of a `limit` is public too."""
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
    units: ScoredUnits
    drawn: dict[str, list[tuple[int, Any]]]  # by task: each unit's row, and its caption or class
    galleries: int

    def embed(self, embedder: Embedder) -> Embedded:
        """By the model as it stands. `embedder` must be `batch_invariant`."""
        records, embedded = self.units.records, {}

        def mapped(side: str, rows: torch.Tensor) -> torch.Tensor:  # one by one: a product's bits follow its shape
            alone = (row[None].to(embedder.tuning.encoder.device, copy=True) for row in rows)
            return torch.cat([rows[:0], *(embedder.tuning.apply_head(side, row).detach().cpu() for row in alone)])

        rows = sorted({row for drawn in self.drawn.values() for row, _ in drawn})
        images, place = (
            mapped("image", embedder.images(records, rows)[0]),
            dict(zip(rows, range(len(rows)), strict=True)),
        )
        for task, drawn in self.drawn.items():
            by_class = self.units.prompts
            texts = [text for _, text in drawn] if task == "retrieval" else [text for own in by_class for text in own]
            of_texts = mapped("text", embedder.texts(records, texts))
            if task == "zeroshot":
                of_texts = functional.normalize(of_texts, dim=1).unflatten(0, (len(by_class), -1)).mean(1)
            embedded[task] = images[[place[row] for row, _ in drawn]], of_texts
        return embedded

    def tasks(self, models: Sequence[Embedded]) -> dict[str, Task]:
        found = {}
        for task, drawn in self.drawn.items():
            if task == "retrieval":
                targets = number_units([" ".join(caption.lower().split()) for _, caption in drawn])
            else:
                targets = np.array([label for _, label in drawn], dtype=np.int64)
            found[task] = Task([own[task][0] for own in models], [own[task][1] for own in models], targets)
        return found

    def published(self, by_model: Mapping[str, Scored]) -> dict[str, Any]:
        """As the `scores` of `privacy.json`. All of it follows from the release."""
        first = next(iter(by_model.values()))
        sizes = {task: max(0, round(first[MAIN_SCORES[task]].units)) for task in self.drawn}
        gallery = round(sizes["retrieval"] / self.galleries) if "retrieval" in sizes else None
        values = {model: {name: score.value for name, score in own.items()} for model, own in by_model.items()}
        intervals = {model: {name: [*x.interval] for name, x in own.items()} for model, own in by_model.items()}
        return {"noisy": True, **values, "intervals": intervals, "n": sizes, "gallery_size": gallery}


def main_task(tasks: Sequence[str], training: Records) -> str:
    """The one that was trained for, if it can be scored."""
    trained_for = "zeroshot" if training.uses_labels else "retrieval"
    return trained_for if trained_for in tasks else tasks[0]


def public_tasks(records: Records, config: SourceSettings) -> list[str]:
    """Those that private scores can have: class names that the user did not give are private."""
    has_classes = records.columns.label is not None and records.has_public_classes
    for name in ("caption", "label") if has_classes and records.columns.caption else ():
        column, named = getattr(records.columns, name), getattr(config, f"{name}_column")
        if column in records.table.patchy and not named:  # one unit could have brought the column, and so a score
            raise UserError(
                f"Only some rows have {column!r}, so one of them could decide which scores are published. "
                f"Name it with --{name}-column, or remove it."
            )
    if tasks := ["retrieval"] * bool(records.columns.caption) + ["zeroshot"] * has_classes:
        return tasks
    raise UserError(
        "Private scores need captions, or labels with public class names. See --caption-column or --labels."
    )
