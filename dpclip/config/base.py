"""How a setting is declared and checked."""

import math
import numbers
import os
import types
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, get_args

from dpclip.errors import UserError

Lines = tuple[str, ...]
Numbers = tuple[float, ...]
ALTERNATIVES = (("epsilon", "noise_multiplier"), ("steps", "epochs"))


def option(group: str, text: str, default: Any = None, *, may_change: bool = False, **limits: Any) -> Any:
    """A field. `limits` are `choices`, `above`, `least` and `below`.

    It `may_change` on --resume if it leaves the weights as they are, or names something that is fingerprinted.
    """
    return field(default=default, metadata={"group": group, "help": text, "may_change": may_change, **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds(setting: Field[Any]) -> tuple[Any, ...]:
    """The types that a setting admits, the main one first."""
    return get_args(setting.type) if isinstance(setting.type, types.UnionType) else (setting.type,)


def _checked(setting: Field[Any], value: Any) -> Any:
    """`value` as the setting's own type, or an error that names the flag."""
    admitted, limits, name = kinds(setting), setting.metadata, flag(setting.name)
    if value is None and types.NoneType in admitted:
        return None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if Lines in admitted and isinstance(value, list | tuple) and all(isinstance(v, str) for v in value):
        return tuple(value)
    kind = admitted[0]
    if kind == Lines and isinstance(value, str):
        return (value,)
    if kind == Numbers:
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked_scalar(float, limits, name, one) for one in values)
    return _checked_scalar(kind, limits, name, value)


def _checked_scalar(kind: Any, limits: Mapping[str, Any], name: str, value: Any) -> Any:
    accepted, noun = {
        bool: (bool, "true or false"),
        int: (numbers.Integral, "a whole number"),
        float: (numbers.Real, "a number"),
    }.get(kind, (str, "text"))
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise UserError(f"{name} must be {noun}, but is {value!r}.")
    value = kind(value)
    if kind is float and not math.isfinite(value):
        raise UserError(f"{name} must be a finite number, but is {value}.")
    if value == "":
        raise UserError(f"{name} is empty. Give it a value, or leave it out.")
    if value not in limits.get("choices", [value]):
        raise UserError(f"{name} must be one of {', '.join(limits['choices'])}, but is {value!r}.")
    if "above" in limits and value <= limits["above"]:
        raise UserError(f"{name} must be above {limits['above']}, but is {value:g}.")
    if "least" in limits and value < limits["least"]:
        raise UserError(f"{name} must be at least {limits['least']}, but is {value:g}.")
    if "below" in limits and value >= limits["below"]:
        raise UserError(f"{name} must be below {limits['below']}, but is {value:g}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its type and limits."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        for first, second in ALTERNATIVES:
            if getattr(self, first, None) is not None and getattr(self, second, None) is not None:
                raise UserError(f"Give {flag(first)} or {flag(second)}, not both: each fixes the other.")
