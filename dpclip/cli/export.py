"""`dpclip export`"""

import argparse

from dpclip.cli.command import Command, Report
from dpclip.cli.flags import add_flags, read_flags
from dpclip.config.release import ExportConfig


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run's folder; the run may be finished, stopped or going on")
    add_flags(parser, ExportConfig, {})


def _export(arguments: argparse.Namespace) -> Report:
    config = read_flags(arguments, ExportConfig, {})
    from dpclip.training.checkpoint_export import export_checkpoint

    return export_checkpoint(arguments.folder, config)


COMMAND = Command(
    "export", "Make a release of a run's latest checkpoint, with the ε of the run so far.", _add_arguments, _export
)
