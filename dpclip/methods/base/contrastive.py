"""The contrastive loss of each term: symmetric InfoNCE or SigLIP's sigmoid loss, averaged over its pairs."""

import copy
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from dpclip.config import DPConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients import parallel
from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs
from dpclip.gradients.tape import Tape
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.sketch import Sketch
from dpclip.utils.processes import World

Terms = Sequence[Sequence[Pair]]
MAX_LOGITS = 1 << 21  # held at once, so that a large term does not take memory by its square
_CLIP_MATCH_COSINE = 0.25  # CLIP has no bias for the sigmoid loss; a fixed one puts even odds here


class ContrastiveObjective:
    """Negatives come from the term itself. A row's outputs: images, caption, log of the scale, and bias."""

    def __init__(self, pairs: PairEncoder, config: DPConfig, least_temperature: float = 0.0) -> None:
        self.pairs, self.taps, encoder = pairs, pairs.tuning.taps, pairs.tuning.encoder
        self.parameters = list(pairs.tuning.trained.values())
        self._sigmoid = config.loss == "sigmoid"
        self._scale, self._to_log_scale = encoder.scale, encoder.family.log_scale
        own = used = self._to_log_scale(self._scale.detach())
        if config.fixed_temperature is not None:
            used = torch.full_like(own, -math.log(config.fixed_temperature))
        elif least_temperature and not self._sigmoid and not self._scale.requires_grad:
            used = own.clamp(max=-math.log(least_temperature))
        if not self._scale.requires_grad:
            self._scale, self._to_log_scale = used, torch.clone
        # The bias moves with a changed scale, so that the cosine of even odds stays put.
        self._bias_factor = (used - own).exp().item()
        self._bias = getattr(encoder.model, "logit_bias", -_CLIP_MATCH_COSINE * own.exp())

    @property
    def fixed_shapes(self) -> bool:
        return self.pairs.fixed_shapes

    def kind_of(self, term: Sequence[Pair]) -> Hashable:
        return self.pairs.kind_of(term)

    def stand_in(self, pairs: PairEncoder) -> Objective[Any]:
        """What a step differentiates, at its real size, but reading `pairs` and no private or released value."""
        other = copy.copy(self)
        other.pairs = pairs
        return other

    def dry_run_row(self, pair: Pair) -> object:
        """For `stand_in`."""
        return pair

    def public_inputs(self) -> Iterable[object]:
        """Whatever the loss reads besides the model and the training data."""
        return ()

    @property
    def sketches(self) -> Mapping[str, Sketch]:
        """By side: what is public or released of the towers' embeddings, as the phase began."""
        return {}

    def set_encoder(self, pairs: PairEncoder) -> None:
        """From now on. A head trains only while the towers are at rest, and they only while it is."""
        self.pairs, tuning = pairs, pairs.tuning
        head_trains = pairs.has_frozen_towers or not tuning.tower_parameters
        tuning.head_maps.requires_grad_(head_trains)
        self.parameters = list((tuning.head_maps if head_trains else tuning.tower_parameters).values())

    def prepare(
        self,
        frozen_towers: PairEncoder,
        units: Units,
        mechanism: Mechanism | None,
        world: World,
        folder: Path,
        run_id: str,
    ) -> None:
        """Before a sitting's or a phase's first step, in every process. `frozen_towers` embeds by the released weights."""

    def begin_step(self, world: World) -> None:
        """In every process, once the step is charged."""

    def optimizer_gradient(self, release: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """What the optimizer sees of a release."""
        return release

    def clipped_sum(
        self, terms: Terms, clip_rule: ClipRule, micro_batch: int, world: World, on_progress: Callable[[float], object]
    ) -> ClippedSum:
        pairs = self.pairs
        return parallel.clipped_sum(
            self, terms, clip_rule, micro_batch, world, pairs.expect, on_progress, pairs.preload
        )

    def encode(self, rows: Sequence[Pair], tape: Tape | None) -> Outputs:
        embeddings = self.pairs.embed(rows, tape)
        return *(functional.normalize(side, dim=-1) for side in embeddings), *self._scalars(len(rows), tape)

    def _scalars(self, rows: int, tape: Tape | None) -> Outputs:
        scale, bias = (tape.repeat(x, rows) if tape else x.expand(rows, *x.shape) for x in (self._scale, self._bias))
        return self._to_log_scale(scale).reshape(-1, 1), bias.reshape(-1, 1) * self._bias_factor

    def losses(self, outputs: Outputs, rows: Sequence[Pair], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        images, texts, log_scale, bias = outputs
        count, slots, _ = images.shape
        share = (1 / terms.bincount()[terms]).to(images.device, non_blocking=True)
        terms = terms.to(images.device, non_blocking=True)
        units = codes((row.unit for row in rows), images.device)
        meanings = Meanings(rows, (), images.device)
        everyone = torch.arange(count, device=images.device)

        for queries in everyone.split(max(1, MAX_LOGITS // (count * slots))):
            own = queries[:, None] == everyone
            strangers = (terms[queries, None] == terms) & (units[queries, None] != units)
            negative = strangers & ~meanings.shown(everyone, queries).T
            # A caption meets every view of its negatives, and only the original of its own image.
            own_image = functional.pad(own[..., None], (0, slots - 1)).flatten(1)
            negative_image = negative.repeat_interleave(slots, dim=1)
            scale = log_scale[queries].exp()
            by_caption = scale * (texts[queries] @ images.flatten(0, 1).T)
            if self._sigmoid:
                loss = sigmoid_loss(by_caption + bias[queries], own_image, negative_image)
            else:
                by_image = scale * (images[queries, 0] @ texts.T)
                negative_caption = strangers & ~meanings.shown(queries, everyone)
                loss = (infonce(by_caption, own_image, negative_image) + infonce(by_image, own, negative_caption)) / 2
            yield (loss * share[queries]).sum()


class Meanings:
    """Of the rows' captions, and then of a bank's."""

    def __init__(self, rows: Sequence[Pair], banked: Sequence[Hashable], device: torch.device) -> None:
        most = max((len(row.other_labels) for row in rows), default=0)
        others = (row.other_labels[turn : turn + 1] or (row.meaning,) for turn in range(most) for row in rows)
        every = codes(chain((row.meaning for row in rows), banked, *others), device)
        self._of_captions, of_others = every.split([len(rows) + len(banked), most * len(rows)])
        self._of_images = [self._of_captions[: len(rows)], *of_others.view(most, len(rows))]

    def shown(self, images: torch.Tensor | slice, captions: torch.Tensor | slice) -> torch.Tensor:
        """Whether each image shows what each caption says, by any label of its row."""
        return reduce(operator.or_, (own[images, None] == self._of_captions[captions] for own in self._of_images))


def codes(values: Iterable[Hashable], device: torch.device) -> torch.Tensor:
    seen: dict[Hashable, int] = {}
    return torch.tensor([seen.setdefault(value, len(seen)) for value in values]).to(device, non_blocking=True)


def infonce(logits: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    candidates = torch.where(positive | negative, logits, -math.inf)
    return functional.cross_entropy(candidates, positive.int().argmax(1), reduction="none")


def sigmoid_loss(logits: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    margins = torch.where(positive, logits, torch.where(negative, -logits, math.inf))
    return functional.softplus(-margins).sum(1)
