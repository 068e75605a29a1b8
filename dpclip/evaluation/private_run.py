"""`dpclip eval` with a budget: scores that may be published."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dpclip.config import DPConfig, EvalConfig
from dpclip.config.data import defined_unit, image_key_of
from dpclip.data import row_checks
from dpclip.data.checks import disjoint_refusals
from dpclip.data.overlap import with_ancestors
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.held_out import HeldOut, StoredRun
from dpclip.evaluation.private import ScoredUnits
from dpclip.models.encoder import Encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.account import Account
from dpclip.privacy.composition import Run, overlapping, stated, total
from dpclip.privacy.events import Event
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import plan_scores
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import release_count, release_scores
from dpclip.release import lineage
from dpclip.release.record import Record
from dpclip.runs.accounts import Payment, account_that_paid, refusing
from dpclip.utils.errors import UserError
from dpclip.utils.hub import is_hub_id
from dpclip.utils.processes import World
from dpclip.utils.refusals import record_accepted, refuse

logger = logging.getLogger(__name__)
_DELTA, _STAGES = 1e-5, ("count", "scores")
LEDGER_NAME = "eval-ledger.json"  # in a run's private folder: the scores of its model that no account paid for


def private_scores(
    task: str, config: EvalConfig, encoders: dict[str, Encoder], run: StoredRun | None, world: World
) -> dict[str, Any]:
    """Release noisy scores, in one process. `encoders` has "tuned", and perhaps "base"."""
    models = [encoders[role] for role in ("tuned", "base") if role in encoders]
    counted = models[:1] if run and run.is_as_trained else models  # the run's record has its base's runs
    lineages = list(map(lineage.ancestors_of, counted))
    folders = [x for x in (run and run.private, *map(lineage.run_of, models)) if x]
    # Equal records may be of two runs, so none is taken for shared. Nor was --disjoint-units about the other model.
    ancestors = [*lineages[0], *(each | {"disjoint": False} for runs in lineages[1:] for each in runs)]
    config = lineage.with_image_key(_with_account(config, lineages, models, run), ancestors)
    for model in counted:
        lineage.check_base(model, config)
    payment, held_out = Payment.of(config), HeldOut.of(config, run)
    units, records = _checked_units(task, held_out), held_out.records
    for private in filter(None, map(lineage.run_of, counted if config.disjoint_units else ())):
        refuse(disjoint_refusals(private, [records]), config.accept)
    delta = payment.account.cap.delta if payment else config.delta or _DELTA
    if payment:
        payment.require_small_delta(len(units))
    if delta >= 1 / len(units):
        raise UserError(f"δ = {delta:g} is not below 1/N for this data, so it protects too little. Lower --delta.")
    embedders = [_steady_embedder(encoder, config, world) for encoder in encoders.values()]

    with refusing(), ExitStack() as cleanup:
        events = plan_scores(_STAGES, config.epsilon, delta, payment.room(is_public=True) if payment else None)
        own = Run(config.insecure_seed is None, defined_unit(config), config.disjoint_units, delta, (*events.values(),))
        own = replace(own, image_key=image_key_of(config), account=payment.name if payment else None)
        paths = [] if config.disjoint_units else [folder / LEDGER_NAME for folder in with_ancestors(folders)]
        earlier = [event for path in paths if path.exists() for event in Ledger(path, resume=True).events]
        with_models = _with_models(own, ancestors, earlier, config)
        if paths and own.private and not payment:
            ledger = Ledger(paths[0], resume=paths[0].exists())
        else:
            ledger = Ledger(Path(cleanup.enter_context(TemporaryDirectory()), "ledger.json"))
        for folder in folders[:1]:
            record_accepted(folder, config.accept)
        if payment:
            entry = payment.reserve(payment.share_for(own.events), f"eval {task}", config.model)
            cleanup.callback(payment.account.close, entry)
            ledger.link_account(payment.book(entry))
        random = RandomStream("scores", config.insecure_seed)
        sample = units.draw(
            [task], release_count(len(units), events["count"], ledger, random), config.eval_limit, random
        )
        tasks = sample.tasks(list(map(sample.embed, embedders)))
        records.require_reachable()  # or the budget would go to empty units
        released = release_scores(tasks, sample.galleries, events["scores"], ledger, random)

    scores = sample.published(dict(zip(encoders, released, strict=True)))
    privacy = stated(total([own])) | {"unit_column": own.unit_column, "image_key": own.image_key}
    privacy |= (payment.statement() if payment else {}) | {"with_models": with_models}
    named = {"dataset": config.data, "model": config.model}
    result: dict[str, Any] = {key: name if is_hub_id(str(name)) else None for key, name in named.items()}
    result |= {"split": held_out.split, "task": task, "n": scores["n"][task]}
    result |= {"metrics": scores["tuned"], "intervals": scores["intervals"]["tuned"]}
    if "base" in scores:
        result |= {"baseline": scores["base"], "baseline_intervals": scores["intervals"]["base"]}
    return result | {"gallery_size": scores["gallery_size"], "noisy": True, "privacy": privacy}


def _with_account(
    config: EvalConfig, lineages: list[list[Record]], models: list[Encoder], run: StoredRun | None
) -> EvalConfig:
    """Whatever is released about a model that an account paid for is charged to that account."""
    runs = (each for own in lineages if own for each in reversed(overlapping(list(map(Run.from_json, own)))))
    paid_by = [run.account_id] if run and run.account_id else []
    paid_by += [each.account[0] for each in runs if each.account]
    places = {
        last.get("account_id"): private
        for model in reversed(models)
        for last in lineage.ancestors_of(model)[-1:]
        if (private := lineage.run_of(model))
    } | ({run.account_id: run.private} if run else {})
    with refusing():
        named = Account(config.account) if config.account else None
        found = next(filter(None, (account_that_paid(name, places.get(name), named) for name in paid_by)), None)
    if found:
        return replace(config, account=str(found.folder))
    if not paid_by or (config.disjoint_units and run is None):
        return config
    other = "" if run else " If this is another data set, with none of the model's units, add --disjoint-units."
    raise UserError(
        "An account paid for the model, and its cap holds only if it pays for these scores too. Nothing was spent. "
        f"Name that account with --account.{other}"
    )


def _checked_units(task: str, held_out: HeldOut) -> ScoredUnits:
    records, training = held_out.records, held_out.training
    units = ScoredUnits.held_out(records, [task], training) if training else ScoredUnits(records, [task])
    rows = row_checks.first_rows(records)
    row_checks.require_mostly_readable(records, row_checks.find_unreadable(records, rows, shown=True), len(rows))
    return units


def _steady_embedder(encoder: Encoder, config: EvalConfig, world: World) -> Embedder:
    encoder.model.to(world.device)
    cached = DPConfig(cache_dir=config.cache_dir)
    return Embedder(Tuning(encoder), World(world.device), config.micro_batch_size, cached, long_text=config.long_text)


def _with_models(own: Run, ancestors: list[Record], earlier: list[Event], config: EvalConfig) -> dict[str, Any] | None:
    """The guarantee of these scores, the `earlier` ones and the dpclip models, for a unit that all may have seen."""
    if not (ancestors and own.private):
        return None
    lineage.check_composition(ancestors, config, replace(own, events=()))  # its total would lack the earlier scores
    scores = [replace(own, events=tuple(earlier), account=None)] if earlier else []
    together = stated(total([*map(Run.from_json, ancestors), *scores, own]))
    return {name: together.get(name) for name in ("private", "epsilon", "delta")} | {"earlier_scores": bool(earlier)}
