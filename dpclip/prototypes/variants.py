"""Each variant's plan, and the classifier that it makes of what was drawn. Neither sees a private value."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from dpclip.config import Lines
from dpclip.config.commands import PrototypeConfig
from dpclip.data.labels import prompts
from dpclip.data.records import Records
from dpclip.data.row_checks import first_rows
from dpclip.encoding.embedder import Embedder
from dpclip.privacy.count import Count
from dpclip.privacy.plan import usable_delta
from dpclip.privacy.prototypes import Drawn, MeanPlan, ProbePlan, PublicPlan
from dpclip.prototypes.classifier import Classifier, Probe
from dpclip.prototypes.prior import with_prior
from dpclip.runs.accounts import Payment
from dpclip.utils.errors import UserError

_MOST_COMPARED = 2000
_ZERO_SHOT_SCALE = 50.0  # of the logits that a probe starts with
_VOTING_QUANTILES = (0.5, 0.99)


@dataclass(frozen=True)
class Variant:
    """A plan, and what turns its release into a classifier."""

    plan: MeanPlan | PublicPlan | ProbePlan
    texts: torch.Tensor | None = None  # the prior
    share: float = 0.0  # of the cap of the account that pays

    def classifier(self, drawn: Drawn) -> Classifier | Probe:
        """Return the classifier of what was `drawn`. This is post-processing."""
        if isinstance(self.plan, ProbePlan):
            return Probe.of(drawn)
        if isinstance(self.plan, PublicPlan):
            return Classifier(self.plan.candidates[drawn.by_class], drawn.centre.float())
        if self.texts is None:
            prototypes = functional.normalize(drawn.by_class, dim=1)
        else:
            sums, texts = drawn.by_class.numpy(), self.texts.double().numpy()
            prototypes = torch.from_numpy(with_prior(sums, self.plan.noise_std, texts))
        return Classifier(prototypes[:, None].float(), drawn.centre.float())

    def describe(self) -> dict[str, Any]:
        """Return its fields of the statement."""
        if isinstance(self.plan, PublicPlan):
            return {"variant": "public"}
        return {
            "variant": "probe" if isinstance(self.plan, ProbePlan) else "mean",
            "prior": None if self.texts is None else "text",
        }


def planned_count(config: PrototypeConfig, units: int) -> Count:
    """Return the count that the settings ask for, before its noise."""
    epsilon = payment.nominal_epsilon if (payment := Payment.of(config)) else config.epsilon
    return Count.planned(units, config.declared_units, epsilon, config.noise_multiplier)


def variant_of(
    config: PrototypeConfig,
    units: int,
    texts: torch.Tensor | None,
    candidates: torch.Tensor | None,
    count: Count | None = None,
    *,
    shape: tuple[int, int] = (0, 0),
) -> Variant:
    """Plan the release that `config` asks for.

    Args:
        config: The settings.
        units: The exact number of units.
        texts, candidates: What `embed_classes` and `embed_candidates` give.
        count: The published count. With none, this is a private forecast, which may still be refused.
        shape: (classes, width), for a probe with no `texts`, which starts from zeros.
    """
    delta = usable_delta(count.units, config.delta) if count else config.delta
    count = count or planned_count(config, units)
    epsilon, room, share = count.epsilon_left(config.epsilon), None, 0.0
    if payment := Payment.of(config):
        room = payment.room(count.epsilon, is_public=config.variant == "public" or not count.epsilon)
    if texts is None and (config.prior or config.templates):
        unusable = "--prior" if config.prior else "--templates"
        raise UserError(f"{unusable} is for the classes' text embeddings, and this model has no text tower. Drop it.")
    texts = None if config.prior is False else texts
    plan: MeanPlan | PublicPlan | ProbePlan
    if config.variant == "public":
        assert candidates is not None
        low, high = config.cosine_range or _voting_range(candidates)
        plan = PublicPlan.create(count.units, delta, epsilon, candidates, config.top_k or 1, (low, high), room)
    elif config.variant == "probe":
        start = torch.zeros(shape) if texts is None else _ZERO_SHOT_SCALE * (texts - texts.mean(0))
        budget = count.units, delta, epsilon, config.noise_multiplier
        plan = ProbePlan.create(*budget, start, multi_label=config.multi_label, room=room)
    else:
        plan = MeanPlan.create(count.units, delta, epsilon, config.noise_multiplier, centred=config.centre, room=room)
    if payment:
        share = payment.share_for(None if room else plan.events, count.epsilon)
    return Variant(plan, texts, share)


def embed_classes(embedder: Embedder, records: Records, names: Lines) -> torch.Tensor | None:
    """Return the direction of each class's prompts, as in zero-shot classification. None with no text tower."""
    if not embedder.tuning.encoder.has_text:
        return None
    texts = embedder.texts(records, [text for name in names for text in prompts(name, records.templates)])
    return functional.normalize(functional.normalize(texts, dim=1).unflatten(0, (len(names), -1)).mean(1), dim=1)


def embed_candidates(embedder: Embedder, candidates: Records) -> torch.Tensor:
    """Return each distinct readable image's direction, in the source's order."""
    embeddings, _ = embedder.images(candidates, first_rows(candidates))
    return functional.normalize(embeddings[embeddings.isfinite().all(1)], dim=1)


def _voting_range(candidates: torch.Tensor) -> tuple[float, float]:
    """From the cosine of two usual candidates to that of two very like ones. Over -1 to 1, votes hardly differ."""
    if len(candidates) > 2:
        cosines = 1 - torch.pdist(candidates[:: -(-len(candidates) // _MOST_COMPARED)]) ** 2 / 2
        low, high = (round(float(cosines.quantile(share)), 3) for share in _VOTING_QUANTILES)
        if low < high:
            return low, high
    return -1.0, 1.0
