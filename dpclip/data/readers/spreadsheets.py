"""CSV, TSV and Excel tables: a header below any title, then rows in which every cell is text."""

import csv
import datetime
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pyarrow as pa

from dpclip.config.data import IndexedImages, SourceSettings
from dpclip.data.cells import parsed
from dpclip.data.images.files import ImageFiles, image_parts, search_path
from dpclip.data.keys import keys_in_cell
from dpclip.data.names import (
    CAPTION_COLUMNS,
    IMAGE_COLUMNS,
    LESSER_CAPTION_COLUMNS,
    SPLIT_WORDS,
    SUFFIX_PATTERN,
    canonical_split,
    folded,
    is_image_name,
    names_an_image,
)
from dpclip.data.paths import fields_of
from dpclip.data.readers.text import (
    MAX_CELL,
    MAX_LINE,
    Line,
    Text,
    reading,
    require_modest_expansion,
    require_short_cells,
    storable,
    uncompressed_name,
)
from dpclip.data.stages import stage
from dpclip.data.table import Places, Source, Table, in_memory
from dpclip.utils.errors import UserError, listing

Cells = list[str]
Row = tuple[int, Cells]  # its number in the file, and its cells
CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".token")
XLSX_SUFFIXES = (".xlsx", ".xlsm")
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
_MOST_ROWS_OF_TITLE = 50
_MOST_ROWS_OF_SHEET = 1 << 20  # Excel's own limit
_ROWS_A_BATCH = 8192
_ID = re.compile(r"[\w-]+|\d+\.0")  # pandas writes the second for a column that once had a gap
_END_OF_QUOTED_CELL = re.compile(r'((?:[^"]|"")*+)"')
_ZERO_PADDED = re.compile(r"0{2,}")
_NUMBERED_CAPTION = re.compile(rf'([^\t"]+{SUFFIX_PATTERN}#[0-9]+\t)( *"[^\t]*)')  # Flickr's lists quote nothing
_reading_xlsx = partial(reading, form="xlsx", remedy="Save it again with no password, or as CSV")


@dataclass(frozen=True)
class _Header:
    cells: Cells
    image: int  # the place of the image's column, or else of the key of --join
    delimiter: str
    is_keyed: bool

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
class _Sheet:
    name: str  # for messages
    header: _Header
    rows: Iterable[Row]  # below the header
    inner_lines: Sequence[tuple[str, str]] = ()  # as in `Table`, once the rows are read


class NoHeader(UserError):
    """No row names the column that was looked for. `cells` are the likely header, or else the first row."""

    def __init__(self, message: str, cells: Sequence[str] = (), delimiter: str = "") -> None:
        super().__init__(message)
        self.cells, self.delimiter = cells, delimiter


def _header(rows: Iterable[Mapping[str, Cells]], config: SourceSettings, name: str) -> _Header:
    """Return --columns, else the first of `rows` that names the key of --join or the image column.

    Each row comes split by each delimiter. None below the header is read, so none has a say in how the others are.
    """
    keys = [column for _, ours, _ in config.joins[:1] for column in _columns_in(ours)]
    wanted = keys + (_columns_in(config.image_column) if config.image_column else list(map(folded, IMAGE_COLUMNS)))
    if is_named := config.columns and (not keys or set(keys) & set(map(folded, config.columns))):
        rows = [{"": list(config.columns)}]
    filled = (row for row in rows if any("".join(cells).strip(" \t,;|") for cells in row.values()))
    widest: Cells = []
    mark = ""
    for row in islice(filled, _MOST_ROWS_OF_TITLE):
        if found := [(cells, mark) for mark, cells in row.items() if any(map(names_an_image, cells))]:
            if len(widest) > 1:
                break
            message = f"{name} has no header. Name its columns in their order, as in --columns caption image."
            raise NoHeader(message, *min(found, key=lambda own: len(next(filter(names_an_image, own[0])))))
        for delimiter, cells in row.items():
            names = list(map(folded, cells))
            if places := [names.index(column) for column in wanted if column in names]:
                return _Header(cells, places[0], delimiter, names[places[0]] in keys)
            named = [cell.strip() for cell in cells if cell.strip()]
            if len(named) > len(widest) and (len(widest) < 2 or delimiter == mark):
                widest, mark = named, delimiter
    if not widest and not is_named:
        raise NoHeader(f"{name} is empty. Export it again.")
    if is_named:
        raise UserError("--columns must name the image column: call it image, or give --image-column.")
    given, flag = (config.joins[0][1], "--on") if keys else (config.image_column, "--image-column")
    raise NoHeader(
        f"Found no {f'column {given!r}' if given else 'image column'} in {name}. Its header seems to be: "
        f"{listing(cell[:40] for cell in widest[:30])}. Name the right one with {flag} or, if it has no header, name "
        "all with --columns.",
        widest,
    )


