"""Which tasks a data set is scored on, and the second, public set that shows what a model forgot."""

from pathlib import Path

from dpclip.config.data import SourceSettings
from dpclip.config.run import ScoringSettings
from dpclip.data.overlap import public_refusals
from dpclip.data.records import Records
from dpclip.data.sources import open_source
from dpclip.errors import UserError
from dpclip.evaluation.tasks import EvalSet
from dpclip.refusals import refuse


def tasks_of(records: Records, config: SourceSettings) -> list[str]:
    """With no other, it is retrieval, which then says that there are no captions."""
    tasks = ["retrieval"] if records.columns.caption else []
    if config.label_column or config.labels or records.declares_classes or (records.columns.label and not tasks):
        tasks.append("zeroshot")
    return tasks or ["retrieval"]


def public_set(config: ScoringSettings, private: list[Records], cache_dir: Path | None) -> EvalSet | None:
    """It is another data set, so the column flags and --labels are not for it."""
    if config.public_eval_data is None:
        return None
    own = SourceSettings()
    try:
        source = open_source(config.public_eval_data, cache_dir, own)
        records = Records(source.splits[source.evaluation_split(None)](), own, needs_unit_column=False)
        found = EvalSet(records, tasks_of(records, own), config.eval_limit)
    except UserError as error:
        raise UserError(
            f"Cannot use --public-eval-data. {error} No such flag applies to it, so give its columns the usual names, "
            "such as image and caption."
        ) from error
    refuse(public_refusals(private, records, "--public-eval-data"), getattr(config, "accept", ()))
    return found
