"""Column flags that are paths into nested fields. Each becomes a column, whose cells follow from their own rows."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jmespath
import pyarrow as pa
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions, signature

from dpclip.data.cells import as_cell, parsed
from dpclip.data.names import by_name, first_group
from dpclip.data.stages import stage
from dpclip.data.table import Table
from dpclip.utils.errors import UserError, first_line


class _Functions(Functions):
    @signature({"types": ["string"]})
    def _func_stem(self, path: str) -> str:
        """A file's name without its folders and suffix, which is how a second table often knows an image."""
        return path.replace("\\", "/").rpartition("/")[2].rsplit(".", 1)[0]

    @signature({"types": []})
    def _func_to_string(self, value: Any) -> str | None:
        """JMESPath's own would make the caption "null" of a missing one."""
        return as_cell(value)

    @signature({"types": ["string", "null"]}, {"types": ["string"]})
    def _func_findall(self, text: str | None, pattern: str) -> list[str | None]:
        """Each match of a regular expression, or its first group."""
        return list(map(first_group, re.finditer(pattern, text or "", re.DOTALL)))

    @signature({"types": ["array", "null"]}, {"types": ["array", "null"]})
    def _func_zip(self, first: list[Any] | None, second: list[Any] | None) -> list[dict[str, Any]]:
        """Two lists as one, so that each image can have its own caption."""
        return [{"first": one, "second": other} for one, other in zip(first or (), second or (), strict=True)]


def fields_of(path: str) -> list[str]:
    """Return the names that a JMESPath uses, or none if `path` is a plain name or no JMESPath."""

    def names(node: Any) -> Iterator[str]:
        if isinstance(node, dict):
            yield from [node["value"]] if node["type"] == "field" else ()
            yield from (name for child in node["children"] for name in names(child))

    try:
        found = list(names(jmespath.compile(path).parsed))
    except (JMESPathError, RecursionError):
        return []
    return [] if found == [path] else found


def with_paths(table: Table, paths: Mapping[str, str], *, may_be_empty: bool = False) -> Table:
    """Return the table with a column for each name in `paths` that it lacks, if that name's path leads into it."""
    for given, path in paths.items():
        header = table.rows.column_names
        columns = {name: found for name in fields_of(path) if (found := by_name(header, [name]))}
        if columns and table.partial_columns.intersection(by_name(header, [given])):
            raise UserError(f"Only some rows have a field named {given!r}, which is also a path. Rename that field.")
        if columns and not by_name(header, [given]):
            chosen = {name: name if name in found else found[0] for name, found in columns.items()}
            table.require_undisputed(*chosen.values())
            cells = _search(path, given, {name: table.cells(column) for name, column in chosen.items()}, table)
            if cells and set(cells) <= {None, "[]"} and not may_be_empty:
                first = str(table.cells(next(iter(chosen.values())))[0])[:300]
                raise UserError(f"The path {given!r} finds nothing in any row. Mend it: the first has {first!r}.")
            table = table.with_columns({given: pa.array(cells, pa.large_string())})
    return table


def _search(path: str, given: str, columns: dict[str, list[Any]], table: Table) -> list[str | None]:
    search, options = jmespath.compile(path).search, jmespath.Options(custom_functions=_Functions())
    found: list[str | None] = []
    for cells in stage(zip(*columns.values(), strict=True), f"Following {given}", len(table.rows)):
        try:
            found.append(as_cell(search(dict(zip(columns, map(parsed, cells), strict=True)), options)))
        except (JMESPathError, TypeError, ValueError, ArithmeticError, RecursionError, re.error) as error:
            raise UserError(
                f"Cannot follow the path {given!r} at {table.place(len(found))} ({first_line(error)[:200]}). "
                "Mend the path or the row. To compare a text as a number, write to_number(...)."
            ) from error
    return found
