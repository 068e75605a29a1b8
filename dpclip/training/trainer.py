"""`DPTrainer`: a whole run, from settings to an exported model."""

import logging
import math
import shutil
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import GeneralTracker

from dpclip.config import DPConfig
from dpclip.data.sources import Data
from dpclip.device import start_accelerator, world_of
from dpclip.errors import Interrupted, UserError
from dpclip.evaluation.metrics import Scores
from dpclip.evaluation.tasks import Embeddings
from dpclip.hub import is_hub_id
from dpclip.interrupts import StopRequest
from dpclip.methods import METHODS
from dpclip.models.image_encoder import load_any_encoder
from dpclip.privacy.count import Count
from dpclip.release import lineage, record
from dpclip.release.push import Pushed, check_destination, push
from dpclip.report import Evaluation, write_report
from dpclip.training import identity
from dpclip.training.datasets import load_data
from dpclip.training.engine import Engine
from dpclip.training.pairings import pairing_of
from dpclip.training.progress import Progress, announce_plan, announce_steps
from dpclip.training.rehearsal import rehearse
from dpclip.training.result import TrainResult
from dpclip.training.run_folder import RunFolder, require_empty
from dpclip.training.run_store import RunStore
from dpclip.training.scoring import Scorer

logger = logging.getLogger(__name__)
# A trainer changes its model in place. Another that had seen the model before would not know what is in it.
_LATEST_CLAIM: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


