"""CSV and TSV. `csv` alone would let a stray quote join rows, and so give one person's text to another.

Quotes cannot tell a cell of several lines from rows between two stray quotes, so the image does. Every row must
have one in its place, and no later line of a cell may.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, tee
from pathlib import Path

from dpclip.config.data import DELIMITERS, SourceSettings
from dpclip.data.images.files import ImageFiles, image_parts, search_path
from dpclip.data.names import CAPTION_COLUMNS, LESSER_CAPTION_COLUMNS, folded, is_image_name
from dpclip.data.readers.grids import Cells, Grid, Header, Row, find_header, given_header, read_grids
from dpclip.data.readers.text import MAX_CELL, Line, Text, unpacked_name
from dpclip.data.table import Table
from dpclip.utils.errors import UserError, listing

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_DELIMITERS = (",", ";", "\t", "|")  # as `DELIMITERS` names them
_ID = re.compile(r"[\w-]+|\d+\.0")  # pandas writes the second for a column that once had a gap
_CLOSING = re.compile(r'(?:[^"]|"")*+"')  # the end of a quoted cell


def read(files: Sequence[Path], image_roots: tuple[Path, ...], config: SourceSettings) -> Table:
    images = ImageFiles(search_path(image_roots, config.image_root))
    return read_grids(partial(_open_grid, images, Text(config.encoding)), "line", files, image_roots, config)


def _open_grid(images: ImageFiles, text: Text, path: Path, config: SourceSettings) -> Grid:
    name, lines = repr(str(path)), text.file_lines(path)
    if config.columns:  # no row may have a say in the delimiter
        usual = "comma" if unpacked_name(path.name).lower().endswith(".csv") else "tab"
        header = given_header(config, DELIMITERS.index(config.delimiter or usual))
    else:
        readings = ([_loose_cells(line, delimiter) for delimiter in _DELIMITERS] for _, line in lines)
        header = find_header(readings, config.image_column, name)
    return Grid(name, header, iter(_Rows(lines, header, name, images, config)))


@cache
def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    return re.compile(rf'{mark}(?: *"((?:[^"]|"")*+)" *(?={mark}|$)|([^{mark}]*))')


def _loose_cells(line: str, delimiter: str) -> Cells:
    """One line's cells. A quote is text, unless a pair of them encloses a whole cell."""
    return [plain or quoted.replace('""', '"') for quoted, plain in _cell_pattern(delimiter).findall(delimiter + line)]


