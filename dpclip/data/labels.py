"""Class names, and the prompts made from them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dpclip.config import Lines
from dpclip.data.readers.text import file_lines
from dpclip.errors import UserError

_DEFAULT_TEMPLATES = ("a photo of a {}.",)
_PLACEHOLDER = re.compile(r"\{(c|label)?\}")  # CLIP_benchmark writes {c}
_INDEX = re.compile(r"([0-9]{1,9})(\.0)?")


def read_lines(source: str | Lines, flag: str) -> Lines:
    """The lines of a file that are not blank, or the same from a list."""
    if isinstance(source, str):
        try:
            source = tuple(line for _, line in file_lines(Path(source).expanduser()))
        except UserError as error:
            raise UserError(f"Cannot read {flag}. {error}") from error
    lines = tuple(line.strip() for line in source if line.strip())
    if not lines:
        raise UserError(f"{flag} is empty. Give one entry a line.")
    return lines


def _as_seen(name: str) -> str:
    """Without the differences that a reader cannot see: kinds of space, and ways to spell an accent."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def read_class_names(source: str | Lines) -> Lines:
    names = read_lines(source, "--labels")
    [(repeated, count)] = Counter(map(_as_seen, names)).most_common(1)
    if count > 1:
        raise UserError(f"--labels lists {repeated!r} twice. Give each class one name of its own.")
    return names


def read_templates(source: str | Lines | None) -> Lines:
    templates = _DEFAULT_TEMPLATES if source is None else read_lines(source, "--templates")
    for template in templates:
        if not _PLACEHOLDER.search(template):
            raise UserError(f"The template {template!r} has no place for the class. Put {{}} where it goes.")
    return templates


def prompts(class_name: str, templates: Lines) -> Lines:
    return tuple(_PLACEHOLDER.sub(lambda _: class_name, template) for template in templates)


def class_indices(
    values: Sequence[int | str | None], classes: Lines, declared: Sequence[str] | None
) -> list[int | None]:
    """Each row's place in `classes`, or None for a label outside them.

    Where the source has `declared` names, `classes` selects from them, adds to them, or renames them all, in order.
    """
    classes, declared = tuple(map(_as_seen, classes)), declared and list(map(_as_seen, declared))
    places = {name: place for place, name in enumerate(classes)}
    names: Sequence[str] = classes
    if declared is not None and (set(classes) <= set(declared) or set(declared) <= set(classes)):
        names = declared
    elif declared is not None:
        moved = any(places.get(name, place) != place for place, name in enumerate(declared))
        if moved or len(classes) != len(declared):
            raise UserError(
                f"--labels has {min(set(classes) - set(declared))!r}, which the source does not declare. "
                f"Select from its {len(declared)} class names, add to all of them, or rename all in their own order."
            )

    # A text file has no integers, so digits count as one there, unless they could be a name.
    digits_are_indices = not any(name.isdecimal() for name in classes)
    integers_are_names = declared is None and all(name.isdecimal() for name in classes)

    def place(value: int | str | None) -> int | None:
        if isinstance(value, int) and integers_are_names:
            value = str(value)
        if isinstance(value, str) and digits_are_indices and (index := _INDEX.fullmatch(value.strip())):
            value = int(index[1])
        if isinstance(value, int):
            return places.get(names[value]) if 0 <= value < len(names) else None
        return None if value is None else places.get(_as_seen(value))

    return [place(value) for value in values]
