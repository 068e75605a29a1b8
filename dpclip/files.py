"""Folders for private files, files that are replaced whole, and JSON."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dpclip.errors import UserError


def make_private_folder(path: Path) -> Path:
    """Create `path`, or close an existing one, so that only its owner can enter."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.chmod(0o700)
    except OSError as error:
        raise UserError(f"Cannot create {path}: {error.strerror}. Choose a folder that you own.") from error
    return path


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. After any crash, `path` is the whole old file or the whole new one."""
    draft = path.with_suffix(".draft")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For a JSON object. Of a name that is given twice, a person would read the first, and a program the last."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return fields


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")
