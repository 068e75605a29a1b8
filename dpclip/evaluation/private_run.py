"""`dpclip eval` with a budget, and the embedding of units for any job's private scores."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dpclip.config import DPConfig, EvalConfig
from dpclip.config.model import ModelSettings
from dpclip.data import row_checks
from dpclip.data.checks import disjoint_refusals
from dpclip.data.overlap import with_ancestors
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.held_out import HeldOut, StoredRun
from dpclip.evaluation.private import Sample, ScoredUnits
from dpclip.evaluation.ranking import ONE_PROCESS
from dpclip.models.encoder import Encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.account import Account
from dpclip.privacy.composition import Run, overlapping, stated, total
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import plan_scores
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import Task, release_count, release_scores
from dpclip.release import lineage
from dpclip.release.record import Record, parse_runs, spelt_as_in
from dpclip.runs import fingerprints
from dpclip.runs.accounts import refusing
from dpclip.runs.adopted import adopter_of, with_adoption
from dpclip.runs.ancestors import ancestors_for, check_base, folder_of, run_of, with_image_key
from dpclip.runs.folder import RunFolder, add_own, record_accepted
from dpclip.runs.job import Job
from dpclip.runs.recovery import catch_up_account
from dpclip.utils.errors import UserError, refuse
from dpclip.utils.hub import hub_id_of
from dpclip.utils.processes import World

_DELTA = 1e-5


def private_embedder(tuning: Tuning, config: DPConfig, run_cache: Path | None = None) -> Embedder:
    """Return an embedder whose bits for a unit depend on no other unit. It is for the weights as they stand.

    It works in this process alone, since which device got a unit would depend on the others.
    """
    return Embedder(
        tuning,
        World(tuning.encoder.device),
        config.micro_batch_size,
        replace(config, views=0),
        run_cache,
        batch_invariant=True,
        workers=config.workers,
        long_text=config.long_text,
    )


def embed_sample(
    units: ScoredUnits,
    tasks: Collection[str],
    about: float,
    limit: int | None,
    models: Iterable[Embedder],
    random: RandomStream,
) -> tuple[Sample, dict[str, Task]]:
    """Draw a pair or an image from each unit, and embed them by each model. This spends nothing.

    Args:
        units, tasks: What is scored, and on what.
        about: A public or released number of those units.
        limit: About how many of them to keep.
        models: Each from `private_embedder`.
        random: The stream for the draws.

    Returns:
        The sample, and its input to `release_scores`.
    """
    sample = units.draw(tasks, about, limit, random)
    embedded = list(map(sample.embed, models))
    units.records.require_reachable()  # or the budget would go to empty units
    return sample, sample.tasks(embedded)


@refusing()
def private_scores(
    task: str, config: EvalConfig, encoders: dict[str, Encoder], run: StoredRun | None, world: World
) -> dict[str, Any]:
    """Release noisy scores, in the main process alone.

    Args:
        task: "retrieval" or "zeroshot".
        config: The settings, with a budget.
        encoders: The "tuned" model, and perhaps a "base".
        run: That of --run.
        world: For its device.

    Returns:
        What `dpclip eval --json` prints.
    """
    models = [encoders[role] for role in ("tuned", "base") if role in encoders]
    counted = models[:1] if run and run.is_as_trained else models  # the run's record has its base's runs
    config = _with_account(config, counted, models, run)
    lineages = [ancestors_for(model, config) for model in counted]
    folders = [x for x in (run and run.private, *map(run_of, models)) if x]
    # Equal records may be of two runs, so none is taken for shared. Nor was --disjoint-units about the other model.
    ancestors = [*lineages[0], *(each | {"disjoint": False} for runs in lineages[1:] for each in runs)]
    config = with_image_key(config, ancestors)
    for model in counted:
        check_base(model, config)
    job = Job(f"eval {task}", config, ancestors, config.model)
    payment, held_out = job.payment, HeldOut.of(config, run)
    units = _checked_units(task, held_out, job)
    job.require_one_column([held_out.records])
    job.ancestors = [spelt_as_in(ancestors, each) for each in ancestors]  # two models may spell a unit two ways
    for private in filter(None, map(run_of, counted if config.disjoint_units else ())):
        refuse(disjoint_refusals(private, [held_out.records]), config.accept)

    delta = payment.account.cap.delta if payment else config.delta or _DELTA
    if not payment and delta >= 1 / len(units):
        raise UserError(f"δ = {delta:g} is not below 1/N for this data, so it protects too little. Lower --delta.")
    events = plan_scores(("count", "scores"), config.epsilon, delta, payment.room(is_public=True) if payment else None)
    own = job.as_run(Run(True, None, False, delta, (*events.values(),)))
    earlier = [] if config.disjoint_units else [RunFolder(folder.parent) for folder in with_ancestors(folders)]
    paths = [folder.eval_ledger for folder in earlier if not (payment and adopter_of(folder) == payment.account.id)]
    scored = tuple(event for path in paths if path.exists() for event in Ledger(path, resume=True).events)
    share = payment.share_for(own.events) if payment else 0.0
    together = job.check(own, share, len(units), [replace(own, events=scored, account=None)] if scored else [])
    settings = config.as_a(ModelSettings).as_a(DPConfig)
    for encoder in encoders.values():
        encoder.model.to(world.device)
    embedders = [private_embedder(Tuning(encoder), settings) for encoder in encoders.values()]

    # The total of the runs on this data must count an account that pays for the scores and not for the model.
    is_paid_apart = ancestors and ancestors[len(lineages[0]) - 1].get("account_id") != job.statement.get("account_id")
    with ExitStack() as cleanup:
        for folder in folders[:1]:
            record_accepted(folder, config.accept)
        if payment and is_paid_apart and earlier and earlier[0].fingerprints.is_file():
            add_own(earlier[0].payers, fingerprints.run_id(earlier[0]), {payment.account.id: job.statement})
        job.reserve(share)
        cleanup.callback(job.close, is_finished=False)
        is_kept = paths and own.private and not payment
        ledger = job.ledger(paths[0] if is_kept else Path(cleanup.enter_context(TemporaryDirectory()), "ledger.json"))
        random = RandomStream("scores", config.insecure_seed)
        about = release_count(len(units), events["count"], ledger, random)
        sample, tasks = embed_sample(units, [task], about, config.eval_limit, embedders, random)
        released = release_scores(tasks, sample.galleries, events["scores"], ledger, random)
        job.close()

    privacy = stated(total([own])) | {"unit_column": own.unit_column, "image_key": own.image_key} | job.statement
    privacy["with_models"] = None
    if ancestors and own.private:
        figures = {name: stated(together).get(name) for name in ("private", "epsilon", "delta")}
        privacy["with_models"] = figures | {"earlier_scores": bool(scored)}
    scores = sample.published(dict(zip(encoders, released, strict=True)))
    result: dict[str, Any] = {"dataset": hub_id_of(config.data), "model": hub_id_of(config.model)}
    result |= {"split": held_out.split, "task": task, "n": scores["n"][task]}
    result |= {"metrics": scores["tuned"], "intervals": scores["intervals"]["tuned"]}
    if "base" in scores:
        result |= {"baseline": scores["base"], "baseline_intervals": scores["intervals"]["base"]}
    return result | {"gallery_size": scores["gallery_size"], "noisy": True, "privacy": privacy}


def _with_account(
    config: EvalConfig, counted: list[Encoder], models: list[Encoder], run: StoredRun | None
) -> EvalConfig:
    """Whatever is released about a model that an account paid for is charged to that account."""

    def runs_of(model: Encoder) -> list[Record]:
        return with_adoption(lineage.ancestors_of(model), folder_of(model))

    runs = (each for own in map(runs_of, counted) if own for each in reversed(overlapping(parse_runs(own))))
    paid_by = [run.account_id] if run and run.account_id else []
    paid_by += [each.account[0] for each in runs if each.account]
    folders = {runs_of(model)[-1].get("account_id"): own for model in reversed(models) if (own := folder_of(model))}
    folders |= {run.account_id: RunFolder(run.private.parent)} if run else {}
    named = Account(config.account) if config.account else None
    for account_id in paid_by:
        if found := catch_up_account(folders.get(account_id), account_id, named):
            return replace(config, account=str(found.folder))
    if not paid_by or (config.disjoint_units and run is None):
        return config
    other = "" if run else " If this is another data set, with none of the model's units, add --disjoint-units."
    raise UserError(
        "An account paid for the model, and its cap holds only if it pays for these scores too. Nothing was spent. "
        f"Name that account with --account.{other}"
    )


def _checked_units(task: str, held_out: HeldOut, job: Job) -> ScoredUnits:
    records, training = held_out.records, held_out.training
    units = ScoredUnits.held_out(records, [task], training) if training else ScoredUnits(records, [task])
    if job.is_per_unit:
        records, _ = job.admit(units.scored_rows(), None, ONE_PROCESS)
        units = ScoredUnits(records, [task])
    rows = row_checks.first_rows(records)
    faults = row_checks.find_unreadable(records, rows)
    row_checks.require_mostly_readable(records, faults, len(rows))
    refuse(row_checks.burned_in_refusals(records, faults), records.accepted)
    return units
