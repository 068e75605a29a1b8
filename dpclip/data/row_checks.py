"""What stops a table from being read: images that cannot be decoded, and units that could change how others are read.

With one unit added or removed, either the data is refused, or every other unit must be read exactly as before.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import TypeVar

import numpy as np
import pandas as pd
from PIL import Image

from dpclip.config.data import SourceSettings
from dpclip.data.images import BURNED_IN, NEEDS_DICOM_EXTRA, NO_PIXELS, Unreadable, refusing_truncation
from dpclip.data.images.files import ImageFiles, image_parts, search_path
from dpclip.data.keys import first_places, key_text, number_units
from dpclip.data.rows import NOT_FOUND, Rows
from dpclip.data.stages import in_threads, stage
from dpclip.data.table import Choice, Table
from dpclip.utils.errors import Refusal, UserError

Result = TypeVar("Result")
_ROWS_TRIED_FIRST = 64
_IF_PUBLIC = " If the joined table is public, such as a list of categories, give --accept shared-key."


class SharedRows(UserError):
    """Two units take their text from one place."""


def first_rows(records: Rows) -> list[int]:
    """Return the first row of each distinct image."""
    return list(first_places(image or row for row, (_, image) in enumerate(records.image_keys)).values())


def map_images(
    records: Rows, rows: Sequence[int], function: Callable[[Image.Image], Result], side: int = 64
) -> Iterator[tuple[int, Result | Unreadable]]:
    """Yield each of `rows` with `function` of its image, maybe as small as `side`, or with why it is unreadable."""

    def attempt(row: int) -> Result | Unreadable:
        try:
            return function(records.load_image(row, side))
        except Unreadable as fault:
            return Unreadable(str(fault))  # without the traceback, which holds the image's bytes

    with refusing_truncation():
        yield from zip(rows, stage(in_threads(attempt, rows), "Checking images", len(rows)), strict=True)


def find_unreadable(records: Rows, rows: Sequence[int]) -> dict[int, str]:
    """Return each of `rows` whose image cannot be decoded, with the reason, or is `BURNED_IN`."""
    outcomes = map_images(records, rows, lambda image: image.info.get(BURNED_IN) and BURNED_IN, NO_PIXELS)
    return {row: str(fault) for row, fault in outcomes if fault}


def unreadable_among(faults: Mapping[int, str]) -> dict[int, str]:
    """Return `faults` without the images that are only `BURNED_IN`."""
    return {row: fault for row, fault in faults.items() if fault != BURNED_IN}


def burned_in_refusals(records: Rows, faults: Mapping[int, str]) -> Iterator[Refusal]:
    """Yield a refusal if any of `faults` is `BURNED_IN`."""
    if rows := [row for row, fault in faults.items() if fault == BURNED_IN]:
        yield Refusal(
            "burned-in",
            f"{len(rows)} DICOM files have BurnedInAnnotation = YES, such as {records.place(rows[0])}, so their pixels "
            "show who the patient is. Redact them, or leave them out with --exclude.",
        )


def probe_images(records: Rows) -> None:
    """Refuse a wrong root or column at once. A few rows raise the suspicion, and all of them decide."""
    rows = range(0, len(records), max(1, len(records) // _ROWS_TRIED_FIRST))
    faults = unreadable_among(find_unreadable(records, rows))
    if len(faults) == len(rows) and len(records) > _ROWS_TRIED_FIRST**2:
        require_mostly_readable(records, faults, len(rows))  # no need to try a million more
    if 2 * len(faults) > len(rows) or NEEDS_DICOM_EXTRA in faults.values():
        every = first_rows(records)
        require_mostly_readable(records, find_unreadable(records, every), len(every))


def require_mostly_readable(records: Rows, faults: Mapping[int, str], tried: int) -> None:
    """Refuse, with the commonest cause, if over half of the `tried` images have `faults`."""
    faults = unreadable_among(faults)
    if NEEDS_DICOM_EXTRA in faults.values():
        raise UserError("The data holds DICOM files. Install their reader: pip install 'pydicom>=3.0.1'")
    # A shop lists a product's sizes on rows with no image, which shows no wrong column or root.
    have_images = {key for key, image in records.image_keys if image} if faults else ()
    gaps = {row for row in faults if not records.image_keys[row][1] and records.unit_keys[row] in have_images}
    faults, tried = {row: fault for row, fault in faults.items() if row not in gaps}, tried - len(gaps)
    if 2 * len(faults) <= tried:
        return
    [(cause, _)] = Counter(faults.values()).most_common(1)
    row = next(row for row, fault in faults.items() if fault == cause)
    if cause == NOT_FOUND:
        places = ", ".join(repr(str(root)) for root in records.files.roots)
        remedy = (
            f"Looked for {records.image_names[row]!r} in: {places}. Nothing is downloaded, so the files must be "
            "here. Give their folder with --image-root."
        )
    elif "pip install" in cause:
        remedy = f"For example, {describe(records, row, cause)}"
    else:
        remedy = f"For example, {describe(records, row, cause)}. Check --image-column, or convert them to PNG or JPEG."
    column = records.columns.image
    raise UserError(f"{len(faults)} of {tried} images tried in column {column!r} are unreadable. {remedy}")


def describe(records: Rows, row: int, fault: str) -> str:
    """Return one line that says where an unreadable image is, and why it is unreadable."""
    place, name = records.place(row), records.image_names[row]
    return f"{place}: {fault}" if name is None or repr(name) in place else f"{place}: {name!r}, {fault}"


def require_independent_units(rows: Rows) -> None:
    """Refuse data in which one unit could write another's text, or take the place of another's rows or files."""
    if refusal := rows.table.unfit_for_training():
        raise UserError(refusal)
    table, column = rows.table, None if rows.columns.pattern else rows.columns.key
    units = np.full(len(table.rows), -1)  # of the rows in other splits
    if table.shared:
        units[rows.table_rows] = number_units(rows.unit_keys)
    keys = cache(lambda: table.cells(str(column)))
    for what, things in table.shared:
        numbers, distinct = pd.factorize(things)
        if len(distinct) == len(things):
            continue
        _, first_rows, inverse = np.unique(numbers, return_index=True, return_inverse=True)
        for second in np.flatnonzero((units != units[first_rows[inverse]]) & (numbers >= 0)).tolist():
            first = int(first_rows[inverse[second]])
            if column and key_text(keys()[first]) == key_text(keys()[second]):
                continue  # one person, in two splits
            raise SharedRows(
                f"Two units share {what.format(things[second])}: {table.place(first)} and {table.place(second)}. "
                "Give each its own or, if they are one person's, make them one unit with --unit-column."
                + (_IF_PUBLIC if "--on" in what else "")
            )
    _require_nothing_displaced(rows)
    require_one_file_a_path(rows, as_written_too=True)


def require_one_file_a_path(rows: Rows, *, as_written_too: bool) -> None:
    """Refuse a path that two unlike files fit: only if it had to be rewritten, or `as_written_too`."""
    for files, is_as_written in rows.doubtful_paths.values():
        if len(files) > 1 and (as_written_too or not is_as_written):
            raise UserError(
                f"A row may mean {files[0]!r} or {files[1]!r}, which differ. "
                "Give the folder that the paths are relative to with --image-root, or move one of the files away."
            )


def require_own_files(*sides: Rows) -> None:
    """Refuse a path that may have another's file, since its leading folders were dropped."""
    fits = {path: fit for rows in sides for path, fit in rows.doubtful_paths.items() if not fit.is_as_written}
    if not fits:
        return
    owners = {os.path.normpath(fit.files[0]): path for path, fit in fits.items()}
    shortened = next((path for rows in sides for path in rows.doubtful_paths if rows.files.loses_folders(path)), None)
    for rows in sides:
        cells = rows.table.column(rows.columns.image).to_pylist()  # of the splits that are not read too
        for path in dict.fromkeys([*filter(None, (image_parts(cell)[1] for cell in cells)), *rows.table.excluded]):
            fit = rows.doubtful_paths.get(path)
            file = os.path.normpath(fit.files[0] if fit else rows.files.find(path) or "")
            if (owner := owners.get(file, path)) != path:
                raise UserError(
                    f"{path!r} and {owner!r} both lead to {file!r}, so one may have another's image. Keep their "
                    "folders apart under --image-root or, if they are one image, spell them alike."
                )
            if shortened and file != "." and not rows.files.loses_folders(path):
                raise UserError(
                    f"{shortened!r} is missing, and {fits[shortened].files[0]!r} may be another image, since paths "
                    f"such as {path!r} need no folder dropped. Mend the path, or restore its file."
                )


