"""`DPTrainer`: a whole run, from settings to an exported model."""

import json
import logging
import math
import shutil
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import GeneralTracker
from peft import LoraConfig

from dpclip.config import DPConfig
from dpclip.config.file import read_run_settings
from dpclip.config.model import pinned_loading
from dpclip.data.checks import charged_data
from dpclip.data.hashing import StartupCache
from dpclip.data.run_files import settings_of
from dpclip.data.sources import Data
from dpclip.evaluation.metrics import Scores
from dpclip.evaluation.report import Evaluation, TrainingSummary, write_report
from dpclip.evaluation.scorer import PrivateScorer, Scorer
from dpclip.evaluation.tasks import public_set
from dpclip.methods.moments import pool_file
from dpclip.methods.moments.closed_form import ClosedForm
from dpclip.models import adapters, calibration
from dpclip.models.loading import load_encoder, with_pinned_revision
from dpclip.privacy.mechanism import Mechanism
from dpclip.release import lineage, record
from dpclip.release.push import Pushed
from dpclip.runs import ledger_copies
from dpclip.runs.accounts import with_share
from dpclip.runs.adopted import is_adopted_by
from dpclip.runs.ancestors import with_image_key
from dpclip.runs.folder import RunFolder, require_empty
from dpclip.runs.job import ModelJob
from dpclip.runs.recovery import uncharged
from dpclip.training import auto, checkpoint, export
from dpclip.training.callbacks import Callbacks, Trackers
from dpclip.training.datasets import announce_data, load_data
from dpclip.training.dry_run import dry_run_step
from dpclip.training.engine import Engine, StepLog, epsilon_bound
from dpclip.training.forecast import announce_cpu_time, announce_plan, too_small
from dpclip.training.result import TrainResult
from dpclip.utils.errors import DATA_CODES, Interrupted, UserError, refuse
from dpclip.utils.hub import hub_id_of
from dpclip.utils.launch import start_accelerator, world_of
from dpclip.utils.signals import StopRequest
from dpclip.utils.tensor_files import not_finite

logger = logging.getLogger(__name__)
# A trainer changes its model in place. Another that had seen the model before would not know what is in it.
_LATEST_CLAIM: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


