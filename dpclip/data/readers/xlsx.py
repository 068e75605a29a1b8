"""Excel workbooks. Each sheet is a split, and each cell is the text that it shows.

openpyxl reads the list of sheets and the styles. The cells are streamed here, since openpyxl's take several times as
long, and calamine's readers drop number formats, round long ids and allocate the rectangle around a far-away cell.
"""

import datetime
import re
import warnings
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from string import digits
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser
from zipfile import ZipFile

from defusedxml.ElementTree import iterparse
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import Stylesheet
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import from_excel, from_ISO8601
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import fromstring

from dpclip.config.data import SourceSettings
from dpclip.data.names import SPLIT_WORDS, canonical_split
from dpclip.data.readers.grids import Cells, Grid, NoHeader, Row, find_header, given_header, read_grids
from dpclip.data.readers.text import reading, require_modest_expansion, storable
from dpclip.data.table import Deferred, Source, Table
from dpclip.utils.errors import UserError, listing

SUFFIXES = (".xlsx", ".xlsm")
_ROW, _VALUE, _INLINE, _SHARED, _RUN, _TEXT = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "v", "is", "si", "r", "t")
)
_MOST_ROWS = 1 << 20  # Excel's own limit
_BYTES_A_READ = 1 << 12  # so few that most elements are freed before the garbage collector looks at them
_ZERO_PADDED = re.compile(r"0{2,}")
_reading = partial(reading, form="xlsx", remedy="Save it again with no password, or as CSV")


def open_workbook(path: Path, own_split: str, image_roots: tuple[Path, ...]) -> Source:
    """Each sheet is a split. Unless one has the name `own_split`, that is the only sheet with a header."""
    titles = _Book(path).titles

    def sheet(title: str | None) -> Table:
        table = Deferred(partial(read_grids, partial(open_grid, title=title), "row", [path], image_roots))
        read = [title] if title else _usual(titles)
        return table.passing_over(partial(list, [other for other in titles if other not in read]))

    splits = {title: partial(sheet, title) for title in titles}
    if len(titles) == 1 and canonical_split(titles[0]) in SPLIT_WORDS:  # else it would be on both sides
        own_split = titles[0]
    elif own_split not in map(canonical_split, titles):
        splits[own_split] = partial(sheet, None)
    return Source(str(path), splits, own_split)


def _usual(titles: list[str]) -> list[str]:
    return [title for title in titles if canonical_split(title) not in SPLIT_WORDS] or titles


def _other_splits(titles: list[str], read: list[str]) -> list[str]:
    return [title for title in titles if canonical_split(title) in SPLIT_WORDS and title not in read]


def open_grid(path: Path, config: SourceSettings, title: str | None = None, split: str | None = None) -> Grid:
    """The sheet `title`. For one of several workbooks, the sheet that it would give for `split` if it were alone."""
    book = _Book(path)
    named = [title] if title else [name for name in book.titles if canonical_split(name) == split]
    grids, faults = {}, []
    if not title and split and (unread := _other_splits(book.titles, named or _usual(book.titles))):
        raise UserError(
            f"{str(path)!r} has the sheet {unread[0]!r}, but sheets are splits only in a workbook that is read alone. "
            "Point --data at that workbook, or move the sheet to a file of its own."
        )
    for sheet in named or _usual(book.titles):
        name, rows = f"sheet {sheet!r} of {str(path)!r}", book.rows(sheet)
        try:
            readings = ([cells] for _, cells in rows)
            header = given_header(config) if config.columns else find_header(readings, config.image_column, name)
            grids[sheet] = Grid(name, header, rows)
        except NoHeader as fault:
            faults.append(str(fault))  # its traceback would keep the book's strings in memory
    if len(grids) > 1:
        raise UserError(f"{str(path)!r} has tables in several sheets: {listing(grids)}. Name one with --split.")
    if not grids:
        raise UserError(faults[0] if faults else f"{str(path)!r} has no visible sheet. Unhide the one to use.")
    return next(iter(grids.values()))


class _Outline(ExcelReader):
    """openpyxl's reader, less the two steps that take longer with every row."""

    def read_strings(self) -> None:
        pass

    def read_worksheets(self) -> None:
        self.visible_sheets: dict[str, str] = {
            sheet.name: link.target
            for sheet, link in self.parser.find_sheets()
            if sheet.state == "visible" and link.target in self.valid_files and "chartsheet" not in link.Type
        }


