"""`dpclip verify`"""

import argparse

from dpclip.cli.command import Command, Report


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run's model folder, or a Hub id")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub (default: main)")


def _verify(arguments: argparse.Namespace) -> Report:
    from dpclip.release.verify import verify

    return verify(arguments.model, arguments.revision)


COMMAND = Command("verify", "Recompute a release's ε, and check its card and its files.", _add_arguments, _verify)
