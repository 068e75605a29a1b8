"""A sweep that an account pays for: its candidates share one reservation, and are scored privately."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

from dpclip.comparison.summary import PaidComparison
from dpclip.comparison.sweep import Sweep
from dpclip.comparison.trials import Trial
from dpclip.data.overlap import record_units
from dpclip.evaluation.private import MAIN_SCORES, ScoredUnits, main_task, public_tasks
from dpclip.evaluation.private_run import embed_sample, private_embedder
from dpclip.methods import METHODS
from dpclip.privacy.account import Account
from dpclip.privacy.composition import Run, stated
from dpclip.privacy.count import Count
from dpclip.privacy.entries import HELD_OUT
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import plan_scores
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import release_count, release_scores
from dpclip.runs.accounts import refusing
from dpclip.runs.ancestors import check_base
from dpclip.runs.recovery import require_sweep_recorded
from dpclip.training.datasets import announce_unreadable
from dpclip.training.dry_run import dry_run_step
from dpclip.training.engine import Engine
from dpclip.utils.errors import UserError
from dpclip.utils.signals import holding_signals

logger = logging.getLogger(__name__)
_SCORES_SHARE = 0.2  # of the sweep's


class PaidSweep:
    """The `trials` of `sweep` as one job. Building one spends nothing. Every process makes the same calls."""

    @refusing()
    def __init__(self, sweep: Sweep, trials: list[Trial]) -> None:
        config, units, held_out = sweep.config, len(sweep.untrained.units), sweep.eval_set.records
        self._sweep, self._world, self._random = sweep, sweep.world, RandomStream("scores")
        self._job = sweep.job
        self._task = main_task(public_tasks(held_out, config), sweep.records)
        self._units = ScoredUnits.held_out(held_out, [self._task], sweep.records)
        payment = self._job.payment
        assert payment is not None
        self._count = Count.planned(units, config.declared_units, payment.nominal_epsilon, None)
        room, cap, self._share = payment.room(self._count.epsilon), payment.account.cap, payment.share_for()
        assert room is not None
        stages = ["count", *["scores"] * (1 + len(trials))]
        self._events = plan_scores(stages, None, cap.delta, payment.held_out_room or room.part(_SCORES_SHARE))
        each = room.size * (1 if cap.per_unit else 1 - _SCORES_SHARE) / len(trials) / cap.room.size
        self._trials = [replace(one, config=replace(one.config, epsilon=None, share=each)) for one in trials]
        for trial in self._trials:  # planning refuses what does not fit
            METHODS[trial.config.method](trial.config, units)
        sweep.identity["candidates"] = [trial.flags for trial in self._trials]
        # The account's cap stands for the events, but an ancestor may have been paid for outside it.
        planned = Run(True, None, False, cap.delta, (*self._events.values(),))
        self._stored, self._privacy = self._world.on_main(lambda: self._check(planned, units))
        logger.info("Each of %d candidates gets %.1f%%.", len(trials), 100 * each)
        for trial in {trial.label: trial for trial in self._trials}.values():
            with closing((engine := sweep.engine(trial.config)).feed):
                dry_run_step(engine, trial.config)
        announce_unreadable(sweep.records, self._world)

    @refusing()
    def _check(self, planned: Run, units: int) -> tuple[dict[str, Any], dict[str, Any]]:
        job, config = self._job, self._sweep.config
        check_base(self._sweep.encoder, config)
        job.require_one_column([self._sweep.records, self._units.records])
        stored = self._sweep.load({"entry": job.id})
        require_sweep_recorded(Account(str(config.account)), stored)
        together = stated(job.check(planned, self._share, units))
        return stored, job.statement | {name: together.get(name) for name in ("private", "epsilon", "delta")}

    def run(self) -> PaidComparison:
        """Train and score the candidates that are left. One that a crash cut short is paid for, and left out."""
        world = self._world
        self._stored, units = world.on_main(self._open)
        for number, trial in enumerate(self._trials, start=1):
            if len(self._stored["runs"]) < number:
                self._try(f"candidate-{number}", trial, Count(units, "declared"))
                self._stored = world.on_main(lambda: self._stored)
        world.on_main(self._job.close)
        base, runs = self._stored["base"], self._stored["runs"]
        return PaidComparison(MAIN_SCORES[self._task], base, runs, self._sweep.folder.private, self._privacy)

    @refusing()
    def _open(self) -> tuple[dict[str, Any], int | None]:
        """Reserve the share and score the base model, unless that is done. Also returns the published N."""
        sweep, job, stored = self._sweep, self._job, self._stored
        if not (job.entry or "base" in stored):
            sweep.save(stored)
            record_units(sweep.folder.private, [sweep.records, self._units.records], None)
            try:
                job.reserve(self._share, self._count)
            except UserError:  # another job came first, and the same command must work again
                sweep.folder.comparison.unlink()
                raise
        if len(stored["runs"]) == len(self._trials):
            return stored, None
        count = Account(str(sweep.config.account)).open_entry(job.id).count
        if "base" not in stored:
            ledger, stored["base"] = self._held_out_ledger or self._ledger("base"), {"score": None, "interval": None}
            if not ledger.events:
                stored["held_out"] = release_count(len(self._units), self._events["count"], ledger, self._random)
                self._score(sweep.untrained, ledger, stored["base"])
            sweep.save(stored)
        return stored, count.units if count else None

    def _try(self, name: str, trial: Trial, count: Count) -> None:
        world, engine = self._world, self._sweep.engine(trial.config)
        path = self._sweep.folder.scratch / name / "ledger.json"
        run = {"label": trial.label, "rate": trial.rate_factor, "flags": trial.flags, "score": None, "interval": None}
        self._stored["runs"].append(run)
        with closing(engine.feed), refusing():
            dry_run_step(engine, trial.config)
            engine.plan_for(count)
            if world.on_main(lambda: bool(self._ledger(name).events)):
                logger.warning("A crash lost %s, which is paid for and not repeated.", trial.flags)
            else:
                mechanism = engine.method.mechanism(path, None, resume=True) if world.is_main else None
                engine.prepare(mechanism, path.parent)
                engine.train(mechanism, title=trial.label)
                world.on_main(lambda: self._score(engine, self._held_out_ledger or Ledger(path, resume=True), run))
        world.on_main(lambda: self._sweep.save(self._stored))

    @cached_property
    def _held_out_ledger(self) -> Ledger | None:
        """That of all the scores, where the held-out units pay for those alone."""
        return self._ledger(HELD_OUT) if self._job.is_per_unit else None

    def _ledger(self, name: str) -> Ledger:
        """A new file, with whatever the account shows under this name."""
        (folder := self._sweep.folder.scratch / name).mkdir()
        return self._job.ledger(folder / "ledger.json", name)

    @refusing()
    def _score(self, engine: Engine, ledger: Ledger, into: dict[str, Any]) -> None:
        about = self._stored.get("held_out", engine.method.units)
        models = [private_embedder(engine.tuning, engine.config)]
        sample, tasks = embed_sample(self._units, [self._task], about, engine.config.eval_limit, models, self._random)
        with holding_signals():
            [scores] = release_scores(tasks, sample.galleries, self._events["scores"], ledger, self._random)
            score = scores[MAIN_SCORES[self._task]]
            into |= {"score": score.value, "interval": [*score.interval]}
            self._sweep.save(self._stored)
