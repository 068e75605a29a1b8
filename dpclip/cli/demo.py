"""`dpclip demo`"""

from dataclasses import replace
from itertools import count
from pathlib import Path

from dpclip.cli.command import Command, Report
from dpclip.config import DPConfig

_SETTINGS = {
    "model": "google/siglip-base-patch16-224",
    "templates": ("a handwritten digit {}",),
    "epsilon": 8.0,
}


def demo(config: DPConfig) -> Report:
    from dpclip.data.digits import load_digits
    from dpclip.training.trainer import DPTrainer

    unused = (path for number in count(1) if not (path := Path(f"runs/demo-{number}")).exists())
    config = replace(config, output=config.output or str(next(unused)))
    if config.model == _SETTINGS["model"]:  # it suits a CPU, and may not fit another model's patches
        config = replace(config, image_size=config.image_size or 112)
    if not config.data:
        config = replace(config, labels=config.labels or tuple("0123456789"))
    return DPTrainer(args=config, train_dataset=config.data or load_digits()).train()


COMMAND = Command(
    "demo", "Teach SigLIP handwritten digits privately, in a few minutes on a CPU.", demo, DPConfig, defaults=_SETTINGS
)
