"""Where anchored negatives come from: a private sketch, public pairs, or the prompts of the public classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch

from dpclip.config import BudgetConfig, DPConfig
from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.data.splits import read_negatives
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.methods.base.sketch_file import SketchFile, parts_of
from dpclip.privacy import sketch
from dpclip.privacy.anchored import AnchoredMechanism
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.sketch import Sketch
from dpclip.utils.errors import UserError
from dpclip.utils.processes import World
from dpclip.utils.refusals import refuse
from dpclip.utils.signals import holding_signals

_SKETCH_BANK, _PUBLIC_BANK = 256, 1024  # more draws from one Gaussian add nothing; more real pairs do
_MOST_PUBLIC_PAIRS = 8192
_MOST_A_UNIT = 4  # pairs in a sketch, which holds all of its embeddings at once


@dataclass(frozen=True)
class Negatives:
    """One step's. Where they have `meanings`, place i of every side means `meanings[i]`."""

    embeddings: dict[str, torch.Tensor]  # by side, from before any head
    meanings: Sequence[Hashable] = ()


class Bank(ABC):
    """Every process makes the same calls, and gets the same values. All of them are public or released."""

    _size: int  # the negatives of a step, on each side

    def __init__(self, pairs: PairEncoder, config: DPConfig) -> None:
        self._encoder, self._size = pairs.tuning.encoder, config.bank_size or _SKETCH_BANK
        self._sides, self._sketched = banked_sides(config), sketched_sides(config)
        self._random = RandomStream("bank", config.insecure_seed)
        self.sketches: dict[str, Sketch] = {}  # from `prepare` on

    def prepare(
        self, frozen_towers: PairEncoder, units: Units, mechanism: Mechanism | None, world: World, file: SketchFile
    ) -> None:
        """For a phase: release the private sketch if one is due, or else reload the last."""
        if not self._sketched:
            return
        width = self._encoder.width
        shapes = ([width], [width, width], [width], [width])
        own = {side: Sketch(*(torch.zeros(shape, device=world.device) for shape in shapes)) for side in self._sketched}
        if world.on_main(lambda: _anchored(mechanism).needs_sketch):
            pairs = _shared_pairs(world, units, lambda: _anchored(mechanism).units_to_sketch().tolist())
            embeddings = frozen_towers.survey(pairs, self._sketched, world, "Sketching")
            owners = torch.tensor([pair.unit for pair in pairs], dtype=torch.long, device=world.device)
            world.on_each(units.records.require_reachable)
            world.on_main(lambda: file.require_room(sum(part.nbytes for part in parts_of(own).values())))
            with holding_signals():
                world.on_main(lambda: file.save(parts_of(_anchored(mechanism).release_sketches(embeddings, owners))))
        world.on_main(lambda: file.load_into(own))
        world.copy_from_main_([part for one in own.values() for part in vars(one).values()])
        self.sketches |= own

    def made_up(self) -> Negatives:
        """As large as a step's."""
        encoder, public = self._encoder, torch.Generator().manual_seed(0)
        rows = {side: torch.randn(self._size, encoder.width, generator=public) for side in self._sides}
        return Negatives({side: some.to(encoder.device) for side, some in rows.items()}, range(self._size))

    @abstractmethod
    def draw(self, world: World) -> Negatives: ...

    @abstractmethod
    def contents(self) -> Iterable[object]:
        """What must not change on --resume."""


class SketchBank(Bank):
    def contents(self) -> Iterable[object]:
        return ["sketch"]

    def draw(self, world: World) -> Negatives:
        drawn = {side: one.draw(self._size, self._random) for side, one in self.sketches.items()}
        world.copy_from_main_(list(drawn.values()))
        return Negatives(drawn)


class _FixedBank(Bank):
    """Real embeddings, which are computed once a phase."""

    _all: Negatives

    def _fill(self, encoder: PairEncoder, pairs: Sequence[Pair], world: World) -> None:
        embeddings = encoder.survey(pairs, self._sides, world, "Encoding negatives")
        usable = torch.stack([rows.isfinite().all(1) for rows in embeddings.values()]).all(0)
        if not usable.any():
            raise UserError("--negatives has no readable image with a caption. Check its columns.")
        meanings = [pair.meaning for pair, kept in zip(pairs, usable.tolist(), strict=True) if kept]
        self._all = Negatives({side: rows[usable] for side, rows in embeddings.items()}, meanings)
        self.sketches |= {side: sketch.fit_public(rows) for side, rows in self._all.embeddings.items()}

    def draw(self, world: World) -> Negatives:
        """Which ones depends on no unit. A step's work grows with the square of their number."""
        if len(self._all.meanings) <= self._size:
            return self._all
        places = world.on_main(lambda: self._some(len(self._all.meanings), self._size))
        embeddings = {side: rows[places] for side, rows in self._all.embeddings.items()}
        return Negatives(embeddings, [self._all.meanings[place] for place in places])

    def _some(self, count: int, most: int) -> list[int]:
        return np.sort(np.argsort(self._random.uniform(count))[:most]).tolist()


