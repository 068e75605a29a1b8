"""The cells of an xlsx file, as the text that they show.

openpyxl reads the list of sheets and the styles. The cells are streamed here, since openpyxl's take several times as
long, and calamine's readers drop number formats, round long ids and allocate the rectangle around a far-away cell.
"""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from string import digits
from typing import IO, Any
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser

from defusedxml.ElementTree import iterparse
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import from_excel, from_ISO8601
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from dpclip.data.readers.grids import Cells, Row
from dpclip.data.readers.refusals import require_modest_expansion
from dpclip.data.readers.text import storable

_ROW, _VALUE, _INLINE, _SHARED, _RUN, _TEXT = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "v", "is", "si", "r", "t")
)
_MOST_ROWS = 1 << 20  # Excel's own limit
_BYTES_A_READ = 1 << 14  # so few that most elements are freed before the garbage collector looks at them
_ZERO_PADDED = re.compile(r"0{2,}")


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


class Book:
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:  # which never gives more of a member than its stated size
            require_modest_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        self._outline = _Outline(path, read_only=True, keep_links=False)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it drops
            self._outline.read()
        self.titles = list(self._outline.visible_sheets)
        self._strings: list[str] | None = None

        book = self._outline.wb  # openpyxl has no public way to a format but through a cell of its own
        self._epoch, self._dates, self._durations = book.epoch, book._date_formats, book._timedelta_formats
        custom = enumerate(book._number_formats, BUILTIN_FORMATS_MAX_SIZE)  # no built-in format is all zeros
        widths = {number: len(code) for number, code in custom if _ZERO_PADDED.fullmatch(code)}
        self._widths = [widths.get(style.numFmtId, 0) for style in book._cell_styles]

    def close(self) -> None:
        self._strings = None
        self._outline.archive.close()

    def rows(self, title: str) -> Iterator[Row]:
        """Whatever size the sheet states for itself, since many programs state too few rows."""
        strings, number = self._shared_strings(), 0
        with self._outline.archive.open(self._outline.visible_sheets[title]) as file:
            for count, row in enumerate(_elements(file, _ROW), 1):
                stated = row.get("r")
                number = number + 1 if stated is None else _row_number(stated)
                if number > _MOST_ROWS or count > _MOST_ROWS:
                    raise ValueError(f"it has more than {_MOST_ROWS:,} rows")
                yield number, self._cells(row, strings)

    def _shared_strings(self) -> list[str]:
        if self._strings is None:
            self._strings = []
            if (part := self._outline.package.find(SHARED_STRINGS)) is not None:
                with self._outline.archive.open(part.PartName[1:]) as file:
                    # x005F_ follows an escaped underscore
                    self._strings = [_decoded(_joined(item).replace("x005F_", "")) for item in _elements(file, _SHARED)]
        return self._strings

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


def _elements(file: IO[bytes], tag: str) -> Iterator[Element]:
    """Each element of that tag, once it is whole. Unlike `iterparse`, this runs no Python for those inside it."""
    next(iterparse(file, ["start"]))  # refuses XML bombs: entities can be declared only above the first element
    file.seek(0)
    builder = TreeBuilder()
    document = builder.start("document", {})  # a hold on the tree while it grows
    parser = XMLParser(target=builder)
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