def _require_nothing_displaced(rows: Rows) -> None:
    """A unit that brings a file or sheet which takes precedence displaces all others, and is then read alone."""
    if _has_several_units(rows):
        return
    files = map(rows.files.find, rows.image_paths())
    # Rows under one key could name everyone else's images, and so pass them for their own.
    own = set() if rows.columns.key else {file.resolve() for file in files if file}
    for other in (other for find in rows.table.passed_over for other in find()):
        if isinstance(other, str) or other.resolve() not in own:
            raise UserError(
                f"The data would be a single unit, while {str(other)!r} is passed over. "
                "Point --data at the files that are meant, or move that unit in with the others."
            )


def require_no_lone_choice(config: SourceSettings, choice: Choice) -> None:
    """Refuse a split that is one unit, if several others would be read without it.

    A split of two or more units is there with or without any one of them, so no unit decides that it is chosen.
    One unit may still take the place of one, but a single unit is never scored privately.
    """
    rows = _some_rows(choice.read(), config)
    if rows is None or _has_several_units(rows):
        return
    for name, read in choice.rivals().items():
        try:
            is_displaced = (others := _some_rows(read(), config)) and _has_several_units(others)
        except UserError:  # the same unit may have brought the fault
            is_displaced = True
        if is_displaced:
            raise UserError(
                f"The split {choice.name!r} is a single unit, at {rows.place(0)}, and would be read in place of "
                f"{name}. Move that unit in with the others, or name the split that is meant with --eval-split "
                "(--split in `dpclip eval`)."
            )
    if choice.is_all_that_is_read:
        _require_nothing_displaced(rows)