def _columns_in(given: str) -> list[str]:
    """The folded names that a flag may mean: its own, or those in its path, with any usual one for images first."""
    usual = set(map(folded, IMAGE_COLUMNS))
    return [folded(given), *sorted(map(folded, fields_of(given)), key=lambda name: name not in usual)]


def _table(sheets: Iterable[_Sheet], noun: str, files: Sequence[Path], image_roots: tuple[Path, ...]) -> Table:
    """Join one sheet for each of `files`. `noun` is what their rows' numbers count."""
    places, batches = Places(), []
    schema, respelt, inner_lines = None, set[str](), list[tuple[str, str]]()
    for sheet in sheets:
        if schema is None:
            schema = pa.schema(dict.fromkeys(sheet.header.names, pa.string()))
            batches.append(schema.empty_table())
        elif list(map(folded, schema.names)) != list(map(folded, sheet.header.names)):
            raise UserError(f"{sheet.name} and {str(files[0])!r} differ in their columns. Name matching files only.")
        respelt |= set(schema.names) - set(sheet.header.names)
        places.start(sheet.name, noun)
        rows = iter(stage(_filled_rows(sheet, places), "Reading rows"))
        while batch := list(islice(rows, _ROWS_A_BATCH)):
            batches.append(pa.table(list(zip(*batch, strict=True)), schema=schema))
        inner_lines += sheet.inner_lines
    table = Table(in_memory(pa.concat_tables(batches[1:] or batches)), image_roots, inner_lines=inner_lines)
    return replace(table, place=places, respelt=frozenset(respelt), parts=places.parts(files))


def _filled_rows(sheet: _Sheet, places: Places) -> Iterator[Cells]:
    """Yield rows as wide as the header. Empty rows are left out, and so is the header where it is repeated."""
    width = sheet.header.width
    header = sheet.header.cells[:width]
    for number, cells in sheet.rows:
        if len(cells) != width:
            cells = cells[:width] + [""] * (width - len(cells))
        text = "".join(cells)
        if text.strip() and cells != header:
            places.numbers.append(number)
            if len(text) > MAX_CELL:
                require_short_cells(cells, places(len(places.numbers) - 1))
            yield cells


def read_csv(files: Sequence[Path], image_roots: tuple[Path, ...], config: SourceSettings) -> Table:
    """Return the rows of CSV or TSV files as one table."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # for images in base64
    images = ImageFiles(search_path(image_roots, config.image_root), gave_root=bool(config.image_root))
    return _table((_csv_sheet(file, images, config) for file in files), "line", files, image_roots)


def _csv_sheet(path: Path, images: ImageFiles, config: SourceSettings) -> _Sheet:
    name = repr(str(path))
    lines = Text(config.encoding).file_lines(path)
    rows = ({delimiter: _parse_line(line, delimiter) for delimiter in DELIMITERS.values()} for _, line in lines)
    header = _header(rows, config, name)
    if not header.delimiter:  # with --columns; no row may have a say in the delimiter
        header = replace(header, delimiter=DELIMITERS[config.delimiter or usual_delimiter(path)])
    reader = _CsvRows(name, header, images, config)
    return _Sheet(name, header, reader.read(lines), reader.inner_lines)


def usual_delimiter(path: Path) -> str:
    """Return the --delimiter that a table with no header has by default."""
    return "comma" if uncompressed_name(path.name).endswith(".csv") else "tab"


def _parse_line(line: str, delimiter: str) -> Cells:
    """Return one line's cells, or none if they are not well formed."""
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True))
    return []


