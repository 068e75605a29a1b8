"""Write docs/api.md from the docstrings of the public names: `python docs/make_api.py`."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpclip import DPConfig

PACKAGES = ("", ".evaluation", ".comparison", ".audit", ".prototypes", ".serving", ".cli", ".config")
# Public, but in no `__all__`.
UNLISTED = {
    "dpclip.training.result": ["TrainResult"],
    "dpclip.serving.update": ["Embedded"],
}  # public, but in no `__all__`
HEADER = """# API reference

Each field of a settings class is also a flag and a YAML key: `batch_size` is `--batch-size`.
`python docs/make_api.py` writes this page from the docstrings, so edit those.

<!-- fmt:off -->"""  # or ruff would reformat the page's code blocks

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example|Guarantee):\n((?: +.*\n|\n)*)", re.M)


def markdown(value: Any) -> str:
    """Return the Google-style docstring of a module, class or function as Markdown."""
    return _SECTION.sub(_section, inspect.cleandoc(value.__doc__ or "") + "\n").strip()


def _section(found: re.Match[str]) -> str:
    title = found[1]
    body = textwrap.dedent(found[2]).strip()
    if title == "Example":
        return f"{_fenced(body)}\n\n"
    if title in ("Returns", "Guarantee"):
        return f"**{title}:** {body}\n\n"
    entries = (" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body))
    lines = ("- " + re.sub(r"^([\w*, ]+): ", r"`\1`: ", entry) for entry in entries)
    return f"**{title}:**\n\n" + "\n".join(lines) + "\n\n"


def _fenced(code: str) -> str:
    return f"```python\n{code}\n```"


def _signature(name: str, function: Any) -> str:
    """Copy the signature from the source, since at run time its types vary with the libraries' versions."""
    source = textwrap.dedent(inspect.getsource(function))
    node: Any = ast.parse(source).body[0]
    header = "\n".join(source.splitlines()[node.lineno - 1 : node.body[0].lineno - 1])
    header = header.removeprefix(f"def {node.name}").removesuffix(":").removesuffix(" -> None")
    return _fenced(name + re.sub(r"\b(self|cls)\b,?\s*", "", header, count=1))


def _settings_rows(config: Any) -> dict[str, str]:
    rows = {}
    for field in sorted(dataclasses.fields(config), key=lambda field: field.name):
        choices = ", ".join(f"`{choice}`" for choice in field.metadata.get("choices", ()))
        kind = inspect.formatannotation(field.type).removesuffix(" | None").replace(" | ", " or ")
        default = "" if field.default in (None, ()) else f"`{field.default!r}`"
        rows[field.name] = f"| `{field.name}` | {choices or kind} | {default} | {field.metadata['help']} |"
    return rows


def _settings(config: type) -> Iterator[str]:
    """Describe each setting once: other classes only name those that are as in `DPConfig`."""
    rows = _settings_rows(config)
    common = {} if config is DPConfig else _settings_rows(DPConfig)
    shared = [name for name, row in rows.items() if common.get(name) == row]
    if shared:
        names = "all settings" if issubclass(config, DPConfig) else ", ".join(f"`{name}`" for name in shared)
        yield f"From [`DPConfig`](#dpconfig), it has {names}."
    if own := [row for name, row in rows.items() if name not in shared]:
        yield "\n".join(["| Setting | Type | Default | Meaning |", "|---|---|---|---|", *own])


def _members(cls: type) -> Iterator[str]:
    """Describe the documented methods and properties that dpclip's own classes give `cls`."""
    owners = [owner for owner in reversed(cls.__mro__) if owner.__module__.startswith("dpclip.")]
    members = {name: member for owner in owners for name, member in vars(owner).items() if not name.startswith("_")}
    for name, member in members.items():
        if isinstance(member, property):
            yield f"`{cls.__name__}.{name}`: {markdown(member)}".removesuffix(": ")
        elif inspect.isroutine(member):
            function = inspect.unwrap(member)
            yield _signature(f"{cls.__name__}.{name}", function)
            yield markdown(function)


def _describe(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isfunction(value):
        yield _signature(name, value)
        yield markdown(value)
    elif not inspect.isclass(value):
        yield _fenced(f"{name} = {value!r}")
    elif not dataclasses.is_dataclass(value):
        if "__init__" in vars(value):
            yield _signature(name, value.__init__)
        yield markdown(value)
        yield from _members(value)
    elif name.endswith("Config"):
        yield markdown(value)
        yield from _settings(value)
    else:
        fields = (field.name for field in dataclasses.fields(value) if not field.name.startswith("_"))
        yield _fenced(f"{name}({', '.join(fields)})")
        yield markdown(value)
        yield from _members(value)


def page() -> str:
    """Return the text of docs/api.md."""
    public = {f"dpclip{suffix}": importlib.import_module(f"dpclip{suffix}").__all__ for suffix in PACKAGES}
    blocks = [HEADER]
    seen: set[str] = set()
    for module_name, names in (public | UNLISTED).items():
        module = importlib.import_module(module_name)
        blocks.append(f"## `{module_name}`")
        for name in names:
            if name not in seen:
                seen.add(name)
                blocks += _describe(name, getattr(module, name))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8", newline="\n")
