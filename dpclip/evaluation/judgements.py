"""Reading --queries and --qrels: BEIR's files, TREC's, or any table with such columns."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dpclip.config.data import DataSettings
from dpclip.data.keys import key_text, normalised
from dpclip.data.names import by_name
from dpclip.data.readers.spreadsheets import NoHeader, read_csv
from dpclip.data.readers.text import Text
from dpclip.data.sources import format_of, read_table
from dpclip.utils.errors import UserError, listing

logger = logging.getLogger(__name__)
Row = tuple[str, Sequence[object]]  # where it is, and its cells
DOCUMENT_COLUMNS = ("corpus_id", "doc_id", "document_id", "docno", "product_id", "item_id", "sku", "image_id")
_QUERY_COLUMNS = ("query_id", "qid", "topic_id")
_OF_QUERIES = ((*_QUERY_COLUMNS, "_id"), ("text", "query", "query_text"))
_OF_QRELS = (_QUERY_COLUMNS, DOCUMENT_COLUMNS, ("relevance", "grade", "rel", "score", "label"))
_GRADE = re.compile(r"[+-]?[0-9]{1,9}(?=(?:\.0*)?$)")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_TOPIC_FIELDS = (re.compile(r"<num>\s*(?:Number:)?([^<]*)"), re.compile(r"<title>\s*(?:Topic:)?([^<]*)"))


@dataclass(frozen=True)
class Judgements:
    """The queries that are judged, by their ids: each one's text, and its documents' grades."""

    texts: dict[str, str]
    grades: dict[str, dict[str, int]]

    @classmethod
    def read(cls, queries: str, qrels: str) -> "Judgements":
        """Keep the queries that both files have, as trec_eval does. BEIR has those of all splits in one file."""
        texts, grades = _read_queries(Path(queries).expanduser()), _read_qrels(Path(qrels).expanduser())
        unknown = [query for query in grades if query not in texts]
        require_one_spelling(unknown, texts, "--queries")
        if len(unknown) == len(grades):
            raise UserError(
                f"No query of --qrels is in --queries: their ids start with {examples(grades)} and with "
                f"{examples(texts)}. Give files that belong together."
            )
        if unknown:
            logger.warning("%d queries of --qrels are not in --queries, such as %s.", len(unknown), examples(unknown))
        grades = {query: own for query, own in grades.items() if query in texts}
        if blank := [query for query in grades if not texts[query]]:
            raise UserError(f"The query {examples(blank[:1])} has no text in --queries. Fill it in, or remove it.")
        return cls({query: texts[query] for query in grades}, grades)


def examples(ids: Iterable[str]) -> str:
    """Quote the first few ids, for a message."""
    return listing(own[:60] for own in islice(ids, 3))


def require_one_spelling(unmatched: Collection[str], known: Iterable[str], where: str) -> None:
    """Refuse an id of --qrels that would match but for its zeros, letter case or punctuation."""
    spellings = {normalised(own): own for own in unmatched}
    for other in known if spellings else ():
        if own := spellings.get(normalised(other)):
            raise UserError(
                f"--qrels has the id {own[:60]!r}, and {where} has {other[:60]!r}. If they are one, spell them alike: "
                "a spreadsheet drops leading zeros. If not, remove those judgements."
            )


def _read_queries(path: Path) -> dict[str, str]:
    texts: dict[str, str] = {}
    for place, (query, cell) in _table_rows(path, _OF_QUERIES) or _plain_queries(path):
        text = "" if cell is None else str(cell).strip()
        if texts.setdefault(_id(query, place), text) != text:
            raise UserError(f"The query {key_text(query)[:60]!r} has a second text at {place}. Give each its own id.")
    return texts


def _read_qrels(path: Path) -> dict[str, dict[str, int]]:
    grades: dict[str, dict[str, int]] = {}
    for place, (query, document, cell) in _table_rows(path, _OF_QRELS) or _plain_qrels(path):
        if not (found := _GRADE.match(key_text(cell))):
            raise UserError(
                f"The grade at {place} is {key_text(cell)[:60]!r}. Give whole numbers, with 0 for what is not "
                "relevant. A header must name query-id, corpus-id and score."
            )
        grade = int(found[0])
        if (earlier := grades.setdefault(_id(query, place), {}).setdefault(_id(document, place), grade)) != grade:
            raise UserError(
                f"The grade at {place} is {grade}, but an earlier one for that query and document is {earlier}. "
                "Keep one of them."
            )
    return grades


def _id(cell: object, place: str) -> str:
    if not (key := key_text(cell)):
        raise UserError(f"An id is missing at {place}. Fill it in, or remove the row.")
    return key


def _table_rows(path: Path, wanted: Sequence[Sequence[str]]) -> Iterator[Row] | None:
    """Return the cells of one column for each list of names, or None for a text file with no header."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give files such as --queries queries.jsonl --qrels qrels/test.tsv.")
    # The header of a table with no images is found by its key, as that of a joined one is.
    keyed = DataSettings(join=(str(path),), on=(" || ".join(wanted[0]),))
    is_text = format_of(path.name) in ("csv", None)
    try:
        table = read_csv([path], (), keyed) if is_text else read_table(str(path), keyed)
    except NoHeader as fault:
        if is_text:
            return None
        raise _no_column(path, wanted[0], fault.cells) from fault
    header, columns = table.rows.column_names, []
    for names in wanted:
        if not (found := by_name(header, names)):
            raise _no_column(path, names, header)
        columns.append(table.cells(found[0]))
    if not columns[0]:
        raise _empty(path)
    for _, fault_of_quotes in table.inner_lines:  # no query has several lines, so these are rows between stray quotes
        raise UserError(fault_of_quotes)
    return ((table.place(row), cells) for row, cells in enumerate(zip(*columns, strict=True)))


