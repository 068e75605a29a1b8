"""Units, which the guarantee protects, and the pairs that a sampled unit brings to a step."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from dpclip.config import DPConfig, Lines
from dpclip.data.captions import Captions, whole
from dpclip.data.images import VIEW_DRAWS, View
from dpclip.data.keys import number_units
from dpclip.data.records import Records
from dpclip.privacy.randomness import RandomStream


class Pair(NamedTuple):
    unit: int
    row: int
    caption: str
    meaning: Hashable  # pairs that share it are not negatives for each other
    views: tuple[View, ...] = ()
    other_labels: tuple[Hashable, ...] = ()  # the meanings of its row's, which are no negatives for it either

    def to_json(self) -> list[Any]:
        return list(self)

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Pair":
        if isinstance(values, Pair):  # it has not left this process
            return values
        unit, row, caption, meaning, views, other_labels = values
        return cls(unit, row, caption, meaning, tuple(map(tuple, views)), tuple(other_labels))


class Units:
    """The units of the training data. A unit with nothing usable still counts."""

    def __init__(
        self, records: Records, config: DPConfig, *, fixed_views: bool = False, split: Callable[[str], Lines] = whole
    ) -> None:
        self.records = records
        self._random = RandomStream("pairs", config.insecure_seed)
        self._choices = RandomStream("choices", config.insecure_seed)
        self._windows = RandomStream("windows", config.insecure_seed)
        self._view_count, self._most_pairs = config.views, config.pairs_per_unit
        self.fixed_views: dict[Hashable, tuple[View, ...]] | None = {} if fixed_views else None
        self.uses_labels = records.uses_labels
        self._split = whole if self.uses_labels else split  # a prompt stands for its class, whatever its length
        self._class_names_from = "--labels" if config.labels else "ClassLabel"
        self.texts, self._class_of = self._read_texts()  # each row's texts, and any prompt's class
        unit_of_row = number_units(records.unit_keys)
        self._rows_by_unit = np.argsort(unit_of_row, kind="stable")
        self._starts = np.concatenate([[0], np.bincount(unit_of_row).cumsum()])

    def __len__(self) -> int:
        return len(self._starts) - 1

    @property
    def partners(self) -> str:
        """What the images are paired with, in words."""
        columns = self.records.columns
        return f"prompts for {columns.label!r}" if self.uses_labels else f"captions in {columns.caption!r}"

    @property
    def label_set(self) -> dict[str, str]:
        """Where the public class names came from, for the card."""
        return (
            {"class_names_from": self._class_names_from} if self.uses_labels and self.records.has_public_classes else {}
        )

    def rows(self, unit: int) -> list[int]:
        return self._rows_by_unit[self._starts[unit] : self._starts[unit + 1]].tolist()

    def draw_pairs(self, unit: int) -> list[Pair]:
        return self.draw([unit])[0]

    def draw(self, units: Sequence[int]) -> list[list[Pair]]:
        """For each: up to `pairs_per_unit` of its own pairs, uniformly and with no repeats. They belong in one term."""
        chosen = np.asarray(units, np.int64)
        firsts = self._pairs_before[self._starts[chosen]]
        options = self._pairs_before[self._starts[chosen + 1]] - firsts
        sizes = np.minimum(options, self._most_pairs)
        spans = list(pairwise(accumulate(sizes.tolist(), initial=0)))
        turns = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        numbers = self._choices.integers(len(turns), np.repeat(options, sizes) - turns) + turns
        for start, end in spans if self._most_pairs > 1 else ():
            numbers[start:end] = _without_repeats(numbers[start:end].tolist())
        owners = np.repeat(chosen, sizes)
        rows, texts = self._numbered(np.repeat(firsts, sizes) + numbers)
        pairs = list(map(self._pair, owners.tolist(), rows, self._a_window_each(texts)))
        return [pairs[start:end] for start, end in spans]

    def all_pairs(self, unit: int) -> list[Pair]:
        numbers = np.arange(*self._pairs_before[self._starts[unit : unit + 2]])
        captioned = zip(*self._numbered(numbers), strict=True)
        return [self._pair(unit, row, window) for row, text in captioned for window in self._split(text)]

    def texts_of_image(self, pair: Pair, most: int) -> list[str]:
        """The texts that its own unit has for its image, each in all of its windows. Or `most` of them at random."""
        keys = self.records.image_keys
        rows = (row for row in self.rows(pair.unit) if keys[row] == keys[pair.row])
        found = list(dict.fromkeys(window for row in rows for text in self.texts[row] for window in self._split(text)))
        return [found[place] for place in np.argsort(self._choices.uniform(len(found)))[:most]]

    def _a_window_each(self, texts: list[str]) -> list[str]:
        windows = list(map(self._split, texts))
        places = self._windows.integers(len(texts), np.fromiter(map(len, windows), np.int64, len(texts)))
        return list(map(operator.getitem, windows, places.tolist()))

    @cached_property
    def _pairs_before(self) -> NDArray[np.int64]:
        """Each row, in the order of the units. So all pairs have a number, and a unit's are consecutive."""
        return np.concatenate([[0], self._pairs_a_row()[self._rows_by_unit].cumsum()])

    @property
    def distinct_texts(self) -> int:
        """At most, but for the further windows of long texts."""
        return len(self._class_of) if self._class_of else int(self._pairs_before[-1])

    def _numbered(self, numbers: NDArray[np.int64]) -> tuple[list[int], list[str]]:
        """The row and the text of each."""
        places = np.searchsorted(self._pairs_before, numbers, "right") - 1
        rows, within = self._rows_by_unit[places].tolist(), (numbers - self._pairs_before[places]).tolist()
        if isinstance(self.texts, Captions):
            return rows, self.texts.picked(rows, within)
        return rows, [self.texts[row][place] for row, place in zip(rows, within, strict=True)]

    def _pair(self, unit: int, row: int, text: str) -> Pair:
        meaning = self._meaning(row, text)
        labels = dict.fromkeys(map(self._class_of.get, self.texts[row])) if self._class_of else ()
        return Pair(unit, row, text, meaning, self._views(row), tuple(label for label in labels if label != meaning))

    def _read_texts(self) -> tuple[Sequence[Lines], dict[str, str] | None]:
        return self.records.training_texts()

    def _pairs_a_row(self) -> NDArray[np.int64]:
        texts = self.texts
        return texts.counts() if isinstance(texts, Captions) else np.fromiter(map(len, texts), np.int64, len(texts))

    def _meaning(self, row: int, text: str) -> Hashable:
        return self._class_of[text] if self._class_of else " ".join(text.lower().split())

    def _views(self, row: int) -> tuple[View, ...]:
        if not self._view_count:
            return ()
        views = tuple(tuple(self._random.uniform(VIEW_DRAWS).tolist()) for _ in range(self._view_count))
        if self.fixed_views is None:
            return views
        return self.fixed_views.setdefault(self.records.image_keys[row], views)