class _Book:
    """The file is open only while a sheet's rows are read."""

    def __init__(self, path: Path) -> None:
        with _reading(path), ZipFile(path) as archive:  # which never gives more of a member than its stated size
            require_modest_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
            outline = _Outline(path, keep_links=False)
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it drops
                outline.read()
                has_styles = ARC_STYLE in archive.namelist()
                styles = Stylesheet.from_tree(fromstring(archive.read(ARC_STYLE))) if has_styles else Stylesheet()
            custom = enumerate(styles.number_formats, BUILTIN_FORMATS_MAX_SIZE)  # no built-in format is all zeros
            widths = {number: len(code) for number, code in custom if _ZERO_PADDED.fullmatch(code)}
        self._widths = [widths.get(style.numFmtId, 0) for style in styles.cell_styles] or [0]
        self._epoch, self._dates, self._durations = outline.wb.epoch, styles.date_formats, styles.timedelta_formats
        self._path, self._outline, self.titles = path, outline, list(outline.visible_sheets)

    def rows(self, title: str) -> Iterator[Row]:
        """Whatever size the sheet states for itself, since many programs state too few rows."""
        with _reading(self._path):
            strings, number = self._shared_strings, 0
            for count, row in enumerate(_elements(self._path, self._outline.visible_sheets[title], _ROW), 1):
                stated = row.get("r")
                number = number + 1 if stated is None else _row_number(stated)
                if number > _MOST_ROWS or count > _MOST_ROWS:
                    raise ValueError(f"it has more than {_MOST_ROWS:,} rows")
                yield number, self._cells(row, strings)

    @cached_property
    def _shared_strings(self) -> list[str]:
        part = self._outline.package.find(SHARED_STRINGS)
        items = () if part is None else _elements(self._path, part.PartName[1:], _SHARED)
        return [_decoded(_joined(item).replace("x005F_", "")) for item in items]  # x005F_ follows an escaped underscore

    def _cells(self, row: Element, strings: list[str]) -> Cells:
        cells: Cells = []
        column = 0
        for cell in row:
            kind = cell.get("t", "n")
            if kind == "inlineStr":
                item = cell.find(_INLINE)
                text = "" if item is None else _decoded(_joined(item))
            elif value := cell.findtext(_VALUE):  # of a formula, the result that was saved with it
                text = strings[int(value)] if kind == "s" else self._shown(value, kind, int(cell.get("s", 0)))
            else:
                text = ""
            name = cell.get("r")
            column = column_index_from_string(name.rstrip(digits)) if name else column + 1
            if column == len(cells) + 1:
                cells.append(text)
            elif text:
                cells += [""] * (column - len(cells))
                cells[column - 1] = text
        return cells

    def _shown(self, saved: str, kind: str, style: int) -> str:
        """An error such as #N/A is no value, and nor is a date outside the calendar."""
        value: Any
        if kind == "n":
            value = float(saved) if "." in saved or "e" in saved or "E" in saved else int(saved)
            if style in self._dates:
                try:
                    value = from_excel(value, self._epoch, timedelta=style in self._durations)
                except (OverflowError, ValueError):
                    return ""
        elif kind == "d":
            value = from_ISO8601(saved)
        elif kind == "b":
            return "TRUE" if int(saved) else "FALSE"
        else:
            return "" if kind == "e" else _decoded(saved)
        if isinstance(value, datetime.datetime):
            return value.isoformat(" ").removesuffix(" 00:00:00")
        return str(value).removesuffix(".0").zfill(self._widths[style])


def _row_number(stated: str) -> int:
    number = float(stated)  # some programs write 2.0
    if not number.is_integer() or number < 1:
        raise ValueError(f"{stated} is not a valid row number")
    return int(number)


def _joined(item: Element) -> str:
    """A string's text, without its fonts or its guide to pronunciation."""
    if len(item) == 1 and item[0].tag == _TEXT:
        return item[0].text or ""
    return "".join(part.findtext(_TEXT, "") for part in (item, *item.findall(_RUN)))


def _decoded(text: str) -> str:
    return storable(unescape(text)) if "_x" in text else text


def _elements(path: Path, part: str, tag: str) -> Iterator[Element]:
    """Each element of that tag, once it is whole. Unlike `iterparse`, this runs no Python for those inside it."""
    builder = TreeBuilder()
    document = builder.start("document", {})  # a hold on the tree while it grows
    parser = XMLParser(target=builder)
    with ZipFile(path) as archive, archive.open(part) as file:
        next(iterparse(file, ["start"]))  # refuses XML bombs: entities can be declared only above the first element
        file.seek(0)
        while data := file.read(_BYTES_A_READ):
            parser.feed(data)
            parent = document
            while len(parent) and parent.tag != tag:  # only a last child can still be open
                whole = parent[:-1]
                del parent[:-1]
                for element in whole:
                    yield from (element,) if element.tag == tag else element.iter(tag)
                parent = parent[0]
    parser.close()
    yield from document.iter(tag)
