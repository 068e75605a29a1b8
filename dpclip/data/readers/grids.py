"""What CSV files and spreadsheets share: a header below any title, then rows in which every cell is text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import pyarrow as pa

from dpclip.config.data import SourceSettings
from dpclip.data.names import IMAGE_COLUMNS, folded, is_image_name
from dpclip.data.readers.text import MAX_CELL, long_cell
from dpclip.data.table import Places, Table, in_memory
from dpclip.utils.errors import UserError, listing

Cells = list[str]
Row = tuple[int, Cells]  # its number in the file, and its cells
_MOST_ROWS_OF_TITLE = 50
_ROWS_A_BATCH = 8192


@dataclass(frozen=True)
class Header:
    cells: Cells
    image: int  # the image column's place
    reading: int  # which of the ways to split its line gave it

    @property
    def width(self) -> int:
        return max(place for place, name in enumerate(self.cells) if name.strip()) + 1

    @property
    def names(self) -> list[str]:
        """Blank and repeated names get their column's number, so that none is taken for another."""
        names = [" ".join(cell.split()) for cell in self.cells[: self.width]]
        counts = Counter(map(folded, names))
        return [
            name if name and counts[folded(name)] == 1 else f"{name} (column {number})".lstrip()
            for number, name in enumerate(names, 1)
        ]


@dataclass(frozen=True)
class Grid:
    name: str  # for messages
    header: Header
    rows: Iterator[Row]


class NoHeader(UserError):
    pass


def given_header(config: SourceSettings, reading: int = 0) -> Header:
    """From --columns, for a table that has none."""
    try:
        return replace(find_header([[list(config.columns)]], config.image_column, ""), reading=reading)
    except NoHeader:
        raise UserError("--columns must name the image column: call it image, or give --image-column.") from None


def find_header(rows: Iterable[Sequence[Cells]], image_column: str | None, name: str) -> Header:
    """The first row that names the image column. A row comes in each way that it can be split.

    No row below the header is read, so none has a say in how the others are.
    """
    wanted = [folded(column) for column in ([image_column] if image_column else IMAGE_COLUMNS)]
    widest: Cells = []
    for readings in islice((row for row in rows if any(map(str.strip, row[0]))), _MOST_ROWS_OF_TITLE):
        if any(is_image_name(cell) for cells in readings for cell in cells):
            break
        for reading, cells in enumerate(readings):
            names = list(map(folded, cells))
            if places := [names.index(column) for column in wanted if column in names]:
                return Header(cells, places[0], reading)
            widest = max(widest, [cell.strip() for cell in cells if cell.strip()], key=len)
    fault = f"no column {image_column!r}" if image_column else "no image column"
    if not widest:
        raise NoHeader(f"{name} has no header. Name its columns in their order, as in --columns caption image.")
    raise NoHeader(
        f"Found {fault} in {name}. Its header seems to be: {listing(cell[:40] for cell in widest[:30])}. "
        "Name the right one with --image-column or, if it has no header, name all with --columns."
    )


def read_grids(
    open_grid: Callable[[Path, SourceSettings], Grid],
    noun: str,
    files: Sequence[Path],
    image_roots: tuple[Path, ...],
    config: SourceSettings,
) -> Table:
    places, batches = Places(noun), []
    schema, respelt = None, set[str]()
    for file in files:
        grid = open_grid(file, config)
        if schema is None:
            schema = pa.schema(dict.fromkeys(grid.header.names, pa.string()))
        elif list(map(folded, schema.names)) != list(map(folded, grid.header.names)):
            raise UserError(f"{grid.name} and {str(files[0])!r} differ in their columns. Name matching files only.")
        respelt |= set(schema.names) - set(grid.header.names)
        places.start(grid.name)
        rows = _filled_rows(grid, places)
        while batch := list(islice(rows, _ROWS_A_BATCH)):
            batches.append(pa.table(list(zip(*batch, strict=True)), schema=schema))
    assert schema is not None
    table = in_memory(pa.concat_tables(batches or [schema.empty_table()]))
    return Table(table, image_roots, place=places, respelt=frozenset(respelt), parts=places.parts(files))


def _filled_rows(grid: Grid, places: Places) -> Iterator[Cells]:
    """Each as wide as the header. Empty rows are left out, and so is the header where it is repeated."""
    width = grid.header.width
    header = grid.header.cells[:width]
    for number, cells in grid.rows:
        if len(cells) != width:
            cells = cells[:width] + [""] * (width - len(cells))
        text = "".join(cells)
        if text.strip() and cells != header:
            places.numbers.append(number)
            if len(text) > MAX_CELL and max(map(len, cells)) > MAX_CELL:
                raise long_cell(places(len(places.numbers) - 1))
            yield cells
