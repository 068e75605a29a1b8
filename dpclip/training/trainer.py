"""`DPTrainer`: a whole run, from settings to an exported model."""

import logging
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker

from dpclip.config import DPConfig
from dpclip.config_file import write_settings
from dpclip.data.sources import Data
from dpclip.device import start_accelerator
from dpclip.errors import UserError
from dpclip.evaluation.metrics import Scores
from dpclip.evaluation.tasks import Embeddings
from dpclip.files import write_json
from dpclip.methods import METHODS
from dpclip.models.loading import load_encoder
from dpclip.privacy.mechanism import Mechanism
from dpclip.release.export import export
from dpclip.tables import comparison
from dpclip.training.datasets import load_data
from dpclip.training.forecast import announce_cpu_time
from dpclip.training.learner import Learner
from dpclip.training.progress import Progress, announce_plan
from dpclip.training.result import TrainResult
from dpclip.training.run_folder import RunFolder
from dpclip.training.trackers import Trackers

logger = logging.getLogger(__name__)


class DPTrainer:
    """Fine-tunes CLIP or SigLIP with differential privacy.

    Building a trainer checks the settings, the model and the data, and raises `UserError` before any
    budget is spent. `model`, `train_dataset` and `eval_dataset` take the place of `args.model`, `args.data`
    and `args.eval_data`, and may be objects. A model object is trained in place. `trackers` are Accelerate
    trackers, which get public values only, after the last step.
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
        self._folder = RunFolder(args.output)
        self._trackers = Trackers(args.report_to, trackers, self._folder.private)
        self._remove_scratch = weakref.finalize(self, self._folder.remove_scratch)
        self._frozen_eval: Embeddings | None = None

        encoder = load_encoder(args.model if model is None else model, processing_class, args.image_size)
        cache_dir = Path(args.cache_dir).expanduser() if args.cache_dir else self._folder.scratch
        eval_data = args.eval_data if eval_dataset is None else eval_dataset
        records, self._eval_set = load_data(args, train_data, eval_data, cache_dir)
        self._learner = Learner(encoder, records, args, self.accelerator)

    @property
    def model(self) -> Any:
        """The transformers model. After `train` it is the merged one."""
        return self._learner.tuning.encoder.model

    @property
    def processing_class(self) -> Any:
        return self._learner.tuning.encoder.processor

    def train(self) -> TrainResult:
        """Score the base model, train, export to `OUTPUT/model`, and score again. A trainer trains once."""
        learner = self._learner
        if learner.steps_done:
            raise UserError("This trainer has spent its budget. Training again needs a new trainer and --output.")
        announce_plan(learner)
        scored = self._eval_set.size if self._eval_set else (0, 0)
        announce_cpu_time(learner.tuning.encoder, self.args, learner.method, scored)
        base = self.evaluate() if self._eval_set else None

        self._folder.claim()
        write_settings(self.args, self._folder.config)
        mechanism = learner.method.mechanism(self._folder.ledger, self.args.insecure_seed)
        self._run_steps(mechanism)

        tuned = self.evaluate() if self._eval_set else None
        privacy = {"method": self.args.method, "unit": "image", **mechanism.statement()}
        published = (base, tuned) if base and tuned and self.args.eval_public else None
        with self._folder.staging_model() as folder:
            export(learner.tuning, privacy, comparison(*published) if published else None, folder)
        self._frozen_eval = None  # the maps are in the model now
        result = TrainResult(self._folder.model, privacy, base, tuned, self.args.eval_public)
        write_json(self._folder.private / "result.json", result.to_json())
        self._remove_scratch()
        self._trackers.finish(result.public_values())
        return result

    def evaluate(self) -> Scores:
        """The scores of the model as it stands. Choosing a model by private scores costs privacy."""
        if self._eval_set is None:
            raise UserError("There is no evaluation data. Give eval_dataset, or --eval-data.")
        tuning = self._learner.tuning
        embeddings = self._frozen_eval or self._eval_set.embed(tuning.encoder, self._learner.micro_batch)
        if tuning.head_maps:
            self._frozen_eval = embeddings
        return self._eval_set.score(embeddings.mapped(tuning.through_head))

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Copy the export to a new folder. `train` has already written it to `OUTPUT/model`."""
        if not self._folder.model.is_dir():
            raise UserError("There is no tuned model yet. Call train() first.")
        if output_dir is None or Path(output_dir).resolve() == self._folder.model.resolve():
            return
        if Path(output_dir).is_file() or any(Path(output_dir).glob("*")):
            raise UserError(f"{output_dir} is not empty, and nothing is overwritten. Choose a new folder.")
        shutil.copytree(self._folder.model, output_dir, dirs_exist_ok=True)

    def _run_steps(self, mechanism: Mechanism) -> None:
        learner, dropped, zeroed = self._learner, 0, 0
        self._trackers.start()
        progress = Progress(learner.method, seeded=self.args.insecure_seed is not None)
        with progress.bar:
            for step in range(1, learner.method.steps + 1):
                progress.start_step(step)
                log = learner.step(mechanism, progress.advance)
                progress.end_step(log)
                self._trackers.log_private(log)
                dropped, zeroed = dropped + log.dropped_pairs, zeroed + log.zeroed_terms
        if unreadable := sorted(learner.units.unreadable_rows):
            logger.warning("%d images were unreadable and left out, as in rows %s.", len(unreadable), unreadable[:10])
        if dropped or zeroed:
            logger.warning("%d drawn pairs and %d groups were unusable, and left out of their steps.", dropped, zeroed)
