"""How any command runs: its output, its errors and its exit status."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, Protocol

from dpclip.cli.flags import Config, add_flags, read_flags
from dpclip.config.base import Settings
from dpclip.errors import Interrupted, UserError


class Report(Protocol):
    """A command's result. `str` gives the form for people."""

    def to_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class TextReport:
    values: dict[str, Any]
    text: str

    def to_json(self) -> dict[str, Any]:
        return self.values

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Command:
    """`job` is called with the values of `arguments`, which are argparse's options by name, and then any config."""

    name: str
    summary: str
    job: Callable[..., Report]
    config_class: type[Settings] | None = None
    arguments: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def register(self, parser: argparse.ArgumentParser) -> None:
        names = [parser.add_argument(name, **options).dest for name, options in self.arguments.items()]
        if self.config_class:
            add_flags(parser, self.config_class, self.defaults, has_positionals=bool(self.arguments))
        parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")

        def run(given: argparse.Namespace) -> Report:
            read = partial(read_flags, given, defaults=self.defaults, only_looks=self.name == "inspect")
            config = [read(self.config_class)] if self.config_class else []
            return self.job(*(getattr(given, name) for name in names), *config)

        parser.set_defaults(_run=run)


@dataclass(frozen=True)
class Group:
    """Commands under one name."""

    name: str
    summary: str
    commands: Sequence["Command | Group"]

    def register(self, parser: argparse.ArgumentParser) -> None:
        below = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
        for command in self.commands:
            command.register(below.add_parser(command.name, help=command.summary, description=command.summary))


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation breaks when a flag is added

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def run_script(
    job: Callable[[Config], Report], config_class: type[Config], summary: str | None = None, **defaults: Any
) -> NoReturn:
    """Be a command: call `job` with the settings from the command line, print its report and exit.

    Args:
        job: Takes the config, and returns something with `to_json` and `__str__`.
        config_class: Its fields become the flags.
        summary: The description in `--help`.
        **defaults: Settings that `--config` and the flags override.

    Example:
        run_script(lambda config: DPTrainer(args=config).train(), DPConfig, "My recipe.", epsilon=8)
    """
    parser = Parser(description=summary)
    Command("", "", job, config_class, defaults=defaults).register(parser)
    sys.exit(execute(parser, None))


def execute(parser: Parser, argv: Sequence[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no "ε"
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parser.parse_args(argv)
        with _messages_on_stderr():
            report = arguments._run(arguments)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Interrupted as stop:
        if _is_main():
            print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    if _is_main():
        try:
            print(json.dumps(report.to_json(), allow_nan=False) if arguments.json else report, flush=True)
        except BrokenPipeError:  # as after `| head`; the flush at exit must not raise it again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for library in () if sys.stderr.isatty() else ("HUB", "DATASETS"):  # transformers follows the first
        os.environ.setdefault(f"HF_{library}_DISABLE_PROGRESS_BARS", "1")
    logger, handler = logging.getLogger("dpclip"), logging.StreamHandler()
    logger.setLevel(logging.INFO if _is_main() else logging.ERROR)
    logger.addHandler(handler)
    logger.propagate = False  # or a script that has set up logging would print each message twice
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