class _CsvRows:
    """The records that `csv` reads, refused wherever a stray quote could give one person's text to another.

    Quotes cannot tell a cell of several lines from rows between two stray quotes, so the image does: every row must
    have one in its place, and no later line of a record may pass for a row. In a table that is joined, the key
    tells instead, and `inner_lines` has what the join must check.
    """

    def __init__(self, name: str, header: _Header, images: ImageFiles, config: SourceSettings) -> None:
        self._name = name
        self._header = header
        self._images = images
        self._delimiter = header.delimiter
        self._width = header.width
        names = list(map(folded, header.names))
        self._holds_ids = names[header.image].endswith("id")  # which stand for files with any suffix
        self._holds_ids |= names[header.image] in map(folded, fields_of(config.image_column or ""))
        self.inner_lines: list[tuple[str, str]] = []
        given = [config.caption_column] if isinstance(config.caption_column, str) else config.caption_column
        captions = map(folded, given or CAPTION_COLUMNS + LESSER_CAPTION_COLUMNS)
        # An image just before the last caption shows that no earlier cell has spilt over.
        self._allows_commas = header.image == len(names) - 2 and names[-1] in captions and not header.is_keyed
        self._allows_blanks = isinstance(config, IndexedImages)
        self._hint = " With --columns, check --delimiter too." if config.columns else ""

    def read(self, lines: Iterator[Line]) -> Iterator[Row]:
        """Yield each record with the number of its first line."""
        record: list[Line] = []

        def texts() -> Iterator[str]:
            for number, line in lines:
                if '"' in line and (found := _NUMBERED_CAPTION.fullmatch(line)) and not _parse_line(line, "\t"):
                    line = '{}"{}"'.format(found[1], found[2].replace('"', '""'))
                record.append((number, line))
                yield line + "\n"

        try:
            for cells in csv.reader(texts(), delimiter=self._delimiter, strict=True, skipinitialspace=True):
                number, line = record[0]
                if len(record) > 1:
                    self._require_one_row(record, cells)
                record.clear()
                if len(cells) > self._width:
                    cells = self._with_commas_joined(line, cells)
                fault = self._fault(line, cells)
                if fault and "".join(cells).strip() and cells[: self._width] != self._header.cells[: self._width]:
                    raise UserError(f"Line {number} of {self._name} {fault}")
                yield number, cells
        except csv.Error as error:
            raise UserError(
                f"A quote in line {record[0][0]} of {self._name} does not close at the end of a cell, or the cell is "
                f"past the limit of {MAX_LINE:,} characters ({error}). Put a cell that starts with a quote in double "
                f"quotes, and double each quote inside it.{self._hint}"
            ) from error

    def _with_commas_joined(self, line: str, cells: Cells) -> Cells:
        """Take extra cells for an unquoted caption's own commas, if each has its space. Other cells have none."""
        parts = line.split(self._delimiter)
        if not self._allows_commas or len(parts) != len(cells) or any(part.lstrip().startswith('"') for part in parts):
            return cells
        is_prose = all(part.startswith(" ") and part.strip() for part in parts[self._width :])
        return line.split(self._delimiter, self._width - 1) if is_prose else cells

    def _fault(self, line: str, cells: Cells) -> str:
        """Say why a record is no row, given its first line. Empty if it is one."""
        place = self._header.image
        # Even an empty extra cell may mean that a caption has pushed the key out of its column.
        if len(cells) > self._width and (len(cells) > len(self._header.cells) or "".join(cells[self._width :]).strip()):
            return (
                f"has {len(cells)} cells, but the header names {self._width}. "
                f"Put double quotes around text that holds {self._delimiter!r}, or name every column."
            )
        if self._header.is_keyed:
            return ""
        if place and '"' in line and self._closes_a_quote(line):
            return (
                "has a cell that ends in a stray quote, so it may end the row above. "
                "Put the cell in double quotes, and double each quote inside it."
            )
        if place < len(cells) and self._has_image(cells):
            return ""
        column = self._header.names[place]
        if not (name := "".join(cells[place : place + 1]).strip()):
            if self._allows_blanks and len(cells) >= self._width:
                return ""
            return f"has nothing in column {column!r}. Fill it in, or remove it.{self._hint}"
        return (
            f"has {name[:200]!r} in column {column!r}, which has no image's suffix and is no file in: "
            f"{listing(map(str, self._images.roots))}. Mend or remove the line, "
            f"or check --image-root and --image-column.{self._hint}"
        )

    def _closes_a_quote(self, line: str) -> bool:
        """Whether the line could end a quoted cell left of the image, whose row would take this image for its own."""
        end = _END_OF_QUOTED_CELL.match(line)
        if not end or not line.startswith(self._delimiter, end.end()):
            return False
        cells = end[1].split(self._delimiter)
        return len(cells) <= self._header.image and bool(cells[-1].strip(' "'))  # quotes alone may open a cell too

    def _has_image(self, cells: Cells) -> bool:
        """An image, a list or an object, a file, or a gap in a whole row. Prose may well end in a comma."""
        place = self._header.image
        cell = cells[place]
        if names_an_image(cell) or (self._holds_ids and _ID.fullmatch(cell)) or parsed(cell) != cell:
            return True
        if path := image_parts(cell)[1]:
            return is_image_name(path) or self._images.find(path) is not None
        return place + 1 < self._width <= len(cells) and bool("".join(cells).strip())

    def _require_one_row(self, record: Sequence[Line], cells: Cells) -> None:
        """Refuse a record whose lines could also be several rows. One row names its image once."""
        fault = (
            f"The quote that opens in line {record[0][0]} of {self._name} closes in line {record[-1][0]}, and "
            "these lines also look like separate rows. If they are, remove the stray quotes. "
            "If they are one row, save the table as xlsx or Parquet."
        )
        place, mark = self._header.image, self._delimiter
        own = "".join(cells[place : place + 1])
        if self._header.is_keyed:
            text = mark.join(cell if "\n" in cell else cell.replace(mark, " ") for cell in cells)
            in_place = Counter("".join(line.split(mark)[place : place + 1]) for line in text.split("\n"))
            others = in_place - Counter([own.replace(mark, " ")])
            self.inner_lines += [(key, fault) for cell in others for key in keys_in_cell(cell)]
            return
        has_suffix = names_an_image(own) and "\n" not in own  # without one, the lines' widths must tell too
        split = [line.split(mark) for _, line in record]
        like_rows = sum(any(map(names_an_image, row)) or (not has_suffix and len(row) >= self._width) for row in split)
        if like_rows > 1 or any(self._could_start_a_row(line) for _, line in record[1:]):
            raise UserError(fault)

    def _could_start_a_row(self, line: str) -> bool:
        """Whether the line would be accepted, or start a row that is, if no quote were open above it."""
        # Where the line opens a quote of its own, its last cell goes on in the next line.
        cells = _parse_line(line, self._delimiter) or _parse_line(line + '"', self._delimiter)[:-1]
        return not self._fault(line, self._with_commas_joined(line, cells))