def _no_column(path: Path, names: Sequence[str], header: Sequence[str]) -> UserError:
    return UserError(
        f"{str(path)!r} has the columns {listing(name[:40] for name in header[:30])}, and needs one of "
        f"{listing(names)}. Rename the right one, or check that --queries and --qrels are not swapped."
    )


def _empty(path: Path) -> UserError:
    return UserError(f"{str(path)!r} has no rows. Export it again.")


def _lines(path: Path) -> list[tuple[str, str]]:
    """The place and the text of each line that is not blank."""
    name = repr(str(path))
    if not (lines := [(f"line {number} of {name}", line) for number, line in Text().file_lines(path) if line.strip()]):
        raise _empty(path)
    return lines


def _plain_queries(path: Path) -> Iterator[Row]:
    """Lines of an id, a tab and a text, or TREC's topics, whose titles are the texts."""
    lines = _lines(path)
    if lines[0][1].lstrip().startswith("<top>"):
        for number, topic in enumerate(" ".join(line for _, line in lines).split("<top>")[1:], 1):
            fields = (pattern.search(topic) for pattern in _TOPIC_FIELDS)
            yield f"topic {number} of {str(path)!r}", [found and " ".join(found[1].split()) for found in fields]
        return
    for place, line in lines:
        if len(cells := line.rstrip().split("\t")) != 2:
            raise UserError(
                f"Cannot read {place} as a query's id, a tab and its text. Mend it, or give the file a header that "
                "names _id and text. JSON needs the suffix .jsonl."
            )
        if line.startswith('"') or '""' in line:  # as Excel and pandas write it; a phrase's own quotes are single
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        yield place, cells


def _plain_qrels(path: Path) -> Iterator[Row]:
    """TREC's query, round, document and grade, or BEIR's columns with no header. Tabs allow spaces within an id."""
    width = 0
    for place, line in _lines(path):
        cells = line.rstrip().split("\t" if line.strip().count("\t") > 1 else None)
        width = width or len(cells)
        if len(cells) != width or width not in (3, 4):
            raise UserError(
                f"Cannot read {place} as a judgement. Write every line as TREC does, `QUERY 0 DOCUMENT GRADE`, or give "
                "the file a header that names query-id, corpus-id and score."
            )
        yield place, [cells[0], *cells[-2:]]
