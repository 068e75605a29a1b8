"""Reading and writing settings as YAML."""

import contextlib
import re
from dataclasses import Field, asdict, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from dpclip.config.base import Numbers, Settings, kinds
from dpclip.utils.errors import UserError
from dpclip.utils.files import atomic_write

FORMAT_VERSION = 1
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def read_settings(path: str | Path, config_class: type[Settings]) -> dict[str, Any]:
    """Return the values in a YAML file, by field of `config_class`. Keys may be written with dashes or underscores."""
    known = {setting.name: setting for setting in fields(config_class)}
    values: dict[str, Any] = {}
    for key, node in _entries(path):
        name, place = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
        if name == "format_version":
            if node.value != str(FORMAT_VERSION):
                raise UserError(f"{place}: this dpclip reads format_version {FORMAT_VERSION}. Upgrade it.")
        elif name not in known:
            hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
            raise UserError(f"{place}: {key.value!r} is no setting (--help lists them).{hint}")
        elif name in values:
            raise UserError(f"{place}: {name} is set twice. Keep one.")
        else:
            values[name] = _value(node, known[name], place)
    return values


def read_run_settings(path: Path, config_class: type[Settings]) -> dict[str, Any]:
    """Return the settings that a run stored. One with no `image_key` is from when the path was the key."""
    return {"image_key": "path"} | read_settings(path, config_class)


def _entries(path: str | Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        # Every scalar stays text until its field says otherwise: YAML's own guesses make "1e-5" text
        # and the column name "no" false.
        document = yaml.compose(Path(path).expanduser().read_bytes(), Loader=yaml.BaseLoader)
    except OSError as error:
        raise UserError(f"Cannot read --config {path}: {error.strerror}. Check the path.") from error
    except yaml.reader.ReaderError as error:
        line = Path(path).expanduser().read_bytes().count(b"\n", 0, error.position) + 1
        raise UserError(f"Line {line} of {path} is not text in UTF-8. Save the whole file as UTF-8.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if document is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of the form `setting: value`.")
    return document.value


def _value(node: yaml.Node, setting: Field[Any], place: str) -> Any:
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [_as(kinds(setting)[0], item.value) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{place}: {setting.name} takes a plain value. Put text with braces in quotes.")
    text, kind = node.value, kinds(setting)[0]
    if node.style is None and text.lower() in ("", "~", "null"):
        return setting.default
    if kind is bool:
        return _BOOLEANS.get(text.lower(), text)
    return _as(kind, text)


def _as(kind: Any, text: str) -> Any:
    if kind in (int, float, Numbers):
        with contextlib.suppress(ValueError):  # the config names the flag and what it takes
            return whole_number(text) if kind is int else float(text)
    return text


def whole_number(text: str) -> int:
    """Parse a whole number, which may be written as 1e3 or 1000.0."""
    with contextlib.suppress(ValueError):
        return int(text)
    if not (number := float(text)).is_integer():
        raise ValueError(text)
    return int(number)


def commented_out(path: str | Path) -> dict[str, str]:
    """Return a message for each setting whose value YAML took for a comment, by name."""
    found = {}
    for key, node in _entries(path):
        rest = (key.end_mark.buffer or "")[key.end_mark.pointer :].partition("\n")[0]
        if node.value == "" and (comment := re.match(r"\s*:\s+(#[^\0\r]*)", rest)):
            found[key.value.replace("-", "_")] = (
                f"{path}, line {key.start_mark.line + 1}: YAML reads {comment[1].strip()} as a comment, so "
                f"{key.value} is not set. Put the value in quotes or, if you mean none, write null."
            )
    return found


def write_settings(config: Settings, path: Path) -> None:
    """Write the fields of `config` that are set, as a file that `read_settings` reads."""
    values = {name: value for name, value in asdict(config).items() if value is not None}
    text = yaml.safe_dump({"format_version": FORMAT_VERSION, **values}, sort_keys=False, allow_unicode=True)
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")
