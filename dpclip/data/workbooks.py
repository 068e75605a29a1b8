"""Excel workbooks (xlsx)."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from dpclip.data.grids import Grid, NoHeader, Row, find_header, read_grids
from dpclip.data.limits import require_modest_expansion
from dpclip.data.names import SPLIT_WORDS, canonical_split
from dpclip.data.table import Sheet, Source
from dpclip.data.text import storable
from dpclip.errors import UserError, first_line, listing

SUFFIXES = (".xlsx", ".xlsm")
_MOST_ROWS = 1 << 20  # Excel's own limit
_ZERO_PADDED = re.compile(r"0{2,}")


def open_workbook(path: Path, own_split: str, image_roots: tuple[Path, ...]) -> Source:
    """Each sheet is a split. Unless one has the name `own_split`, that is the only sheet with a header."""
    with _reading(path), closing(_load(path)) as book:
        titles = _titles(book)

    def sheet(title: str | None) -> Sheet:
        return Sheet(partial(read_grids, partial(open_grid, title=title), "row", [path], image_roots))

    splits = {title: partial(sheet, title) for title in titles}
    if len(titles) == 1 and canonical_split(titles[0]) in SPLIT_WORDS:  # else it would be on both sides
        own_split = titles[0]
    elif own_split not in map(canonical_split, titles):
        splits[own_split] = partial(sheet, None)
    return Source(str(path), splits, own_split)


def open_grid(path: Path, image_column: str | None, title: str | None = None) -> Grid:
    with _reading(path):
        book = _load(path)
    try:
        titles = [title] if title else _titles(book)
        ordinary = [name for name in titles if canonical_split(name) not in SPLIT_WORDS]
        grid = _only_grid(book, path, ordinary or titles, image_column)
    except UserError:
        book.close()
        raise

    def rows() -> Iterator[Row]:
        with closing(book):
            yield from grid.rows

    return Grid(grid.name, grid.header, rows())


def _only_grid(book: Any, path: Path, titles: list[str], image_column: str | None) -> Grid:
    grids, faults = {}, []
    for title in titles:
        name, rows = f"sheet {title!r} of {str(path)!r}", _rows(book[title], path)
        try:
            grids[title] = Grid(name, find_header(([cells] for _, cells in rows), image_column, name), rows)
        except NoHeader as fault:
            faults.append(fault)
    if len(grids) > 1:
        raise UserError(f"{str(path)!r} has tables in several sheets: {listing(grids)}. Name one with --split.")
    if not grids:
        raise faults[0] if faults else UserError(f"{str(path)!r} has no visible sheet. Unhide the one to use.")
    return next(iter(grids.values()))


def _titles(book: Any) -> list[str]:
    return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _load(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # which never gives more of a member than its stated size
        require_modest_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it drops
        return load_workbook(path, read_only=True, data_only=True, keep_links=False)


def _rows(sheet: Any, path: Path) -> Iterator[Row]:
    with _reading(path):
        sheet.reset_dimensions()  # many programs state too few rows
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if number > _MOST_ROWS:
                raise ValueError(f"it has more than {_MOST_ROWS:,} rows")
            yield number, list(map(_text, cells))


def _text(cell: Any) -> str:
    """What the cell shows. An error such as #N/A is no value."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return storable(unescape(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    text = str(value).removesuffix(".0")
    return text.zfill(len(cell.number_format)) if _ZERO_PADDED.fullmatch(cell.number_format) else text


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
        raise UserError(
            f"Cannot read {str(path)!r} as xlsx ({first_line(error)}). Save it again with no password, or as CSV."
        ) from error
