"""A sweep that an account pays for: its candidates share one reservation, and are scored privately."""

import logging
import uuid
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from dpclip.comparison import storage
from dpclip.comparison.bench import Bench
from dpclip.comparison.summary import PaidComparison
from dpclip.comparison.trials import Trial
from dpclip.config.data import defined_unit, image_key_of
from dpclip.data.overlap import record_units
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.private import MAIN_SCORES, ScoredUnits, main_task, public_tasks
from dpclip.methods import METHODS
from dpclip.privacy.composition import Run, stated, total
from dpclip.privacy.count import Count
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import plan_scores
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import release_count, release_scores
from dpclip.release import lineage
from dpclip.runs.accounts import Payment, place_of, refusing
from dpclip.training.announcements import announce_unreadable
from dpclip.training.dry_run import dry_run_step
from dpclip.training.engine import Engine
from dpclip.training.restored_accounts import require_sweep_recorded
from dpclip.utils.processes import World
from dpclip.utils.signals import holding_signals

logger = logging.getLogger(__name__)
_SCORES_SHARE = 0.2  # of the sweep's


class PaidSweep:
    """Building one checks everything, and spends nothing. Every process makes the same calls."""

    def __init__(self, bench: Bench, trials: list[Trial], payment: Payment, private: Path) -> None:
        config, units = bench.config, len(bench.untrained.units)
        self._bench, self._payment, self._path = bench, payment, private / storage.FILE_NAME
        self._world, self._random = bench.untrained.world, RandomStream("scores")
        held_out = bench.eval_set.records
        self._task = main_task(public_tasks(held_out, config), bench.records)
        self._units = ScoredUnits.held_out(held_out, [self._task], bench.records)
        with refusing():
            self._count = Count.planned(units, config.declared_units, payment.nominal_epsilon, None)
            room, cap = payment.room(self._count.epsilon), payment.account.cap
            assert room is not None
            stages = ["count", *["scores"] * (1 + len(trials))]
            self._events = plan_scores(stages, None, cap.delta, room.part(_SCORES_SHARE))
        self._each = room.size * (1 - _SCORES_SHARE) / len(trials) / cap.room.size
        self._trials = [replace(one, config=replace(one.config, epsilon=None, share=self._each)) for one in trials]
        for trial in self._trials:
            METHODS[trial.config.method](trial.config, units)
        # The account's cap stands for its events, but an ancestor may have been paid for outside it.
        own = Run(True, defined_unit(config), config.disjoint_units, cap.delta, (*self._events.values(),))
        own = replace(own, account=payment.name, image_key=image_key_of(config))
        self._world.on_main(lambda: lineage.check_base(bench.encoder, config))
        lineage.check_composition(ancestors := lineage.ancestors_of(bench.encoder), config, own)
        together = stated(total([*map(Run.from_json, ancestors), own]))
        self._privacy = payment.statement() | {name: together.get(name) for name in ("private", "epsilon", "delta")}
        for trial in {trial.label: trial for trial in self._trials}.values():
            with closing((engine := bench.engine(trial.config)).feed):
                dry_run_step(engine, trial.config)
        announce_unreadable(bench.records, self._world)

    def run(self) -> PaidComparison:
        """A candidate that a crash cut short is paid for, and left out."""
        world = self._world
        self._stored, count = world.on_main(self._open)
        for number, trial in enumerate(self._trials, start=1):
            if len(self._stored["runs"]) < number:
                self._try(f"candidate-{number}", trial, Count(count["units"], "declared"))
                self._stored = world.on_main(lambda: self._stored)
        world.on_main(refusing()(partial(self._payment.account.close, self._stored["entry"])))
        stored, privacy = self._stored, self._privacy
        return PaidComparison(MAIN_SCORES[self._task], stored["base"], stored["runs"], self._path.parent, privacy)

    @refusing()
    def _open(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Reserves the share and scores the base model, unless an earlier sitting has."""
        payment, account = self._payment, self._payment.account
        identity = self._bench.identity | {"candidates": [trial.flags for trial in self._trials]}
        stored = self._stored = storage.resume(self._path, identity, {"entry": uuid.uuid4().hex})
        require_sweep_recorded(account, stored)
        if not (account.find(stored["entry"]) or "base" in stored):
            account.require_room(share := payment.share_for())
            logger.info(
                "%s Each of %d candidates gets %.1f%%.", payment.summary(share), len(self._trials), 100 * self._each
            )
            storage.write(self._path, stored)
            record_units(self._path.parent, [self._bench.records, self._units.records], None)
            payment.reserve(
                share, "compare", place_of(self._bench.config.output), self._count.drawn(None), stored["entry"]
            )
        is_finished = len(stored["runs"]) == len(self._trials)
        entry = None if is_finished else account.open_entry(stored["entry"])
        if "base" not in stored:
            ledger, stored["base"] = self._ledger("base"), {"score": None, "interval": None}
            if not ledger.events:
                stored["held_out"] = release_count(len(self._units), self._events["count"], ledger, self._random)
                self._score(self._bench.untrained, ledger, stored["base"])
            storage.write(self._path, stored)
        return stored, asdict(entry.count) if entry and entry.count else {}

    def _try(self, name: str, trial: Trial, count: Count) -> None:
        world, engine, folder = self._world, self._bench.engine(trial.config), self._bench.scratch / name
        run = {"label": trial.label, "rate": trial.rate_factor, "flags": trial.flags, "score": None, "interval": None}
        self._stored["runs"].append(run)
        with closing(engine.feed), refusing():
            dry_run_step(engine, trial.config)
            engine.plan_for(count)
            if world.on_main(refusing()(lambda: bool(self._ledger(name).events))):
                logger.warning("A crash lost %s, which is paid for and not repeated.", trial.flags)
            else:
                mechanism = (
                    engine.method.mechanism(folder / "ledger.json", None, resume=True) if world.is_main else None
                )
                engine.prepare(mechanism, folder)
                engine.train(mechanism, title=trial.label)
                world.on_main(lambda: self._score(engine, Ledger(folder / "ledger.json", resume=True), run))
        world.on_main(lambda: storage.write(self._path, self._stored))

    def _ledger(self, name: str) -> Ledger:
        """A new file, with whatever the account shows under this name."""
        (folder := self._bench.scratch / name).mkdir()
        ledger = Ledger(folder / "ledger.json")
        ledger.link_account(self._payment.book(self._stored["entry"], name))
        return ledger

    @refusing()
    def _score(self, engine: Engine, ledger: Ledger, into: dict[str, Any]) -> None:
        config, task = replace(engine.config, views=0), self._task
        about = self._stored.get("held_out", engine.method.units)
        sample = self._units.draw([task], about, config.eval_limit, self._random)
        alone = World(engine.world.device)
        embedder = Embedder(
            engine.tuning,
            alone,
            engine.micro_batch,
            config,
            batch_invariant=True,
            workers=config.workers,
            long_text=config.long_text,
        )
        tasks = sample.tasks([sample.embed(embedder)])
        sample.units.records.require_reachable()
        with holding_signals():
            [scores] = release_scores(tasks, sample.galleries, self._events["scores"], ledger, self._random)
            into |= {"score": scores[MAIN_SCORES[task]].value, "interval": [*scores[MAIN_SCORES[task]].interval]}
            storage.write(self._path, self._stored)