class DPTrainer:
    """Fine-tunes a dual encoder with differential privacy, or a vision encoder on images alone.

    Building a trainer checks the settings, the model and the data, and spends no budget. With several processes, all
    make the same calls.

    Args:
        model: A Hub id, a folder, a transformers model or a `PeftModel`, in place of `args.model`. An object is trained
            in place, and the forward hooks on its towers and layers run.
        args: The run's settings. `output` and a budget are needed. The trainer's `args` has what `method="auto"` chose.
        train_dataset: A `Dataset`, a `DatasetDict` or a source, in place of `args.data`.
        eval_dataset: The same, in place of `args.eval_data`.
        processing_class: The model's processor, if it is not saved beside the weights.
        trackers: Accelerate trackers. They get public values only, after the last step.
        peft_config: A `peft.LoraConfig` in place of dpclip's own adapter.
        callbacks: `transformers.TrainerCallback`s, which see released values only. A run that one stops is still
            charged its whole ε, and stopping on a private score is not covered.

    Raises:
        UserError: For any mistake in those, with the remedy.

    Example:
        args = DPConfig(output="runs/mine", epsilon=8)
        result = DPTrainer("google/siglip-base-patch16-224", args, "pairs.parquet").train()
        print(result.epsilon, result.tuned)
    """

    def __init__(
        self,
        model: Any = None,
        args: DPConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: Data | None = None,
        processing_class: Any = None,
        trackers: Sequence[GeneralTracker] = (),
        peft_config: LoraConfig | None = None,
        callbacks: Sequence[Any] | None = None,
    ) -> None:
        if args is None or args.output is None:
            raise UserError("Name a folder for the run with --output, or with args=DPConfig(output=...).")
        model = args.model if model is None else model
        train_data = args.data if train_dataset is None else train_dataset
        eval_data = args.eval_data if eval_dataset is None else eval_dataset
        if train_data is None:
            raise UserError("Name the training data with --data, or with train_dataset.")
        if args.private_scores and args.disjoint_units and eval_data is not None:
            raise UserError(
                "--disjoint-units speaks for --data, and the base model may have seen the units of --eval-data. "
                "Drop it, or hold out a part of --data with --eval-fraction."
            )
        auto.check_settings(args)
        peft_config = None if peft_config is None else adapters.checked(peft_config)
        self.accelerator = start_accelerator()
        world = self._world = world_of(self.accelerator)
        folder = self._folder = RunFolder.checked(args.output, world, args.resume)
        weakref.finalize(self, folder.remove_scratch)

        # The model, and the settings that follow from it or from the run that is resumed.
        stored = world.on_main(lambda: read_run_settings(folder.config, DPConfig) if folder.ledger.exists() else {})
        loading = pinned_loading(args, model, stored)
        encoder = load_encoder(model, processing_class, args.image_size, any_kind=True, how=loading)
        if (
            stored
            and args.account
            and not stored.get("account")
            and world.on_main(partial(is_adopted_by, folder, args.account))
        ):
            args = replace(args, account=None)  # it keeps its plan, and its ledger charges that account
        ancestors = lineage.ancestors_of(encoder)
        args = with_image_key(_resuming(args, stored) if stored else args, ancestors)
        args = with_share(
            args, world.on_main(lambda: settings_of(folder.private).get("share")) if args.resume else None
        )
        must_gain = args.method == "auto" and encoder.has_text and not stored
        args = self.args = auto.resolved(args, encoder, stored, has_peft_config=peft_config is not None)
        self._trackers = Trackers(args, trackers, folder)
        self._callbacks = Callbacks(callbacks or (), args, self.accelerator)
        self._given_model = encoder.model
        self._claim = _LATEST_CLAIM[encoder.model] = object()
        to_store = replace(with_pinned_revision(args, model, encoder), resume=False)
        job = self._job = ModelJob("train", to_store, encoder, folder, world)

        # The data.
        cache_dir = args.cache_folder or folder.scratch
        self._startup_cache = StartupCache(cache_dir)
        with folder.explaining_format_1():
            records, eval_set = load_data(
                args, train_data, eval_data, cache_dir, encoder.has_text, self._startup_cache, world, job, job.base_run
            )
        held_out = eval_set.records if eval_set else None
        self._charged_data = charged_data(records, held_out, args)
        self._scored_on = hub_id_of(eval_data)

        # The plan, from the exact number of units. It serves only to refuse, until `train` has drawn the count.
        engine = Engine(encoder, records, args, self.accelerator, folder.layer_cache, peft_config, job.ancestors)
        self._engine = engine
        if peft_config and args.freeze and not stored:
            engine.tuning.require_idle_start(args.freeze, peft_config)
        method, sets = engine.method, {"assessment": eval_set, "public_set": public_set(args, cache_dir)}
        self._scorers = {name: Scorer(engine.tuning, data, engine.config, world) for name, data in sets.items() if data}
        is_private = bool(method.score_events)
        self._private_scorer = PrivateScorer(engine.tuning, records, held_out, engine.config, folder, is_private)
        inputs = engine.fingerprints(ancestors)
        engine.require_one_run(inputs)
        job.check_run(method.planned_run(), method.share, len(engine.units), inputs)
        if must_gain and not (isinstance(engine.objective, ClosedForm) and engine.objective.continues):
            refuse(auto.no_gain(method), args.accept)
        self._mechanism: Mechanism | None = None  # once the run is open, and in the main process alone
        self._statement: dict[str, Any] = {}  # the run's public values, beside the mechanism's own
        self._runs_at_start: list[record.Record] = []  # for a checkpoint's header
        self._saved_step = 0
        self._writing: list[Future[None]] = []  # a checkpoint that is written during the next step
        self._has_trained = False
        self._call("on_init_end")

    @property
    def model(self) -> Any:
        """The transformers model. After `train` it is the merged one; a given `PeftModel` keeps its adapter."""
        return self._engine.tuning.encoder.model

    @property
    def processing_class(self) -> Any:
        """The model's processor."""
        return self._engine.tuning.encoder.processor

    def train(self) -> TrainResult:
        """Score the base model, train, score again, and export to `OUTPUT/model`. A trainer trains once.

        Returns:
            The scores and the guarantee.

        Raises:
            Interrupted: On SIGTERM or Ctrl-C, with a checkpoint saved.
        """
        if self._has_trained:
            raise UserError("This trainer has spent its budget. Training again needs a new trainer and --output.")
        self._require_own_model()
        if finished := self._world.on_main(self._load_finished_run):
            self._has_trained = True
            self._engine.follow_main()
            return self._conclude(finished)
        self._check_before_spending()
        self._has_trained = True
        try:
            self._open()
            self._run_steps()
            result = self._score_and_export()
        finally:
            wait(self._writing)
            self._engine.feed.close()
            self._trackers.close()
            self._job.unlock()
        trained = self._conclude(result)
        if self.args.eval_public and trained.tuned:
            self._call("on_evaluate", metrics=dict(trained.tuned))
        self._call("on_train_end")
        return trained

    def evaluate(self) -> Scores:
        """Return the held-out scores of the model as it stands. Choosing a model by private scores costs privacy."""
        if (scorer := self._scorers.get("assessment")) is None:
            raise UserError("There is no evaluation data. Give eval_dataset, or --eval-data.")
        self._require_own_model()
        embeddings = scorer.embeddings()
        return self._world.on_main(lambda: scorer.data.score(embeddings))

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Copy the export to the new folder `output_dir`. `train` has already written it to `OUTPUT/model`."""

        def copy(target: Path) -> None:
            if target.resolve() != self._folder.exported().resolve():
                require_empty(target)
                shutil.copytree(self._folder.model, target, dirs_exist_ok=True)

        self._world.on_main(lambda: copy(Path(output_dir or self._folder.model)))

    def push_to_hub(self, repo: str, *, public: bool = False, accept: Sequence[str] = ()) -> Pushed:
        """Verify the export and push it, as `dpclip push` does.

        Args:
            repo: The Hub id to push to.
            public: Whether that repository may be public.
            accept: The codes of refusals to overrule.
        """
        return self._job.push(repo, public=public, accept=accept)

    def _require_own_model(self) -> None:
        if _LATEST_CLAIM.get(self._given_model) is not self._claim:
            raise UserError(
                "A later trainer was built on this same model object, which it tunes in place. Give each trainer a "
                "model of its own (a name, or a copy.deepcopy), or build each only once the last has finished."
            )

    def _load_finished_run(self) -> dict[str, Any] | None:
        """Return the result of a run that --resume finds finished, and give the model its weights."""
        if not (self.args.resume and self._folder.model.exists()):
            return None
        logger.info("This run had already finished, so nothing more is spent.")
        try:
            header = checkpoint.load(self._folder, self._engine.tuning.state).header
            if header["steps_done"] != header["steps_planned"]:
                raise ValueError("its last checkpoint is gone")
            result = json.loads(self._folder.result.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"There is nothing to resume. The model is in {self._folder.model}.") from error
        self._job.close()
        self._private_scorer.set_blend(result.get("blend"))
        return result

    def _check_before_spending(self) -> None:
        """Decode every image, take a step on synthetic inputs and score the base model. Nothing is spent yet."""
        args, engine, encoder = self.args, self._engine, self._engine.tuning.encoder
        announce_data(engine.units, engine.method.count, args, self._world, self._startup_cache)
        if warning := too_small(engine.method, encoder.has_text):
            logger.warning("%s", warning)
        dry_run_step(engine, args)
        if not self._folder.ledger.exists():  # a resumed run has only a part left, and cannot take cheaper flags
            sizes = [scorer.data.size for scorer in self._scorers.values()]
            scored = sum(images for images, _ in sizes), sum(texts for _, texts in sizes)
            distinct = engine.units.distinct_texts, len(set(engine.units.records.image_keys))
            announce_cpu_time(encoder, args, engine.method, scored, self._world.size, *distinct)
        for scorer in self._scorers.values():
            scorer.embed_base()

    def _open(self) -> None:
        """Pay for the count, plan by it, and bring the engine to where the run stands."""
        engine, job = self._engine, self._job
        engine.require_data()
        check_disk = partial(checkpoint.reserve_room, self._folder, engine.tuning.state, engine.optimizer_slots)
        count = job.open(engine.method.share, engine.method.count, self._charged_data, check_disk)
        engine.plan_for(count)
        if self.accelerator.is_local_main_process:  # a node may have a disk of its own
            self._startup_cache.save()
            self._folder.keep_scratch()
        announce_plan(engine.method, engine.parameter_count, engine.peak_rate, engine.bf16)
        self._world.on_main(self._start_mechanism)
        if self.args.tune != "head":  # the weights change in place, and no ledger goes with them until the end
            lineage.stamp(self.model, [*job.ancestors, record.run_record(self.args, {"private": False})])
            adapters.mark(engine.tuning.encoder.peft_model)

    def _start_mechanism(self) -> None:
        engine, method, folder = self._engine, self._engine.method, self._folder
        with folder.writing():
            ledger = self._job.ledger(folder.ledger)
            if method.takes_budget and (missing := uncharged(folder, ledger.events, self._job.id)):
                logger.warning("%s was behind the run's other files. What they show is charged.", folder.ledger)
                ledger.charge(*missing)
            mechanism = method.mechanism(folder.ledger, self.args.insecure_seed, resume=True)
            self._statement = engine.units.label_set | method.releases
            self._runs_at_start = self._job.records(mechanism.statement() | self._statement)
            if folder.checkpoints:
                header = checkpoint.load(folder, engine.tuning.state, engine.optimizer).header
                engine.steps_done, engine.steps_lost = header["steps_done"], header["steps_lost"]
            self._mechanism, self._saved_step = mechanism, engine.steps_done
            # The moments are stored as they are released, so a crash does not lose their step.
            if method.takes_steps and mechanism.steps_charged is not None:
                self._skip_lost_steps(mechanism.steps_charged)
        if engine.steps_done:
            logger.info("Resuming after step %d of %d.", engine.steps_done, method.steps)
        if engine.steps_lost:
            logger.warning("Steps lost in crashes, which are paid for and not repeated: %d.", engine.steps_lost)
        self._trackers.start()

    def _skip_lost_steps(self, charged: int) -> None:
        engine = self._engine
        if charged < engine.steps_done:
            raise UserError(
                f"{self._folder.ledger} shows {charged} steps, but the checkpoint has {engine.steps_done}. "
                "A ledger must never be rolled back: restore the latest one."
            )
        engine.steps_lost += charged - engine.steps_done
        engine.steps_done = charged
        if charged == engine.method.steps:  # no later step will write the final checkpoint
            self._save()

    def _run_steps(self) -> None:
        engine, world, state = self._engine, self._world, self._callbacks.state
        state.global_step, state.max_steps = world.on_main(lambda: engine.steps_done), engine.method.steps
        self._call("on_train_begin")
        try:
            with self._folder.writing():
                engine.prepare(self._mechanism, self._folder.private, self._job.id)
                world.on_main(self._store_cosines)
                with StopRequest(relayed=world.size > 1, at_once=self._try_to_save) as request:
                    before_step = partial(self._call, "on_step_begin")
                    engine.train(self._mechanism, before_step, partial(self._after_step, request))
                world.on_main(self._store_cosines)
        except UserError:
            self._try_to_save()
            raise

    def _after_step(self, request: StopRequest, log: StepLog) -> None:
        method, world, callbacks = self._engine.method, self._world, self._callbacks
        # Only a checkpoint of all weights is large, and a lost step costs budget.
        every = self.args.checkpoint_every or (10 if self.args.tune == "full" else 1)
        is_due = log.step % every == 0 or log.step == method.steps
        world.on_main(lambda: self._record_step(log, is_due))
        if callbacks:
            state = callbacks.state
            state.global_step, state.epoch = log.step, log.step * method.batch_size / method.units
            epsilon = epsilon_bound(method, log.step) if self.args.insecure_seed is None else math.inf
            logs = {"step": log.step, "epoch": state.epoch, "learning_rate": log.learning_rate, "epsilon": epsilon}
            state.log_history.append(logs)
            self._call("on_step_end")
            self._call("on_log", logs=dict(logs))
        wishes = [request.signal_number, callbacks.control.should_save, callbacks.control.should_training_stop]
        signal, must_save, must_stop = world.gather(torch.tensor([wishes])).amax(0).tolist()
        if signal or must_save:
            callbacks.control.should_save = False
            world.on_main(self._save)
        if is_due or must_save:
            self._call("on_save")
        if must_stop and log.step < method.steps:
            logger.warning("A callback stopped the run after step %d. Its other steps are charged too.", log.step)
            world.on_main(self._stop_early)
            self._engine.follow_main()
        if signal:
            raise Interrupted(signal, f"Saved after step {log.step}. To go on, repeat the command with --resume.")

    def _record_step(self, log: StepLog, saves: bool) -> None:
        # A GPU would stand idle meanwhile. A callback may read the checkpoint, and so may the export.
        is_awaited = self._callbacks or self._world.device.type == "cpu" or log.step == self._engine.method.steps
        has_failed = any(write.done() and write.exception() for write in self._writing)
        self._save(in_background=not is_awaited) if saves or has_failed else self._require_finite()
        with self._folder.writing():
            self._trackers.log_private(log, ledger_copies.of_ledger(self._folder.ledger, self._job.id))

    def _require_finite(self) -> None:
        """The weights follow from released values, so stopping on them reveals nothing."""
        if not_finite(self._engine.tuning.trained.items()):
            raise UserError(
                f"The weights are not finite after step {self._engine.steps_done}, so the run stops and spends no "
                "more. `dpclip export` gives its last checkpoint. Train anew with a lower --learning-rate."
            )

    def _stop_early(self) -> None:
        """Charge the steps that are left: a callback may have chosen this stop from the weights, and so the data."""
        assert self._mechanism is not None
        with self._engine.updating, self._folder.writing():
            self._mechanism.charge_remaining()
            self._engine.steps_done = self._engine.method.steps
            self._save()

    def _save(self, *, in_background: bool = False) -> None:
        """Save the last finished step. Another thread may call this while the next is under way."""
        engine = self._engine
        with engine.updating, self._folder.writing():
            if self._writing and self._writing.pop().exception():  # this one stands in, or shows the same fault
                in_background = False
            if self._saved_step == engine.steps_done:
                return
            self._require_finite()
            if engine.steps_done == engine.method.steps:  # first, since a resumed run does not solve the moments again
                with suppress(OSError):  # the weights matter more, and have their room
                    self._store_cosines()
            header = {"run_id": self._job.id, "runs": self._runs_at_start, "steps_planned": engine.method.steps}
            header |= {"steps_done": engine.steps_done, "steps_lost": engine.steps_lost}
            write = checkpoint.snapshot(self._folder, engine.tuning.state, engine.optimizer, header)

            def finish(step: int = engine.steps_done) -> None:
                write()
                self._saved_step = step

            self._writing.append(ThreadPoolExecutor(1).submit(finish)) if in_background else finish()

    def _try_to_save(self) -> None:
        """Save before a crash or a kill, if this is the main process and the disk allows it."""
        if self._mechanism is not None:
            with suppress(UserError):
                self._save()

    def _store_cosines(self) -> None:
        export.store_cosines(self._folder, self._job.id, self._engine.known_cosines())

    def _score_and_export(self) -> dict[str, Any]:
        world, held_out = self._world, self._scorers.get("assessment")
        stated, private_scores = world.on_main(self._release_private_scores)
        self._engine.follow_main()
        assessed = {name: scorer.assess() for name, scorer in self._scorers.items()}
        evaluation = Evaluation(held_out.data, held_out.before, held_out.after) if held_out else None
        return world.on_main(lambda: self._export(stated, private_scores, evaluation, **assessed))

    def _release_private_scores(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        assert self._mechanism is not None
        method = self._engine.method
        with self._folder.writing():
            return self._private_scorer.release(method.score_events, method.units, self._mechanism.ledger, self._job.id)

    def _export(
        self,
        stated: dict[str, Any],
        private_scores: dict[str, Any] | None,
        evaluation: Evaluation | None,
        assessment: dict[str, Any] | None = None,
        public_set: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        assert self._mechanism is not None
        args, engine, folder = self.args, self._engine, self._folder
        public = evaluation if args.eval_public else None
        refitted = export.refit(engine.tuning, folder, self._job.id, stated.get("blend", 1.0), public)
        runs = self._job.records(self._mechanism.statement() | self._statement | stated | refitted)
        if public_set:
            public_set = public_set | {"dataset": hub_id_of(args.public_eval_data)}
        result = TrainResult(
            model_folder=folder.model,
            privacy=record.statement(runs),
            base=assessment and assessment["baseline"],
            tuned=assessment and assessment["metrics"],
            scores_are_public=args.eval_public,
            steps_lost=engine.steps_lost,
            scored_on=self._scored_on,
            private_scores=private_scores,
            assessment=assessment,
            public_set=public_set,
        )
        engine.tuning.require_frozen_unchanged("Then --resume gives the export, at no further cost.")
        add_pool = partial(pool_file.export, folder.private, engine.tuning, len(runs))
        result = self._job.export(engine.tuning, result, add_pool)
        folder.previous_checkpoint.unlink(missing_ok=True)
        self._trackers.publish(result.public_values())
        summary = TrainingSummary(
            base_model=engine.tuning.encoder.name,
            plan=engine.method.describe(),
            epsilon_after=engine.method.epsilon_after,
            weights=engine.parameter_count,
            optimizer=args.optimizer,
            peak_rate=engine.peak_rate,
            by=args.by,
        )
        write_report(folder.private, summary, result, evaluation)
        return result.to_json()

    def _conclude(self, values: dict[str, Any]) -> TrainResult:
        """Make the model in memory the exported one, which a further trainer may be handed, and push it."""
        self._engine.tuning.merge()
        self._folder.remove_caches()  # in every process: a node may have a disk of its own
        result = TrainResult.from_json(values, self._folder.model)
        calibration.apply(self.model, result.privacy)
        for model in (self.model, self._given_model):
            lineage.stamp(model, record.runs_of(result.privacy))
        self.model.name_or_path = str(self._folder.model.absolute())
        return self._job.push_if_asked(result)

    def _call(self, event: str, **details: Any) -> None:
        optimizer = None if event == "on_init_end" else self._engine.optimizer  # its rate would show the exact count
        shared = {"model": self.model, "processing_class": self.processing_class, "optimizer": optimizer}
        try:
            self._callbacks.call(event, **shared, **details)
        except Exception:
            self._try_to_save()
            raise


def _resuming(args: DPConfig, stored: dict[str, Any]) -> DPConfig:
    """Add the stored --image-key and --accept. A run that is older than --accept began with its data unchecked."""
    accept = tuple(dict.fromkeys([*stored.get("accept", DATA_CODES), *args.accept]))
    return replace(args, image_key=args.image_key or stored["image_key"], accept=accept)
