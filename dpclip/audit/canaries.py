"""What every kind of canary provides, and how canaries take the place of units."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpclip.config.commands import AuditConfig
from dpclip.data.units import Pair, Units
from dpclip.privacy.randomness import RandomStream
from dpclip.training.engine import Engine

DEFAULT_CANARIES = 2000


class Canaries(ABC):
    """Made, and scored, without a sight of the coins. Every process has the same ones."""

    pairs: list[Pair]  # one a canary; its `unit` is the slot that the canary takes

    def __init__(self, engine: Engine, config: AuditConfig) -> None:
        self.engine, self.config = engine, config

    @abstractmethod
    def watch(self) -> None:
        """Every process calls this just before the first step."""

    @abstractmethod
    def scores(self) -> NDArray[np.float64]:
        """After the last step, in the main process: the higher, the likelier that a canary was included."""

    def shuffled(self, slots: int) -> list[int]:
        return np.argsort(RandomStream("canary slots", self.config.insecure_seed).uniform(slots)).tolist()

    def usable_pairs(self) -> Iterator[Pair]:
        """A pair with a readable image from each unit that gives one, in random order."""
        units = self.engine.units
        for unit in self.shuffled(len(units)):
            for pair in units.draw_pairs(unit)[:1]:
                if units.records.image(pair.row) is not None:
                    yield pair


def chance_of_being_sampled(engine: Engine) -> float:
    """In any step of the run."""
    method = engine.method
    return 1 - (1 - method.batch_size / method.units) ** method.steps


class PlantedUnits:
    """`units`, in `slots` slots. The `planted` ones hold other pairs, or none; those past the data are empty."""

    def __init__(self, units: Units, slots: int, planted: Mapping[int, list[Pair]]) -> None:
        self._units, self._slots, self._planted = units, slots, planted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._units, name)

    def __len__(self) -> int:
        return self._slots

    def draw(self, units: Sequence[int]) -> list[list[Pair]]:
        return list(map(self.draw_pairs, units))

    def texts_of_image(self, pair: Pair, most: int) -> list[str]:
        return [pair.caption] if pair.unit in self._planted else self._units.texts_of_image(pair, most)

    def draw_pairs(self, unit: int) -> list[Pair]:
        if unit in self._planted:
            return self._planted[unit]
        return self._units.draw_pairs(unit) if unit < len(self._units) else []
