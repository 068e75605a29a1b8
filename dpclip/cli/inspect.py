"""`dpclip inspect`"""

from dpclip.cli.command import Report, settings_command
from dpclip.config import DPConfig


def inspect(config: DPConfig) -> Report:
    from dpclip.data.inspection.report import inspect_data

    return inspect_data(config)


COMMAND = settings_command(
    "inspect", "Show what training would see, given the flags of train. The output is private.", DPConfig, inspect
)
