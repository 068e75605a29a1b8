"""What stops a table from being read: images that cannot be decoded, and units that could change how others are read.

With one unit added or removed, either the data is refused, or every other unit must be read exactly as before.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from PIL import Image

from dpclip.config.data import SourceSettings
from dpclip.data.images import NEEDS_DICOM_EXTRA, Unreadable, refusing_truncation
from dpclip.data.images.files import ImageFiles, search_path
from dpclip.data.keys import first_places
from dpclip.data.rows import NOT_FOUND, Rows
from dpclip.data.table import Choice, Table
from dpclip.utils import progress
from dpclip.utils.errors import UserError

Result = TypeVar("Result")
_ROWS_TRIED_FIRST = 64
_MOST_THREADS = 8
_ROWS_A_ROUND = 512
_LEAST_SIDE = 64


def first_rows(records: Rows) -> list[int]:
    """Return the first row of each distinct image."""
    return list(first_places(image or row for row, (_, image) in enumerate(records.image_keys)).values())


def map_images(
    records: Rows, rows: Sequence[int], function: Callable[[Image.Image], Result], *, shown: bool = True
) -> Iterator[tuple[int, Result | Unreadable]]:
    """Yield each of `rows` with `function` of its image, which may be decoded small, or with why it is unreadable."""

    def attempt(row: int) -> Result | Unreadable:
        try:
            return function(records.load_image(row, _LEAST_SIDE))
        except Unreadable as fault:
            return Unreadable(str(fault))  # without the traceback, which holds the image's bytes

    with (
        refusing_truncation(),
        ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads,
        progress.bar(desc="Checking images", total=len(rows), leave=False, delay=2, disable=not shown) as bar,
    ):
        for start in range(0, len(rows), _ROWS_A_ROUND):
            some = rows[start : start + _ROWS_A_ROUND]
            yield from zip(some, threads.map(attempt, some), strict=True)
            bar.update(len(some))


def find_unreadable(records: Rows, rows: Sequence[int], *, shown: bool = True) -> dict[int, str]:
    """Return each of `rows` whose image cannot be decoded, with the reason. A progress bar is `shown` or not."""
    return {row: str(fault) for row, fault in map_images(records, rows, lambda _: None, shown=shown) if fault}


def probe_images(records: Rows) -> None:
    """Refuse a wrong root or column at once. A few rows raise the suspicion, and all of them decide."""
    rows = range(0, len(records), max(1, len(records) // _ROWS_TRIED_FIRST))
    faults = find_unreadable(records, rows, shown=False)
    if len(faults) == len(rows) and len(records) > _ROWS_TRIED_FIRST**2:
        require_mostly_readable(records, faults, len(rows))  # no need to try a million more
    if 2 * len(faults) > len(rows) or NEEDS_DICOM_EXTRA in faults.values():
        every = first_rows(records)
        require_mostly_readable(records, find_unreadable(records, every), len(every))


def require_mostly_readable(records: Rows, faults: Mapping[int, str], tried: int) -> None:
    """Refuse, with the commonest cause, if over half of the `tried` images have `faults`."""
    if NEEDS_DICOM_EXTRA in faults.values():
        raise UserError("The data holds DICOM files. Install their reader: pip install 'pydicom>=3.0.1'")
    if 2 * len(faults) <= tried:
        return
    [(cause, _)] = Counter(faults.values()).most_common(1)
    row = next(row for row, fault in faults.items() if fault == cause)
    if cause == NOT_FOUND:
        places = ", ".join(repr(str(root)) for root in records.files.roots)
        remedy = (
            f"Looked for {records.image_names[row]!r} in: {places}. The column must hold paths of local files; "
            "give their folder with --image-root."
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
    for first, second, what in rows.table.shared:
        sharers = (rows.row_at(first), rows.row_at(second))
        if len({None if row is None else rows.unit_keys[row] for row in sharers}) > 1:
            raise UserError(
                f"Two units share {what}: {rows.table.place(first)} and {rows.table.place(second)}. "
                "Give each its own or, if they are one person's, make them one unit with --unit-column."
            )
    _require_nothing_displaced(rows)
    for first_file, second_file in rows.files.rivals(rows.image_paths()):  # the first root that has a path wins
        raise UserError(
            f"A row may mean {str(first_file)!r} or {str(second_file)!r}, which differ. "
            "Give the folder that the paths are relative to with --image-root, or move one of the files away."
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
    if len(every) > _ROWS_TRIED_FIRST and not table.samples:  # a sample's key may lie in any of its rows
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
