"""The main process's charge of a run's folder: its ledger, checkpoints, logs and export."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from accelerate.tracking import GeneralTracker
from safetensors import SafetensorError

from dpclip.config import DPConfig
from dpclip.config.file import write_settings
from dpclip.errors import UserError, first_line
from dpclip.evaluation.metrics import Scores
from dpclip.files import write_json
from dpclip.privacy.events import PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.mechanism import Mechanism
from dpclip.release import record
from dpclip.release.export import export
from dpclip.release.record import Record
from dpclip.training import checkpoint, identity
from dpclip.training.learner import Learner, StepLog
from dpclip.training.result import TrainResult
from dpclip.training.run_folder import RunFolder
from dpclip.training.trackers import Trackers

logger = logging.getLogger(__name__)
_STEPS_A_CHECKPOINT = {"full": 10}  # otherwise every step: they are small, and a lost step costs budget


class Keeper:
    mechanism: Mechanism | None = None  # from `open` on, in the main process
    ancestors: Sequence[Record] = ()  # the runs that made the base model

    def __init__(self, config: DPConfig, folder: RunFolder, trackers: Sequence[GeneralTracker]) -> None:
        self._config, self._folder = config, folder
        self._trackers = Trackers(config.report_to, trackers, folder.private)
        self._fingerprints: dict[str, str] = {}
        self._runs_at_opening: list[Record] = []  # a checkpoint keeps these, and its export brings them up to date
        self._open = ExitStack()
        self._saved_step = 0
        self._run_id = ""  # in each file that follows from the ledger's releases, so that no other run's is taken

    def check_identity(self, fingerprints: dict[str, str]) -> None:
        """Refuse to resume with other data or settings."""
        self._fingerprints = fingerprints
        if self._folder.ledger.exists():
            identity.require_same_run(self._config, self._fingerprints, self._folder.config, self._folder.fingerprints)

    def earlier_result(self, learner: Learner) -> dict[str, object] | None:
        """The result of a run that `--resume` finds finished. `learner` gets its weights."""
        if not (self._config.resume and self._folder.model.exists()):
            return None
        logger.info("This run had already finished, so nothing more is spent.")
        try:
            checkpoint.load(learner, self._folder.checkpoint, identity.run_id(self._folder.fingerprints))
            return json.loads(self._folder.result.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"There is nothing to resume. The model is in {self._folder.model}.") from error

    def open(self, learner: Learner) -> None:
        """Take the folder, and bring `learner` to where the run stands."""
        config, folder = self._config, self._folder
        with _writing(folder):
            self._open.callback(folder.claim(resume=config.resume).release)
            if folder.model.exists():
                raise UserError(f"Another run has just finished in {folder.root}.")
            self.check_identity(self._fingerprints)
            folder.remove_leftovers()
            resuming = folder.ledger.exists()
            if not resuming:  # the ledger comes last: a folder that has one has these too
                write_settings(replace(config, resume=False), folder.config)
                identity.write_fingerprints(self._fingerprints, folder.fingerprints)
            self._run_id = identity.run_id(folder.fingerprints)
            self.mechanism = learner.method.mechanism(folder.ledger, config.insecure_seed, resume=resuming)
            self._runs_at_opening = self._runs()
            if resuming:
                self._catch_up(learner, self.mechanism.steps_charged)
            self._trackers.start()

    def _runs(self) -> list[Record]:
        assert self.mechanism is not None
        return [*self.ancestors, record.own_run(self._config, self.mechanism.statement())]

    def _catch_up(self, learner: Learner, charged: int | None) -> None:
        if self._folder.checkpoint.exists():
            checkpoint.load(learner, self._folder.checkpoint, self._run_id)
        lost = 0 if charged is None else charged - learner.steps_done
        if lost < 0:
            raise UserError(
                f"{self._folder.ledger} shows {charged} steps, but the checkpoint has {learner.steps_done}. "
                "A ledger must never be rolled back: restore the latest one."
            )
        learner.steps_done += lost
        learner.steps_lost += lost
        if lost and learner.steps_done == learner.method.steps:  # no later step will write the final checkpoint
            self.save(learner)
        logger.info("Resuming after step %d of %d.", learner.steps_done, learner.method.steps)
        if learner.steps_lost:
            logger.warning("Steps lost in crashes, which are paid for and not repeated: %d.", learner.steps_lost)

    def prepare(self, learner: Learner) -> None:
        """In every process."""
        with _writing(self._folder):
            learner.prepare(self.mechanism, self._folder.private, self._run_id)

    def step(self, learner: Learner, on_progress: Callable[[float], object]) -> StepLog:
        with _writing(self._folder):
            return learner.step(self.mechanism, on_progress)

    def note_step(self, learner: Learner, log: StepLog) -> None:
        every = self._config.checkpoint_every or _STEPS_A_CHECKPOINT.get(self._config.tune, 1)
        if log.step % every == 0 or log.step == learner.method.steps:
            self.save(learner)
        with _writing(self._folder):
            self._trackers.log_private(log)

    def save(self, learner: Learner) -> None:
        if self._saved_step != learner.steps_done:
            with _writing(self._folder):
                charges = sum(event.steps for event in Ledger(self._folder.ledger, resume=True).events)
                accounts = {"run_id": self._run_id, "runs": self._runs_at_opening, "charges": charges}
                checkpoint.save(learner, self._folder.checkpoint, accounts)
            self._saved_step = learner.steps_done

    def finish(
        self, learner: Learner, base: Scores | None, tuned: Scores | None, scored_on: str | None = None
    ) -> dict[str, object]:
        """Export the model, and give the result as JSON."""
        config, folder, privacy = self._config, self._folder, record.statement(self._runs())
        result = TrainResult(folder.model, privacy, base, tuned, config.eval_public, learner.steps_lost, scored_on)
        with _writing(folder), folder.staging_model() as draft:
            export(learner.tuning, privacy, draft, config.license, result.public_scores(), kind=learner.pairing.card)
            write_json(folder.result, result.to_json())
        self._trackers.publish(result.public_values())
        return result.to_json()

    def close(self) -> None:
        self._trackers.close()
        self._open.close()


@contextmanager
def _writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except PlanError as error:
        raise UserError(str(error)) from error
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write to {folder.root} ({first_line(error)}). The ledger and the last checkpoint are whole: "
            "free some space, then repeat the command with --resume."
        ) from error
