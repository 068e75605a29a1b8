"""Excel workbooks (xlsx)."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from dpclip.data.names import SPLIT_WORDS, canonical_split
from dpclip.data.readers.grids import Grid, NoHeader, Row, find_header, read_grids
from dpclip.data.readers.xlsx import Book
from dpclip.data.table import Deferred, Source, Table
from dpclip.errors import UserError, first_line, listing

SUFFIXES = (".xlsx", ".xlsm")


def open_workbook(path: Path, own_split: str, image_roots: tuple[Path, ...]) -> Source:
    """Each sheet is a split. Unless one has the name `own_split`, that is the only sheet with a header."""
    with _reading(path), closing(Book(path)) as book:
        titles = book.titles
    usual = _usual(titles)

    def sheet(title: str | None) -> Table:
        table = Deferred(partial(read_grids, partial(open_grid, title=title), "row", [path], image_roots))
        return table.passing_over(
            partial(list, [other for other in titles if other not in ([title] if title else usual)])
        )

    splits = {title: partial(sheet, title) for title in titles}
    if len(titles) == 1 and canonical_split(titles[0]) in SPLIT_WORDS:  # else it would be on both sides
        own_split = titles[0]
    elif own_split not in map(canonical_split, titles):
        splits[own_split] = partial(sheet, None)
    return Source(str(path), splits, own_split)


def _usual(titles: list[str]) -> list[str]:
    return [title for title in titles if canonical_split(title) not in SPLIT_WORDS] or titles


def open_grid(path: Path, image_column: str | None, title: str | None = None, split: str | None = None) -> Grid:
    """The sheet `title`. For one of several workbooks, the sheet that it would give for `split` if it were alone."""
    with _reading(path):
        book = Book(path)
    try:
        named = [title] if title else [name for name in book.titles if canonical_split(name) == split]
        grid = _only_grid(book, path, named or _usual(book.titles), image_column)
    except UserError:
        book.close()
        raise

    def rows() -> Iterator[Row]:
        with closing(book):
            yield from grid.rows

    return Grid(grid.name, grid.header, rows())


def _only_grid(book: Book, path: Path, titles: list[str], image_column: str | None) -> Grid:
    grids, faults = {}, []
    for title in titles:
        name, rows = f"sheet {title!r} of {str(path)!r}", _rows(book, title, path)
        try:
            grids[title] = Grid(name, find_header(([cells] for _, cells in rows), image_column, name), rows)
        except NoHeader as fault:
            faults.append(fault)
    if len(grids) > 1:
        raise UserError(f"{str(path)!r} has tables in several sheets: {listing(grids)}. Name one with --split.")
    if not grids:
        raise faults[0] if faults else UserError(f"{str(path)!r} has no visible sheet. Unhide the one to use.")
    return next(iter(grids.values()))


def _rows(book: Book, title: str, path: Path) -> Iterator[Row]:
    with _reading(path):
        yield from book.rows(title)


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
