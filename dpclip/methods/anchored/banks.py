"""Where anchored negatives come from: a private sketch, public pairs, or the prompts of the public classes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from dpclip.config import BudgetConfig, DPConfig
from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.data.splits import read_negatives
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.methods.anchored.sides import banked_sides, kind_of_negatives, sketched_sides
from dpclip.methods.base.sketch_file import SketchFile, parts_of
from dpclip.models.encoder import Encoder
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.sketch import AnchoredMechanism, Sketch, fit_public
from dpclip.utils.errors import UserError, refuse
from dpclip.utils.processes import World
from dpclip.utils.signals import holding_signals

_SKETCH_BANK, _PUBLIC_BANK = 256, 1024  # more draws from one Gaussian add nothing; more real pairs do
_MAX_PUBLIC_PAIRS = 8192
_MAX_PAIRS_PER_UNIT = 4  # in a sketch, which holds all of its embeddings at once


class Negatives(NamedTuple):
    """A step's banks. Where they have `meanings`, item i of every side means `meanings[i]`."""

    embeddings: dict[str, torch.Tensor]  # by side, from before any head
    meanings: Sequence[Hashable] = ()


class Bank:
    """Draws each step's negatives from Gaussians that are fitted to a noisy sketch of the private embeddings.

    Here and in the subclasses, every process makes the same calls, and gets the same public or released values.
    """

    def __init__(self, encoder: Encoder, config: BudgetConfig, size: int) -> None:
        self._encoder, self._size = encoder, size
        self._sides, self._sketched = banked_sides(config), sketched_sides(config)
        self._random = RandomStream("bank", config.insecure_seed)
        self.sketches: dict[str, Sketch] = {}

    def contents(self) -> Iterable[object]:
        """Return what must not change on --resume."""
        return ["sketch"]

    def encode(self, frozen: PairEncoder, world: World) -> None:
        """Embed any public negatives, before a phase."""

    def sketch(
        self, frozen: PairEncoder, units: Units, mechanism: AnchoredMechanism, world: World, file: SketchFile
    ) -> None:
        """Pay for a sketch if one is due, and load the latest. Only the main process uses its `mechanism`."""
        if not self._sketched:
            return
        width = self._encoder.width
        shapes = ([width], [width, width], [width], [width])
        own = {side: Sketch(*(torch.zeros(shape, device=world.device) for shape in shapes)) for side in self._sketched}
        parts = list(parts_of(own).values())
        if world.on_main(lambda: mechanism.needs_sketch):
            pairs = _draw_on_main(world, units, lambda: mechanism.units_to_sketch().tolist())
            embeddings = frozen.embed_all(pairs, self._sketched, world, "Sketching")
            owners = torch.tensor([pair.unit for pair in pairs], dtype=torch.long, device=world.device)
            world.on_each(units.records.require_reachable)
            world.on_main(lambda: file.require_room(sum(part.nbytes for part in parts)))
            with holding_signals():
                world.on_main(lambda: file.save(parts_of(mechanism.release_sketches(embeddings, owners))))
        world.on_main(lambda: file.load_into(own))
        world.copy_from_main_(parts)
        self.sketches |= own

    def draw(self, world: World) -> Negatives:
        """Return a step's negatives. Which they are depends on no unit."""
        drawn = {side: one.draw(self._size, self._random) for side, one in self.sketches.items()}
        world.copy_from_main_(list(drawn.values()))
        return Negatives(drawn)

    def synthetic(self) -> Negatives:
        """Return as many random negatives as a step has, for a dry run."""
        encoder, generator = self._encoder, torch.Generator().manual_seed(0)
        rows = {side: torch.randn(self._size, encoder.width, generator=generator) for side in self._sides}
        return Negatives({side: some.to(encoder.device) for side, some in rows.items()}, range(self._size))


class _EncodedBank(Bank):
    """Draws from real embeddings, which are computed once a phase."""

    def _fill(self, frozen: PairEncoder, pairs: Sequence[Pair], world: World) -> None:
        embeddings = frozen.embed_all(pairs, self._sides, world, "Encoding negatives")
        usable = torch.stack([rows.isfinite().all(1) for rows in embeddings.values()]).all(0)
        if not usable.any():
            raise UserError("--negatives has no readable image with a caption. Check its columns.")
        meanings = [pair.meaning for pair, kept in zip(pairs, usable.tolist(), strict=True) if kept]
        self._all = Negatives({side: rows[usable] for side, rows in embeddings.items()}, meanings)
        self.sketches |= {side: fit_public(rows) for side, rows in self._all.embeddings.items()}

    def draw(self, world: World) -> Negatives:
        if len(self._all.meanings) <= self._size:
            return self._all
        places = world.on_main(lambda: self._choose(len(self._all.meanings), self._size))
        embeddings = {side: rows[places] for side, rows in self._all.embeddings.items()}
        return Negatives(embeddings, [self._all.meanings[place] for place in places])

    def _choose(self, count: int, most: int) -> list[int]:
        return np.sort(np.argsort(self._random.uniform(count))[:most]).tolist()


class _PublicBank(_EncodedBank):
    def __init__(self, encoder: Encoder, config: DPConfig, records: Records) -> None:
        self._units = Units(records, replace(config, pairs_per_unit=1), split=encoder.splitter(config.long_text))
        super().__init__(encoder, config, min(config.bank_size or _PUBLIC_BANK, len(self._units), _MAX_PUBLIC_PAIRS))

    def contents(self) -> Iterable[object]:
        return [*self._units.texts, *self._units.records.image_digests()]

    def encode(self, frozen: PairEncoder, world: World) -> None:
        pairs = _draw_on_main(world, self._units, lambda: self._choose(len(self._units), _MAX_PUBLIC_PAIRS))
        self._fill(frozen.reading(self._units.records), pairs, world)


class _ClassBank(_EncodedBank):
    """The prompts of every class, whichever classes the data has."""

    def __init__(self, encoder: Encoder, config: DPConfig, private: Records) -> None:
        if not private.uses_labels:
            raise UserError("--negatives classes is for training on labels. Give --label-column, or drop it.")
        refuse(private.class_refusals(), config.accept)
        by_class = [prompts(name, private.templates) for name in private.labelling(from_rows_if_unnamed=False).names]
        self._prompts = [Pair(0, 0, text, texts[0]) for texts in by_class for text in texts]
        super().__init__(encoder, config, min(config.bank_size or _PUBLIC_BANK, len(self._prompts)))

    def contents(self) -> Iterable[object]:
        return self._prompts

    def encode(self, frozen: PairEncoder, world: World) -> None:
        self._fill(frozen, self._prompts, world)


def create_bank(encoder: Encoder, config: DPConfig, units: Units, scratch: Path | None) -> Bank:
    """Build the bank that --negatives asks for, to go with the private `units`."""
    kind = kind_of_negatives(config)
    if kind == "public":
        return _PublicBank(encoder, config, public_records(config, scratch))
    if kind == "classes":
        return _ClassBank(encoder, config, units.records)
    return Bank(encoder, config, config.bank_size or _SKETCH_BANK)


def public_records(config: DPConfig, scratch: Path | None) -> Records:
    """Read the public source that --negatives names. Copies go to --cache-dir, or else to `scratch`."""
    return cast(Records, read_negatives(config, config.cache_folder or scratch))


def _draw_on_main(world: World, units: Units, choose: Callable[[], list[int]]) -> list[Pair]:
    drawn = world.on_main(
        lambda: [pair.to_json() for unit in choose() for pair in units.draw_pairs(unit)[:_MAX_PAIRS_PER_UNIT]]
    )
    return list(map(Pair.from_json, drawn))
