"""The optimizer and its schedule. They see released gradients only, so they cost no privacy."""

import math
from collections.abc import Sequence

import torch

from dpclip.config import DPConfig
from dpclip.methods import Method

# How far noise may move a weight over a whole run: AdamW's rate times the root of the steps.
_REACH = {"head": 5e-2, "lora": 4e-2, "full": 1e-4}
_REACH_WITHOUT_NOISE = {"head": 1e-1, "lora": 2e-2, "full": 2e-4}
_REACH_FROM_SCRATCH = 0.2
_SMALL_LORA = 200_000  # weights; the noise of a larger one adds up over its layers and ranks
_AMPLE_UNITS = 10_000  # with no noise, a head that moves far on fewer only overfits
_AGREEMENT = 0.1  # the usual length of a mean of clipped gradients, in clips
_HEAD_NOISE_FLOOR = 3.0
AMPLE_SIGNAL = {"head": 3000.0, "lora": 300.0, "full": 300.0}


def adamw_rate(method: Method, parameter_count: int = 1, from_scratch: bool = False) -> float:
    """From public values only. The weaker the signal, the less the model moves, so that it comes to no harm."""
    tune = method.config.tune
    reach = _REACH_FROM_SCRATCH if from_scratch else (_REACH if method.release_noise else _REACH_WITHOUT_NOISE)[tune]
    if tune == "lora" and method.release_noise:
        reach *= min(1.0, math.sqrt(_SMALL_LORA / parameter_count))
    if tune == "head" and not method.release_noise:
        reach *= min(1.0, method.units / _AMPLE_UNITS)
    return reach / math.sqrt(method.steps) * min(1.0, method.signal / AMPLE_SIGNAL[tune])


def default_learning_rate(config: DPConfig, method: Method, parameter_count: int, from_scratch: bool = False) -> float:
    rate = adamw_rate(method, parameter_count, from_scratch)
    if config.optimizer == "sgd":  # AdamW divides by the size of a coordinate; SGD's rate has to
        length = _AGREEMENT * config.clip_norm if method.release_noise else 1.0
        rate *= (1 - (config.momentum or 0)) / math.hypot(method.release_noise, length / math.sqrt(parameter_count))
    return rate


def build_optimizer(parameters: Sequence[torch.nn.Parameter], config: DPConfig, noise: float) -> torch.optim.Optimizer:
    """`noise` is that on a released coordinate. Call `set_rate` before each step."""
    # In head's few steps, AdamW's estimate of each coordinate's size is mostly chance. A floor under it makes the
    # update nearly linear in the release, and the boost keeps a coordinate's step at about the rate.
    floor = _HEAD_NOISE_FLOOR if noise and config.tune == "head" and config.optimizer == "adamw" else 0.0
    boost = 1 + floor
    groups = [
        {
            "params": [p for p in parameters if p.dim() >= 2],
            "weight_decay": config.weight_decay / boost,
            "boost": boost,
        },
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0, "boost": boost},
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum or 0.0)
    beta1 = (0.5 if noise else 0.9) if config.momentum is None else config.momentum
    return torch.optim.AdamW(groups, betas=(beta1, 0.999), eps=floor * noise or 1e-8, fused=True)


def set_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["boost"]


def rate_factor(config: DPConfig, step: int, steps: int) -> float:
    """The share of the peak rate at `step`, counted from 0. AdamW warms up for 5% of a decaying schedule."""
    if config.schedule == "constant":
        return 1.0
    warm_up = steps // 20 if config.optimizer == "adamw" else 0
    if step < warm_up:
        return (step + 1) / (warm_up + 1)
    done = (step - warm_up) / (steps - warm_up)
    return 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
