"""How any command runs: its output, its errors and its exit status."""

import argparse
import errno
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NoReturn, Protocol, TextIO

from dpclip.cli.flags import Config, add_flags, read_flags
from dpclip.config.base import Settings
from dpclip.utils.errors import Interrupted, UserError, first_line


class Report(Protocol):
    """A command's result. `str` gives the form for people."""

    def to_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class TextReport:
    """One that `is_paid_for` cost privacy, and would cost it again if it were lost."""

    values: dict[str, Any]
    text: str
    is_paid_for: bool = False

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
        _show(f"error: {error}", sys.stderr)
        return 2
    except OSError as error:
        cause = f"Cannot use {error.filename}: {error.strerror}" if error.filename else first_line(error)
        _show(f"error: {cause}. Check the path, its permissions and the free space.", sys.stderr)
        return 2
    except Interrupted as stop:
        if _is_main():
            _show(str(stop), sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        _show("Interrupted.", sys.stderr)
        return 130
    return _deliver(report, as_json=arguments.json) if _is_main() else 0


def _deliver(report: Report, *, as_json: bool) -> int:
    """Print `report`, and give the exit status. What stdout cannot take goes to stderr."""
    text = json.dumps(report.to_json(), allow_nan=False) if as_json else str(report)
    fault, is_paid_for = _show(text, sys.stdout), isinstance(report, TextReport) and report.is_paid_for
    if fault is None or (isinstance(fault, BrokenPipeError) and not is_paid_for):  # as after `| head`
        return 0
    remedy = "The job itself is done, and its result follows."
    if is_paid_for:  # stderr may go to the same place
        with suppress(OSError), NamedTemporaryFile("w", prefix="dpclip-scores-", suffix=".json", delete=False) as copy:
            print(json.dumps(report.to_json()), file=copy, flush=True)
            remedy += f" It is paid for, so {copy.name} has a copy."
    _show(f"error: Cannot write to standard output ({fault.strerror}). {remedy}\n{text}", sys.stderr)
    return 2


def _show(text: str, stream: TextIO | None) -> OSError | None:
    """Print `text`, or else give the reason."""
    if stream is None:
        return OSError(errno.EBADF, "it is closed")
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        with suppress(OSError), Path(os.devnull).open("w") as nowhere:  # the flush at exit must not raise it again
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None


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
