"""`dpclip train`"""

from dpclip.cli.command import Report, settings_command
from dpclip.config import DPConfig


def train(config: DPConfig) -> Report:
    from dpclip.training.trainer import DPTrainer

    return DPTrainer(args=config).train()


COMMAND = settings_command("train", "Fine-tune a model privately, score it and export it.", DPConfig, train)
