"""Flags from a settings class, and settings from flags."""

import argparse
import logging
from collections.abc import Mapping
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn

from dpclip.config.base import ALTERNATIVES, Config, Lines, Numbers, Settings, flag, kinds
from dpclip.config.commands import EvalConfig
from dpclip.config.file import commented_out, read_settings, whole_number
from dpclip.config.output import OutputSettings
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)
_SECTIONS = ("model", "data", "privacy", "method", "output", "other")  # of --help-all; modules of dpclip.config


class Parser(argparse.ArgumentParser):
    """A parser that raises `UserError`, and whose `--help` gives each flag in `short_help` that text instead."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation breaks when a flag is added
        self.short_help: dict[argparse.Action, str] = {}

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} {'--help-all' if self.short_help else '--help'}`.")

    def print_help(self, file: Any = None) -> None:
        for action, text in self.short_help.items():
            action.help = text
        super().print_help(file)


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        argparse.ArgumentParser.print_help(parser)
        parser.exit()


def add_flags(
    parser: Parser, config_class: type[Settings], defaults: Mapping[str, Any], *, has_positionals: bool
) -> None:
    """Add a flag for each field of `config_class`, `--config` and `--help-all`. `defaults` replace the fields' own."""
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every flag and exit")
    sections = {name: parser.add_argument_group(name) for name in _SECTIONS}
    for setting in sorted(fields(config_class), key=lambda each: _SECTIONS.index(_section(config_class, each))):
        default = defaults.get(setting.name, setting.default)
        text, is_common = setting.metadata["help"], setting.metadata["common"]
        action = (parser if is_common else sections[_section(config_class, setting)]).add_argument(
            flag(setting.name),
            help=_with_default(text, default),
            default=argparse.SUPPRESS,
            **_argparse_options(setting, has_positionals),
        )
        parser.short_help[action] = _with_default(text.split(". ")[0], default) if is_common else argparse.SUPPRESS
    parser.add_argument("--config", metavar="FILE.yaml", help="settings by name; flags override them")


def _section(config_class: type[Settings], setting: Field[Any]) -> str:
    first_owner = next(owner for owner in reversed(config_class.__mro__) if hasattr(owner, setting.name))
    module = first_owner.__module__.removeprefix("dpclip.config.")
    return module if module in _SECTIONS else "other"


def _with_default(text: str, default: Any) -> str:
    if default is not False and default not in (None, ()):
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text = f"{text.split(' (default')[0]} (default: {'on' if default is True else shown})"
    return text.replace("%", "%%")


def _argparse_options(setting: Field[Any], has_positionals: bool) -> dict[str, Any]:
    kind = kinds(setting)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if setting.metadata.get("repeated"):
        return {"action": "append", "metavar": "CODE"}
    if setting.metadata.get("several"):  # where a positional argument may follow, the flag must be repeated
        return {"nargs": 1 if has_positionals else "+", "action": "extend", "metavar": "COLUMN"}
    if "choices" in setting.metadata:
        return {"choices": setting.metadata["choices"]}
    by_kind: dict[Any, dict[str, Any]] = {
        Lines: {"nargs": "+", "metavar": "NAME"},
        Numbers: {"nargs": "+", "metavar": "X", "type": float},
        int: {"metavar": "N", "type": whole_number},
        float: {"metavar": "X", "type": float},
    }
    return by_kind.get(kind, {"metavar": setting.name.split("_")[-1].upper(), "type": kind})


def read_flags(
    arguments: argparse.Namespace, config_class: type[Config], defaults: Mapping[str, Any], *, only_looks: bool
) -> Config:
    """Return the config in which flags override the YAML file, and that overrides `defaults`.

    A unit's key that YAML took for a comment is refused, unless the command `only_looks` or spends nothing new.
    """
    given = {}
    for setting in fields(config_class):
        if (value := getattr(arguments, setting.name, None)) is not None:
            given[setting.name] = value[0] if setting.metadata.get("several") and len(value) == 1 else value
    in_file = read_settings(arguments.config, config_class) if arguments.config else {}
    config = config_class(**_override(_override(defaults, in_file), given))

    needs_unit = not only_looks and _spends_anew(config) and not given.keys() & {"unit_column", "unit_pattern"}
    for name, message in commented_out(arguments.config).items() if arguments.config else ():
        if name.startswith("unit_") and needs_unit:
            raise UserError(message)
        if name.endswith(("_column", "_pattern")) and name not in given:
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