def open_workbook(path: Path, own_split: str, image_roots: tuple[Path, ...], config: SourceSettings) -> Source:
    """Open a workbook, whose visible sheets are splits. Unless one is `own_split`, that is the one with a header."""
    sheets = _visible_sheets(path)

    def read(titles: Sequence[str]) -> Table:
        with warnings.catch_warnings(action="ignore"):  # about the styles and extensions that openpyxl drops
            table = _table([_only_table(path, sheets, titles, config)], "row", [path], image_roots)
        return table.passing_over(partial(list, [title for title in sheets if title not in titles]))

    splits = {title: partial(read, [title]) for title in sheets}
    if len(sheets) == 1 and canonical_split(only := next(iter(sheets))) in SPLIT_WORDS:
        own_split = only  # else it would be on both sides
    elif own_split not in map(canonical_split, sheets):
        splits[own_split] = partial(read, _not_named_for_splits(sheets))
    return Source(str(path), splits, own_split)


def read_workbooks(files: Sequence[Path], split: str, image_roots: tuple[Path, ...], config: SourceSettings) -> Table:
    """Return several workbooks as one table: of each, the sheet that it would give for `split` if it were alone."""

    def sheet_of(path: Path) -> _Sheet:
        sheets = _visible_sheets(path)
        titles = [title for title in sheets if canonical_split(title) == split] or _not_named_for_splits(sheets)
        if unread := [title for title in sheets if canonical_split(title) in SPLIT_WORDS and title not in titles]:
            raise UserError(
                f"{str(path)!r} has the sheet {unread[0]!r}, but sheets are splits only in a workbook that is read "
                "alone. Point --data at that workbook, or move the sheet to a file of its own."
            )
        return _only_table(path, sheets, titles, config)

    with warnings.catch_warnings(action="ignore"):
        return _table(map(sheet_of, files), "row", files, image_roots)


