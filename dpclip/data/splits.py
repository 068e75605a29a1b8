"""Reading a job's training data, its held-out data and the public data that it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from dpclip.config.commands import ScoringSettings
from dpclip.config.data import DataSettings, SourceSettings
from dpclip.config.method import BudgetConfig
from dpclip.data.keys import is_held_out
from dpclip.data.records import Records
from dpclip.data.row_checks import require_own_files
from dpclip.data.rows import Hasher
from dpclip.data.sources import Data, open_source
from dpclip.utils.errors import UserError


def read_splits(
    config: DataSettings, train_data: Data, eval_data: Data | None, cache_dir: Path | None, hasher: Hasher | None = None
) -> tuple[Records, Records | None]:
    """Read the training data and the held-out data.

    Args:
        config: The job's settings.
        train_data: The source to train on.
        eval_data: The source to score on. Without it, --eval-fraction of the units or a split is held out.
        cache_dir: Where copies of the data go. Without it, they stay in memory.
        hasher: What hashes the image files, if not this process alone.

    Returns:
        The training records, and the held-out ones if there are any. Neither has passed `checks` yet.
    """
    if eval_data is not None and config.eval_fraction is not None:
        raise UserError("--eval-fraction makes the evaluation data. Drop it, or drop eval_dataset.")
    opened = partial(open_source, joined_tables={})
    source = opened(train_data, cache_dir, config, to_train=True)
    split = source.training_split(config.split)
    records = Records(source.splits[split](), config, hasher=hasher)
    if config.eval_fraction is not None:
        return hold_out(records, config.eval_fraction)
    if eval_data is not None:
        budget = config.as_a(BudgetConfig)
        own = replace(config, split=config.eval_split, eval_data=config.eval_data or "given in Python")
        to_train = bool(budget.private_scores or budget.account)
        source = opened(eval_data, cache_dir, own, to_train=to_train, needs_join=False)
        eval_split = source.evaluation_split(config.eval_split)
    else:
        wanted = config.eval_split or source.held_out_split()
        if wanted is None or (wanted == split and config.eval_split is None):
            return records, None
        eval_split = source.evaluation_split(wanted)
        if eval_split == split:
            raise UserError(f"--eval-split names the training split, {split!r}. Name another, or give --eval-data.")
    held_out = Records(source.splits[eval_split](), config, needs_unit_column=False, hasher=hasher)
    require_own_files(records, held_out)
    return records, held_out


def hold_out(records: Records, fraction: float) -> tuple[Records, Records]:
    """Return the records to train on, and about `fraction` of the units. Each unit's side follows from its own key."""
    kept, held_out = list[int](), list[int]()
    for row, key in enumerate(records.unit_keys):
        (held_out if is_held_out(key, fraction) else kept).append(row)
    if not kept or not held_out:
        outcome, remedy = ("none", "Raise") if kept else ("all", "Lower")
        raise UserError(
            f"--eval-fraction {fraction:g} holds out {outcome} of the {len(set(records.unit_keys))} units. "
            f"{remedy} it, or give --eval-data in its place."
        )
    return records.subset(kept), records.subset(held_out)


def read_negatives(config: DataSettings, cache_dir: Path | None) -> Records | None:
    """Read the public pairs of --negatives, if it names any. Their paths are relative to their own source."""
    if (name := config.as_a(BudgetConfig).negatives) in (None, "sketch", "classes"):
        return None
    try:
        own = replace(config, image_root=None, split=None, split_column=None, columns=(), delimiter=None, encoding=None)
        own = replace(own, join=(), on=(), sidecar=None)
        source = open_source(str(name), cache_dir, own)
        records = Records(source.splits[source.training_split(None)](), own, needs_unit_column=False)
        records.training_texts()
    except UserError as error:
        raise UserError(f"--negatives takes sketch, classes, or a source of public pairs. {error}") from error
    return records


def read_public_set(config: ScoringSettings, cache_dir: Path | None) -> Records | None:
    """Read --public-eval-data, if it is given. It is another data set, so the column flags are not for it."""
    if config.public_eval_data is None:
        return None
    with explaining_public_set():
        source = open_source(config.public_eval_data, cache_dir, SourceSettings())
        return Records(source.splits[source.evaluation_split(None)](), SourceSettings(), needs_unit_column=False)


@contextmanager
def explaining_public_set() -> Iterator[None]:
    """Add to any `UserError` that the flag which it suggests does not apply to --public-eval-data."""
    try:
        yield
    except UserError as error:
        raise UserError(
            f"Cannot use --public-eval-data. {error} No such flag applies to it, so give its columns the usual names, "
            "such as image and caption."
        ) from error
