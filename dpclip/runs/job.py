"""The life cycle of whatever spends: training, prototypes, private scores and comparisons.

1. **Check.** `Job.admit` leaves out the units that cannot pay a per-unit account. `Job.check` refuses what cannot be
   paid for, or cannot be added to the base model's ε. They spend nothing.
2. **Reserve.** `Job.reserve` draws the count, and holds the job's share of its account.
3. **Release.** A mechanism of `privacy/` charges a ledger from `Job.ledger`, and then releases what it paid for.
4. **Record.** `ModelJob.records` states what was spent, after the runs that made the base model.
5. **Export.** `ModelJob.export` writes the model and its card, and `Job.close` frees what was not spent.

A job with a folder is a `ModelJob`. Its `check_run` is step 1, with the checks of a resumed run added, and its `open`
is step 2, with the folder locked and the ledger created.
"""

import logging
import shlex
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from dpclip.config.commands import DPConfig, PrototypeConfig
from dpclip.config.data import DataSettings, defined_unit, image_key_of
from dpclip.config.file import write_settings
from dpclip.data.checks import charged_data
from dpclip.data.keys import digest
from dpclip.data.names import by_name
from dpclip.data.overlap import record_units
from dpclip.data.records import Records
from dpclip.models.encoder import Encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.account import Account, Book
from dpclip.privacy.composition import Guarantee, Run
from dpclip.privacy.count import Count
from dpclip.privacy.entries import Entry
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.roster import Members
from dpclip.release import record
from dpclip.release.card import licence_metadata
from dpclip.release.export import export
from dpclip.release.licences import require_known_licence
from dpclip.release.push import Pushed, check_destination, push
from dpclip.release.record import Record
from dpclip.release.result import RunResult
from dpclip.runs import fingerprints, related
from dpclip.runs.accounts import Payment, account_statement, job_details, refusing
from dpclip.runs.admission import choose_members, read_members, without, write_members
from dpclip.runs.adopted import adopter_of, with_adoption
from dpclip.runs.ancestors import JobConfig, ancestors_for, check_base, folder_of, run_of, total_with_ancestors
from dpclip.runs.folder import RunFolder, record_accepted, staging
from dpclip.runs.recovery import catch_up_account
from dpclip.utils.errors import UserError, listing
from dpclip.utils.files import write_json
from dpclip.utils.processes import World

logger = logging.getLogger(__name__)
Result = TypeVar("Result", bound=RunResult)


