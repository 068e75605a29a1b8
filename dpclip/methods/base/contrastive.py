"""The contrastive loss of each term: symmetric InfoNCE or SigLIP's sigmoid loss, averaged over the term's pairs."""

import copy
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from dpclip.config import BudgetConfig
from dpclip.data.units import Pair, Units
from dpclip.encoding.pairs import PairEncoder
from dpclip.gradients import fast_path, parallel
from dpclip.gradients.objective import ClippedSum, ClipRule, Objective, Outputs
from dpclip.gradients.tape import Tape
from dpclip.privacy.mechanism import Mechanism
from dpclip.privacy.sketch import Sketch
from dpclip.utils.processes import World

Terms = Sequence[Sequence[Pair]]
MAX_LOGITS = 1 << 21  # held at once, so that a large term does not take memory by its square
_CLIP_MATCH_COSINE = 0.25  # CLIP has no bias for the sigmoid loss; a fixed one puts even odds here


class ContrastiveObjective:
    """A `gradients.objective.Objective` whose negatives come from the term itself, and the hooks that the loop calls.

    Before each phase the loop calls `set_encoder` and `prepare`. In each step it calls `begin_step`, `clipped_sum`
    and, on the release, `optimizer_gradient`. A subclass with another loss overrides `losses`.
    """

    def __init__(self, pairs: PairEncoder, config: BudgetConfig, min_temperature: float = 0.0) -> None:
        encoder = pairs.tuning.encoder
        self.pairs, self.taps = pairs, pairs.tuning.taps
        self.parameters = list(pairs.tuning.trained.values())
        self.sketches: Mapping[str, Sketch] = {}  # by side: the public or released moments, as the phase began
        self._sigmoid = config.loss == "sigmoid"
        self._scale, self._to_log_scale = encoder.scale, encoder.family.log_scale
        own = used = self._to_log_scale(self._scale.detach())
        if config.fixed_temperature is not None:
            used = torch.full_like(own, -math.log(config.fixed_temperature))
        elif min_temperature and not self._sigmoid and not self._scale.requires_grad:
            used = own.clamp(max=-math.log(min_temperature))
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

    def prefetch(self, terms: Terms, micro_batch: int) -> None:
        self.pairs.preload(pair for term in terms for pair in term)
        self.pairs.prefetch(fast_path.passes(terms, micro_batch, self))

    def encode(self, rows: Sequence[Pair], tape: Tape | None) -> Outputs:
        """Return each row's images (the original, then its views) and text at length 1, log of the scale, and bias."""
        images, texts = (functional.normalize(side, dim=-1) for side in self.pairs.embed(rows, tape))
        return images, texts, *self._scale_and_bias(len(rows), tape)

    def _scale_and_bias(self, rows: int, tape: Tape | None) -> Outputs:
        scale, bias = (tape.repeat(x, rows) if tape else x.expand(rows, *x.shape) for x in (self._scale, self._bias))
        return self._to_log_scale(scale).reshape(-1, 1), bias.reshape(-1, 1) * self._bias_factor

    def losses(self, outputs: Outputs, rows: Sequence[Pair], terms: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield scalars that add up to the sum of the terms' losses. Negatives are other units of the same term.

        A term's loss must read its own rows alone: no mean over the pass, and no negative from another term.

        Args:
            outputs: Images (rows, views, width), texts (rows, width), and the log scale and bias, each (rows, 1).
            rows: The pairs of the pass.
            terms: The number of each row's term, on the CPU.
        """
        images, texts, log_scale, bias = outputs
        count, views, _ = images.shape
        share = (1 / terms.bincount()[terms]).to(images.device, non_blocking=True)
        terms = terms.to(images.device, non_blocking=True)
        units = _numbered((row.unit for row in rows), images.device)
        matches = Matches(rows, (), images.device)
        everyone = torch.arange(count, device=images.device)

        for queries in everyone.split(max(1, MAX_LOGITS // (count * views))):
            own = queries[:, None] == everyone
            others = (terms[queries, None] == terms) & (units[queries, None] != units)
            # A caption meets every view of its negatives, and only the original of its own image.
            own_image = functional.pad(own[..., None], (0, views - 1)).flatten(1)
            negative_image = (others & ~matches.between(everyone, queries).T).repeat_interleave(views, dim=1)
            scale = log_scale[queries].exp()
            by_caption = scale * (texts[queries] @ images.flatten(0, 1).T)
            if self._sigmoid:
                loss = _sigmoid_loss(by_caption + bias[queries], own_image, negative_image)
            else:
                by_image = scale * (images[queries, 0] @ texts.T)
                negative_caption = others & ~matches.between(queries, everyone)
                loss = (_infonce(by_caption, own_image, negative_image) + _infonce(by_image, own, negative_caption)) / 2
            yield (loss * share[queries]).sum()

    def set_encoder(self, pairs: PairEncoder) -> None:
        """Embed with `pairs` from now on. The head trains if its towers are frozen, and otherwise they do."""
        self.pairs, tuning = pairs, pairs.tuning
        head_trains = pairs.has_frozen_towers or not tuning.tower_parameters
        tuning.head_maps.requires_grad_(head_trains)
        self.parameters = list((tuning.head_maps if head_trains else tuning.tower_parameters).values())

    def prepare(
        self, frozen: PairEncoder, units: Units, mechanism: Mechanism | None, world: World, folder: Path, run_id: str
    ) -> None:
        """Get ready for a phase, or for the rest of one after --resume. This may spend budget. All processes call it.

        `frozen` embeds with the towers as they stand. Only the main process has the `mechanism`. Files go beside the
        ledger in the private `folder`, marked with `run_id`.
        """

    def begin_step(self, world: World) -> None:
        """Draw whatever a step needs besides its pairs. All processes call it, once the step is charged."""

    def clipped_sum(
        self, terms: Terms, clip_rule: ClipRule, micro_batch: int, world: World, on_progress: parallel.OnProgress
    ) -> ClippedSum:
        """Return a step's clipped sum, as `gradients.parallel.clipped_sum` does."""
        return parallel.clipped_sum(self, terms, clip_rule, micro_batch, world, on_progress)

    def optimizer_gradient(self, release: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """Return what the optimizer gets for a parameter's noisy release. This must read no private value."""
        return release

    def for_dry_run(self, pairs: PairEncoder) -> Objective[Any]:
        """Return what a step differentiates, for a dry run. It reads `pairs`, and no private or released value."""
        other = copy.copy(self)
        other.pairs = pairs
        return other

    def dry_run_row(self, pair: Pair) -> object:
        """Return the row that a dry run's objective takes for `pair`."""
        return pair

    def public_inputs(self) -> Iterable[object]:
        """Return whatever the loss reads besides the model and the training data. It must not change on --resume."""
        return ()


class Matches:
    """Which of the rows' images match which texts. The texts are the rows' own, and then those of a bank."""

    def __init__(self, rows: Sequence[Pair], bank: Sequence[Hashable], device: torch.device) -> None:
        most = max((len(row.other_labels) for row in rows), default=0)
        others = (row.other_labels[turn : turn + 1] or (row.meaning,) for turn in range(most) for row in rows)
        numbers = _numbered(chain((row.meaning for row in rows), bank, *others), device)
        self._texts, other_labels = numbers.split([len(rows) + len(bank), most * len(rows)])
        self._labels = [self._texts[: len(rows)], *other_labels.view(most, len(rows))]

    def between(self, images: torch.Tensor | slice, texts: torch.Tensor | slice) -> torch.Tensor:
        """Return, as (images, texts), whether the text means the image's own caption or any label of its row."""
        return reduce(operator.or_, (labels[images, None] == self._texts[texts] for labels in self._labels))


def _numbered(values: Iterable[Hashable], device: torch.device) -> torch.Tensor:
    """Equal values get the same number."""
    seen: dict[Hashable, int] = {}
    return torch.tensor([seen.setdefault(value, len(seen)) for value in values]).to(device, non_blocking=True)


def _infonce(logits: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    candidates = torch.where(positive | negative, logits, -math.inf)
    return functional.cross_entropy(candidates, positive.int().argmax(1), reduction="none")


def _sigmoid_loss(logits: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    margins = torch.where(positive, logits, torch.where(negative, -logits, math.inf))
    return functional.softplus(-margins).sum(1)
