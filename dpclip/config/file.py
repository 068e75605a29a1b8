"""Reading and writing settings as YAML, which flags override."""

import contextlib
import logging
import re
from collections.abc import Mapping
from dataclasses import Field, asdict, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from dpclip.config.base import ALTERNATIVES, Config, Numbers, Settings, kinds
from dpclip.config.commands import EvalConfig
from dpclip.config.output import OutputSettings
from dpclip.utils.errors import UserError
from dpclip.utils.files import atomic_write

logger = logging.getLogger(__name__)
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


def merged_config(
    config_class: type[Config], defaults: Mapping[str, Any], path: str | None, flags: dict[str, Any], only_looks: bool
) -> Config:
    """Return the config in which `flags` override the YAML file at `path`, and that overrides `defaults`.

    A unit's key that YAML took for a comment is refused, unless the command `only_looks` or spends nothing new.
    """
    in_file = read_settings(path, config_class) if path else {}
    config = config_class(**_override(_override(defaults, in_file), flags))
    needs_unit = not only_looks and _spends_anew(config) and not flags.keys() & {"unit_column", "unit_pattern"}
    for key, node in _entries(path) if path else ():
        name = key.value.replace("-", "_")
        rest = (key.end_mark.buffer or "")[key.end_mark.pointer :].partition("\n")[0]
        if node.value == "" and (comment := re.match(r"\s*:\s+(#[^\0\r]*)", rest)):
            message = (
                f"{path}, line {key.start_mark.line + 1}: YAML reads {comment[1].strip()} as a comment, so "
                f"{key.value} is not set. Put the value in quotes or, if you mean none, write null."
            )
            if name.startswith("unit_") and needs_unit:
                raise UserError(message)
            if name.endswith(("_column", "_pattern")) and name not in flags:
                logger.warning("%s", message)
    return config


def _override(values: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with `later` on top. A setting also displaces its alternative, and a model its revision."""
    displaced = {name for pair in ALTERNATIVES if any(later.get(one) is not None for one in pair) for name in pair}
    if values.get("model") and later.get("model") not in (None, values["model"]):
        displaced.add("revision")
    return {name: value for name, value in values.items() if name not in displaced} | dict(later)


def _spends_anew(config: Settings) -> bool:
    if isinstance(config, OutputSettings) and config.resume:
        return not Path(config.output or "", "private/ledger.json").expanduser().exists()
    return config.has_budget if isinstance(config, EvalConfig) else True


def write_settings(config: Settings, path: Path) -> None:
    """Write the fields of `config` that are set, as a file that `read_settings` reads."""
    values = {name: value for name, value in asdict(config).items() if value is not None}
    text = yaml.safe_dump({"format_version": FORMAT_VERSION, **values}, sort_keys=False, allow_unicode=True)
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")
