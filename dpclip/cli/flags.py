"""Flags from a settings class, and settings from flags."""

import argparse
import logging
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from dpclip.config.base import ALTERNATIVES, Lines, Numbers, Settings, flag, kinds
from dpclip.config.file import commented_out, read_settings, whole_number
from dpclip.utils.errors import UserError

logger = logging.getLogger(__name__)
Config = TypeVar("Config", bound=Settings)
_GROUPS = ("model", "data", "privacy", "method", "optimisation", "run")


def add_flags(
    parser: argparse.ArgumentParser,
    config_class: type[Settings],
    defaults: Mapping[str, Any],
    has_positionals: bool = False,
) -> None:
    groups = {name: parser.add_argument_group(name) for name in _GROUPS}
    for setting in fields(config_class):
        kind, text = kinds(setting)[0], setting.metadata["help"]
        default = defaults.get(setting.name, setting.default)
        if default not in (None, ()) and kind is not bool:
            text = f"{text.split(' (default')[0]} (default: {default})"
        options: dict[str, Any]
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif setting.metadata.get("repeated"):
            options = {"action": "append", "metavar": "CODE"}
        elif kind == Lines:
            options = {"nargs": "+", "metavar": "NAME"}
        elif setting.metadata.get("several"):  # where a positional argument may follow, the flag must be repeated
            options = {"nargs": 1 if has_positionals else "+", "action": "extend", "metavar": "COLUMN"}
        elif kind == Numbers:
            options = {"nargs": "+", "metavar": "X", "type": float}
        elif "choices" in setting.metadata:
            options = {"choices": setting.metadata["choices"]}
        else:
            options = {
                "type": whole_number if kind is int else kind,
                "metavar": {int: "N", float: "X"}.get(kind, setting.name.split("_")[-1].upper()),
            }
        group = groups[setting.metadata["group"]]
        group.add_argument(flag(setting.name), help=text.replace("%", "%%"), default=argparse.SUPPRESS, **options)
    groups["run"].add_argument("--config", metavar="FILE.yaml", help="settings by name; flags override them")


def read_flags(
    arguments: argparse.Namespace, config_class: type[Config], defaults: Mapping[str, Any], *, only_looks: bool = False
) -> Config:
    """Flags override the YAML file, which overrides `defaults`. A command that `only_looks` protects no unit."""
    given = {s.name: getattr(arguments, s.name) for s in fields(config_class) if hasattr(arguments, s.name)}
    for name in (s.name for s in fields(config_class) if s.metadata.get("several") and len(given.get(s.name, ())) == 1):
        given[name] = given[name][0]
    values = dict(defaults)
    for layer in (read_settings(arguments.config, config_class) if arguments.config else {}, given):
        for alternatives in ALTERNATIVES:
            if any(layer.get(name) is not None for name in alternatives):
                values = {name: value for name, value in values.items() if name not in alternatives}
        if values.get("model") and layer.get("model") not in (None, values["model"]):
            values.pop("revision", None)  # it was of the model that is replaced
        values |= layer
    config = config_class(**values)
    for name, message in commented_out(arguments.config).items() if arguments.config else ():
        spends = not only_looks and (hasattr(config, "output") or getattr(config, "has_budget", True))
        if (
            name.startswith("unit_")
            and spends
            and _starts_a_run(config)
            and not given.keys() & {"unit_column", "unit_pattern"}
        ):
            raise UserError(message)
        if name.endswith(("_column", "_pattern")) and name not in given:
            logger.warning("%s", message)
    return config


def _starts_a_run(config: Settings) -> bool:
    given = vars(config).get
    return not (given("resume") and Path(given("output") or "", "private/ledger.json").expanduser().exists())