class Job:
    """One job's budget, and the account that pays for it, if one does. Only the main process calls its methods.

    Args:
        kind: What an account's history calls it, such as "train".
        config: Its settings, with `image_key` filled in.
        ancestors: The records of the runs that made the model, oldest first.
        place: Where it runs or what it scores, for that history.
    """

    def __init__(self, kind: str, config: JobConfig, ancestors: Sequence[Record], place: object) -> None:
        self.kind, self.config, self.ancestors, self._place = kind, config, list(ancestors), place
        self.id = uuid.uuid4().hex  # of its entry in the account. A job that goes on takes its earlier one.
        self.statement: dict[str, Any] = {}  # the fields that an account decides, from `check` on
        self._members: Members | None = None  # who pays a per-unit account, from `admit` on
        self._earlier_units = [run.get("unit_column") for run in ancestors]
        Payment.of(config)  # refuses another unit or δ than the account's, before any data is read

    @property
    def payment(self) -> Payment | None:
        """Its account, as that stands now."""
        return Payment.of(self.config)

    @property
    def is_per_unit(self) -> bool:
        """Whether its account has a cap for each unit."""
        return bool((payment := self.payment) and payment.account.cap.per_unit)

    @property
    def entry(self) -> Entry | None:
        """Its reservation, once it has one."""
        return payment.account.find(self.id) if (payment := self.payment) else None

    @refusing()
    def admit(self, training: Records, held_out: Records | None, world: World) -> tuple[Records, Records | None]:
        """Return the data without the units that a per-unit account leaves out. Every process calls it."""
        config, payment = self.config, self.payment
        if not (payment and self.is_per_unit):
            return training, held_out
        scored, is_charged = None, False
        if held_out and held_out.columns.unit and isinstance(config, DataSettings) and not config.eval_public:
            scored, is_charged = held_out, len(charged_data(training, held_out, config)) > 1

        @refusing()
        def choose() -> list[str]:
            job = payment.account, payment.share_for(), training, scored
            self._members, left_out = choose_members(
                *job, charges_held_out=is_charged, reserved=self._reserved(), accept=config.accept
            )
            return left_out

        left_out = set(world.on_main(choose))
        return without(training, left_out), without(scored, left_out) if scored else held_out

    def _reserved(self) -> Members | None:
        """The units of a per-unit job that has begun."""
        account = Account(str(self.config.account))
        return account.roster.members(self.id) if account.find(self.id) else None

    def as_run(self, planned: Run) -> Run:
        """Return `planned` with this job's unit and account, and with no guarantee if it is seeded."""
        config, payment = self.config, self.payment
        return replace(
            planned,
            private=planned.private and config.insecure_seed is None,
            unit_column=record.earlier_spelling(defined_unit(config), self._earlier_units),
            image_key=image_key_of(config),
            disjoint=config.disjoint_units,
            account=payment.name if payment else None,
        )

    @refusing()
    def check(self, planned: Run, share: float, units: int, earlier: Sequence[Run] = ()) -> Guarantee | None:
        """Refuse the job if it cannot be paid for or composed with its ancestors.

        Args:
            planned: All that it will spend.
            share: The part of its account's cap that it will reserve.
            units: The exact number of units.
            earlier: What else was released about these units since the ancestors.

        Returns:
            The guarantee of all of those together, or None if there is none.
        """
        guarantee = total_with_ancestors(self.ancestors, earlier, self.as_run(planned))
        if payment := self.payment:
            payment.require_small_delta(units)
            self._check_account(payment, share)
            self.statement = account_statement(payment.account)
        return guarantee

    def require_one_column(self, data: Sequence[Records]) -> None:
        """Refuse another spelling than the account's or an ancestor's, if in `data` it may name another column."""
        own, payment = self.config.unit_column, self.payment
        earlier = [payment and payment.account.unit_column, *self._earlier_units]
        for other in (name for name in earlier if name != own and record.same_unit(name, own)):
            for records in data:
                if len(twins := by_name(records.columns.header, [str(own)])) > 1:
                    raise UserError(
                        f"The account or the base model has {other!r} as its unit, and this data has the columns "
                        f"{listing(twins)}, so {own!r} may be another unit. Nothing was spent. "
                        f"Give --unit-column {shlex.quote(str(other))}, or rename the column that is not the unit."
                    )

    def _check_account(self, payment: Payment, share: float) -> None:
        if self.entry is None:
            payment.account.require_room(share)
            logger.info("%s", payment.summary(share))

    @refusing()
    def reserve(self, share: float, planned: Count | None = None) -> Count | None:
        """Draw the `planned` count, and return it once an account has paid for it and holds `share` for the job."""
        count = planned and planned.drawn(self.config.insecure_seed)
        if payment := self.payment:
            details = job_details(self.kind, self._place, self.config.accept)
            accepts_twins = "key-spelling" in self.config.accept
            payment.account.reserve(Entry(self.id, share, count, details), self._members, accepts_twins=accepts_twins)
        return count

    @refusing()
    def ledger(self, path: Path, book: str = "run") -> Ledger:
        """Open or create the ledger at `path`. Each charge goes first to the account, under the name `book`."""
        ledger = Ledger(path, resume=path.exists())
        if payment := self.payment:
            ledger.link_account(Book(str(payment.account.folder), self.id, book))
        elif ledger.book:  # an account has adopted the run
            ledger.link_account(ledger.book)
        return ledger

    @refusing()
    def close(self, *, is_finished: bool = True) -> None:
        """End the job for good, as `Account.close` does."""
        if payment := self.payment:
            payment.account.close(self.id, is_finished=is_finished)