def _without_repeats(draws: Sequence[int]) -> list[int]:
    """The start of a Fisher-Yates shuffle, where draw i is uniform from i up. Only the swaps are held."""
    moved, chosen = dict[int, int](), []
    for turn, draw in enumerate(draws):
        chosen.append(moved.get(draw, draw))
        moved[draw] = moved.get(turn, turn)
    return chosen


class ViewUnits(Units):
    """A pair is two views of one image, and then any extra ones. No caption or label is read."""

    @property
    def partners(self) -> str:
        return "two views of an image as a pair"

    @property
    def label_set(self) -> dict[str, str]:
        return {}

    def _read_texts(self) -> tuple[Sequence[Lines], None]:
        return [("",)] * len(self.records), None

    def _pairs_a_row(self) -> NDArray[np.int64]:
        """One for each image, which a table may repeat for each of its captions."""
        last_rows = {key: row for row, key in enumerate(self.records.image_keys)}
        return np.bincount(list(last_rows.values()), minlength=len(self.records))

    def _meaning(self, row: int, text: str) -> Hashable:
        return row

    def _views(self, row: int) -> tuple[View, ...]:
        draws = self._random.uniform((VIEWS_A_PAIR + self._view_count) * PAIRED_VIEW_DRAWS)
        return tuple(map(tuple, draws.reshape(-1, PAIRED_VIEW_DRAWS).tolist()))


VIEWS_A_PAIR = 2
PAIRED_VIEW_DRAWS = 9
_LEAST_AREA = 0.5
_JITTER = 0.4
_GREY_SHARE = 0.2
_LUMA = (0.299, 0.587, 0.114)


def paired_views(sources: Iterable[tuple[Image.Image | None, Sequence[View]]], size: tuple[int, int]) -> torch.Tensor:
    """Each RGB image's views, in order, as (views, 3, height, width) from 0 to 255. Those of None are all NaN.

    A view is a crop, mirrored half of the time, with changed brightness, contrast and saturation, and sometimes grey.
    It depends on its own image and draws alone.
    """
    crops, colours = bytearray(), []
    for image, views in sources:
        for view in views:
            crops += bytes(3 * math.prod(size)) if image is None else _crop(image, view[:5], size).tobytes()
            colours.append((math.nan,) * 4 if image is None else view[5:])
    pixels = torch.frombuffer(crops, dtype=torch.uint8).view(-1, size[1], size[0], 3).permute(0, 3, 1, 2)
    return _recolour(pixels.contiguous().float(), torch.tensor(colours))


def _crop(image: Image.Image, draws: View, size: tuple[int, int]) -> Image.Image:
    area, stretch, across, down, mirror = draws
    side, ratio = math.sqrt(_LEAST_AREA + (1 - _LEAST_AREA) * area), (4 / 3) ** (stretch - 0.5)
    width, height = image.width * min(1, side * ratio), image.height * min(1, side / ratio)
    left, top = across * (image.width - width), down * (image.height - height)
    box = (left, top, min(image.width, left + width), min(image.height, top + height))
    crop = image.resize(size, Image.Resampling.BILINEAR, box)
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirror > 0.5 else crop


def _recolour(pixels: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    draws = draws.T[..., None, None, None]
    brightness, contrast, saturation = 1 + _JITTER * (2 * draws[:3] - 1)
    grey = (torch.tensor([_LUMA]) @ pixels.flatten(2)).unflatten(2, pixels.shape[2:])
    pixels.lerp_(grey, 1 - saturation * (draws[3] > _GREY_SHARE))
    pixels.lerp_(grey.mean((2, 3), keepdim=True), 1 - contrast)
    return pixels.mul_(brightness).clamp_(0, 255)
