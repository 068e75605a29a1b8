"""What a program can call: run on a release, this prints that release's `interface.json`."""

import contextlib
import importlib
import inspect
import io
import json
import re

PACKAGES = ("", ".audit", ".cli", ".comparison", ".config", ".evaluation", ".prototypes", ".report")
OTHERS = (
    *("cli.command.Report", "cli.evaluate.score", "config.compare.CompareConfig"),
    *("training.forecast.forecast", "training.result.TrainResult"),
)
COMMANDS = ("audit", "demo", "eval", "export", "inspect", "plan", "prototypes", "push", "train", "verify")


def describe(name, value):
    """Each parameter by name, with its place unless it takes a keyword only, and each public member."""
    yield name
    if not getattr(value, "__module__", "").startswith("dpclip"):
        return
    with contextlib.suppress(TypeError, ValueError):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name}({'' if parameter.kind is parameter.KEYWORD_ONLY else f'{place}: '}{parameter.name})"
    for kind in getattr(value, "__mro__", ()):
        for member, inner in vars(kind).items() if kind.__module__.startswith("dpclip") else ():
            if not member.startswith("_") and (callable(inner) or isinstance(inner, property | classmethod)):
                yield from describe(f"{name}.{member}", getattr(value, member))


def interface():
    paths = [f"dpclip{p}.{name}" for p in PACKAGES for name in importlib.import_module(f"dpclip{p}").__all__]
    found = set()
    for path in [*paths, *(f"dpclip.{other}" for other in OTHERS)]:
        module, _, name = path.rpartition(".")
        found.update(describe(path, getattr(importlib.import_module(module), name)))
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            importlib.import_module("dpclip.cli").main([command, "--help"])
        found.update(
            f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--[a-z-]+\b", text.getvalue().split("\n\n")[0])
        )
        found.update(f"{command} {flag}" for flag in re.findall(r"^  (--[a-z-]+)", text.getvalue(), re.MULTILINE))
    return sorted(found)


if __name__ == "__main__":
    print(json.dumps(interface(), indent=0))
