"""Trying the images before training, so that their owner hears of the unreadable ones before any budget is spent."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from PIL import Image

from dpclip.data.images import NEEDS_DICOM_EXTRA, Unreadable, refusing_truncation
from dpclip.data.keys import first_places
from dpclip.data.rows import NOT_FOUND, Rows
from dpclip.utils import progress
from dpclip.utils.errors import UserError

Result = TypeVar("Result")
Faults = dict[int, str]  # a row, and why its image is unreadable
_ROWS_PROBED = 64
_MOST_THREADS = 8
_ROWS_A_ROUND = 512
_LEAST_SIDE = 64


def first_rows(records: Rows) -> list[int]:
    """One row for each distinct image."""
    return list(first_places(image or row for row, (_, image) in enumerate(records.image_keys)).values())


def look_at(
    records: Rows, rows: Sequence[int], look: Callable[[Image.Image], Result], *, shown: bool = True
) -> Iterator[tuple[int, Result | Unreadable]]:
    """What `look` makes of each row's image, which may be reduced, or why there is none."""

    def attempt(row: int) -> Result | Unreadable:
        try:
            return look(records.load_image(row, _LEAST_SIDE))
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


def faults_among(records: Rows, rows: Sequence[int], *, shown: bool = True) -> Faults:
    return {row: str(fault) for row, fault in look_at(records, rows, lambda _: None, shown=shown) if fault}


def probe(records: Rows) -> None:
    """Stop at once for a wrong root or column. A few rows raise the suspicion, and all of them decide."""
    rows = range(0, len(records), max(1, len(records) // _ROWS_PROBED))
    faults = faults_among(records, rows, shown=False)
    if len(rows) > _ROWS_PROBED // 2 and len(faults) == len(rows) and len(records) > _ROWS_PROBED**2:
        require_mostly_readable(records, faults, len(rows))  # no need to try a million more
    if 2 * len(faults) > len(rows) or NEEDS_DICOM_EXTRA in faults.values():
        every = first_rows(records)
        require_mostly_readable(records, faults_among(records, every), len(every))


def require_mostly_readable(records: Rows, faults: Mapping[int, str], tried: int) -> None:
    if NEEDS_DICOM_EXTRA in faults.values():
        raise UserError("The data holds DICOM files. Install their reader: pip install 'pydicom>=3.0.1'")
    if 2 * len(faults) <= tried:
        return
    [(cause, _)] = Counter(faults.values()).most_common(1)
    row = next(row for row, fault in faults.items() if fault == cause)
    if cause == NOT_FOUND:
        places = ", ".join(repr(str(root)) for root in records.files.roots)
        remedy = (
            f"Looked for {records.image_name(row)!r} in: {places}. The column must hold paths of local files; "
            "give their folder with --image-root."
        )
    elif "pip install" in cause:
        remedy = f"For example, {describe(records, row, cause)}"
    else:
        remedy = f"For example, {describe(records, row, cause)}. Check --image-column, or convert them to PNG or JPEG."
    raise UserError(
        f"{len(faults)} of {tried} images tried in column {records.columns.image!r} are unreadable. {remedy}"
    )


def describe(records: Rows, row: int, fault: str) -> str:
    place, name = records.place(row), records.image_name(row)
    return f"{place}: {fault}" if name is None or repr(name) in place else f"{place}: {name!r}, {fault}"
