"""A run's private record of the units that its model has spent budget on. It checks a later --disjoint-units."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import yaml
from xxhash import xxh3_64_intdigest

from dpclip.config import DPConfig, EvalConfig, Lines
from dpclip.config.data import TrainingDataSettings
from dpclip.config.prototypes import PrototypeConfig
from dpclip.data.keys import digest, normalised
from dpclip.data.records import Records
from dpclip.data.splits import read_splits
from dpclip.errors import UNREADABLE, UserError, explaining
from dpclip.files import replacing
from dpclip.refusals import Refusal, refuse

FORMAT_VERSION, FILE_NAME = 1, "units.npz"


@dataclass(frozen=True)
class UnitRecord:
    """Hashes of people's keys, in their normalised spelling, and of images."""

    keys: frozenset[int] = frozenset()
    images: frozenset[int] = frozenset()

    @classmethod
    def of(cls, sides: Sequence[Records]) -> "UnitRecord":
        people = (normalised(str(key)) for side in sides if side.columns.unit for key in set(side.unit_keys))
        images = (image for side in sides for _, image in side.first_rows_of_images())
        return cls(frozenset(map(_hash, people)), frozenset(map(_hash, images)))

    @classmethod
    def read(cls, private: Path) -> "UnitRecord":
        """The one in a run's `private` folder, which is empty if there is none."""
        if not (path := private / FILE_NAME).is_file():
            return cls()
        faults = (*UNREADABLE, BadZipFile, EOFError)
        with explaining(faults, f"Cannot read {path}", "Restore it, or upgrade."), np.load(path) as stored:
            if stored["format_version"] != FORMAT_VERSION:
                raise ValueError("another format")
            return cls(frozenset(stored["keys"].tolist()), frozenset(stored["images"].tolist()))

    def keys_among(self, records: Records) -> set[object]:
        """The keys of the units in `records` that have a person or an image of this record."""
        found: set[object] = {key for key, image in records.first_rows_of_images() if _hash(image) in self.images}
        people = set(records.unit_keys) if records.columns.unit else ()
        return found | {key for key in people if _hash(normalised(str(key))) in self.keys}

    def __or__(self, other: "UnitRecord") -> "UnitRecord":
        return UnitRecord(self.keys | other.keys, self.images | other.images)

    def add_to(self, private: Path) -> None:
        whole = self | self.read(private)
        keys, images = (np.fromiter(own, np.uint64) for own in (whole.keys, whole.images))
        with replacing(private / FILE_NAME) as draft, draft.open("wb") as file:
            np.savez(file, format_version=FORMAT_VERSION, keys=keys, images=images)


def _hash(value: str | bytes) -> int:
    return xxh3_64_intdigest(value.encode() if isinstance(value, str) else value)


def private_folder_of(model_name: str) -> Path | None:
    """That of the run in whose folder a model lies, if this user may read it."""
    model = Path(model_name).expanduser().resolve()
    private = model.parent / "private"
    return private if model_name and model.is_dir() and os.access(private, os.R_OK | os.X_OK) else None


def trained_units(model_name: str, sides: Sequence[Records]) -> UnitRecord | None:
    """The units that a dpclip model has spent budget on. None if its run's private folder is not beside it."""
    if (private := private_folder_of(model_name)) is None:
        return None
    return UnitRecord.read(private) if (private / FILE_NAME).exists() else UnitRecord.of(_data_of(private, sides))


def inherited_units(
    model_name: str, sides: Sequence[Records], config: DPConfig | PrototypeConfig | EvalConfig
) -> UnitRecord:
    """What the private record of the run that made a dpclip model knows of its units.

    Raises `UserError` if the job's private data, `sides`, has some of them despite --disjoint-units.
    """
    earlier = trained_units(model_name, sides) or UnitRecord()
    if config.disjoint_units:
        _require_disjoint(UnitRecord.of(sides), earlier, model_name, config.accept)
    return earlier


def _require_disjoint(own: UnitRecord, earlier: UnitRecord, model_name: str, accepted: Lines) -> None:
    keys, images = len(own.keys & earlier.keys), len(own.images & earlier.images)
    found = f"--disjoint-units is untrue: {keys} keys and {images} images here were in the run that made {model_name}."
    if keys or (images and not (own.keys and earlier.keys)) or 2 * images > min(len(own.images), len(earlier.images)):
        raise UserError(f"{found} Drop it, and the two budgets are added.")
    refuse([Refusal("shared-image", f"{found} Drop it, or remove those images.")] if images else [], accepted)


def _data_of(private: Path, sides: Iterable[Records]) -> list[Records]:
    """For a run that stored no record: those of `sides` that have its fingerprint, and its data if that is in place."""
    found: list[Records] = []
    with suppress(*UNREADABLE):
        images = json.loads((private / "fingerprints.json").read_bytes())["images"]
        found += [side for side in sides if digest(side.image_digests()) == images]
    with suppress(*UNREADABLE, yaml.YAMLError):
        stored = {"image_key": "path"} | yaml.safe_load((private / "config.yaml").read_bytes())
        run = TrainingDataSettings(**{s.name: stored[s.name] for s in fields(TrainingDataSettings) if s.name in stored})
        if run.data and Path(run.data).expanduser().exists():
            training, held_out = read_splits(run, run.data, run.eval_data, None)
            found += [training, held_out] if held_out and stored.get("private_scores") else [training]
    return found
