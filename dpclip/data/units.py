"""Units, which the guarantee protects, and the pair that a sampled unit brings to a step."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from dpclip.config import DPConfig, Lines
from dpclip.data.images import VIEW_DRAWS, View
from dpclip.data.labels import prompts
from dpclip.data.records import Key, Records
from dpclip.privacy.randomness import RandomStream


@dataclass(frozen=True)
class Pair:
    unit: int
    row: int
    caption: str
    meaning: Hashable  # pairs that share it are not negatives for each other
    views: tuple[View, ...] = ()

    def to_json(self) -> list[Any]:
        return [self.unit, self.row, self.caption, self.meaning, self.views]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Pair":
        unit, row, caption, meaning, views = values
        return cls(unit, row, caption, meaning, tuple(map(tuple, views)))


class Units:
    """The N units of the training data. A unit with nothing usable still counts."""

    def __init__(self, records: Records, config: DPConfig, *, fixed_views: bool = False) -> None:
        self.records = records
        self._random = RandomStream("pairs", config.insecure_seed)
        self._view_count = config.views
        self._fixed_views: dict[Hashable, tuple[View, ...]] | None = {} if fixed_views else None
        columns = records.columns
        self.uses_labels = config.caption_column is None and bool(
            config.label_column or (columns.label and not columns.caption)
        )
        self.texts: list[Lines]  # each row's
        self._labels: list[int | None] | None = None
        if self.uses_labels:
            names, self._labels = records.classes(from_rows_if_unnamed=False)
            class_prompts = [prompts(name, records.templates) for name in names]
            self.texts = [() if label is None else class_prompts[label] for label in self._labels]
        else:
            self.texts = records.captions
        rows_by_key: dict[Key, list[int]] = {}
        for row, key in enumerate(records.unit_keys):
            rows_by_key.setdefault(key, []).append(row)
        self._rows = list(rows_by_key.values())

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def rows_without_text(self) -> int:
        return sum(not texts for texts in self.texts)

    def draw_pairs(self, unit: int) -> list[Pair]:
        """One of the unit's own pairs, uniformly; none if it has no text."""
        options = [(row, text) for row in self._rows[unit] for text in self.texts[row]]
        if not options:
            return []
        row, text = options[self._random.integers(1, len(options))[0]]
        meaning = " ".join(text.lower().split()) if self._labels is None else self._labels[row]
        return [Pair(unit, row, text, meaning, self._views(row))]

    def _views(self, row: int) -> tuple[View, ...]:
        views = tuple(tuple(self._random.uniform(VIEW_DRAWS).tolist()) for _ in range(self._view_count))
        if self._fixed_views is None:
            return views
        return self._fixed_views.setdefault(self.records.image_keys[row], views)
