"""Which units and images two data sets share, and a run's private record of those that its model has seen.

Thumbnails find one picture that was saved twice. That only informs or refuses: units never depend on it.
"""

import json
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image
from xxhash import xxh3_64_intdigest

from dpclip.config.data import DataSettings
from dpclip.data import row_checks
from dpclip.data.images import Unreadable
from dpclip.data.keys import digest, keys_in_cell, normalised
from dpclip.data.names import by_name
from dpclip.data.records import Records
from dpclip.data.run_files import UNITS_NAME, UNITS_VERSION, had_guarantee, private_folder_of, settings_of, unit_hashes
from dpclip.data.splits import read_splits
from dpclip.utils.errors import UNREADABLE
from dpclip.utils.files import atomic_write

logger = logging.getLogger(__name__)
Hashes = frozenset[int]
Thumbnail = NDArray[np.uint8]
_SIDE, _COARSE_SIDE = 16, 4
_TOLERANCE, _COARSE_TOLERANCE = 10, 5  # of 255, in every cell
_OF_CONTRAST = 0.25  # or all plain images of nearly one shade would match
_BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)  # JPEG keeps it, and blurs colour
_NEIGHBOURS = 5
_QUERIES_A_ROUND = 2048


def _key_hash(key: object) -> int:
    return xxh3_64_intdigest(normalised(str(key)).encode())


def rows_with_keys(
    records: Records,
    known: Hashes,
    column: str | None,
    pattern: str | None = None,
    hashed: Callable[[str], int] = _key_hash,
) -> list[int]:
    """Return the rows that have a `known` key in or at `column` or, with a `pattern`, in their image's path."""
    if pattern:
        keys = records.keys_by(pattern)
    elif column and (matches := by_name(records.columns.header, [column])):
        keys = records.keys_in(column if column in matches else matches[0])
    else:  # public data is read with no flag, so the unit's path is no column of it
        listed = map(keys_in_cell, records.cells_at(column) if column else ())
        return [row for row, own in enumerate(listed) if not known.isdisjoint(map(hashed, own))]
    return [row for row, key in enumerate(keys) if key and hashed(key) in known]


def rows_with_images(records: Records, known: Hashes) -> list[int]:
    """Return the rows that have a `known` image."""
    return [row for row, image in enumerate(records.image_digests()) if image and xxh3_64_intdigest(image) in known]


def thumbnail(image: Image.Image) -> Thumbnail:
    """Return the 16 × 16 pixels by which an image is compared."""
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def group_alike(thumbnails: Sequence[Thumbnail]) -> list[int]:
    """Return a number for each thumbnail, which it shares with those that match it after saving again or resizing."""
    first, second, _ = np.array(list(_matches(enumerate(thumbnails), thumbnails))).T
    links = scipy.sparse.coo_array((np.ones(len(first)), (first, second)), (len(thumbnails),) * 2)
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1].tolist()


def _matches(queries: Iterable[tuple[int, Thumbnail]], known: Sequence[Thumbnail]) -> Iterator[tuple[int, int, bool]]:
    """Yield a query's number, the place of a match among `known`, and whether the two are equal.

    Each is compared with its few nearest only, so that look-alike scans cost no more than others.
    """
    queries = iter(queries)
    fine = np.stack(known)
    tree = scipy.spatial.KDTree(_coarse(fine))
    while some := list(islice(queries, _QUERIES_A_ROUND)):
        numbers, own = (np.array(part) for part in zip(*some, strict=True))
        _, nearest = tree.query(_coarse(own), _NEIGHBOURS, p=np.inf, distance_upper_bound=_COARSE_TOLERANCE)
        query, rank = np.nonzero(nearest < len(fine))
        places = nearest[query, rank]
        first, second = own[query], fine[places]
        equal = (first == second).all((1, 2, 3))
        grey = first @ _BRIGHTNESS
        change = grey - second @ _BRIGHTNESS
        is_small = np.abs(change).max((1, 2)) <= _TOLERANCE
        is_faint = change.std((1, 2)) + 0.5 < _OF_CONTRAST * grey.std((1, 2))
        close = equal | (is_small & is_faint)
        yield from zip(numbers[query][close].tolist(), places[close].tolist(), equal[close].tolist(), strict=True)


