"""The folders beside a run, and which of them hold a job on the same data."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpclip.data.run_files import UNITS_NAME, private_folder_of, settings_of, unit_hashes
from dpclip.release import record
from dpclip.runs import fingerprints
from dpclip.runs.folder import RunFolder
from dpclip.utils.errors import UNREADABLE


def jobs_beside(own: RunFolder) -> Iterator[RunFolder]:
    """Yield the other folders of the same parent where something may have been spent, by name."""
    with os.scandir(own.root.parent) as entries:  # it may be huge, so this builds no `Path` for most
        names = [
            entry.name
            for entry in entries
            if not entry.is_file(follow_symlinks=False)
            and any(os.access(f"{entry.path}/{mark}", os.F_OK) for mark in ("private", f"model/{record.FILE_NAME}"))
        ]
    for folder in (RunFolder(own.root.parent / name) for name in sorted(names) if name != own.root.name):
        marks = folder.ledger, folder.comparison, folder.private / UNITS_NAME, folder.model / record.FILE_NAME
        is_closed = os.path.isdir(folder.private) and not os.access(folder.private, os.X_OK)  # noqa: PTH112
        if is_closed or any(map(os.path.isfile, marks)):
            yield folder


def run_of_release(model: Path) -> RunFolder | None:
    """Return the run that wrote the release in `model`, if that lies in the run's folder or beside it."""
    model = model.expanduser().resolve()
    if model.name == "model" and private_folder_of(str(model)):
        return RunFolder(model.parent)
    if (name := fingerprints.release_name(model)) is None:
        return None
    folders = chain([RunFolder(model.parent)], jobs_beside(RunFolder(model)))
    return next((folder for folder in folders if name in fingerprints.names(folder)), None)


def identity_of(folder: RunFolder) -> dict[str, Any]:
    """Return the fingerprints of a run or a comparison, or none if they cannot be read."""
    with suppress(*UNREADABLE):
        if folder.comparison.is_file():
            return dict(json.loads(folder.comparison.read_bytes())["identity"])
        if folder.fingerprints.is_file():
            return dict(json.loads(folder.fingerprints.read_bytes()))
    return {}


@dataclass(frozen=True)
class Seen:
    """What a job's files show of the data that its model has seen."""

    folder: RunFolder
    hashes: NDArray[np.uint64] | None  # of its keys and images, sorted; None for an older run, or if unreadable

    @classmethod
    def by(cls, folder: RunFolder, *, protected_only: bool = False) -> "Seen":
        """Read it. With `protected_only`, leave out what an ancestor saw with no guarantee, which is public."""
        with suppress(*UNREADABLE):
            if (folder.private / UNITS_NAME).is_file():
                keys, images, protected = unit_hashes(folder.private, "keys", "images", "protected")
                hashes = protected if protected_only and protected.size else np.concatenate([keys, images])
                return cls(folder, np.sort(hashes)) if hashes.size else cls(folder, None)
        return cls(folder, None)

    def meets(self, other: "Seen") -> bool | None:
        """Return whether the two share a unit or an image, or None if their files do not tell."""
        if self.hashes is not None and other.hashes is not None:
            places = np.searchsorted(self.hashes, other.hashes)  # `isin` takes seconds for a million units
            return bool((self.hashes[places.clip(max=len(self.hashes) - 1)] == other.hashes).any())
        return bool(self._wholes() & other._wholes()) or None

    def _wholes(self) -> set[tuple[str, str]]:
        """What names all of its data at once. Data that differs in these may still overlap."""
        known = identity_of(self.folder)
        with suppress(OSError):
            known |= settings_of(self.folder.private) if self.folder.config.is_file() else {}
        return {(name, str(known[name])) for name in ("run_id", "units", "images", "data") if known.get(name)}
