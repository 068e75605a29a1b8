"""`dpclip plan`"""

from dpclip.cli.command import Report, TextReport, settings_command
from dpclip.config import PlanConfig
from dpclip.errors import UserError
from dpclip.tables import table

_MEANINGS = {
    "epsilon": "ε",
    "delta": "δ",
    "units": "units (N)",
    "batch_size": "expected units a step",
    "sampling_rate": "sampling rate (q)",
    "groups": "groups a step (K)",
    "clip_norm": "clip (C)",
    "noise_multiplier": "noise multiplier (σ)",
    "noise_std": "noise std on the sum",
    "pairs": "pairs to encode",
}


def plan(config: PlanConfig) -> Report:
    if config.units is None:
        raise UserError("Give the number of images with --units.")
    from dpclip.methods import METHODS

    METHODS[config.method].check(config)
    values = METHODS[config.method](config, config.units).describe()
    rows = [[_MEANINGS.get(name, name), _shown(value)] for name, value in values.items()]
    return TextReport(values, table(["plan", "value"], rows))


def _shown(value: object) -> str:
    if value is None:
        return "no guarantee"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


COMMAND = settings_command("plan", "Show a run's noise and cost, before any data is read.", PlanConfig, plan)
