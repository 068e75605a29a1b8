"""`dpclip plan` with a model or data: both are opened as a run would open them, and nothing is spent or kept."""

from dataclasses import replace
from typing import Any

import torch

from dpclip.config import DPConfig, PlanConfig
from dpclip.config.data import defined_unit
from dpclip.data.records import Records
from dpclip.data.units import Units, ViewUnits
from dpclip.evaluation.assessment import assess
from dpclip.evaluation.scorer import Scorer
from dpclip.evaluation.tasks import EvalSet, tasks_of
from dpclip.models.encoder import Encoder
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.composition import Run
from dpclip.runs.accounts import Payment, refusing, with_share
from dpclip.runs.admission import choose_members, without
from dpclip.runs.ancestors import ancestors_for, run_of, total_with_ancestors, with_image_key
from dpclip.training import auto
from dpclip.training.datasets import load_data
from dpclip.training.forecast import timed_seconds
from dpclip.training.planning import ModelSize, Outlook, given_sizes, without_model
from dpclip.utils.devices import uses_bf16
from dpclip.utils.launch import start_accelerator, world_of
from dpclip.utils.processes import World

_TRAINING_IMAGES_SCORED = 1000


def preview(given: PlanConfig) -> Outlook:
    """Return the outlook of a run on the `model` or the `data` of these settings, or on both."""
    config = given.as_a(DPConfig) if given.data else given  # data must have its account's definition of a unit
    auto.check_settings(config)
    sizes = None if given.data else given_sizes(given)
    encoder = load_encoder(config.model, None, config.image_size, any_kind=True, how=config) if config.model else None
    ancestors = ancestors_for(encoder, config) if encoder else []
    if sizes and not defined_unit(config) and (payment := Payment.of(config)):  # a plan need not name its unit
        config = replace(config, unit_column=payment.account.unit_column)
    config = with_share(with_image_key(config, ancestors))
    config = auto.resolved(config, encoder) if encoder else config
    has_text, records, held_out = not encoder or encoder.has_text, None, None
    if sizes is None:
        # With no --cache-dir the data stays in memory, so that not even a kill leaves a copy.
        cache = config.cache_folder
        base_run = run_of(encoder) if encoder else None
        records, held_out = load_data(config, str(config.data), config.eval_data, cache, has_text, base_run=base_run)
        records = _able_to_pay(records, config)
        found = (Units if has_text else ViewUnits)(records, config)
        sizes = len(found), len(set(records.image_keys)), found.distinct_texts
    (units, images, captions), scored = sizes, held_out.size if held_out else (0, 0)
    method = auto.planned(config, units, encoder, list(map(Run.from_json, ancestors)))
    if encoder is None:
        return without_model(method, config.image_size, images, captions, scored)

    if ancestors:
        total_with_ancestors(ancestors, [], method.planned_run())
    accelerator = start_accelerator(spends=False)
    encoder.model.to(accelerator.device)
    with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=uses_bf16(accelerator, config.precision)):
        seconds = timed_seconds(encoder, config, method, scored, captions, images)
    scores = _base_scores(encoder, records, held_out, config, world_of(accelerator)) if records else None
    recommended = auto.choices(PlanConfig(), encoder)
    return Outlook(method, _size_of(encoder), images, captions, seconds, accelerator.device, recommended, scores)


@refusing()
def _able_to_pay(records: Records, config: DPConfig) -> Records:
    payment = Payment.of(config)
    if not (payment and payment.account.cap.per_unit):
        return records
    _, left_out = choose_members(
        payment.account, payment.share_for(), records, None, charges_held_out=False, reserved=None, accept=config.accept
    )
    return without(records, set(left_out))


def _size_of(encoder: Encoder) -> ModelSize:
    weights = sum(parameter.nbytes for parameter in encoder.model.parameters())
    tokens = {side: encoder.usual_tokens(side) or 1 for side in encoder.sides}
    return ModelSize("this model", weights, encoder.width, tokens)


def _base_scores(
    encoder: Encoder, records: Records, held_out: EvalSet | None, config: DPConfig, world: World
) -> dict[str, Any] | None:
    """Score what the run would or, if it holds nothing out, some of its training images."""
    if not (held_out or encoder.has_text):
        return None
    data = held_out or EvalSet(records, tasks_of(records, config), config.eval_limit or _TRAINING_IMAGES_SCORED)
    scorer = Scorer(Tuning(encoder), data, replace(config, own_size=False), world)
    scorer.embed_base()
    return assess(data, scorer.before, world=world) | {"held_out": held_out is not None}
