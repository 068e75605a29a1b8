"""JSON Lines: one object a line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dpclip.data.readers.fields import Fields, parse_object, tabulate
from dpclip.data.readers.text import file_lines
from dpclip.data.table import Places, Table
from dpclip.errors import UserError

SUFFIXES = (".jsonl", ".ndjson")


def is_json_lines(path: Path) -> bool:
    """For a file named .json, as `Dataset.to_json` writes them. COCO's has `images` in its one object."""
    try:
        first = next((line for _, line in file_lines(path) if line.strip()), "")
        return "images" not in parse_object(first, "")
    except UserError:
        return False


def read(files: Sequence[Path], image_roots: tuple[Path, ...]) -> Table:
    places = Places()

    def records() -> Iterator[Fields]:
        for file in files:
            name = repr(str(file))
            places.start(name)
            for number, line in file_lines(file):
                if line.strip() and (fields := parse_object(line, f"line {number} of {name}")):
                    places.numbers.append(number)
                    yield fields

    return replace(tabulate(records()), image_roots=image_roots, place=places, parts=places.parts(files))
