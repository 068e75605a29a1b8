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
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NoReturn, Protocol, TextIO

from dpclip.cli.flags import Parser, add_flags, read_flags
from dpclip.config.base import Config, Settings
from dpclip.utils.errors import Interrupted, UserError, first_line


class Report(Protocol):
    """A command's result. `str` gives the text to print."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""


@dataclass(frozen=True)
class TextReport:
    """A `Report` of ready values and text. One that `is_paid_for` would cost privacy again if it were lost."""

    values: dict[str, Any]
    text: str
    is_paid_for: bool = False

    def to_json(self) -> dict[str, Any]:
        return self.values

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Command:
    """One command, with its flags.

    Args:
        name, summary: What `--help` lists it by.
        job: Called with the values of `arguments`, and then with the config if there is one.
        config_class: Its fields become flags.
        arguments: argparse's options for each argument that is no setting, by name.
        defaults: Settings that `--config` and the flags override.
        only_looks: It releases nothing, whatever budget it is given.
    """

    name: str
    summary: str
    job: Callable[..., Report]
    config_class: type[Settings] | None = None
    arguments: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    only_looks: bool = False

    def register(self, parser: Parser) -> None:
        """Add the command's flags to `parser`, and make it what `execute` runs."""
        actions = [parser.add_argument(name, **options) for name, options in self.arguments.items()]
        if self.config_class:
            parser.usage = " ".join(["%(prog)s", *(str(action.metavar) for action in actions), "[options]"])
            add_flags(parser, self.config_class, self.defaults, has_positionals=bool(actions))
        parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")

        def run(given: argparse.Namespace) -> Report:
            values = [getattr(given, action.dest) for action in actions]
            if self.config_class:
                values.append(read_flags(given, self.config_class, self.defaults, only_looks=self.only_looks))
            return self.job(*values)

        parser.set_defaults(_run=run)


@dataclass(frozen=True)
class Group:
    """Commands under one name."""

    name: str
    summary: str
    commands: Sequence["Command | Group"]

    def register(self, parser: Parser) -> None:
        """Add each command to `parser`, as a subcommand."""
        below = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
        for command in self.commands:
            command.register(below.add_parser(command.name, help=command.summary, description=command.summary))


def run_script(
    job: Callable[[Config], Report], config_class: type[Config], summary: str | None = None, **defaults: Any
) -> NoReturn:
    """Run a script as a command: call `job` with the settings from the command line, print its report and exit.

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
    """Run the command that `argv` names, print its report or its one error, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no "ε"
        sys.stdout.reconfigure(errors="backslashreplace")
    is_main = os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"
    try:
        arguments = parser.parse_args(argv)
        with _messages_on_stderr(logging.INFO if is_main else logging.ERROR):
            report = arguments._run(arguments)
    except UserError as error:
        _try_print(f"error: {error}", sys.stderr)
        return 2
    except OSError as error:
        cause = f"Cannot use {error.filename}: {error.strerror}" if error.filename else first_line(error)
        _try_print(f"error: {cause}. Check the path, its permissions and the free space.", sys.stderr)
        return 2
    except Interrupted as stop:
        if is_main:
            _try_print(str(stop), sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        _try_print("Interrupted.", sys.stderr)
        return 130
    return _print_report(report, as_json=arguments.json) if is_main else 0


def _print_report(report: Report, *, as_json: bool) -> int:
    """Print `report`, and return the exit status. What stdout cannot take goes to stderr."""
    text = json.dumps(report.to_json(), allow_nan=False) if as_json else str(report)
    is_paid_for = isinstance(report, TextReport) and report.is_paid_for
    fault = _try_print(text, sys.stdout)
    if fault is None or (isinstance(fault, BrokenPipeError) and not is_paid_for):  # as after `| head`
        return 0
    remedy = "The job itself is done, and its result follows."
    if is_paid_for:  # stderr may go to the same place
        with suppress(OSError), NamedTemporaryFile("w", prefix="dpclip-scores-", suffix=".json", delete=False) as copy:
            print(json.dumps(report.to_json()), file=copy, flush=True)
            remedy += f" It is paid for, so {copy.name} has a copy."
    _try_print(f"error: Cannot write to standard output ({fault.strerror}). {remedy}\n{text}", sys.stderr)
    return 2


def _try_print(text: str, stream: TextIO | None) -> OSError | None:
    if stream is None:
        return OSError(errno.EBADF, "it is closed")
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        with suppress(OSError), Path(os.devnull).open("w") as nowhere:  # the flush at exit must not raise it again
            os.dup2(nowhere.fileno(), stream.fileno())
        return error
    return None


@contextmanager
def _messages_on_stderr(level: int) -> Iterator[None]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers follows this too
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    logger, handler = logging.getLogger("dpclip"), logging.StreamHandler()
    logger.setLevel(level)
    logger.addHandler(handler)
    logger.propagate = False  # or a script that has set up logging would print each message twice
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
