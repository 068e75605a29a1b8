"""`DPTrainer`: a whole run, from settings to an exported model."""

import logging
import math
import shutil
import weakref
from collections.abc import Sequence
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
from dpclip.data.overlap import record_units
from dpclip.data.sources import Data
from dpclip.evaluation.metrics import Scores
from dpclip.evaluation.report import Evaluation, write_report
from dpclip.evaluation.tasks import public_set
from dpclip.models import adapters, calibration
from dpclip.models.loading import load_encoder, with_pinned_revision
from dpclip.privacy.count import Count
from dpclip.release import lineage, record
from dpclip.release.push import Pushed, check_destination, push
from dpclip.training import auto, identity
from dpclip.training.announcements import announce_plan, announce_steps
from dpclip.training.callbacks import Callbacks
from dpclip.training.datasets import load_data
from dpclip.training.dry_run import dry_run_step
from dpclip.training.engine import Engine, StepLog
from dpclip.training.forecast import announce_cpu_time
from dpclip.training.preflight import check_settings, require_fitting
from dpclip.training.progress import epsilon_bound
from dpclip.training.result import TrainResult
from dpclip.training.run_folder import RunFolder, require_empty, scratch_name
from dpclip.training.run_store import RunStore, writing
from dpclip.training.scoring import Scorer
from dpclip.training.settlement import Settlement
from dpclip.utils.devices import start_accelerator, world_of
from dpclip.utils.errors import Interrupted, UserError
from dpclip.utils.hub import is_hub_id
from dpclip.utils.refusals import DATA_CODES, record_accepted, refuse
from dpclip.utils.signals import StopRequest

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
        train_data = args.data if train_dataset is None else train_dataset
        if train_data is None:
            raise UserError("Name the training data with --data, or with train_dataset.")
        check_settings(args)
        peft_config = None if peft_config is None else adapters.checked(peft_config)
        self.accelerator = start_accelerator()
        world = self._world = world_of(self.accelerator)
        folder = self._folder = RunFolder(args.output, world.on_main(partial(scratch_name, args.output)))
        world.on_main(partial(folder.check, resume=args.resume))
        weakref.finalize(self, folder.remove_scratch)
        self._has_trained = False

        model = args.model if model is None else model
        earlier = world.on_main(lambda: read_run_settings(folder.config, DPConfig) if folder.ledger.exists() else {})
        how = pinned_loading(args, model, earlier)
        encoder = load_encoder(model, processing_class, args.image_size, any_kind=True, how=how)
        ancestors = lineage.ancestors_of(encoder)
        args = lineage.with_image_key(_resuming(args, earlier) if earlier else args, ancestors)
        if repo := args.push_to_hub:
            check = partial(check_destination, public=args.public, accept=args.accept, ancestors=ancestors)
            world.on_main(lambda: check(repo, is_resumed=bool(earlier)))
        may_refuse = args.method == "auto" and encoder.has_text and not earlier
        args = self.args = auto.resolved(args, encoder, earlier, has_peft_config=peft_config is not None)
        require_fitting(args, encoder, has_peft_config=peft_config is not None)
        self._store = RunStore(with_pinned_revision(args, model, encoder), folder, trackers)
        is_local_main = self.accelerator.is_local_main_process
        self._callbacks = Callbacks(callbacks or (), args, is_main=world.is_main, is_local_main=is_local_main)
        self._given_model = encoder.model
        self._claim = _LATEST_CLAIM[encoder.model] = object()
        self._store.ancestors, self._base_run = ancestors, lineage.run_of(encoder)
        world.on_main(lambda: lineage.check_base(encoder, args))
        cache_dir = args.cache_folder or folder.scratch
        notes = self._notes = StartupCache(cache_dir)
        eval_data = args.eval_data if eval_dataset is None else eval_dataset
        self._scored_on = eval_data if isinstance(eval_data, str) and is_hub_id(eval_data) else None
        if args.public_eval_data and not encoder.has_text:
            raise UserError("--public-eval-data needs a text tower. Score that set with `dpclip eval probe` instead.")
        with self._store.explaining_format_1():
            records, eval_set = load_data(
                args,
                train_data,
                eval_data,
                cache_dir,
                encoder.has_text,
                notes=notes,
                world=world,
                base_run=self._base_run,
            )
        self._engine = Engine(encoder, records, args, self.accelerator, folder.layer_cache, peft_config)
        sets = {"assessment": eval_set, "public_set": public_set(args, cache_dir)}
        self._scorers = {name: Scorer(self._engine, data, args) for name, data in sets.items() if data}
        if args.private_scores and args.disjoint_units and eval_data is not None:
            raise UserError(
                "--disjoint-units speaks for --data, and the base model may have seen the units of --eval-data. "
                "Drop it, or hold out a part of --data with --eval-fraction."
            )
        self._spent_on = charged_data(records, eval_set.records if eval_set else None, args)
        self._settlement = Settlement(self._engine, eval_set.records if eval_set else None, args, folder)
        fingerprints = identity.fingerprints(self._engine, ancestors)
        identity.require_one_run(self._engine, args, fingerprints)
        world.on_main(lambda: self._store.check_identity(fingerprints))
        world.on_main(self._check_guarantee)
        if may_refuse:
            refuse(auto.no_gain(self._engine.method), args.accept)
        self._call("on_init_end")

    def _check_guarantee(self) -> None:
        args, method = self.args, self._engine.method
        private = args.insecure_seed is None and math.isfinite(method.epsilon_after(method.steps))
        private = private and lineage.check_composition(self._store.ancestors, args, method.planned_run())
        if not private and args.push_to_hub:
            raise UserError("This run would have NO privacy guarantee, so it cannot be pushed. Drop --push-to-hub.")
        self._store.check_account(method)

    @property
    def model(self) -> Any:
        """The transformers model. After `train` it is the merged one; a given `PeftModel` keeps its adapter."""
        return self._engine.tuning.encoder.model

    @property
    def processing_class(self) -> Any:
        return self._engine.tuning.encoder.processor

    def train(self) -> TrainResult:
        """Score the base model, train, score again, and export to `OUTPUT/model`. A trainer trains once.

        Raises `Interrupted`, with a checkpoint saved, on SIGTERM or Ctrl-C.
        """
        args, engine, store, world = self.args, self._engine, self._store, self._world
        if self._has_trained:
            raise UserError("This trainer has spent its budget. Training again needs a new trainer and --output.")
        self._require_own_model()
        if earlier := world.on_main(lambda: store.earlier_result(engine)):
            self._has_trained = True
            if self._settlement.blend and world.is_main:
                self._settlement.blend.set(earlier.get("blend", 1.0))
            engine.follow_main()
            return self._conclude(earlier)
        announce_plan(engine, args, self._notes)
        dry_run_step(engine, args)
        if not self._folder.ledger.exists():  # a resumed run has only a part left, and cannot take cheaper flags
            sizes = [scorer.data.size for scorer in self._scorers.values()]
            scored = sum(images for images, _ in sizes), sum(texts for _, texts in sizes)
            texts = engine.units.distinct_texts
            announce_cpu_time(engine.tuning.encoder, args, engine.method, scored, world.size, texts)
        for scorer in self._scorers.values():
            scorer.note_base()

        self._has_trained = True
        try:
            engine.require_data()
            engine.plan_for(Count(**world.on_main(lambda: store.open(engine))))
            world.on_main(self._keep_private_records)
            if self.accelerator.is_local_main_process:  # a node may have a disk of its own
                self._notes.save()
                self._folder.keep_scratch()
            announce_steps(engine, args)
            world.on_main(lambda: store.start(engine))
            if args.tune != "head":  # the weights change in place, and no ledger goes with them until the end
                lineage.stamp(self.model, [*store.ancestors, record.run_record(args, {"private": False})])
                adapters.mark(engine.tuning.encoder.peft_model)
            self._run_steps()
            world.on_main(lambda: store.settle(self._settlement))
            engine.follow_main()
            assessed = {name: scorer.assess() for name, scorer in self._scorers.items()}
            held_out = self._scorers.get("assessment")
            world.on_main(lambda: store.note_refit(engine, held_out))
            result = world.on_main(lambda: store.finish(engine, self._scored_on, **assessed))
            evaluation = Evaluation(held_out.data, held_out.before, held_out.after) if held_out else None
            finished = TrainResult.from_json(result, self._folder.model)
            world.on_main(lambda: write_report(self._folder.private, engine, finished, evaluation))
        finally:
            engine.feed.close()
            store.close()
        trained = self._conclude(result)
        if args.eval_public and trained.tuned:
            self._call("on_evaluate", metrics=dict(trained.tuned))
        self._call("on_train_end")
        return trained

    def _keep_private_records(self) -> None:
        with writing(self._folder):
            record_accepted(self._folder.private, self.args.accept)
            record_units(self._folder.private, self._spent_on, self._base_run)

    def _conclude(self, values: dict[str, Any]) -> TrainResult:
        self._engine.tuning.merge()
        self._folder.remove_caches()  # in every process: a node may have a disk of its own
        result = TrainResult.from_json(values, self._folder.model)
        calibration.apply(self.model, result.privacy)
        # A further trainer may be handed this model, which is the export now and not the base.
        for model in (self.model, self._given_model):
            lineage.stamp(model, record.runs_of(result.privacy))
        self.model.name_or_path = str(self._folder.model.absolute())
        if self.args.push_to_hub is None:
            return result
        try:
            return replace(result, pushed=self.push_to_hub(self.args.push_to_hub, public=self.args.public).to_json())
        except UserError as error:
            raise UserError(f"{error}\n\nThe training itself is finished.\n{result}") from error

    def push_to_hub(self, repo: str, *, public: bool = False, accept: Sequence[str] = ()) -> Pushed:
        """Verify the export and push it, as `dpclip push` does."""
        send = partial(push, repo=repo, public=public, accept=(*self.args.accept, *accept))
        return Pushed.from_json(self._world.on_main(lambda: send(self._exported()).to_json()))

    def _exported(self) -> Path:
        if not self._folder.model.is_dir():
            raise UserError("There is no tuned model yet. Call train() first, or see `dpclip export` for a checkpoint.")
        return self._folder.model

    def evaluate(self) -> Scores:
        """The scores of the model as it stands. Choosing a model by private scores costs privacy."""
        if (scorer := self._scorers.get("assessment")) is None:
            raise UserError("There is no evaluation data. Give eval_dataset, or --eval-data.")
        self._require_own_model()
        embeddings = scorer.embeddings()
        return self._world.on_main(lambda: scorer.data.score(embeddings))

    def _require_own_model(self) -> None:
        if _LATEST_CLAIM.get(self._given_model) is not self._claim:
            raise UserError(
                "A later trainer was built on this same model object, which it tunes in place. Give each trainer a "
                "model of its own (a name, or a copy.deepcopy), or build each only once the last has finished."
            )

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Copy the export to a new folder. `train` has already written it to `OUTPUT/model`."""
        self._world.on_main(lambda: self._copy_model(Path(output_dir or self._folder.model)))

    def _copy_model(self, target: Path) -> None:
        if target.resolve() != self._exported().resolve():
            require_empty(target)
            shutil.copytree(self._folder.model, target, dirs_exist_ok=True)

    def _run_steps(self) -> None:
        engine, store, state = self._engine, self._store, self._callbacks.state
        state.global_step, state.max_steps = self._world.on_main(lambda: engine.steps_done), engine.method.steps
        self._call("on_train_begin")
        rescue = partial(store.rescue, engine)
        try:
            with writing(self._folder):
                engine.prepare(store.mechanism, self._folder.private, store.run_id)
                self._world.on_main(lambda: store.note_cosines(engine))
                with StopRequest(relayed=self._world.size > 1, at_once=rescue) as request:
                    before_step = partial(self._call, "on_step_begin")
                    engine.train(store.mechanism, before_step, partial(self._after_step, request))
                self._world.on_main(lambda: store.note_cosines(engine))
        except UserError:
            rescue()
            raise

    def _after_step(self, request: StopRequest, log: StepLog) -> None:
        engine, store, world, callbacks = self._engine, self._store, self._world, self._callbacks
        is_saved = world.on_main(lambda: store.note_step(engine, log))
        if callbacks:
            method, state = engine.method, callbacks.state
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
            world.on_main(lambda: store.save(engine))
        if is_saved or must_save:
            self._call("on_save")
        if must_stop and log.step < engine.method.steps:
            logger.warning("A callback stopped the run after step %d. Its other steps are charged too.", log.step)
            world.on_main(lambda: store.charge_remaining(engine))
            engine.follow_main()
        if signal:
            raise Interrupted(signal, f"Saved after step {log.step}. To go on, repeat the command with --resume.")

    def _call(self, event: str, **details: Any) -> None:
        optimizer = None if event == "on_init_end" else self._engine.optimizer  # a forecast's shows the exact count
        shared = {"model": self.model, "processing_class": self.processing_class, "optimizer": optimizer}
        try:
            self._callbacks.call(event, **shared, **details)
        except Exception:
            self._store.rescue(self._engine)
            raise


def _resuming(args: DPConfig, earlier: dict[str, Any]) -> DPConfig:
    """A run keeps its rule for keys and what it accepted. One that stored no `accept` began with its data unchecked."""
    accept = tuple(dict.fromkeys([*earlier.get("accept", DATA_CODES), *args.accept]))
    return replace(args, image_key=args.image_key or earlier["image_key"], accept=accept)
