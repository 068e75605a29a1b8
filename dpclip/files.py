"""Folders for private files, and JSON on disk."""

import json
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


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")
