"""All that is checked of a job's data before it spends. `train`, `prototypes` and `inspect` share it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path

from dpclip.config import DPConfig, Lines
from dpclip.config.data import DataSettings
from dpclip.data.captions import Captions
from dpclip.data.earlier_runs import disjoint_refusals, earlier_data_refusals
from dpclip.data.key_checks import key_refusals
from dpclip.data.keys import PLACEHOLDERS
from dpclip.data.overlap import held_out_refusals, public_refusals, require_private_scores_possible
from dpclip.data.records import Records
from dpclip.data.splits import read_negatives, read_public_set
from dpclip.utils.refusals import Refusal

_LEAST_USABLE = 0.1  # of the units


def spent_on(training: Records, held_out: Records | None, config: object) -> list[Records]:
    """The data that a job spends its budget on."""
    return [training, held_out] if held_out and _scores_privately(config) else [training]


def _scores_privately(config: object) -> bool:
    given = vars(config).get
    return bool(given("private_scores") or (given("methods") and given("account")))  # a sweep that is paid for


def data_refusals(
    training: Records,
    held_out: Records | None,
    config: DataSettings,
    cache_dir: Path | None,
    base_run: Path | None = None,
    candidates: Records | None = None,
) -> Iterator[Refusal]:
    """Yield what would make the stated ε or the scores untrue. What cannot be accepted raises `UserError`.

    Args:
        training, held_out: As `read_splits` gave them.
        config: The job's settings, which may name public data.
        cache_dir: For copies of that data.
        base_run: The private folder of the run that made the base model.
        candidates: The public images of `dpclip prototypes`.
    """
    private = [training] if held_out is None or config.eval_public else [training, held_out]
    if held_out is not None and _scores_privately(config):
        require_private_scores_possible(training, held_out)
    for side in private if getattr(config, "method", None) != "nonprivate" else ():
        yield from key_refusals(side)
    if held_out is not None and not config.eval_public:
        yield from held_out_refusals(training, held_out)
    named = {
        "--eval-public": held_out if config.eval_public else None,
        "--negatives": read_negatives(config, cache_dir),
        "--public-eval-data": read_public_set(config, cache_dir),
        "--candidates": candidates,
    }
    public = {flag: records for flag, records in named.items() if records is not None}
    for flag, records in public.items():
        yield from public_refusals(private, records, flag)
    yield from earlier_data_refusals(public, base_run, config)
    if base_run and getattr(config, "disjoint_units", False):
        yield from disjoint_refusals(base_run, spent_on(training, held_out, config))


def training_text_refusals(records: Records, texts: Sequence[Lines], config: DPConfig) -> Iterator[Refusal]:
    """The same, for the captions or prompts of each row of a run."""
    if found := list(text_refusals(records, texts)):
        yield from found
        return
    has_other_texts = config.negatives not in (None, "sketch")
    first = next((own[0] for own in texts if own), "")
    is_one_text = first and all(text == first for own in texts for text in own)
    if is_one_text and not has_other_texts and (config.epsilon or config.share) and config.insecure_seed is None:
        yield Refusal(
            "no-text",
            f"Every caption is {first[:60]!r}, so no pair has a negative, and the budget would go to noise. "
            "Check --caption-column, --label-column and --labels.",
        )


def text_refusals(records: Records, texts: Sequence[Lines]) -> Iterator[Refusal]:
    """The same, for a job that would have next to nothing to learn from. `texts` are each row's."""
    is_filler = all(text.casefold() in PLACEHOLDERS for own in texts for text in own)
    yield from too_few_usable(records, () if is_filler else _counts(texts), "a caption or a listed label")


def too_few_usable(records: Records, is_usable: Iterable[object], what: str) -> Iterator[Refusal]:
    """`is_usable` says for each row whether it has `what`."""
    usable, units = len(set(compress(records.unit_keys, is_usable))), len(set(records.unit_keys))
    if usable < _LEAST_USABLE * units:
        yield Refusal(
            "no-text",
            f"Only {usable} of {units} units have {what}, so the budget would go to noise. "
            "Check --caption-column, --label-column and --labels.",
        )


def rows_without_text(records: Records, texts: Sequence[Lines]) -> str | None:
    """A warning for the owner, if there are any."""
    if unused := [row for row, count in enumerate(_counts(texts)) if not count]:
        return (
            f"{len(unused)} rows have no caption or known label, such as {records.place(unused[0])}. "
            "Their units count in N, but these rows teach nothing."
        )
    return None


def _counts(texts: Sequence[Lines]) -> list[int]:
    return texts.counts().tolist() if isinstance(texts, Captions) else list(map(len, texts))