def _coarse(fine: Thumbnail) -> NDArray[np.float64]:
    block = _SIDE // _COARSE_SIDE
    return fine.reshape(-1, _COARSE_SIDE, block, _COARSE_SIDE, block, 3).mean((2, 4)).reshape(len(fine), -1)


def look_alikes(records: Records, private: Records) -> tuple[list[int], list[int]]:
    """Return the rows that look like an image of `private`, and those of them that are equal or share its caption."""
    if not (thumbnails := dict(_thumbnails(records))):
        return [], []
    rows, alike, certain = list(thumbnails), set(), set()
    have_captions = private.columns.caption and records.columns.caption
    for private_row, place, is_equal in _matches(_thumbnails(private), list(thumbnails.values())):
        alike.add(row := rows[place])
        if is_equal or (have_captions and set(private.captions[private_row]) & set(records.captions[row])):
            certain.add(row)
    return sorted(alike), sorted(certain)


def _thumbnails(records: Records, keys: Container[object] | None = None) -> Iterator[tuple[int, Thumbnail]]:
    """Of each distinct image, or of each image in the units with these `keys`."""
    if keys is None:
        rows = row_checks.first_rows(records)
    else:
        rows = [row for (key, _), row in records.first_rows_of_images().items() if key in keys]
    decoded = row_checks.map_images(records, rows, thumbnail)
    return ((row, found) for row, found in decoded if not isinstance(found, Unreadable))


def have_one_kind_of_key(first: Records, second: Records) -> bool:
    """Return whether the keys of both are people's, or both image ids, or both the images themselves."""
    return len({(side.columns.unit is None, side.columns.key is None) for side in (first, second)}) == 1


def trained_on(training: Records, other: Records) -> set[object]:
    """Return the keys of the units that have rows on both sides. Each follows from that unit's own rows."""
    if not have_one_kind_of_key(training, other):
        return set()
    common = set[object](training.unit_keys) & set(other.unit_keys)
    if other.columns.unit and other.columns.key:
        return common
    # A path or an id counts only for the same picture, since each export may count from 1.
    same_bytes = training.first_rows_of_images().keys() & other.first_rows_of_images().keys()
    shared: set[object] = {key for key, _ in same_bytes}
    if other.columns.key:
        thumbnails: dict[object, list[Thumbnail]] = {}
        for row, pixels in _thumbnails(training, common - shared):
            thumbnails.setdefault(training.unit_keys[row], []).append(pixels)
        for row, pixels in _thumbnails(other, thumbnails):
            if any(_matches([(row, pixels)], thumbnails[other.unit_keys[row]])):
                shared.add(other.unit_keys[row])
    return shared


def drop_trained_units(training: Records, held_out: Records) -> Records:
    """Return `held_out` without the units that are trained on too, unless that is all of them."""
    return drop_units(held_out, trained_on(training, held_out))


def drop_units(held_out: Records, trained: set[object]) -> Records:
    """Return `held_out` without the units whose keys are in `trained`, unless that is all of them."""
    kept = [row for row, key in enumerate(held_out.unit_keys) if key not in trained]
    if not (trained and kept):
        return held_out
    logger.warning("%d held-out units are trained on too, and so are not scored.", len(trained))
    return held_out.subset(kept)


