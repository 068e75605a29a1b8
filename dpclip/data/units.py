"""Units, which the guarantee protects, and the pairs that a sampled unit brings to a step."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpclip.config import DPConfig
from dpclip.data.images import VIEW_DRAWS, View
from dpclip.data.keys import number_units
from dpclip.data.records import Records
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
        self._view_count, self._most_pairs = config.views, config.pairs_per_unit
        self.fixed_views: dict[Hashable, tuple[View, ...]] | None = {} if fixed_views else None
        self.uses_labels = records.uses_labels
        self.texts, _ = records.training_texts()  # each row's
        unit_of_row = number_units(records.unit_keys)
        self._rows_by_unit = np.argsort(unit_of_row, kind="stable")
        self._starts = np.concatenate([[0], np.bincount(unit_of_row).cumsum()])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def rows(self, unit: int) -> list[int]:
        return self._rows_by_unit[self._starts[unit] : self._starts[unit + 1]].tolist()

    def draw_pairs(self, unit: int) -> list[Pair]:
        """Up to `pairs_per_unit` of the unit's own pairs, uniformly and with no repeats. They belong in one term."""
        options = [(row, text) for row in self.rows(unit) for text in self.texts[row]]
        pairs = []
        for _ in range(min(self._most_pairs, len(options))):
            row, text = options.pop(self._random.integers(1, len(options))[0] if len(options) > 1 else 0)
            pairs.append(self._pair(unit, row, text))
        return pairs

    def all_pairs(self, unit: int) -> list[Pair]:
        return [self._pair(unit, row, text) for row in self.rows(unit) for text in self.texts[row]]

    def _pair(self, unit: int, row: int, text: str) -> Pair:
        # A class is known by its first prompt, since two sources may number their classes differently.
        meaning = " ".join(text.lower().split()) if not self.uses_labels else self.texts[row][0]
        return Pair(unit, row, text, meaning, self._views(row))

    def _views(self, row: int) -> tuple[View, ...]:
        views = tuple(tuple(self._random.uniform(VIEW_DRAWS).tolist()) for _ in range(self._view_count))
        if self.fixed_views is None:
            return views
        return self.fixed_views.setdefault(self.records.image_keys[row], views)
