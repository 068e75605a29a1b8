"""`dpclip inspect`"""

from dpclip.cli.command import Report, settings_command
from dpclip.config import DPConfig


def inspect(config: DPConfig) -> Report:
    from dpclip.data.inspection.report import inspect_data

    if not (config.model and config.data):
        return inspect_data(config)
    from dpclip.models.loading import load_encoder  # slow to import, and needed only to count tokens

    return inspect_data(config, load_encoder(config.model).processor.tokenizer)


COMMAND = settings_command(
    "inspect", "Show what training would see, given the flags of train. The output is private.", DPConfig, inspect
)
