"""Reading --qrels, from BEIR's file, TREC's or any table with such columns, and matching them to --queries."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dpclip.data.columns import ID_NAMES
from dpclip.data.keys import key_text, normalised
from dpclip.data.queries import QUERY_IDS, Row, filled_lines, named_rows, read_queries, required_id
from dpclip.utils.errors import UserError, listing

logger = logging.getLogger(__name__)
# A bare id would number the judgements themselves.
DOCUMENT_COLUMNS = ("corpus_id", "document_id", "docno", *(name for name in ID_NAMES if name.strip("_") != "id"))
_OF_QRELS = (QUERY_IDS, DOCUMENT_COLUMNS, ("relevance", "grade", "rel", "score", "label"))
_GRADE = re.compile(r"[+-]?[0-9]{1,9}(?=(?:\.0*)?$)")


@dataclass(frozen=True)
class Judgements:
    """The queries that are judged, by their ids: each one's text, and its documents' grades."""

    texts: dict[str, str]
    grades: dict[str, dict[str, int]]

    @classmethod
    def read(cls, queries: str, qrels: str) -> "Judgements":
        """Keep the queries that both files have, as trec_eval does. BEIR has those of all splits in one file."""
        texts, grades = read_queries(queries, needs_ids=True), _read_qrels(Path(qrels).expanduser())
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


def _read_qrels(path: Path) -> dict[str, dict[str, int]]:
    grades: dict[str, dict[str, int]] = {}
    for place, (query, document, cell) in named_rows(path, _OF_QRELS) or _plain_qrels(path):
        if not (found := _GRADE.match(key_text(cell))):
            raise UserError(
                f"The grade at {place} is {key_text(cell)[:60]!r}. Give whole numbers, with 0 for what is not "
                "relevant. A header must name query-id, corpus-id and score."
            )
        grade, own = int(found[0]), grades.setdefault(required_id(query, place), {})
        if (earlier := own.setdefault(required_id(document, place), grade)) != grade:
            raise UserError(
                f"The grade at {place} is {grade}, but an earlier one for that query and document is {earlier}. "
                "Keep one of them."
            )
    return grades


def _plain_qrels(path: Path) -> Iterator[Row]:
    """TREC's query, round, document and grade, or BEIR's columns with no header. Tabs allow spaces within an id."""
    width = 0
    for number, line in filled_lines(path):
        place = f"line {number} of {str(path)!r}"
        cells = line.rstrip().split("\t" if line.strip().count("\t") > 1 else None)
        width = width or len(cells)
        if len(cells) != width or width not in (3, 4):
            raise UserError(
                f"Cannot read {place} as a judgement. Write every line as TREC does, `QUERY 0 DOCUMENT GRADE`, or give "
                "the file a header that names query-id, corpus-id and score."
            )
        yield place, [cells[0], *cells[-2:]]
