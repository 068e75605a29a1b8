"""What a run's private folder says about its data. This needs no library for tables, so `push` may import it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml
from numpy.typing import NDArray

from dpclip.utils.errors import UNREADABLE, explaining

UNITS_VERSION, UNITS_NAME = 1, "units.npz"


def read_arrays(path: Path, version: int, *names: str) -> list[NDArray[Any]]:
    """Return these arrays of a run's `.npz` file. Refuse one that is damaged, or has another `version`."""
    faults = (*UNREADABLE, BadZipFile, EOFError)
    with explaining(faults, f"Cannot read {path}", "Restore it, or upgrade."), np.load(path) as stored:
        if stored["format_version"] != version:
            raise ValueError("another format")
        return [stored[name] for name in names]


def unit_hashes(private: Path, *parts: str) -> list[NDArray[np.uint64]]:
    """Return these fields of the `UnitRecord` that a run stored."""
    return read_arrays(private / UNITS_NAME, UNITS_VERSION, *parts)


def settings_of(private: Path) -> dict[str, Any]:
    """Return the settings that a run stored, unchecked, or none if they are lost."""
    with suppress(*UNREADABLE, yaml.YAMLError):
        return dict(yaml.safe_load((private / "config.yaml").read_bytes()))
    return {}


def had_guarantee(private: Path) -> bool:
    """Return whether a run had a guarantee. If its settings are lost, assume that it did."""
    given = settings_of(private).get
    return given("method") != "nonprivate" and given("noise_multiplier") != 0 and given("insecure_seed") is None


def private_folder_of(model_name: str) -> Path | None:
    """Return the private folder of the run in whose folder a model lies, if this user may read it."""
    model = Path(model_name).expanduser().resolve()
    private = model.parent / "private"
    return private if model_name and model.is_dir() and os.access(private, os.R_OK | os.X_OK) else None