class _Rows:
    def __init__(
        self, lines: Iterator[Line], header: Header, name: str, images: ImageFiles, config: SourceSettings
    ) -> None:
        self._lines, self._header, self._name, self._images = lines, header, name, images
        self._delimiter, self._width = _DELIMITERS[header.reading], header.width
        names = list(map(folded, header.names))
        self._holds_ids = names[header.image].endswith("id")  # which stand for files with any suffix
        given = [config.caption_column] if isinstance(config.caption_column, str) else config.caption_column
        captions = map(folded, given or (*CAPTION_COLUMNS, *LESSER_CAPTION_COLUMNS))
        # An image just before the caption shows that no earlier cell has spilt over.
        self._may_spill = header.image == len(names) - 2 and names[-1] in captions
        self._headless_hint = " With --columns, check --delimiter too." * bool(config.columns)

    def __iter__(self) -> Iterator[Row]:
        width = self._width
        while item := next(self._lines, None):  # looking ahead replaces the iterator
            number, line = item
            cells = self._quoted_cells(number, line) if '"' in line else line.split(self._delimiter)
            if len(cells) > width and self._is_unquoted_prose(line):
                cells = line.split(self._delimiter, width - 1)
            if len(cells) > width and self._is_too_wide(cells):
                raise UserError(
                    f"Line {number} of {self._name} has {len(cells)} cells, but the header names {width}. "
                    f"Put double quotes around text that holds {self._delimiter!r}, or name every column."
                )
            if not self._has_image(cells) and "".join(cells).strip() and cells[:width] != self._header.cells[:width]:
                raise self._no_image(number, cells)
            yield number, cells

    def _is_unquoted_prose(self, line: str) -> bool:
        """Whether the extra cells are a caption's own commas, each with its space. Other cells have none."""
        cells = line.split(self._delimiter) if self._may_spill else []
        if len(cells) <= self._width or any(cell.lstrip().startswith('"') for cell in cells):
            return False
        return all(cell.startswith(" ") and cell.strip() for cell in cells[self._width :])

    def _is_too_wide(self, cells: Cells) -> bool:
        """Even an empty extra cell may mean that a caption has pushed the key out of its column."""
        extra = len(cells) > len(self._header.cells) or "".join(cells[self._width :]).strip()
        return bool(extra and "".join(cells).strip())

    def _has_image(self, cells: Cells) -> bool:
        """A name with an image's suffix, a file, or a gap in a whole row. Prose may well end in a comma."""
        place = self._header.image
        if place >= len(cells):
            return False
        if is_image_name(cells[place]) or (self._holds_ids and _ID.fullmatch(cells[place])):
            return True
        if path := image_parts(cells[place])[1]:
            return is_image_name(path) or self._images.find(path) is not None
        return place + 1 < self._width <= len(cells) and bool("".join(cells).strip())

    def _no_image(self, number: int, cells: Cells) -> UserError:
        place = self._header.image
        column, name = self._header.names[place], "".join(cells[place : place + 1]).strip()
        if not name:
            return UserError(
                f"Line {number} of {self._name} has nothing in column {column!r}. Fill it in, or remove it."
                + self._headless_hint
            )
        return UserError(
            f"Line {number} of {self._name} has {name[:200]!r} in column {column!r}, which has no image's suffix and "
            f"is no file in: {listing(map(str, self._images.roots))}. Mend or remove the line, "
            f"or check --image-root and --image-column.{self._headless_hint}"
        )

    def _strict_cells(self, lines: Iterable[str]) -> tuple[Cells, int] | None:
        """A well-formed record, and how many lines it takes."""
        reader = csv.reader(lines, delimiter=self._delimiter, strict=True, skipinitialspace=True)
        try:
            return next(reader), reader.line_num
        except csv.Error:
            return None

    def _quoted_cells(self, number: int, line: str) -> Cells:
        closing = self._closing_cells(line)
        if any(cell.strip(' "') for cell in closing):  # quotes alone may open a cell as well
            raise self._stray_closing(number)
        if record := self._strict_cells([line]):
            return record[0]
        if record := self._strict_cells(self._continued(line)):
            cells, count = record
            lines = [line, *(text for _, text in islice(self._lines, count - 1))]
            if self._may_be_several_rows(lines, cells):
                raise UserError(
                    f"The quote that opens in line {number} of {self._name} closes in line {number + count - 1}, and "
                    "these lines also look like separate rows. If they are, remove the stray quotes. "
                    "If they are one row, save the table as xlsx or Parquet."
                )
            return cells
        cells = _loose_cells(line, self._delimiter)
        if self._leaves_a_quote_open(line, cells) and not self._is_too_wide(cells):
            raise UserError(
                f"The quote that opens in line {number} of {self._name} does not close at the end of a cell, within "
                f"the limit of {MAX_CELL:,} characters. Close it or remove it, and double each quote inside it."
            )
        if closing:
            raise self._stray_closing(number)
        return cells

    def _stray_closing(self, number: int) -> UserError:
        return UserError(
            f"A cell in line {number} of {self._name} ends in a stray quote, so it may end the row above. "
            "Put the cell in double quotes, and double each quote inside it."
        )

    def _leaves_a_quote_open(self, line: str, cells: Cells) -> bool:
        """Such a line cannot be read as text: a later row could close the quote, and so change it."""
        unpaired = any(cell.lstrip().startswith('"') and cell.count('"') % 2 for cell in cells)
        return self._strict_cells([line + '"']) is not None or (unpaired and len(cells) < self._width)

    def _closing_cells(self, line: str) -> Cells:
        """Those that could close a quote left of the image: the row so ended would take this image for its own."""
        if not self._header.image:
            return []
        cells = _cell_pattern(self._delimiter).findall(self._delimiter + line)[: self._header.image]
        return [plain for _, plain in cells if _CLOSING.fullmatch(plain)]

    def _continued(self, line: str) -> Iterator[str]:
        """The line and the next ones, which stay unread."""
        yield line + "\n"
        self._lines, ahead = tee(self._lines)
        length = 0
        for _, following in ahead:
            yield following + "\n"
            if (length := length + len(following) + 1) > MAX_CELL:
                return

    def _names_an_image(self, line: str) -> bool:
        return any(map(is_image_name, line.split(self._delimiter)))

    def _looks_like_a_row(self, line: str) -> bool:
        return self._names_an_image(line) or line.count(self._delimiter) + 1 >= self._width

    def _is_a_row(self, line: str) -> bool:
        """Whether the line would be accepted, or start a row that is, if no quote were open above it."""
        if self._is_unquoted_prose(line) and not self._closing_cells(line):
            cells = line.split(self._delimiter, self._width - 1)
        elif '"' not in line:
            cells = line.split(self._delimiter)
        elif self._closing_cells(line):
            return False
        elif record := self._strict_cells([line]):
            cells = record[0]
        elif record := self._strict_cells([line + '"']):
            cells = record[0][:-1]  # the last goes on in the next line
        else:
            cells = _loose_cells(line, self._delimiter)
        return not self._is_too_wide(cells) and self._has_image(cells)

    def _may_be_several_rows(self, lines: list[str], cells: Cells) -> bool:
        """One row names its image once. Where that name has no known suffix, the widths must tell too."""
        image = cells[self._header.image] if self._header.image < len(cells) else ""
        is_row = self._names_an_image if is_image_name(image) and "\n" not in image else self._looks_like_a_row
        return sum(map(is_row, lines)) > 1 or any(map(self._is_a_row, lines[1:]))
