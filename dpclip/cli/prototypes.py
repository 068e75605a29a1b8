"""`dpclip prototypes`"""

from dpclip.cli.command import Report, settings_command
from dpclip.config.prototypes import PrototypeConfig


def prototypes(config: PrototypeConfig) -> Report:
    from dpclip.prototypes import build_prototypes

    return build_prototypes(args=config)


COMMAND = settings_command("prototypes", "Build a private classifier, with no training.", PrototypeConfig, prototypes)
