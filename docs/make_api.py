"""Write docs/api.md from the docstrings: `python docs/make_api.py`.

Signatures and docstrings are read from the source, because at run time they vary with Python's and the libraries'
versions.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dpclip

MODULES = ("", ".evaluation", ".comparison", ".audit", ".prototypes", ".cli", ".config")
UNLISTED = {"dpclip.training.result": ["TrainResult"]}  # public, but in no `__all__`
HEADER = """# API reference

Look up dpclip's public Python names. Each field of a settings class is also a flag and a YAML key: `batch_size` is
`--batch-size`. `python docs/make_api.py` writes this page from the docstrings, so edit those.

<!-- fmt:off -->"""  # or ruff would reformat the page's code blocks

Function = ast.FunctionDef | ast.AsyncFunctionDef
Tables = dict[str, dict[str, str]]  # for each settings class so far, its rows by field

_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?|Guarantee|Note):\n((?: +.*\n|\n)*)", re.M)
_LISTS = ("Args", "Attributes", "Raises")


def fenced(code: str) -> str:
    return f"```python\n{code.strip()}\n```"


def with_fences(text: str) -> str:
    """Markdown in which doctests and indented code are fenced."""
    parts = re.split(r"(^```.*?^```$)", text, flags=re.M | re.S)
    code = re.compile(r"^>>> .*(?:\n.+)*|(?:(?<=\n\n)|\A) {4}.*(?:\n+ {4}.*)*", re.M)
    parts[::2] = [code.sub(lambda found: fenced(textwrap.dedent(found[0])), part) for part in parts[::2]]
    return "".join(parts)


def is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True


def section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip("\n")
    if title in _LISTS:
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
        body = "\n".join("- " + re.sub(r"^([\w*., ]+?)( \(.*?\))?: ", r"`\1`\2: ", entry) for entry in entries)
    elif title.startswith("Example") and is_python(body):
        body = fenced(body)
    else:
        body = with_fences(body)
    return f"**{title}**\n\n{body}"


def markdown(docstring: str | None) -> str:
    """A Google-style docstring as Markdown."""
    pieces = _SECTION.split(f"{docstring or ''}\n")  # prose, then each section's title, body and following prose
    blocks = [with_fences(pieces[0])]
    for title, body, prose in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        blocks += [section(title, body), with_fences(prose)]
    return "\n\n".join(block.strip() for block in blocks if block.strip())


def source_of(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def signature(name: str, function: Function) -> str:
    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults

    def shown(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    parts = [shown(*pair) for pair in zip(positional, defaults, strict=True) if pair[0].arg not in ("self", "cls")]
    if given.vararg or given.kwonlyargs:
        parts.append("*" + (ast.unparse(given.vararg) if given.vararg else ""))
    parts += [shown(*pair) for pair in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    if given.kwarg:
        parts.append("**" + ast.unparse(given.kwarg))
    result = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    if len(line := f"{name}({', '.join(parts)}){result}") <= 100:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"


def members(cls: type) -> dict[str, Any]:
    """The source of the fields and methods that dpclip's own classes give `cls`."""
    found: dict[str, Any] = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.partition(".")[0] == "dpclip":
            for node in source_of(owner).body:
                if isinstance(node, ast.AnnAssign):
                    found[ast.unparse(node.target)] = node
                elif isinstance(node, Function) and not any("setter" in ast.unparse(d) for d in node.decorator_list):
                    found[node.name] = node
    return found


def settings_table(name: str, rows: dict[str, str], earlier: Tables) -> Iterator[str]:
    """Fields that an earlier table has are only named."""
    own = dict(rows)
    for other, theirs in earlier.items():
        if shared := [field for field, row in own.items() if theirs.get(field) == row]:
            link, names = f"[`{other}`](#{other.lower()})", ", ".join(f"`{field}`" for field in shared)
            has_all = theirs.keys() <= rows.keys()
            yield f"It has every field of {link}." if has_all else f"These fields are as in {link}: {names}."
            own = {field: row for field, row in own.items() if field not in shared}
    earlier[name] = rows
    if own:
        yield "\n".join(["| Field | Type | Default | Meaning |", "|---|---|---|---|", *own.values()])


def settings_row(field: dataclasses.Field[Any], annotation: ast.expr) -> str:
    kind = ", ".join(f"`{choice}`" for choice in field.metadata.get("choices", ())) or f"`{ast.unparse(annotation)}`"
    cells = (f"`{field.name}`", kind, f"`{field.default!r}`", field.metadata["help"])
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def describe_class(name: str, cls: type, tables: Tables) -> Iterator[str]:
    found = members(cls)
    fields = [f for f in dataclasses.fields(cls) if f.name[0] != "_"] if dataclasses.is_dataclass(cls) else []
    is_settings = any("help" in field.metadata for field in fields)
    if "__init__" in found:
        yield fenced(signature(f"class {name}", found["__init__"]))
    elif fields and not is_settings:
        yield fenced(f"class {name}:\n" + "\n".join(f"    {ast.unparse(found[field.name])}" for field in fields))
    else:
        yield fenced(f"class {name}({', '.join(map(ast.unparse, source_of(cls).bases))})".removesuffix("()"))
    yield markdown(ast.get_docstring(source_of(cls)))
    if "__init__" in found:
        yield markdown(ast.get_docstring(found["__init__"]))
    if is_settings:
        yield from settings_table(name, {f.name: settings_row(f, found[f.name].annotation) for f in fields}, tables)
    for member, node in found.items():
        if isinstance(node, Function) and not member.startswith("_") and (member in vars(cls) or not is_settings):
            if node.returns and any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
                yield fenced(f"{name}.{member}: {ast.unparse(node.returns)}")
            else:
                yield fenced(signature(f"{name}.{member}", node))
            yield markdown(ast.get_docstring(node))


def describe(name: str, value: Any, tables: Tables) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isclass(value):
        yield from describe_class(name, value, tables)
    elif inspect.isfunction(inspect.unwrap(value)):
        yield fenced(signature(name, source_of(value)))
        yield markdown(ast.get_docstring(source_of(value)))
    else:
        yield fenced(f"{name} = {value!r}")


def guarantees(name: str, node: ast.Module | ast.ClassDef | Function) -> Iterator[str]:
    """Each docstring at or below `node` that states a guarantee."""
    if re.search(r"^Guarantee:", docstring := ast.get_docstring(node) or "", re.M):
        yield f"### `{name}`"
        if isinstance(node, Function):
            yield fenced(signature(node.name, node))
        yield markdown(docstring)
    for child in node.body:
        if isinstance(child, ast.ClassDef | Function):
            yield from guarantees(f"{name}.{child.name}", child)


def blocks() -> Iterator[str]:
    yield HEADER
    modules = [importlib.import_module(f"dpclip{suffix}") for suffix in MODULES]
    seen: set[str] = set()
    tables: Tables = {}
    for module_name, names in ({module.__name__: module.__all__ for module in modules} | UNLISTED).items():
        module = importlib.import_module(module_name)
        yield f"## `{module_name}`"
        yield markdown(inspect.getdoc(module))
        for name in names:
            if name not in seen:
                seen.add(name)
                yield from describe(name, getattr(module, name), tables)
    yield "## Formal guarantees"
    yield "The code in `dpclip/privacy/` states these. [The guarantee](privacy.md) explains them in plain words."
    package = Path(dpclip.__file__).parent
    for path in sorted((package / "privacy").rglob("*.py")):
        name = ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__")
        yield from guarantees(name, ast.parse(path.read_text(encoding="utf-8")))


def page() -> str:
    return "\n\n".join(filter(None, blocks())) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8", newline="\n")
