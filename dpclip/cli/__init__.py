"""The `dpclip` program. No module here imports torch before its command runs."""

from collections.abc import Sequence

from dpclip.cli import audit, demo, evaluate, export, inspect, plan, prototypes, push, train, verify
from dpclip.cli.command import Parser, execute, run_script
from dpclip.version import __version__

__all__ = ["main", "run_script"]

_COMMANDS = [
    module.COMMAND for module in (demo, inspect, plan, train, prototypes, evaluate, audit, export, verify, push)
]


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="dpclip", description="Fine-tune CLIP and SigLIP with differential privacy.")
    parser.add_argument("--version", action="version", version=f"dpclip {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.register(commands.add_parser(command.name, help=command.summary, description=command.summary))
    return execute(parser, argv)