class ModelJob(Job):
    """A job that has a folder, and exports a model into it. Every process builds it, checks, opens and pushes.

    Args:
        kind: "train" or "prototypes".
        config: The settings to store, with `image_key` filled in.
        encoder: The base model.
        folder: Its folder, which is not written to before `open`.
        world: The processes.
    """

    config: DPConfig | PrototypeConfig

    def __init__(
        self, kind: str, config: DPConfig | PrototypeConfig, encoder: Encoder, folder: RunFolder, world: World
    ) -> None:
        super().__init__(kind, config, ancestors_for(encoder, config), folder.root.absolute())
        self.folder, self.base_run, self._world = folder, run_of(encoder), world
        self._inputs: fingerprints.Fingerprints = {}
        self._notes: dict[str, Any] = {}  # stored with the fingerprints, and never compared
        self._held = ExitStack()
        world.on_main(lambda: self._check_start(encoder))

    def _check_start(self, encoder: Encoder) -> None:
        config, is_resumed = self.config, self.folder.ledger.exists()
        if not is_resumed:  # an older run must go on with the licence that it has
            require_known_licence(config.license, config.accept)
        if repo := config.push_to_hub:
            check_destination(
                repo,
                public=config.public,
                accept=config.accept,
                ancestors=self.ancestors,
                is_resumed=is_resumed,
                licence=licence_metadata(config.license, encoder.name, encoder.commit),
            )
        check_base(encoder, config)
        ids = self._notes["lineage"] = fingerprints.run_ids(folder_of(encoder), len(self.ancestors))
        if ids and encoder.name and not ids[-1]:
            ids[-1] = fingerprints.release_name(Path(encoder.name))

    def admit(self, training: Records, held_out: Records | None, world: World) -> tuple[Records, Records | None]:
        admitted = super().admit(training, held_out, world)
        if admitted[0] is not training:
            self._notes["given_units"] = digest(training.unit_keys)  # for `dpclip eval --run`
        return admitted

    def _reserved(self) -> Members | None:
        self._inputs = {"account": Account(str(self.config.account)).id}
        self._require_same_run()
        has_begun = self.folder.resume and self.folder.ledger.exists()  # and the account may be an older copy
        return super()._reserved() or (read_members(self.folder.members) if has_begun else None)

    def check_run(self, planned: Run, share: float, units: int, inputs: fingerprints.Fingerprints) -> None:
        """`check` the job, and refuse to resume a run whose settings or `inputs` were others."""
        self._inputs = inputs

        def check() -> None:
            self._require_same_run()
            if self.check(planned, share, units) is None and self.config.push_to_hub:
                raise UserError("This run would have NO privacy guarantee, so it cannot be pushed. Drop --push-to-hub.")

        self._world.on_main(check)

    def _require_same_run(self) -> None:
        if self.folder.resume and self.folder.ledger.exists():
            fingerprints.require_same_run(self.folder, self.config, self._inputs)
        if self.folder.resume and self.folder.fingerprints.exists():  # otherwise they are another job's
            self.id = fingerprints.run_id(self.folder)

    def _check_account(self, payment: Payment, share: float) -> None:
        folder, account = self.folder, payment.account
        if not (folder.resume and (folder.ledger.exists() or self.entry)):
            super()._check_account(payment, share)
        elif folder.model.exists():
            catch_up_account(folder, account.id, account)
        else:
            catch_up_account(folder, account.id, account, share)
            account.open_entry(self.id)

    def open(self, share: float, planned: Count, data: Sequence[Records], check_disk: Callable[[], object]) -> Count:
        """Lock the folder and `reserve`, unless the run has begun. `unlock` must follow.

        Args:
            share: The part of its account's cap to reserve.
            planned: The count, before its noise.
            data: What the budget is spent on. Its units are recorded, for later jobs to check against.
            check_disk: Raises if the disk is too full for the job. It is called before anything is spent.

        Returns:
            The published count, which is paid for. A resumed run has its earlier one.
        """
        return Count(**self._world.on_main(lambda: asdict(self._open(share, planned, data, check_disk))))

    def _open(self, share: float, planned: Count, data: Sequence[Records], check_disk: Callable[[], object]) -> Count:
        self.require_one_column(data)
        folder = self.folder
        with folder.writing():
            self._held.callback(folder.claim().release)
            self._require_same_run()
            if not folder.ledger.exists() and (entry := self.entry):  # it was killed just after its reservation
                Ledger(folder.ledger, count=entry.count)
                self._require_same_run()
            folder.remove_leftovers()
            self._held.callback(shutil.rmtree, folder.room, ignore_errors=True)
            check_disk()
            if not folder.ledger.exists():
                self._begin(share, planned)
            count = Ledger(folder.ledger, resume=True).count
            # Only a noisy count may differ from the plan's.
            if count and (replace(count, units=planned.units) if count.epsilon else count) != planned:
                raise UserError(f"{folder.ledger} has another count than these settings give. Restore this run's own.")
            if self._members:
                self._keep_members(self._members)
            record_accepted(folder.private, self.config.accept)
            record_units(folder.private, data, self.base_run)
            self.ledger(folder.ledger)  # from now on it charges the account first
        return count or Count(planned.units)  # format 1 published the exact number

    def _keep_members(self, members: Members) -> None:
        reserved = Job._reserved(self)
        if reserved is None or not members.among(reserved).all():
            raise UserError(f"Another run began in {self.folder.root} with other units. Repeat the command.")
        write_members(self.folder.members, reserved)

    def _begin(self, share: float, planned: Count) -> None:
        """The ledger comes last, so a folder that has one has the settings and the fingerprints too."""
        folder, self.id = self.folder, uuid.uuid4().hex
        write_settings(self.config, folder.config)
        fingerprints.write(folder, self.id, self._inputs | self._notes)
        try:
            count = self.reserve(share, planned)
        except UserError:  # another job came first, and the same command must work again
            folder.config.unlink()
            folder.fingerprints.unlink()
            raise
        Ledger(folder.ledger, count=count)

    def records(self, statement: Mapping[str, Any]) -> list[Record]:
        """Return each run's record, oldest first. `statement` has the public values of this one."""
        own = record.spelt_as_in(self.ancestors, record.run_record(self.config, {**statement, **self.statement}))
        own = record.with_own_guarantee(own) if "held_out_events" in own else own
        return with_adoption([*self.ancestors, own], self.folder)

    def export(self, tuning: Tuning, result: Any, add: Callable[[Path], object] | None = None, **card: Any) -> Any:
        """Write the model folder, whole or not at all, and then `close`.

        Args:
            tuning: The model.
            result: A `RunResult`. Its `privacy` and `published` scores go into the release, and all into `private/`.
            add: Writes further public files into the folder that it is given.
            **card: Further public values for the card.

        Returns:
            `result`, with all that the release states.
        """
        folder = self.folder
        shutil.rmtree(folder.room, ignore_errors=True)
        with folder.writing(), staging(folder.private / "model-draft", folder.model) as draft:
            if add:
                add(draft)
            stated = export(tuning, result.privacy, draft, self.config.license, result.published(), **card)
            result = replace(result, privacy=stated)
            write_json(folder.result, result.to_json())
        self.close()
        return result

    @refusing()
    def close(self, *, is_finished: bool = True) -> None:
        named = payment.account if (payment := self.payment) else None
        # An older copy of the account would give back what was spent.
        if account := catch_up_account(self.folder, named.id if named else adopter_of(self.folder), named):
            account.close(self.id, is_finished=is_finished)

    def unlock(self) -> None:
        """Let other jobs have the folder."""
        self._held.close()

    def push(self, repo: str, *, public: bool, accept: Sequence[str] = ()) -> Pushed:
        """Verify the export and push it to `repo`, as `dpclip push` does."""
        codes = (*self.config.accept, *accept)
        self._announce_related()
        pushed = self._world.on_main(lambda: push(self.folder.exported(), repo, public=public, accept=codes).to_json())
        return Pushed.from_json(pushed)

    def push_if_asked(self, result: Result) -> Result:
        """Follow --push-to-hub, and return `result` with what was pushed. A failure's message has the result."""
        if (repo := self.config.push_to_hub) is None:
            self._announce_related()
            return result
        try:
            pushed: Any = {"pushed": self.push(repo, public=self.config.public).to_json()}
        except UserError as error:
            what = "training" if self.kind == "train" else "classifier"
            raise UserError(f"{error}\n\nThe {what} itself is finished.\n{result}") from error
        return replace(result, **pushed)

    def _announce_related(self) -> None:
        self._world.on_main(lambda: related.announce(self.folder.model))