def _some_rows(table: Table, config: SourceSettings) -> Rows | None:
    """All of them, or enough to show two units. None if there are none."""
    every = range(len(table.rows)) if table.selected is None else table.selected
    if len(every) > _ROWS_TRIED_FIRST and table.samples is None:  # a sample's key may lie in any of its rows
        first = Rows(replace(table, selected=every[:_ROWS_TRIED_FIRST]), config, needs_unit_column=False)
        if _has_several_units(first):
            return first
    return Rows(table, config, needs_unit_column=False) if every else None


def _has_several_units(rows: Rows) -> bool:
    return any(key != rows.unit_keys[0] for key in rows.unit_keys)


def require_one_root(rows: Rows) -> None:
    """Refuse tables in several folders that name images beside them, where only a lone table's are looked for."""
    if len({file.parent for file, _ in rows.table.parts}) < 2:
        return
    own = map(rows.row_at, range(len(rows.table.rows)))
    images = (None if row is None else rows.image_keys[row][1] for row in own)
    for file, count in rows.table.parts:
        beside = ImageFiles(search_path([file.parent], None))
        for path in [path for path in islice(images, count) if isinstance(path, str)]:
            if (near := beside.find(path)) and not ((found := rows.files.find(path)) and found.samefile(near)):
                raise UserError(
                    f"{str(file)!r} names {path!r}, which lies beside it, but the tables are in several folders. "
                    "Make all their paths relative to one folder, and give that with --image-root."
                )
