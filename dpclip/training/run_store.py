"""All that a run keeps on disk, which the main process writes: its ledger, checkpoints, logs and export."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from accelerate.tracking import GeneralTracker
from safetensors import SafetensorError

from dpclip.config import DPConfig
from dpclip.config.file import write_settings
from dpclip.evaluation.assessment import Assessment
from dpclip.methods import Method
from dpclip.privacy.account import Account, Entry
from dpclip.privacy.composition import Run
from dpclip.privacy.count import Count
from dpclip.privacy.events import PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.mechanism import Mechanism
from dpclip.release import record
from dpclip.release.export import export
from dpclip.release.record import Record
from dpclip.runs import ledger_copies
from dpclip.runs.accounts import Payment, place_of, refusing
from dpclip.training import checkpoint, identity, refit
from dpclip.training.engine import Engine, StepLog
from dpclip.training.restored_accounts import charge_account
from dpclip.training.result import TrainResult
from dpclip.training.run_folder import RunFolder
from dpclip.training.scoring import Scorer
from dpclip.training.settlement import Settlement
from dpclip.training.spending import held_out_events, held_out_ledger, uncharged
from dpclip.training.trackers import Trackers
from dpclip.utils.errors import UserError, first_line
from dpclip.utils.files import write_json
from dpclip.utils.hub import is_hub_id
from dpclip.utils.tensor_files import not_finite

logger = logging.getLogger(__name__)
_STEPS_A_CHECKPOINT = {"full": 10}  # otherwise every step: they are small, and a lost step costs budget


class RunStore:
    mechanism: Mechanism | None = None  # from `start` on, in the main process
    ancestors: Sequence[Record] = ()  # the runs that made the base model

    def __init__(self, config: DPConfig, folder: RunFolder, trackers: Sequence[GeneralTracker]) -> None:
        self._config, self._folder = config, folder
        self._trackers = Trackers(config.report_to, trackers, folder.private)
        if config.selective_release and (config.push_to_hub or self._trackers.writes_elsewhere):
            raise UserError(
                "With --selective-release, the time at which a run ends shows how many batches were rejected, and ε "
                "does not cover that. A push or an outside tracker would record it. Drop --push-to-hub and such "
                "trackers, and run `dpclip push` at a time that you fix beforehand."
            )
        self._fingerprints: identity.Fingerprints = {}
        self._stated: dict[str, Any] = {}  # beside the mechanism's statement
        self._private_scores: dict[str, Any] | None = None
        self._runs_at_opening: list[Record] = []  # a checkpoint keeps these, and its export brings them up to date
        self._open = ExitStack()
        self._saved_step = 0
        self.run_id = ""  # in each file that follows from the ledger's releases, so that no other run's is taken

    @contextmanager
    def explaining_format_1(self) -> Iterator[None]:
        """Around reading the data of a run that may be resumed."""
        try:
            yield
        except UserError as error:
            with suppress(OSError, PlanError):
                if Ledger(self._folder.ledger, resume=True).count is None:
                    raise UserError(
                        f"{error}\ndpclip 0.1 started this run. It let one unit change how the others were read, so "
                        "some data is now read differently, or refused. If nothing was changed, that is why the run "
                        f"cannot go on. `dpclip export {self._folder.root} --output FOLDER` still gives its checkpoint."
                    ) from error
            raise

    def check_identity(self, fingerprints: identity.Fingerprints) -> None:
        """Refuse to resume with other data or settings."""
        self._fingerprints = fingerprints
        if self._folder.ledger.exists():
            identity.require_same_settings(self._config, self._folder.config)
            with self.explaining_format_1():
                identity.require_same_inputs(fingerprints, self._folder.config, self._folder.fingerprints)

    def check_account(self, method: Method) -> None:
        """Say early what `open` would refuse, and charge an account that knows less than the run."""
        if (payment := method.payment) is None:
            return
        with refusing():
            if self._folder.model.exists():
                charge_account(self._folder, payment.account)
            elif self._folder.ledger.exists() or self._entry(payment):
                if self._folder.ledger.exists():
                    charge_account(self._folder, payment.account, method.share)
                payment.account.open_entry(identity.run_id(self._folder.fingerprints))
            else:
                payment.account.require_room(method.share)
                logger.info("%s", payment.summary(method.share))

    def _entry(self, payment: Payment | None) -> Entry | None:
        if payment is None or not self._folder.fingerprints.exists():
            return None
        return Account(payment.account.folder).find(identity.run_id(self._folder.fingerprints))

    def earlier_result(self, engine: Engine) -> dict[str, object] | None:
        """The result of a run that `--resume` finds finished. `engine` gets its weights."""
        if not (self._config.resume and self._folder.model.exists()):
            return None
        logger.info("This run had already finished, so nothing more is spent.")
        try:
            self.run_id = identity.run_id(self._folder.fingerprints)
            found = checkpoint.load_weights(engine.tuning, self._folder, self.run_id)
            if found.header["steps_done"] != found.header["steps_planned"]:
                raise ValueError("its last checkpoint is gone")
            result = json.loads(self._folder.result.read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"There is nothing to resume. The model is in {self._folder.model}.") from error
        self._close_entry(engine.method.payment)
        return result

    def open(self, engine: Engine) -> dict[str, Any]:
        """Take the folder and the room that the run needs. Gives the fields of its `Count`, which is paid for now."""
        config, folder, planned, payment = self._config, self._folder, engine.method.count, engine.method.payment
        with writing(folder):
            self._open.callback(folder.claim(resume=config.resume).release)
            if folder.model.exists():
                raise UserError(f"Another run has just finished in {folder.root}.")
            if not folder.ledger.exists() and (entry := self._entry(payment)):  # killed just after its reservation
                Ledger(folder.ledger, count=entry.count)
            self.check_identity(self._fingerprints)
            folder.remove_leftovers()
            self._open.callback(shutil.rmtree, folder.room, ignore_errors=True)
            checkpoint.reserve_room(engine, folder)
            if not folder.ledger.exists():  # the ledger comes last: a folder that has one has these too
                write_settings(replace(config, resume=False), folder.config)
                identity.write_fingerprints(self._fingerprints, folder.fingerprints)
                drawn = planned.drawn(config.insecure_seed)
                if payment:
                    self._reserve(payment, engine.method.share, drawn)
                Ledger(folder.ledger, count=drawn)
            self.run_id, count = identity.run_id(folder.fingerprints), Ledger(folder.ledger, resume=True).count
        # Only a noisy count may differ from the plan's.
        if count and (replace(count, units=planned.units) if count.epsilon else count) != planned:
            raise UserError(f"{folder.ledger} has another count than these settings give. Restore this run's own.")
        return asdict(count or Count(len(engine.units)))  # format 1 published the exact number

    def _reserve(self, payment: Payment, share: float, count: Count) -> None:
        folder = self._folder
        try:
            payment.reserve(share, "train", place_of(folder.root), count, identity.run_id(folder.fingerprints))
        except PlanError:  # another job came first, and the same command must work again
            folder.config.unlink()
            folder.fingerprints.unlink()
            raise

    def _close_entry(self, payment: Payment | None) -> None:
        if payment:
            with refusing():
                charge_account(self._folder, payment.account)  # or it would give back what was spent
                payment.account.close(self.run_id)

    def start(self, engine: Engine) -> None:
        """Bring `engine`, which has planned for the count, to where the run stands."""
        folder, engine.method.ancestors = self._folder, list(map(Run.from_json, self.ancestors))
        with writing(folder):
            ledger = Ledger(folder.ledger, resume=True)
            if payment := engine.method.payment:
                ledger.link_account(payment.book(self.run_id))
            if engine.method.takes_budget and (missing := uncharged(folder, ledger.events, self.run_id)):
                logger.warning("%s was behind the run's other files. What they show is charged.", folder.ledger)
                ledger.charge(*missing)
            self.mechanism = engine.method.mechanism(folder.ledger, self._config.insecure_seed, resume=True)
            self._stated = engine.units.label_set | engine.method.releases | (payment.statement() if payment else {})
            self._runs_at_opening = self._runs()
            # The moments are stored as they are released, so a crash does not lose their step.
            self._catch_up(engine, self.mechanism.steps_charged if engine.method.takes_steps else None)
            self._trackers.start()

    def _runs(self) -> list[Record]:
        assert self.mechanism is not None
        run = record.run_record(self._config, self.mechanism.statement() | self._stated)
        return [*self.ancestors, record.with_own_guarantee(run) if "held_out_events" in run else run]

    def _catch_up(self, engine: Engine, charged: int | None) -> None:
        if self._folder.checkpoints:
            checkpoint.load(engine, self._folder, self.run_id)
        self._saved_step = engine.steps_done
        lost = 0 if charged is None else charged - engine.steps_done
        if lost < 0:
            raise UserError(
                f"{self._folder.ledger} shows {charged} steps, but the checkpoint has {engine.steps_done}. "
                "A ledger must never be rolled back: restore the latest one."
            )
        engine.steps_done += lost
        engine.steps_lost += lost
        if lost and engine.steps_done == engine.method.steps:  # no later step will write the final checkpoint
            self.save(engine)
        if engine.steps_done:
            logger.info("Resuming after step %d of %d.", engine.steps_done, engine.method.steps)
        if engine.steps_lost:
            logger.warning("Steps lost in crashes, which are paid for and not repeated: %d.", engine.steps_lost)

    def charge_remaining(self, engine: Engine) -> None:
        """End the run here. When it stops may follow from the data, so only the ε of all its steps holds."""
        assert self.mechanism is not None
        with engine.updating, writing(self._folder):
            self.mechanism.charge_remaining()
            engine.steps_done = engine.method.steps
            self.save(engine)

    def note_step(self, engine: Engine, log: StepLog) -> bool:
        """True if it saved a checkpoint."""
        every = self._config.checkpoint_every or _STEPS_A_CHECKPOINT.get(self._config.tune, 1)
        _require_finite(engine)
        if is_due := log.step % every == 0 or log.step == engine.method.steps:
            self.save(engine)
        with writing(self._folder):
            self._trackers.log_private(log, ledger_copies.of_ledger(self._folder.ledger, self.run_id))
        return is_due

    def save(self, engine: Engine) -> None:
        """The last finished step. Another thread may call this while the next is under way."""
        with engine.updating, writing(self._folder):
            if self._saved_step != engine.steps_done:
                _require_finite(engine)
                if engine.steps_done == engine.method.steps:  # first, since no later sitting solves the moments
                    with suppress(OSError):  # the weights matter more, and have their room
                        refit.note_cosines(engine, self._folder, self.run_id)
                accounts = {"run_id": self.run_id, "runs": self._runs_at_opening}
                checkpoint.save(
                    engine, self._folder, accounts, ledger_copies.of_ledger(self._folder.ledger, self.run_id)
                )
                self._saved_step = engine.steps_done

    def rescue(self, engine: Engine) -> None:
        """Save if that is possible, when the run may be about to end. In any process."""
        if self.mechanism is not None:
            with suppress(UserError):
                self.save(engine)

    def note_cosines(self, engine: Engine) -> None:
        with writing(self._folder):
            refit.note_cosines(engine, self._folder, self.run_id)

    def note_refit(self, engine: Engine, held_out: Scorer | None) -> None:
        """After `settle` and the scores."""
        self._stated |= refit.fitted(engine, self._folder, self.run_id, self._stated.get("blend", 1.0), held_out)

    def settle(self, settlement: Settlement) -> None:
        """After the last step."""
        assert self.mechanism is not None
        folder, ledger = self._folder, self.mechanism.ledger
        with writing(folder):
            if ledger and self._config.private_scores and self._config.account is None:
                ledger = held_out_ledger(folder, ledger)
            blend, self._private_scores = settlement.settle(ledger, self.run_id)
            if events := held_out_events(folder):
                self._stated["held_out_events"] = [event.to_json() for event in events]
        if self._private_scores and "zeroshot" in self._private_scores["n"]:
            self._stated["class_names_from"] = "--labels" if self._config.labels else "ClassLabel"
        self._stated |= {} if blend is None else {"blend": blend}

    def finish(
        self,
        engine: Engine,
        scored_on: str | None,
        assessment: Assessment | None = None,
        public_set: Assessment | None = None,
    ) -> dict[str, object]:
        """Export the model, and give the result as JSON."""
        config, folder, privacy = self._config, self._folder, record.statement(self._runs())
        base, tuned = (assessment and assessment[name] for name in ("baseline", "metrics"))
        if public_set:
            source = str(config.public_eval_data)
            public_set = public_set | {"dataset": source if is_hub_id(source) else None}
        result = TrainResult(folder.model, privacy, base, tuned, config.eval_public, engine.steps_lost, scored_on)
        result = replace(result, private_scores=self._private_scores, assessment=assessment, public_set=public_set)
        engine.tuning.require_frozen_unchanged("Then --resume gives the export, at no further cost.")
        shutil.rmtree(folder.room, ignore_errors=True)
        with writing(folder), folder.staging_model() as draft:
            export(engine.tuning, privacy, draft, config.license, result.published())
            write_json(folder.result, result.to_json())
        folder.previous_checkpoint.unlink(missing_ok=True)
        self._close_entry(engine.method.payment)
        self._trackers.publish(result.public_values())
        return result.to_json()

    def close(self) -> None:
        self._trackers.close()
        self._open.close()


def _require_finite(engine: Engine) -> None:
    """The weights follow from released values, so stopping on them reveals nothing."""
    if not_finite(engine.tuning.trained.items()):
        raise UserError(
            f"The weights are not finite after step {engine.steps_done}, so the run stops and spends no more. "
            "`dpclip export` gives its last checkpoint. Train anew with a lower --learning-rate."
        )


@contextmanager
def writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except PlanError as error:
        raise UserError(str(error)) from error
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write to {folder.root} ({first_line(error)}). The ledger and the last checkpoint are whole: "
            "free some space, then repeat the command with --resume."
        ) from error
