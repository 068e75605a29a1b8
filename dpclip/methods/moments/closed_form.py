"""The run of the moments method: embedding every unit, and then the releases from which the head follows."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch.nn import functional

from dpclip.config import BudgetConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.cache import pieces
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients.objective import OTHER, SIDES
from dpclip.methods.base.contrastive import ContrastiveObjective
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.methods.moments import estimation, pool_file
from dpclip.methods.moments.pool import Pool
from dpclip.models import calibration
from dpclip.models.encoder import fingerprint
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.moments import MomentsMechanism
from dpclip.privacy.plan import USEFUL_SIGNAL
from dpclip.utils import progress
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.processes import World

_PAIRS_AT_ONCE = 1024
_MATRICES = 5  # among the releases
_LOST = 1e-4  # of a map's strongest axis; a blend may have weaker ones
# Of the text map, with --freeze image. Nothing then marks down the images that are hubs, and the whole map makes more
# of them. Half of it finds images better, and texts worse.
_SHARE_FOR_SEARCH = 0.5


class ClosedForm(ContrastiveObjective):
    """The loop calls `prepare` and then `solve`. The loss serves only the dry run."""

    pairs_embedded = pairs_dropped = 0
    cosines: dict[str, calibration.Cosines] | None = None  # "base" and "tuned", once it is solved

    def __init__(self, pairs: PairEncoder, config: BudgetConfig, texts_per_image: int) -> None:
        super().__init__(pairs, config)
        self._texts_per_image = texts_per_image
        self._units_at_once = max(1, _PAIRS_AT_ONCE // config.pairs_per_unit)
        self._is_pooled, self._earlier = pool_file.is_pooled(config), pool_file.read_earlier(pairs.tuning, config)
        unit = torch.eye(pairs.tuning.encoder.width)
        self._earlier_maps = {side: self._earlier.get(f"map/{side}", unit).double() for side in SIDES}
        undone = self._earlier_maps if self._earlier else {}
        self._undoing = {side: torch.linalg.pinv(own, rtol=_LOST) for side, own in undone.items()}

    @property
    def continues(self) -> bool:
        """Whether the base model's moments are pooled with this run's, so that even a weak run adds to them."""
        return bool(self._earlier)

    def public_inputs(self) -> Iterable[object]:
        return [fingerprint([], sorted(self._earlier.items()))] if self._earlier else ()

    def prepare(
        self, frozen: PairEncoder, units: Units, mechanism: Mechanism | None, world: World, folder: Path, run_id: str
    ) -> None:
        """Embed every unit into a private file with no name, so that memory stays flat. This spends nothing."""
        self._folder, self._stored = folder, SketchFile(folder, run_id)
        world.on_main(lambda: self._open_files(cast(MomentsMechanism, mechanism)))
        self._chunks = pieces(range(len(units)), self._units_at_once)
        for chunk in progress.bar(self._chunks, "Embedding the data", leave=False, delay=2, disable=not world.is_main):
            drawn = world.on_main(partial(_draw_with_texts, units, chunk, self._texts_per_image))
            pairs, counts = [Pair.from_json(pair) for pair, _ in drawn], [len(texts) for _, texts in drawn]
            captions = [Pair(0, 0, text, 0) for _, texts in drawn for text in texts]
            images = frozen.embed_all(pairs, ["image"], world, "Encoding images")["image"]
            texts = frozen.embed_all(captions, ["text"], world, "Encoding texts")["text"]
            world.on_main(partial(self._write, pairs, images.cpu(), _mean_directions(texts.cpu(), counts)))
            frozen.forget()

    def _open_files(self, mechanism: MomentsMechanism) -> None:
        remedy = "Restore this run's own. Else what it has spent is lost, and training needs a new --output."
        self._released = self._stored.load(dict, remedy) if self._stored.copies else {}
        if len(self._released) != mechanism.releases_charged:
            raise UserError(f"{self._stored.path} lacks moments that this run released and does not repeat. {remedy}")
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def _write(self, pairs: list[Pair], images: torch.Tensor, texts: torch.Tensor) -> None:
        rows = torch.stack([images, texts], dim=1)
        usable = rows.isfinite().flatten(1).all(1)
        owners = torch.tensor([pair.unit for pair in pairs], dtype=torch.long)
        with explaining(OSError, f"Cannot write to {self._folder}", "Free some space, and add --resume."):
            np.save(self._file, rows[usable].numpy())
            np.save(self._file, owners[usable].numpy())
        self.pairs_embedded += len(pairs)
        self.pairs_dropped += int((~usable).sum())

    def _read(self, factors: estimation.Factors) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """For each chunk of whole units: its pairs' left and right factors, and their units."""
        self._file.seek(0)
        for _ in self._chunks:
            rows, owners = (torch.from_numpy(np.load(self._file)) for _ in range(2))
            by_side = dict(zip(SIDES, rows.double().unbind(1), strict=True))
            by_side |= {side: by_side[side] @ undoing for side, undoing in self._undoing.items()}
            yield *factors({side: functional.normalize(own) for side, own in by_side.items()}), owners

    def solve(self, mechanism: Mechanism) -> dict[str, torch.Tensor]:
        """Spend the budget, and return the weights of the head's maps, by side. Only the main process calls it."""
        assert isinstance(mechanism, MomentsMechanism)
        encoder, mapped = self.pairs.tuning.encoder, list(self.pairs.tuning.head_maps)
        pool = Pool(self._earlier)
        # Short of a useful signal the model stays near the base, which a map on one side alone can do.
        share = min(1.0, pool.signal(mechanism.plan.signal) / USEFUL_SIGNAL) ** 2
        unmapped = None if len(mapped) == len(SIDES) and share == 1 else OTHER[mapped[-1]]
        if "image" in encoder.family.projections and "image" not in mapped:
            share = min(share, _SHARE_FOR_SEARCH)
        logit_scale = pool.tensors.setdefault("scale", encoder.family.log_scale(encoder.scale.detach()).exp()).item()
        noises = enumerate(mechanism.noise_stds)

        def release(factors: estimation.Factors) -> tuple[torch.Tensor, float]:
            index, noise = next(noises)
            if str(index) not in self._released:  # or it was paid for before --resume
                self._released[str(index)] = mechanism.release_products(self._read(factors))
                self._stored.save(self._released)
            return self._released[str(index)], noise

        self._stored.require_room(2 * _MATRICES * torch.float64.itemsize * (encoder.width + 1) ** 2)  # and a draft
        towers = {side: estimation.released_tower(side, release, pool) for side in SIDES}
        score, hubness = estimation.released_score(towers, logit_scale, mechanism.plan.units, release, pool, unmapped)
        self._file.close()
        if hubness is None:
            maps = estimation.maps_for_both_towers(score)
        else:
            maps = estimation.maps_for_one_tower(score, mapped[-1], hubness)
        unit = torch.eye(encoder.width, dtype=torch.float64)
        maps = {side: unit.lerp(maps.get(side, unit), share) for side in mapped}
        if self._is_pooled:
            maps = {side: estimation.invertible(own) for side, own in maps.items()}
            pool_file.save(self._folder, pool.tensors | {f"map/{side}": self._earlier_maps[side] for side in mapped})
        moments = {side: (tower.mean, tower.second_moment) for side, tower in towers.items()}
        self.cosines = {
            name: calibration.of_moments(moments, {side: own.T - unit for side, own in whole.items()})
            for name, whole in (("base", self._earlier_maps), ("tuned", maps))
        }
        return {side: (self._undoing.get(side, unit) @ own).T - unit for side, own in maps.items()}


def _draw_with_texts(units: Units, chunk: Sequence[int], most: int) -> list[tuple[object, list[str]]]:
    pairs = [pair for own in units.draw(chunk) for pair in own]
    return [(pair.to_json(), units.texts_of_image(pair, most)) for pair in pairs]


def _mean_directions(embeddings: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """The direction of each run of `counts` rows. The mean of an image's texts tells more of it than one does."""
    runs = torch.repeat_interleave(torch.tensor(counts, dtype=torch.long))
    sums = embeddings.new_zeros(len(counts), embeddings.shape[1], dtype=torch.float64)
    return functional.normalize(sums.index_add_(0, runs, functional.normalize(embeddings.double()))).float()
