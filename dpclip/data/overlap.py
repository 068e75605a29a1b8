"""A run's private record of the units that its model has seen. Later jobs check their data against it."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import yaml
from xxhash import xxh3_64_intdigest

from dpclip.config.data import DataSettings
from dpclip.data.keys import digest, normalised
from dpclip.data.records import Records
from dpclip.data.splits import read_splits
from dpclip.utils.errors import UNREADABLE, explaining
from dpclip.utils.files import atomic_write

FORMAT_VERSION, FILE_NAME = 1, "units.npz"


@dataclass(frozen=True)
class UnitRecord:
    """Hashes of people's keys, in their normalised spelling, and of images.

    `trained` has those of both that were trained on, and not only scored. `protected` has those that a run with a
    guarantee saw: the others may be of public data.
    """

    keys: frozenset[int] = frozenset()
    images: frozenset[int] = frozenset()
    trained: frozenset[int] = frozenset()
    protected: frozenset[int] = frozenset()

    @classmethod
    def of(cls, sides: Sequence[Records], *, is_protected: bool = True) -> "UnitRecord":
        """The first of `sides` is trained on, and any other is scored."""
        whole = cls()
        for side in sides:
            keys = frozenset(map(key_hash, set(side.unit_keys) if side.columns.unit else ()))
            images = frozenset(image_hash(image) for _, image in side.first_rows_of_images())
            both, neither = keys | images, frozenset[int]()
            whole |= cls(keys, images, both if side is sides[0] else neither, both if is_protected else neither)
        return whole

    @classmethod
    def read(cls, private: Path) -> "UnitRecord":
        """The one in a run's `private` folder, which is empty if there is none."""
        if not (path := private / FILE_NAME).is_file():
            return cls()
        faults = (*UNREADABLE, BadZipFile, EOFError)
        with explaining(faults, f"Cannot read {path}", "Restore it, or upgrade."), np.load(path) as stored:
            if stored["format_version"] != FORMAT_VERSION:
                raise ValueError("another format")
            return cls(*(frozenset(stored[part.name].tolist()) for part in fields(cls)))

    def trained_among(self, records: Records) -> set[object]:
        """The keys of the units in `records` that have a person or an image that was trained on."""
        found: set[object] = {key for key, image in records.first_rows_of_images() if image_hash(image) in self.trained}
        people = set(records.unit_keys) if records.columns.unit else ()
        return found | {key for key in people if key_hash(key) in self.trained}

    def __or__(self, other: "UnitRecord") -> "UnitRecord":
        return UnitRecord(*(own | vars(other)[name] for name, own in vars(self).items()))

    def add_to(self, private: Path) -> None:
        parts = {name: np.fromiter(own, np.uint64) for name, own in vars(self | self.read(private)).items()}
        with atomic_write(private / FILE_NAME) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **parts)


def key_hash(key: object) -> int:
    return xxh3_64_intdigest(normalised(str(key)).encode())


def image_hash(image_digest: bytes) -> int:
    return xxh3_64_intdigest(image_digest)


def private_folder_of(model_name: str) -> Path | None:
    """That of the run in whose folder a model lies, if this user may read it."""
    model = Path(model_name).expanduser().resolve()
    private = model.parent / "private"
    return private if model_name and model.is_dir() and os.access(private, os.R_OK | os.X_OK) else None


def with_ancestors(folders: Sequence[Path]) -> list[Path]:
    """These private folders, and then those of the runs that made their base models, as far as they are in place."""
    found = list(dict.fromkeys(folder.resolve() for folder in folders))
    for private in found:  # it grows
        with suppress(*UNREADABLE):
            base = private_folder_of(_settings_of(private)["model"])
            found += [base] if base and base not in found else []
    return found


def units_of_run(private: Path | None, at_hand: Sequence[Records]) -> UnitRecord:
    """Return what a run and its ancestors have seen, as far as that is known.

    Args:
        private: The run's private folder.
        at_hand: Data that may be the run's own. It serves where the run stored no record, and its data has moved.
    """
    if private is None or (private / FILE_NAME).exists():
        return UnitRecord.read(private) if private else UnitRecord()
    found = data_of_run(private) or [side for side in at_hand if _was_trained_on(side, private)]
    return UnitRecord.of(found, is_protected=had_guarantee(private))


def data_of_run(private: Path) -> list[Records]:
    """Return the rows that a run trained on or scored privately, as far as they are still where it read them."""
    with suppress(*UNREADABLE):
        stored: dict[str, Any] = {"image_key": "path"} | _settings_of(private)
        run = DataSettings(**{s.name: stored[s.name] for s in fields(DataSettings) if s.name in stored})
        if not (run.data and all(Path(name).expanduser().exists() for name in (run.data, run.eval_data or run.data))):
            return []
        training, held_out = read_splits(run, run.data, run.eval_data, None)
        sides = [training, held_out] if held_out and stored.get("private_scores") else [training]
        if not (known := UnitRecord.read(private).images):  # a new export may have taken the file's place
            return sides if _was_trained_on(training, private) or stored.get("variant") else []
        kept = ([row for row, x in enumerate(side.image_digests()) if x and image_hash(x) in known] for side in sides)
        return [side.subset(rows) for side, rows in zip(sides, kept, strict=True) if rows]
    return []


def had_guarantee(private: Path) -> bool:
    """True where the run's settings are lost."""
    given = _settings_of(private).get
    return given("method") != "nonprivate" and given("noise_multiplier") != 0 and given("insecure_seed") is None


def _settings_of(private: Path) -> dict[str, Any]:
    """Of a run of any command. Empty if they cannot be read."""
    with suppress(*UNREADABLE, yaml.YAMLError):
        return dict(yaml.safe_load((private / "config.yaml").read_bytes()))
    return {}


def _was_trained_on(records: Records, private: Path) -> bool:
    with suppress(*UNREADABLE):
        return digest(records.image_digests()) == json.loads((private / "fingerprints.json").read_bytes())["images"]
    return False


def record_units(private: Path, sides: Sequence[Records], base_run: Path | None) -> None:
    """Store what a run sees, with what the run that made its base model saw. Its settings must be stored already."""
    (units_of_run(base_run, sides) | UnitRecord.of(sides, is_protected=had_guarantee(private))).add_to(private)
