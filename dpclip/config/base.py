"""How a setting is declared and checked."""

import math
import numbers
import os
import shlex
import types
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args

from dpclip.utils.errors import UserError

Config = TypeVar("Config", bound="Settings")
Lines = tuple[str, ...]  # a setting that takes one text or several
Numbers = tuple[float, ...]  # a setting that takes one number or several
# Give at most one of each pair.
ALTERNATIVES = (
    ("epsilon", "noise_multiplier"),
    ("steps", "epochs"),
    ("unit_column", "unit_pattern"),
    ("epsilon", "share"),
    ("noise_multiplier", "share"),
    ("epsilon", "max_advantage"),
    ("noise_multiplier", "max_advantage"),
)
# The range of a number with a lower limit, unless it is 0 or has its own `most`. Products of a few stay finite.
_SMALLEST, _LARGEST = 1e-30, 1e12
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", Numbers: "a number"}
_DEMANDS = {  # by the type of pydantic's error
    "finite_number": "a finite number",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:g}",
    "literal_error": "one of {expected}",
}


def option(text: str, default: Any = None, *, common: bool = False, may_change: bool = False, **rules: Any) -> Any:
    """Declare a setting: a dataclass field that is also a flag and a YAML key.

    Args:
        text: What `--help-all` and the API reference say of it.
        default: Its value unless one is given.
        common: Most people need it, so `--help` shows it too, with the first sentence of `text`.
        may_change: It may differ on --resume, since it leaves the weights alone or names something fingerprinted.
        **rules: The limits `choices`, `above`, `least`, `below` and `most`. With `several`, the flag takes one text
            or more. A flag that may be `repeated` takes one text each time, which that rule names.
    """
    return field(default=default, metadata={"help": text, "common": common, "may_change": may_change, **rules})


def flag(name: str) -> str:
    """Return the flag of the setting `name`."""
    return "--" + name.replace("_", "-")


def as_flags(settings: Mapping[str, Any], config: "Settings") -> str:
    """Return some settings of a config like `config` as flags to paste into a shell."""
    repeated = {setting.name for setting in fields(config) if setting.metadata.get("repeated")}
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple) and name not in repeated:
            words += [flag(name), *map(str, value)]
        else:
            for text in map(str, value if isinstance(value, tuple) else [value]):
                words += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return shlex.join(words)


def kinds(setting: Field[Any]) -> tuple[Any, ...]:
    """Return the types that `setting` admits, the main one first."""
    return get_args(setting.type) if isinstance(setting.type, types.UnionType) else (setting.type,)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every config. It raises `UserError` unless each field has its type and is within its limits."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        for first, second in ALTERNATIVES:
            if getattr(self, first, None) is not None and getattr(self, second, None) is not None:
                raise UserError(f"Give {flag(first)} or {flag(second)}, not both: each fixes the other.")

    def as_a(self, kind: type[Config]) -> Config:
        """Return these settings as a `kind`. Its fields that this config lacks take their defaults."""
        shared = {setting.name for setting in fields(kind)} & {setting.name for setting in fields(self)}
        return kind(**{name: getattr(self, name) for name in shared})


def _checked(setting: Field[Any], given: Any) -> Any:
    """Return `given` as the setting's own type, or raise an error that names the flag."""
    from pydantic import ValidationError  # slow to import, and `--help` builds no config

    value = os.fspath(given) if isinstance(given, os.PathLike) else _built_in(given)
    kind, name = kinds(setting)[0], flag(setting.name)
    if kind in (Lines, Numbers) and not isinstance(value, tuple | None):
        value = (value,)
    if kind is str and isinstance(value, str) and not value:
        raise UserError(f"{name} is empty. Give it a value, or leave it out.")
    try:
        value = _validator(setting).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        demand = _DEMANDS.get(fault["type"], _NOUNS.get(kind, "text")).format(**fault.get("ctx", {}))
        raise UserError(f"{name} must be {demand}, but is {fault['input']!r}.") from None
    if value is not None and setting.metadata.keys() & {"above", "least"}:
        least, most = setting.metadata.get("least") or _SMALLEST, setting.metadata.get("most", _LARGEST)
        if any(number and not least <= number <= most for number in (value if kind == Numbers else [value])):
            span = f"{math.ceil(least)} to {most:,.0f}" if kind is int else f"{least:g} to {most:g}"
            raise UserError(f"{name} is too large or too small to work with. Give it a value from {span}.")
    return value


def _built_in(value: Any) -> Any:
    """Convert a list, or a value of numpy's, to the type that strict validation takes."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_built_in, value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


@cache
def _validator(setting: Field[Any]) -> Any:
    import pydantic

    limits = setting.metadata
    bounds = pydantic.Field(gt=limits.get("above"), ge=limits.get("least"), lt=limits.get("below"))
    number: Any = Annotated[pydantic.StrictFloat, pydantic.AllowInfNan(False), bounds]
    strict = {
        bool: pydantic.StrictBool,
        int: Annotated[pydantic.StrictInt, bounds],
        float: number,
        str: Literal[tuple(limits["choices"])] if "choices" in limits else pydantic.StrictStr,
        Lines: Annotated[tuple[pydantic.StrictStr, ...], pydantic.Strict()],
        Numbers: Annotated[tuple[number, ...], pydantic.Strict()],
    }
    admitted: Any = Union[*(strict.get(kind, kind) for kind in kinds(setting))]
    return pydantic.TypeAdapter(admitted)
