"""JSON files, each in its own form: one object a line, or one document."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dpclip.config.data import SourceSettings
from dpclip.data.names import is_image_name
from dpclip.data.readers.fields import Fields, parse_object, tabulate
from dpclip.data.readers.json_document import is_known_list, no_records, records_in
from dpclip.data.readers.text import Text, unpacked_name
from dpclip.data.table import Places, Table
from dpclip.utils.errors import UserError

SUFFIXES = (".jsonl", ".ndjson")


def is_document(path: Path, encoding: str | None) -> bool:
    """`Dataset.to_json` writes one object a line under the name .json. A wrong answer can only bring a refusal."""
    return unpacked_name(path.name).lower().endswith(".json") and not _starts_with_a_record(path, encoding)


def _starts_with_a_record(path: Path, encoding: str | None) -> bool:
    lines = (line for _, line in Text(encoding).file_lines(path) if line.strip())
    try:
        first = parse_object(next(lines, ""), "")
        lists = [key for key, value in first.items() if isinstance(value, list)]
        if any(map(is_image_name, first)) or "images" in lists:
            return False
        return not any(map(is_known_list, lists)) or next(lines, None) is not None
    except UserError:
        return False


def read(files: Sequence[Path], image_roots: tuple[Path, ...], config: SourceSettings) -> Table:
    places, text = Places(), Text(config.encoding)

    def records() -> Iterator[Fields]:
        for file in files:
            is_whole = is_document(file, config.encoding)
            places.start(repr(str(file)), "record" if is_whole else "line")
            for number, fields in enumerate(records_in(file, text), 1) if is_whole else _lines(file, text):
                places.numbers.append(number)
                yield fields

    table = tabulate(records())
    if not places.numbers:
        raise no_records(repr(str(files[0])))
    return replace(table, image_roots=image_roots, place=places, parts=places.parts(files))


def _lines(file: Path, text: Text) -> Iterator[tuple[int, Fields]]:
    name = repr(str(file))
    for number, line in text.file_lines(file):
        if number == 1 and line.lstrip().startswith("["):
            raise UserError(f"{name} holds an array, and not one object a line. Give it the suffix .json.")
        if line.strip() and (fields := parse_object(line, f"line {number} of {name}")):
            yield number, fields
