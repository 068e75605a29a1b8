"""CSV and TSV. `csv` alone would let a stray quote join rows, and so give one person's text to another."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from dpclip.data.grids import Cells, Grid, Header, Row, find_header
from dpclip.data.limits import MAX_CELL
from dpclip.data.names import is_image_name
from dpclip.data.text import Line, file_lines
from dpclip.errors import UserError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_DELIMITERS = (",", ";", "\t", "|")


def open_grid(path: Path, image_column: str | None) -> Grid:
    name, lines = repr(str(path)), file_lines(path)
    readings = ([_loose_cells(line, delimiter) for delimiter in _DELIMITERS] for _, line in lines)
    header = find_header(readings, image_column, name)
    return Grid(name, header, iter(_Rows(lines, header, name)))


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    return re.compile(rf'{mark}(?: *"((?:[^"]|"")*+)" *(?={mark}|$)|([^{mark}]*))')


def _loose_cells(line: str, delimiter: str) -> Cells:
    """One line's cells. A quote is text, unless a pair of them encloses a whole cell."""
    return [plain or quoted.replace('""', '"') for quoted, plain in _cell_pattern(delimiter).findall(delimiter + line)]


class _Rows:
    def __init__(self, lines: Iterator[Line], header: Header, name: str) -> None:
        self._lines, self._header, self._name = lines, header, name
        self._delimiter, self._width = _DELIMITERS[header.reading], header.width
        self._read_ahead: deque[Line] = deque()

    def __iter__(self) -> Iterator[Row]:
        most, width, waiting = len(self._header.cells), self._width, self._read_ahead
        while item := waiting.popleft() if waiting else next(self._lines, None):
            number, line = item
            cells = self._quoted_cells(number, line) if '"' in line else line.split(self._delimiter)
            # Even an empty extra cell may mean that a caption has pushed the key out of its column.
            if len(cells) > width and "".join(cells).strip() and (len(cells) > most or "".join(cells[width:]).strip()):
                raise UserError(
                    f"Line {number} of {self._name} has {len(cells)} cells, but the header names {width}. "
                    f"Put double quotes around text that holds {self._delimiter!r}, or name every column."
                )
            yield number, cells

    def _strict_cells(self, lines: Iterable[str]) -> tuple[Cells, int] | None:
        """A well-formed record, and how many lines it takes."""
        reader = csv.reader(lines, delimiter=self._delimiter, strict=True, skipinitialspace=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            return None

    def _quoted_cells(self, number: int, line: str) -> Cells:
        if record := self._strict_cells([line]):
            return record[0]
        if record := self._strict_cells(self._continued(line)):
            cells, count = record
            lines = [line, *(self._read_ahead.popleft()[1] for _ in range(count - 1))]
            if self._may_be_several_rows(lines, cells):
                raise UserError(
                    f"The quote that opens in line {number} of {self._name} closes in line {number + count - 1}, and "
                    "these lines also look like separate rows. If they are, remove the stray quotes. "
                    "If they are one row, save the table as xlsx or Parquet."
                )
            return cells
        cells = _loose_cells(line, self._delimiter)
        left_open = any(cell.lstrip().startswith('"') and cell.count('"') % 2 for cell in cells)
        following = next((text for text in self._following() if text.strip()), None) if left_open else None
        if left_open and (len(cells) < self._width or (following and not self._looks_like_a_row(following))):
            raise UserError(
                f"The quote that opens in line {number} of {self._name} does not close at the end of a cell, within "
                f"the limit of {MAX_CELL:,} characters. Close it or remove it, and double each quote inside it."
            )
        return cells

    def _following(self) -> Iterator[str]:
        """The next lines, which stay unread."""
        yield from (line for _, line in self._read_ahead)
        for item in self._lines:
            self._read_ahead.append(item)
            yield item[1]

    def _continued(self, line: str) -> Iterator[str]:
        yield line + "\n"
        length = 0
        for following in self._following():
            yield following + "\n"
            if (length := length + len(following) + 1) > MAX_CELL:
                return

    def _names_an_image(self, line: str) -> bool:
        return any(map(is_image_name, line.split(self._delimiter)))

    def _is_full(self, line: str) -> bool:
        return line.count(self._delimiter) + 1 >= self._width

    def _looks_like_a_row(self, line: str) -> bool:
        return self._names_an_image(line) or self._is_full(line)

    def _may_be_several_rows(self, lines: list[str], cells: Cells) -> bool:
        """One row names its image once. Where that name has no known suffix, only the widths can tell."""
        image = cells[self._header.image] if self._header.image < len(cells) else ""
        is_row = self._names_an_image if is_image_name(image) and "\n" not in image else self._looks_like_a_row
        return sum(map(is_row, lines)) > 1
