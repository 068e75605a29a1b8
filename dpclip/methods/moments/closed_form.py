"""A run of the moments method: embed each unit once, release the moments, and set the head."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from dpclip.config import DPConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.cache import pieces
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients.bank_cosines import OTHER, SIDES
from dpclip.methods.base.contrastive import ContrastiveObjective
from dpclip.methods.base.sketch_file import SketchFile
from dpclip.methods.moments import maps
from dpclip.methods.moments.score import released_score
from dpclip.methods.moments.towers import Factors, released_tower
from dpclip.models import calibration
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.moments import MomentsMechanism
from dpclip.privacy.plan import USEFUL_SIGNAL
from dpclip.utils import progress
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.processes import World

_PAIRS_AT_ONCE = 1024
_MATRICES = 5  # among the releases
MAX_TEXTS_PER_IMAGE = 8  # for one image


class ClosedForm(ContrastiveObjective):
    """Its loss serves only to try the device. The embeddings wait in a file with no name, so memory stays flat."""

    pairs_embedded = pairs_dropped = 0
    cosines: dict[str, calibration.Cosines] | None = None  # "base" and "tuned", once it is solved

    def __init__(self, pairs: PairEncoder, config: DPConfig) -> None:
        super().__init__(pairs, config)
        self._units_at_once = max(1, _PAIRS_AT_ONCE // config.pairs_per_unit)

    def prepare(
        self,
        frozen_towers: PairEncoder,
        units: Units,
        mechanism: Mechanism | None,
        world: World,
        folder: Path,
        run_id: str,
    ) -> None:
        """Embed every unit. This spends nothing."""
        self._folder, self._pieces, self._stored = folder, 0, SketchFile(folder, run_id)
        world.on_main(partial(self._open_files, mechanism))
        chunks = pieces(range(len(units)), self._units_at_once)
        for chunk in progress.bar(chunks, "Embedding the data", leave=False, delay=2, disable=not world.is_main):
            drawn = world.on_main(partial(_drawn, units, chunk))
            pairs, counts = [Pair.from_json(pair) for pair, _ in drawn], [len(texts) for _, texts in drawn]
            captions = [Pair(0, 0, text, 0) for _, texts in drawn for text in texts]
            images = frozen_towers.survey(pairs, ["image"], world, "Encoding images")["image"]
            texts = frozen_towers.survey(captions, ["text"], world, "Encoding texts")["text"]
            world.on_main(partial(self._keep, pairs, images.cpu(), _means(texts.cpu(), counts)))
            frozen_towers.forget()

    def _open_files(self, mechanism: Mechanism | None) -> None:
        assert isinstance(mechanism, MomentsMechanism)
        remedy = "Restore this run's own. Else what it has spent is lost, and training needs a new --output."
        self._released = self._stored.load(dict, remedy) if self._stored.copies else {}
        if len(self._released) != mechanism.releases_charged:
            raise UserError(f"{self._stored.path} lacks moments that this run released and does not repeat. {remedy}")
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def _keep(self, pairs: list[Pair], images: torch.Tensor, texts: torch.Tensor) -> None:
        rows = torch.stack([images, texts], dim=1)
        usable = rows.isfinite().flatten(1).all(1)
        owners = torch.tensor([pair.unit for pair in pairs], dtype=torch.long)
        with explaining(OSError, f"Cannot write to {self._folder}", "Free some space, and add --resume."):
            for part in (rows[usable], owners[usable]):
                np.save(self._file, part.numpy())
        self._pieces += 1
        self.pairs_embedded += len(pairs)
        self.pairs_dropped += int((~usable).sum())

    def _read(self, factors: Factors) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        self._file.seek(0)
        for _ in range(self._pieces):
            rows, owners = (torch.from_numpy(np.load(self._file)) for _ in range(2))
            yield *factors(dict(zip(SIDES, functional.normalize(rows.double(), dim=2).unbind(1), strict=True))), owners

    def solve(self, mechanism: Mechanism) -> dict[str, torch.Tensor]:
        """Spend the budget, and return the weights of the head's maps, by side. In the main process alone."""
        assert isinstance(mechanism, MomentsMechanism)
        encoder, mapped = self.pairs.tuning.encoder, list(self.pairs.tuning.head_maps)
        # Short of a useful signal the model stays near the base, which a map on one side alone can do.
        share = min(1.0, mechanism.plan.signal / USEFUL_SIGNAL) ** 2
        unmapped = None if len(mapped) == len(SIDES) and share == 1 else OTHER[mapped[-1]]
        logit_scale = float(encoder.family.log_scale(encoder.scale.detach()).exp())

        places = iter(enumerate(mechanism.noise_stds))

        def release(factors: Factors) -> tuple[torch.Tensor, float]:
            place, noise = next(places)
            if str(place) not in self._released:  # or an earlier sitting paid for it
                self._released[str(place)] = mechanism.release_products(self._read(factors))
                self._stored.save(self._released)
            return self._released[str(place)], noise

        self._stored.require_room(2 * _MATRICES * torch.float64.itemsize * (encoder.width + 1) ** 2)  # and a draft
        towers = {side: released_tower(side, release) for side in SIDES}
        score, hubness = released_score(towers, logit_scale, mechanism.plan.units, release, unmapped)
        self._file.close()
        found = maps.for_both_towers(score) if hubness is None else maps.for_one_tower(score, mapped[-1], hubness)
        weights = {side: share * (own.T - torch.eye(len(own))) for side, own in found.items()}
        moments = {side: (tower.mean, tower.second_moment) for side, tower in towers.items()}
        self.cosines = {"base": calibration.of_moments(moments, {}), "tuned": calibration.of_moments(moments, weights)}
        return weights


def _drawn(units: Units, chunk: Sequence[int]) -> list[tuple[object, list[str]]]:
    return [
        (pair.to_json(), units.texts_of_image(pair, MAX_TEXTS_PER_IMAGE))
        for pairs in units.draw(chunk)
        for pair in pairs
    ]


def _means(embeddings: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """Of each run of rows, at length 1. The mean of an image's texts tells more of it than one does."""
    runs = torch.repeat_interleave(torch.tensor(counts, dtype=torch.long))
    sums = embeddings.new_zeros(len(counts), embeddings.shape[1], dtype=torch.float64)
    return functional.normalize(sums.index_add_(0, runs, functional.normalize(embeddings.double()))).float()