class PublicBank(_FixedBank):
    def __init__(self, pairs: PairEncoder, config: DPConfig, scratch: Path | None) -> None:
        super().__init__(pairs, config)
        records = public_records(config, scratch)
        self._units = Units(records, replace(config, pairs_per_unit=1), split=self._encoder.splitter(config.long_text))
        self._size = min(config.bank_size or _PUBLIC_BANK, len(self._units), _MOST_PUBLIC_PAIRS)

    def contents(self) -> Iterable[object]:
        records = self._units.records
        return [*self._units.texts, *records.image_digests()]

    def prepare(
        self, frozen_towers: PairEncoder, units: Units, mechanism: Mechanism | None, world: World, file: SketchFile
    ) -> None:
        pairs = _shared_pairs(world, self._units, lambda: self._some(len(self._units), _MOST_PUBLIC_PAIRS))
        self._fill(frozen_towers.reading(self._units.records), pairs, world)


class ClassBank(_FixedBank):
    """The prompts of every class, whichever classes the data has."""

    def __init__(self, pairs: PairEncoder, config: DPConfig, private: Records) -> None:
        super().__init__(pairs, config)
        if not private.uses_labels:
            raise UserError("--negatives classes is for training on labels. Give --label-column, or drop it.")
        refuse(private.class_refusals(), config.accept)
        names = private.labelling(from_rows_if_unnamed=False).names
        by_class = [prompts(name, private.templates) for name in names]
        self._prompts = [Pair(0, 0, text, texts[0]) for texts in by_class for text in texts]
        self._size = min(config.bank_size or _PUBLIC_BANK, len(self._prompts))

    def contents(self) -> Iterable[object]:
        return self._prompts

    def prepare(
        self, frozen_towers: PairEncoder, units: Units, mechanism: Mechanism | None, world: World, file: SketchFile
    ) -> None:
        self._fill(frozen_towers, self._prompts, world)
        super().prepare(frozen_towers, units, mechanism, world, file)


def kind_of_negatives(config: BudgetConfig) -> str:
    """A word that may be published, which a path may not."""
    return {None: "sketch", "sketch": "sketch", "classes": "classes"}.get(config.negatives, "public")


def sketched_sides(config: BudgetConfig) -> list[str]:
    """Prompts say nothing of the images, whose sketch preconditioning needs."""
    by_kind = {"sketch": banked_sides(config), "classes": ["image"] if config.preconditions else [], "public": []}
    return by_kind[kind_of_negatives(config)]


def banked_sides(config: BudgetConfig) -> list[str]:
    """One tower that trains with no head meets the other's bank alone."""
    if config.negatives == "classes":
        return ["text"]
    frozen = getattr(config, "freeze", None)
    return [frozen] if frozen and not config.trains_head else ["image", "text"]


def bank_of(pairs: PairEncoder, config: DPConfig, units: Units, scratch: Path | None) -> Bank:
    kind = kind_of_negatives(config)
    if kind == "public":
        return PublicBank(pairs, config, scratch)
    return SketchBank(pairs, config) if kind == "sketch" else ClassBank(pairs, config, units.records)


def public_records(config: DPConfig, scratch: Path | None) -> Records:
    return cast(Records, read_negatives(config, config.cache_folder or scratch))


def _anchored(mechanism: Mechanism | None) -> AnchoredMechanism:
    assert isinstance(mechanism, AnchoredMechanism), "the main process has the method's own mechanism"
    return mechanism


def _shared_pairs(world: World, units: Units, choose: Callable[[], list[int]]) -> list[Pair]:
    drawn = world.on_main(
        lambda: [pair.to_json() for unit in choose() for pair in units.draw_pairs(unit)[:_MOST_A_UNIT]]
    )
    return list(map(Pair.from_json, drawn))