def _not_named_for_splits(sheets: Mapping[str, Any]) -> list[str]:
    return [title for title in sheets if canonical_split(title) not in SPLIT_WORDS] or list(sheets)


def _visible_sheets(path: Path) -> dict[str, Any]:
    import openpyxl  # slow to import

    with _reading_xlsx(path), warnings.catch_warnings(action="ignore"):
        with ZipFile(path) as archive:  # which never gives more of a member than its stated size
            require_modest_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        # From memory, so that no file stays open for the sheets that are never read.
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True, keep_links=False)
    return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _only_table(path: Path, sheets: Mapping[str, Any], titles: Sequence[str], config: SourceSettings) -> _Sheet:
    """Return the one sheet among `titles` that has a header."""
    tables, faults = {}, []
    for title in titles:
        name = f"sheet {title!r} of {str(path)!r}"
        rows = _sheet_rows(path, sheets[title])
        try:
            tables[title] = _Sheet(name, _header(({"": cells} for _, cells in rows), config, name), rows)
        except NoHeader as fault:
            faults.append(fault)
    if len(tables) > 1:
        remedy = "Name one with --split" + f", or in --join as '{path}#{list(tables)[-1]}'" * bool(config.join)
        raise UserError(f"{str(path)!r} has tables in several sheets: {listing(tables)}. {remedy}.")
    if not tables:
        no_sheet = UserError(f"{str(path)!r} has no visible sheet. Unhide the one to use.")
        raise max(faults, key=lambda fault: len(fault.cells)) if faults else no_sheet
    return next(iter(tables.values()))


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    with _reading_xlsx(path):
        sheet.reset_dimensions()  # many programs state too few rows
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > _MOST_ROWS_OF_SHEET:
                raise ValueError(f"it has more than {_MOST_ROWS_OF_SHEET:,} rows")
            if row:
                yield number, list(map(_shown, row))


def _shown(cell: Any) -> str:
    """Return the text that a cell shows. An error such as #N/A is no value."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str) and "_x" in value:
        from openpyxl.utils.escape import unescape

        return storable(unescape(value))
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    text = str(value).removesuffix(".0")
    return text.zfill(len(cell.number_format)) if _ZERO_PADDED.fullmatch(cell.number_format) else text
