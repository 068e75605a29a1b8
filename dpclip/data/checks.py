"""All that is checked of a job's data before it spends. `train`, `prototypes` and `inspect` share it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path

from dpclip.config import Lines
from dpclip.config.data import TrainingDataSettings
from dpclip.data.captions import Captions
from dpclip.data.key_checks import key_refusals
from dpclip.data.keys import PLACEHOLDERS
from dpclip.data.overlap import held_out_refusals, public_refusals
from dpclip.data.records import Records
from dpclip.data.splits import read_negatives
from dpclip.refusals import Refusal

_LEAST_USABLE = 0.1  # of the units


def private_sides(training: Records, held_out: Records | None, config: TrainingDataSettings) -> list[Records]:
    return [training] if held_out is None or config.eval_public else [training, held_out]


def data_refusals(
    training: Records, held_out: Records | None, config: TrainingDataSettings, cache_dir: Path | None
) -> Iterator[Refusal]:
    """Yield what would make the stated ε or the scores untrue. What cannot be accepted raises `UserError`.

    Args:
        training, held_out: As `read_splits` gave them.
        config: The job's settings, which may name public data.
        cache_dir: For copies of that data.
    """
    private = private_sides(training, held_out, config)
    for side in private if getattr(config, "method", None) != "nonprivate" else ():
        yield from key_refusals(side)
    if held_out is not None and config.eval_public:
        yield from public_refusals([training], held_out, "--eval-public")
    elif held_out is not None:
        yield from held_out_refusals(training, held_out)
    if (negatives := read_negatives(config, cache_dir)) is not None:
        yield from public_refusals(private, negatives, "--negatives")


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
