"""`dpclip search`."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from dpclip.config.model import LoadingSettings
from dpclip.config.serving import SearchConfig
from dpclip.data.queries import read_queries
from dpclip.serving.index import SCORE, Index, Results
from dpclip.serving.index_file import ARE_PRIVATE
from dpclip.utils.errors import UserError
from dpclip.utils.tables import printable, table

_LONGEST_TEXT = 80


@dataclass(frozen=True)
class Found:
    """What `search` found, as text or JSON: the results of one query, or of each of `queries`."""

    results: list[Results]
    queries: dict[str, str] | None = None  # the texts, by their ids

    def to_json(self) -> dict[str, Any]:
        results = to_jsonable_python(self.results, bytes_mode="base64", inf_nan_mode="null", fallback=str)
        if self.queries is None:
            return {"results": results[0], "note": ARE_PRIVATE}
        each = zip(self.queries.items(), results, strict=True)
        return {"queries": [{"id": id, "text": text, "results": own} for (id, text), own in each], "note": ARE_PRIVATE}

    def __str__(self) -> str:
        titles = [f"{_cell(name)}: {_cell(text)}\n\n" for name, text in (self.queries or {}).items()] or [""]
        tables = (title + _table(own) for title, own in zip(titles, self.results, strict=True))
        return "\n\n".join([*tables, ARE_PRIVATE])


def _table(results: Results) -> str:
    """Columns that are empty in all of these rows are left out."""
    names = dict.fromkeys(name for row in results[:1] for name in ("caption", "image", *row) if name != SCORE)
    shown = [name for name in names if any(row.get(name) is not None for row in results)]
    rows = [[*(_cell(row[name]) for name in shown), f"{row[SCORE]:.4f}"] for row in results]
    return table([*map(_cell, shown), "cosine"], rows)


def _cell(value: object) -> str:
    return "" if value is None else printable(str(value))[:_LONGEST_TEXT]


def search(file: str, config: SearchConfig) -> Found:
    """Find the rows of the index `file` that are nearest to the query, or to each of a file's."""
    queries = None if config.queries is None else read_queries(config.queries, config.encoding)
    for name in (name for name, text in (queries or {}).items() if not text):
        raise UserError(f"The query {name[:60]!r} has no text in --queries. Fill it in, or remove it.")
    if config.text is not None and not config.text.strip():
        raise UserError("--text is blank. Give it some words.")
    index = Index(file, config.model, device=None if queries else "cpu", **vars(config.as_a(LoadingSettings)))
    if queries:
        return Found(index.search_texts(queries.values(), top_k=config.top_k), queries)
    return Found([index.search(config.text, image=config.image, top_k=config.top_k)])
