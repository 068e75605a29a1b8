"""Files of queries: BEIR's, TREC's, any table with such columns, or one query a line.

The readers of tables are slow to import, so JSON Lines and text with no header go without them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from dpclip.data.cells import DECODER
from dpclip.data.keys import key_text
from dpclip.data.names import by_name
from dpclip.data.readers.text import Line, Text, storable, uncompressed_name
from dpclip.utils.errors import UserError, explaining, listing

Row = tuple[str, Sequence[object]]  # where it is, and its cells
Wanted = Sequence[Sequence[str]]  # the usual names of each column, the query's id first
QUERY_IDS = ("query_id", "qid", "topic_id")
_COLUMNS = ((*QUERY_IDS, "_id"), ("text", "query", "query_text"))
_TABLES = (".csv", ".json", ".parquet", ".parq", ".pq", ".xlsx", ".xlsm")
_MOST_LINES_OF_TITLE = 50
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_TOPIC_FIELDS = (
    re.compile(r"<num>\s*(?:Number:)?\s*(?:0+(?=[0-9]+\s*<))?([^<]*)"),  # early topics say 051, and their qrels 51
    re.compile(r"<title>\s*(?:Topic:)?([^<]*)"),
)


class NoIds(UserError):
    """A table has no column of the queries' ids."""


def read_queries(path: str | Path, encoding: str | None = None, *, needs_ids: bool = False) -> dict[str, str]:
    """Return each query's text by its id, in the file's order. A text may be blank.

    Unless it `needs_ids`, a text file with no tab has one query a line, whose id is its line's number, and the
    rows of a table with no ids are numbered too.
    """
    path = Path(path).expanduser()
    texts: dict[str, str] = {}
    for place, (query, cell) in _rows(path, encoding, needs_ids):
        text = "" if cell is None else storable(str(cell).strip())
        if isinstance(cell, list | dict):
            raise UserError(f"The query at {place} is a list or an object. Give each query one text.")
        if texts.setdefault(required_id(query, place), text) != text:
            raise UserError(f"The query {key_text(query)[:60]!r} has a second text at {place}. Give each its own id.")
    return texts


def _rows(path: Path, encoding: str | None, needs_ids: bool) -> Iterable[Row]:
    try:
        return list(named_rows(path, _COLUMNS, encoding) or _plain_queries(path, encoding, needs_ids))
    except NoIds:
        if needs_ids:
            raise
    rows = named_rows(path, _COLUMNS[1:], encoding) or ()
    return [(place, (number, text)) for number, (place, (text,)) in enumerate(rows, 1)]


def required_id(cell: object, place: str) -> str:
    """Return a cell as an id, or refuse a blank one."""
    if not (key := key_text(cell)):
        raise UserError(f"An id is missing at {place}. Fill it in, or remove the row.")
    return storable(key)


def filled_lines(path: Path, encoding: str | None = None) -> list[Line]:
    """Return the lines that are not blank, or refuse a file with none."""
    if not (lines := [(number, line) for number, line in Text(encoding).file_lines(path) if line.strip()]):
        raise _empty(path)
    return lines


def named_rows(path: Path, wanted: Wanted, encoding: str | None = None) -> Iterator[Row] | None:
    """Return each row's cells in the `wanted` columns, or None for a text file with no header."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Name one, such as queries.jsonl or qrels/test.tsv.")
    name = uncompressed_name(path.name)
    if name.endswith((".jsonl", ".ndjson")):
        return _json_rows(path, wanted, encoding)
    if not name.endswith(_TABLES):
        top = (re.split('[\t,;|"]', line) for _, line in islice(Text(encoding).file_lines(path), _MOST_LINES_OF_TITLE))
        if not any(len(cells) > 1 and cells[0] != "{" and by_name(cells, wanted[0]) for cells in top):
            return None
    return _table_rows(path, wanted, encoding)


def _json_rows(path: Path, wanted: Wanted, encoding: str | None) -> Iterator[Row]:
    columns: list[str] = []
    for number, line in filled_lines(path, encoding):
        place = f"line {number} of {str(path)!r}"
        with explaining((ValueError, RecursionError), f"Cannot read {place}", "It must be one whole JSON object."):
            if not isinstance(record := DECODER.decode(line), dict):
                raise ValueError("it is no object")
        columns = columns or _columns(path, list(record), wanted)
        yield place, list(map(record.get, columns))


def _table_rows(path: Path, wanted: Wanted, encoding: str | None) -> Iterator[Row]:
    from dpclip.config.data import DataSettings
    from dpclip.data.readers.spreadsheets import NoHeader, read_csv
    from dpclip.data.sources import format_of, read_table

    # The header of a table with no images is found by its key, as that of a joined one is.
    keyed = DataSettings(join=(str(path),), on=(" || ".join(wanted[0]),), encoding=encoding)
    try:
        table = read_table(str(path), keyed) if format_of(path.name) else read_csv([path], (), keyed)
    except NoHeader as fault:
        raise _no_column(path, fault.cells, wanted[0]) from fault
    columns = list(map(table.cells, _columns(path, table.rows.column_names, wanted)))
    if not columns[0]:
        raise _empty(path)
    for _, fault_of_quotes in table.inner_lines:  # no query has several lines, so these are rows between stray quotes
        raise UserError(fault_of_quotes)
    return ((table.place(row), cells) for row, cells in enumerate(zip(*columns, strict=True)))


def _columns(path: Path, header: Sequence[str], wanted: Wanted) -> list[str]:
    for names in (names for names in wanted if not by_name(header, names)):
        raise _no_column(path, header, names)
    if len(rivals := by_name(header, wanted[-1])) > 1:
        raise UserError(f"{str(path)!r} has the columns {listing(rivals)}, and either may be meant. Rename the other.")
    return [by_name(header, names)[0] for names in wanted]


def _no_column(path: Path, header: Sequence[str], names: Sequence[str]) -> UserError:
    return (NoIds if names == _COLUMNS[0] else UserError)(
        f"{str(path)!r} has the columns {listing(name[:40] for name in header[:30])}, and needs one of "
        f"{listing(names)}. Name the right one so in a header, or check that this is the right file."
    )


def _empty(path: Path) -> UserError:
    return UserError(f"{str(path)!r} has no rows. Export it again.")


def _plain_queries(path: Path, encoding: str | None, needs_ids: bool) -> Iterator[Row]:
    """Lines of an id, a tab and a text, or of a text alone, or TREC's topics, whose titles are the texts."""
    lines = filled_lines(path, encoding)
    if lines[0][1].lstrip().startswith("<top>"):
        for number, topic in enumerate(" ".join(line for _, line in lines).split("<top>")[1:], 1):
            fields = (pattern.search(topic) for pattern in _TOPIC_FIELDS)
            yield f"topic {number} of {str(path)!r}", [found and " ".join(found[1].split()) for found in fields]
        return
    needs_ids |= uncompressed_name(path.name).endswith(".tsv") or lines[0][1].startswith('{"')
    has_ids = needs_ids or any("\t" in line.strip() for _, line in lines)
    for number, line in lines:
        place = f"line {number} of {str(path)!r}"
        if len(cells := line.rstrip().split("\t") if has_ids else [str(number), line]) != 2:
            raise UserError(
                f"Cannot read {place} as a query's id, a tab and its text. Mend it, or give the file a header that "
                "names _id and text. JSON needs the suffix .jsonl."
            )
        if _QUOTED.fullmatch(cells[0]) or '""' in line:  # as Excel and pandas write; a phrase's own quotes are single
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        yield place, cells
