"""The rows that `dpclip eval` scores: those of a source, or a run's own held-out ones."""

import logging
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from dpclip.config import DPConfig, EvalConfig
from dpclip.config.commands import ScoringSettings
from dpclip.config.file import read_run_settings
from dpclip.data.checks import held_out_refusals, require_private_scores_possible
from dpclip.data.keys import digest
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.data.splits import read_splits
from dpclip.data.table import Source
from dpclip.runs import fingerprints
from dpclip.runs.adopted import adopter_of
from dpclip.runs.folder import RunFolder
from dpclip.utils.errors import DATA_CODES, UserError, refuse

logger = logging.getLogger(__name__)
_FROM_THE_RUN = {*(setting.name for setting in fields(ScoringSettings)), "unit_column", "unit_pattern", "image_key"}
_SHARED_DEFAULTS = {setting.name: setting.default for setting in fields(EvalConfig) if setting.name in _FROM_THE_RUN}


@dataclass(frozen=True)
class StoredRun:
    """The run that --run names. Flags that are given replace its own, as for data that has moved."""

    private: Path  # its private folder
    stored: dict[str, Any]  # its settings as it wrote them
    config: DPConfig
    units: str | None  # the digest of its training units
    account_id: str | None  # of the account that paid
    scoring: EvalConfig  # the given settings, filled in from the run's
    is_as_trained: bool  # whether the two models are the run's own and its base

    @classmethod
    def of(cls, given: EvalConfig) -> "StoredRun":
        """Read the run in the folder `given.run`."""
        folder = RunFolder(str(given.run))
        if not folder.config.is_file():
            raise UserError(f"There is no run at {folder.root}: it has no private/config.yaml. Give a run's --output.")
        stored = read_run_settings(folder.config, DPConfig)
        flags = asdict(given)
        changes = {name: flags[name] for name, default in _SHARED_DEFAULTS.items() if flags[name] != default}
        model = changes.pop("model", str(folder.model))
        if "split" in changes:
            changes["eval_split"] = changes.pop("split")
        # A run that stored no `accept` was never checked. Its exact scores stay open, but a new release is checked.
        accepted = stored.get("accept", () if given.has_budget else DATA_CODES)
        changes["accept"] = tuple(dict.fromkeys([*accepted, *given.accept]))
        run = DPConfig(**stored | changes)
        if run.data is None:
            raise UserError("This run was given its data in Python. Name that data with --data.")
        if not (given.baseline or run.model):
            logger.warning("This run was given its base model in Python. Name it with --baseline to compare the two.")

        scoring = {name: value for name, value in asdict(run).items() if name in _SHARED_DEFAULTS}
        scoring |= {"model": model, "baseline": given.baseline or run.model, "data": run.eval_data or run.data}
        scoring |= {"accept": run.accept, "revision": given.revision}  # the run's revision is of its base
        if given.has_budget or given.qrels:  # the run's would give exact scores, and by captions
            scoring |= {"by": given.by, "public_eval_data": given.public_eval_data}
        is_as_trained = not (given.model or given.baseline)
        inputs = fingerprints.read(folder)
        config = replace(given, **scoring)
        units, account_id = inputs.get("given_units", inputs.get("units")), inputs.get("account") or adopter_of(folder)
        return cls(folder.private, stored, run, units, account_id, config, is_as_trained)

    def read_data(self) -> tuple[Records, Records]:
        """Return the training and the held-out records, once sure that the first are the run's."""
        run = self.config
        try:
            training, records = read_splits(run, str(run.data), run.eval_data, run.cache_folder)
        except UserError as error:
            raise UserError(f"{error} The run's paths count from the folder where it was started.") from error
        if digest(training.unit_keys) != self.units:
            raise UserError(
                "This data and these flags give other training units than the run had, so rows that it was trained on "
                "could pass for held out. Give its own data. For a run from dpclip 0.1, try --split-column none."
            )
        if records is None:
            raise UserError("This run held out no data. Score other data, with --model and --data in place of --run.")
        return training, records


@dataclass(frozen=True)
class HeldOut:
    """The rows to score, and the name of their split."""

    records: Records
    split: str
    source: Source | None = None  # of --data
    training: Records | None = None  # of --run

    @classmethod
    def of(cls, config: EvalConfig, run: StoredRun | None = None) -> "HeldOut":
        """Read the evaluation split of --data, or a run's held-out rows."""
        if run is None:
            source = open_source(str(config.data), config.cache_folder, config, to_train=config.has_budget)
            split = source.evaluation_split(config.split)
            return cls(Records(source.splits[split](), config), split, source)
        training, records = run.read_data()
        if config.has_budget:
            require_private_scores_possible(training, records)
        if not run.config.eval_public:
            refuse(held_out_refusals(training, records), config.accept)
        return cls(records, "held-out", training=training)