class DPTrainer:
    """Fine-tunes CLIP or SigLIP with differential privacy, or a vision encoder on images alone.

    Building a trainer checks the settings, the model and the data, and raises `UserError` before any
    budget is spent. `model`, `train_dataset` and `eval_dataset` take the place of `args.model`, `args.data`
    and `args.eval_data`, and may be objects. A model object is trained in place. `trackers` are Accelerate
    trackers, which get public values only, after the last step. With several processes, all make the same calls.
    """

    def __init__(
        self,
        model: Any = None,
        args: DPConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: Data | None = None,
        processing_class: Any = None,
        trackers: Sequence[GeneralTracker] = (),
    ) -> None:
        if args is None or args.output is None:
            raise UserError("Name a folder for the run with --output, or with args=DPConfig(output=...).")
        train_data = args.data if train_dataset is None else train_dataset
        if train_data is None:
            raise UserError("Name the training data with --data, or with train_dataset.")
        METHODS[args.method].check(args)
        self.args = args
        self.accelerator = start_accelerator()
        world = self._world = world_of(self.accelerator)
        folder = self._folder = RunFolder(args.output, scratch_name=world.on_main(lambda: uuid.uuid4().hex))
        world.on_main(lambda: folder.check(resume=args.resume))
        if repo := args.push_to_hub:
            world.on_main(lambda: check_destination(repo, public=args.public))
        self._store = RunStore(args, folder, trackers)
        weakref.finalize(self, folder.remove_scratch)
        self._has_trained = False

        encoder = load_any_encoder(args.model if model is None else model, processing_class, args.image_size)
        pairing = pairing_of(encoder)
        pairing.check(args)
        self._claim = _LATEST_CLAIM[encoder.model] = object()
        ancestors = self._store.ancestors = lineage.ancestors_of(encoder)
        cache_dir = args.cache_folder or folder.scratch
        eval_data = args.eval_data if eval_dataset is None else eval_dataset
        self._scored_on = eval_data if isinstance(eval_data, str) and is_hub_id(eval_data) else None
        with self._store.explaining_format_1():
            records, eval_set = load_data(args, train_data, eval_data, cache_dir, pairing)
        self._engine = Engine(encoder, records, args, self.accelerator, folder.layer_cache)
        self._scorer = Scorer(self._engine, eval_set) if eval_set else None
        fingerprints = identity.fingerprints(self._engine, ancestors)
        identity.require_one_run(self._engine, fingerprints)
        world.on_main(lambda: self._store.check_identity(fingerprints))
        world.on_main(self._check_guarantee)

    def _check_guarantee(self) -> None:
        args, method = self.args, self._engine.method
        private = args.insecure_seed is None and math.isfinite(method.epsilon_after(method.steps))
        if not (private and lineage.check_composition(self._store.ancestors, args)) and args.push_to_hub:
            raise UserError("This run would have NO privacy guarantee, so it cannot be pushed. Drop --push-to-hub.")

    @property
    def model(self) -> Any:
        """The transformers model. After `train` it is the merged one."""
        return self._engine.tuning.encoder.model

    @property
    def processing_class(self) -> Any:
        return self._engine.tuning.encoder.processor

    def train(self) -> TrainResult:
        """Score the base model, train, score again, and export to `OUTPUT/model`. A trainer trains once.

        Raises `Interrupted`, with a checkpoint saved, on SIGTERM or Ctrl-C.
        """
        engine, store, world = self._engine, self._store, self._world
        if self._has_trained:
            raise UserError("This trainer has spent its budget. Training again needs a new trainer and --output.")
        self._require_own_model()
        if earlier := world.on_main(lambda: store.earlier_result(engine)):
            self._has_trained = True
            engine.follow_main()
            return self._conclude(earlier)
        announce_plan(engine)
        rehearse(engine)
        scorer = self._scorer
        scored = scorer.data.size if scorer else (0, 0)
        engine.pairing.announce_cpu_time(engine.tuning.encoder, self.args, engine.method, scored, world.size)
        before = scorer.embeddings() if scorer else None
        base = self._score(before)

        self._has_trained = True
        try:
            self._require_data()
            engine.plan_for(Count(**world.on_main(lambda: store.open(engine))))
            announce_steps(engine)
            world.on_main(lambda: store.start(engine))
            if self.args.tune == "full":  # the weights change in place, and no ledger goes with them until the end
                lineage.stamp(self.model, [*store.ancestors, record.own_run(self.args, {"private": False})])
            store.prepare(engine)
            try:
                self._run_steps()
            except UserError:
                store.rescue(engine)
                raise
            after = scorer.embeddings() if scorer else None
            tuned = self._score(after)
            result = world.on_main(lambda: store.finish(engine, base, tuned, self._scored_on))
            evaluation = Evaluation(scorer.data, before, after) if scorer and before and after else None
            finished = TrainResult.from_json(result, self._folder.model)
            world.on_main(lambda: write_report(self._folder.private, engine, finished, evaluation))
        finally:
            engine.objective.pairs.feed.close()
            store.close()
        return self._conclude(result)

    def _conclude(self, values: dict[str, Any]) -> TrainResult:
        self._engine.tuning.merge()
        self._folder.remove_caches()  # in every process: a node may have a disk of its own
        result = TrainResult.from_json(values, self._folder.model)
        # A further trainer may be handed this model, which is the export now and not the base.
        lineage.stamp(self.model, record.runs_of(result.privacy))
        self.model.name_or_path = str(self._folder.model.absolute())
        if self.args.push_to_hub is None:
            return result
        try:
            return replace(result, pushed=self.push_to_hub(self.args.push_to_hub, public=self.args.public).to_json())
        except UserError as error:
            raise UserError(f"{error}\n\nThe training itself is finished.\n{result}") from error

    def push_to_hub(self, repo: str, *, public: bool = False) -> Pushed:
        """Verify the export and push it, as `dpclip push` does."""
        return Pushed.from_json(self._world.on_main(lambda: push(self._exported(), repo, public=public).to_json()))

    def _exported(self) -> Path:
        if not self._folder.model.is_dir():
            raise UserError("There is no tuned model yet. Call train() first, or see `dpclip export` for a checkpoint.")
        return self._folder.model

    def evaluate(self) -> Scores:
        """The scores of the model as it stands. Choosing a model by private scores costs privacy."""
        if self._scorer is None:
            raise UserError("There is no evaluation data. Give eval_dataset, or --eval-data.")
        self._require_own_model()
        return self._score(self._scorer.embeddings()) or {}

    def _require_own_model(self) -> None:
        if _LATEST_CLAIM.get(self.model) is not self._claim:
            raise UserError(
                "A later trainer was built on this same model object, which it tunes in place. Give each trainer a "
                "model of its own (a name, or a copy.deepcopy), or build each only once the last has finished."
            )

    def _score(self, embeddings: Embeddings | None) -> Scores | None:
        return self._world.on_main(lambda: self._scorer and embeddings and self._scorer.data.score(embeddings))

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Copy the export to a new folder. `train` has already written it to `OUTPUT/model`."""
        self._world.on_main(lambda: self._copy_model(Path(output_dir or self._folder.model)))

    def _copy_model(self, target: Path) -> None:
        if target.resolve() != self._exported().resolve():
            require_empty(target)
            shutil.copytree(self._folder.model, target, dirs_exist_ok=True)

    def _require_data(self) -> None:
        """Before a charge. With its images gone, a run would spend everything on empty units."""
        try:
            self._world.on_each(self._engine.units.records.require_reachable)
        except UserError as error:
            raise UserError(f"{error} No more budget is spent. Once it is back, add --resume.") from error

    def _run_steps(self) -> None:
        engine, store, world, dropped, zeroed = self._engine, self._store, self._world, 0, 0
        progress = Progress(engine, shown=world.is_main)
        with progress.bar, StopRequest(relayed=world.size > 1, at_once=partial(store.rescue, engine)) as request:
            while engine.steps_done < engine.method.steps:
                self._require_data()
                progress.start_step(engine.steps_done + 1)
                log = store.step(engine, progress.advance)
                progress.end_step(log)
                dropped, zeroed = dropped + log.dropped_pairs, zeroed + log.zeroed_terms
                world.on_main(partial(store.note_step, engine, log))
                if stop := int(world.gather(torch.tensor([request.signal_number])).max()):
                    world.on_main(lambda: store.save(engine))
                    raise Interrupted(stop, f"Saved after step {log.step}. To go on, repeat the command with --resume.")
        unreadable_here = torch.tensor(list(engine.objective.pairs.feed.unreadable_rows), dtype=torch.long)
        if unreadable := world.gather(unreadable_here).unique().tolist():
            places = "; ".join(map(engine.units.records.place, unreadable[:10]))
            logger.warning("%d images were unreadable and left out, as at: %s.", len(unreadable), places)
        if dropped or zeroed:
            logger.warning(
                "%d drawn pairs and %d clipped terms were unusable, and left out of their steps.", dropped, zeroed
            )
