"""How any command runs: its flags, its output, its errors and its exit status."""

import argparse
import atexit
import errno
import gc
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NoReturn, Protocol, TextIO

from dpclip.config.base import Config, Lines, Numbers, Settings, flag, kinds
from dpclip.config.file import merged_config, whole_number
from dpclip.utils.errors import Interrupted, UserError, first_line
from dpclip.utils.launchers import is_first_process

_SECTIONS = ("model", "data", "privacy", "method", "output", "other")  # of --help-all; modules of dpclip.config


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


def _add_flags(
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
    if metavar := setting.metadata.get("repeated"):
        return {"action": "append", "metavar": metavar}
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


def _given_flags(arguments: argparse.Namespace, config_class: type[Settings]) -> dict[str, Any]:
    given = {}
    for setting in fields(config_class):
        if (value := getattr(arguments, setting.name, None)) is not None:
            given[setting.name] = value[0] if setting.metadata.get("several") and len(value) == 1 else value
    return given


@dataclass(frozen=True)
class Command:
    """One command. Its `job` gets the values of `arguments`, and then a `config_class` made from the flags."""

    name: str
    summary: str
    job: Callable[..., Report]
    config_class: type[Settings] | None = None
    arguments: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # argparse's options for what is no setting
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings that `--config` and the flags override
    only_looks: bool = False  # it releases nothing, whatever budget it is given

    def register(self, parser: Parser) -> None:
        """Add the command's flags to `parser`, and make it what `execute` runs."""
        actions = [parser.add_argument(name, **options) for name, options in self.arguments.items()]
        if self.config_class:
            parser.usage = " ".join(["%(prog)s", *(str(action.metavar) for action in actions), "[options]"])
            _add_flags(parser, self.config_class, self.defaults, has_positionals=bool(actions))
        parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, on stdout")

        def run(given: argparse.Namespace) -> Report:
            values = [getattr(given, action.dest) for action in actions]
            if self.config_class:
                flags = _given_flags(given, self.config_class)
                values.append(merged_config(self.config_class, self.defaults, given.config, flags, self.only_looks))
            return self.job(*values)

        parser.set_defaults(run_command=run, refuse_usage=parser.error)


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
    if argv is None:  # the process is this command's
        _spare_full_collections()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no "ε"
        sys.stdout.reconfigure(errors="backslashreplace")
    is_main = is_first_process()
    try:
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:  # argparse would point to the help of `dpclip`, which lists no flag
            arguments.refuse_usage(f"unrecognized arguments: {' '.join(unknown)}")
        with _messages_on_stderr(logging.INFO if is_main else logging.ERROR):
            report = arguments.run_command(arguments)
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


def _spare_full_collections() -> None:
    """Each one walks all that the libraries have imported. Those during imports and at exit would take a second."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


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
