"""The runs that a model has been through.

They are kept in its config, so that they go wherever the weights go: to the Hub, to a copy made by
`save_pretrained`, and to a second trainer that is handed the model in memory.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpclip.models.encoder import Encoder
from dpclip.release import record
from dpclip.release.record import Record
from dpclip.utils.errors import explaining


def stamp(model: Any, runs: Sequence[Record]) -> None:
    """Store in a model's config the runs that trained it, oldest first."""
    setattr(model.config, record.CONFIG_KEY, {"format_version": record.FORMAT_VERSION, "runs": list(runs)})


def record_beside(encoder: Encoder) -> Record | None:
    """Return the `privacy.json` of the folder that a model was loaded from, if it has one."""
    file = Path(encoder.name, record.FILE_NAME)
    return record.read(file) if encoder.name and file.is_file() else None


def ancestors_of(encoder: Encoder) -> list[Record]:
    """Return the records of the runs that trained a model, oldest first. Refuse a model whose runs are in doubt."""
    release = record_beside(encoder)
    beside = record.runs_of(release) if release else []
    stamped = getattr(encoder.model.config, record.CONFIG_KEY, None)
    if stamped is None:
        return beside
    with explaining(
        (ValueError, KeyError, TypeError),
        f"What the base model has spent is unknown: cannot use `{record.CONFIG_KEY}` in its config.json",
        "Restore the files that dpclip wrote, or upgrade if a later dpclip wrote them.",
    ):
        runs = stamped["runs"]
        if stamped not in [{"format_version": n, "runs": runs} for n in range(1, record.FORMAT_VERSION + 1)]:
            raise ValueError("another format")
        record.check_runs(runs)
        if runs[: len(beside)] != beside:
            raise ValueError(f"it differs from {record.FILE_NAME}")
    return runs
