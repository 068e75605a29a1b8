"""Which tasks a data set is scored on, and the second, public set that shows what a model forgot."""

from pathlib import Path

from dpclip.config.commands import ScoringSettings
from dpclip.config.data import SourceSettings
from dpclip.data.records import Records
from dpclip.data.splits import explaining_public_set, read_public_set
from dpclip.evaluation.tasks import EvalSet


def tasks_of(records: Records, config: SourceSettings) -> list[str]:
    """With no other, it is retrieval, which then says that there are no captions."""
    tasks = ["retrieval"] if records.columns.caption else []
    if config.label_column or config.labels or records.declares_classes or (records.columns.label and not tasks):
        tasks.append("zeroshot")
    return tasks or ["retrieval"]


def public_set(config: ScoringSettings, cache_dir: Path | None) -> EvalSet | None:
    if (records := read_public_set(config, cache_dir)) is None:
        return None
    with explaining_public_set():
        return EvalSet(records, tasks_of(records, SourceSettings()), config.eval_limit)
