"""The `dpclip` program. No module here imports torch before its command runs."""

from collections.abc import Sequence

from dpclip.cli.command import Group, Report, execute, run_script
from dpclip.cli.commands import COMMANDS
from dpclip.cli.evaluate import score
from dpclip.cli.flags import Parser
from dpclip.version import __version__

__all__ = ["Report", "main", "run_script", "score"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The words after `dpclip`. By default, those of the command line.

    Returns:
        The exit status: 0, 2 for a user's mistake, or 128 + the signal that stopped it.

    Example:
        main(["plan", "--units", "50000", "--epsilon", "3"])
    """
    parser = Parser(prog="dpclip", description="Fine-tune CLIP and SigLIP with differential privacy.")
    parser.add_argument("--version", action="version", version=f"dpclip {__version__}")
    Group("dpclip", "", COMMANDS).register(parser)
    return execute(parser, argv)