@dataclass(frozen=True)
class UnitRecord:
    """The hashes of the keys and images that a model has seen, as a run stores them in `private/units.npz`."""

    keys: Hashes = frozenset()  # of people, in their normalised spelling; none if a unit is an image
    images: Hashes = frozenset()  # of their bytes; a path is no proof, since two folders may each have a 1.png
    trained: Hashes = frozenset()  # those of both that were trained on, and not only scored
    protected: Hashes = frozenset()  # those that a run with a guarantee saw; the others may be of public data

    @classmethod
    def of(cls, sides: Sequence[Records], *, is_protected: bool = True) -> "UnitRecord":
        """Return the record of a run that trains on the first of `sides`, and scores any other."""
        record = cls()
        for side in sides:
            keys = frozenset(map(_key_hash, set(side.unit_keys) if side.columns.unit else ()))
            images = frozenset(xxh3_64_intdigest(image) for _, image in side.first_rows_of_images())
            trained = keys | images if side is sides[0] else Hashes()
            protected = keys | images if is_protected else Hashes()
            record |= cls(keys, images, trained, protected)
        return record

    @classmethod
    def read(cls, private: Path) -> "UnitRecord":
        """Return the record in a run's `private` folder, or an empty one if there is none."""
        if not (private / UNITS_NAME).is_file():
            return cls()
        return cls(*(frozenset(part.tolist()) for part in unit_hashes(private, *(part.name for part in fields(cls)))))

    def __or__(self, other: "UnitRecord") -> "UnitRecord":
        return UnitRecord(*(own | vars(other)[name] for name, own in vars(self).items()))

    def trained_among(self, records: Records) -> set[object]:
        """Return the keys of the units in `records` whose person, or one of whose images, was trained on."""
        by_image: set[object] = {records.unit_keys[row] for row in rows_with_images(records, self.trained)}
        people = set(records.unit_keys) if records.columns.unit else ()
        return by_image | {key for key in people if _key_hash(key) in self.trained}


def record_units(private: Path, sides: Sequence[Records], base_run: Path | None) -> None:
    """Add `sides`, and all that `base_run` saw, to the record in `private`, which must already hold its settings."""
    record = UnitRecord.read(private) | UnitRecord.of(sides, is_protected=had_guarantee(private))
    if base_run:
        record |= units_of_run(base_run, sides)
    parts = {name: np.fromiter(hashes, np.uint64) for name, hashes in vars(record).items()}
    with atomic_write(private / UNITS_NAME) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, format_version=UNITS_VERSION, **parts)


def units_of_run(private: Path, at_hand: Sequence[Records]) -> UnitRecord:
    """Return what the run with this `private` folder, and its ancestors, are known to have seen.

    Where it stored no record, its data is read again or, if that has moved, looked for among `at_hand`.
    """
    if (private / UNITS_NAME).exists():
        return UnitRecord.read(private)
    sides = data_of_run(private) or [side for side in at_hand if _has_fingerprint(side, private)]
    return UnitRecord.of(sides, is_protected=had_guarantee(private))


def data_of_run(private: Path) -> list[Records]:
    """Return the rows that a run trained on or scored privately, as far as they are still where it read them."""
    with suppress(*UNREADABLE):
        stored: dict[str, Any] = {"image_key": "path"} | settings_of(private)
        run = DataSettings(**{field.name: stored[field.name] for field in fields(DataSettings) if field.name in stored})
        if not (run.data and all(Path(name).expanduser().exists() for name in (run.data, run.eval_data or run.data))):
            return []
        training, held_out = read_splits(run, run.data, run.eval_data, None)
        sides = [training, held_out] if held_out and stored.get("private_scores") else [training]
        # A new export may have taken the file's place. Prototypes, which have a variant, store no such fingerprint.
        if known := UnitRecord.read(private).images:
            return [side.subset(rows) for side in sides if (rows := rows_with_images(side, known))]
        if stored.get("variant") or _has_fingerprint(training, private):
            return sides
    return []


def with_ancestors(folders: Sequence[Path]) -> list[Path]:
    """Return these private folders, and then those of the runs behind their base models that are still in place."""
    found = list(dict.fromkeys(folder.resolve() for folder in folders))
    for private in found:  # it grows
        with suppress(*UNREADABLE):
            base = private_folder_of(settings_of(private)["model"])
            if base and base not in found:
                found.append(base)
    return found


def _has_fingerprint(records: Records, private: Path) -> bool:
    with suppress(*UNREADABLE):
        return digest(records.image_digests()) == json.loads((private / "fingerprints.json").read_bytes())["images"]
    return False
