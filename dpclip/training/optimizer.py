"""The optimizer and its schedule. They see released gradients only, so they cost no privacy.

The default rate follows from public values, so nobody needs to spend budget on tuning it. AdamW moves a weight by
about its rate in each step, so noise moves it by about rate × √steps in a run: the *reach*. The rate is the one that
gives the reach in `_PACES`, and is lower in proportion where the signal is less than ample, so that a weak run stays
near the base model. With lora+head, the adapter and the head each have their own rate and schedule.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dpclip.config.method import OptimizerSettings
from dpclip.methods import Method


class _Pace(NamedTuple):
    reach: float
    reach_without_noise: float
    ample_signal: float


_PACES = {
    "head": _Pace(2.5e-2, 1e-1, 3000),
    "damped head": _Pace(6e-2, 1e-1, 2000),
    "undamped head": _Pace(4e-4, 1e-3, 2000),  # against a bank, the mean direction takes nearly all of its gradient
    "lora": _Pace(4e-2, 2e-2, 300),
    "lora+head": _Pace(1e-1, 1e-1, 2000),  # its adapter
    "full": _Pace(1e-4, 2e-4, 300),
}
_REACH_FROM_SCRATCH = 0.2
_SMALL_LORA = 200_000  # weights; the noise of a larger one adds up over its layers and ranks
_AMPLE_UNITS = 10_000  # with no noise, a head that moves far on fewer only overfits
_AGREEMENT = 0.1  # the usual length of a mean of clipped gradients, in clips
_HEAD_NOISE_FLOOR = 3.0
_TWO_MAPS = 0.25  # against a bank, CLIP's two maps at the rate of SigLIP's one end below the base


def _pace(method: Method, of_head: bool) -> _Pace:
    if of_head and method.takes_negatives:
        return _PACES["damped head" if method.config.preconditions else "undamped head"]
    return _PACES["head" if of_head else method.config.tune]


def _steps(method: Method, of_head: bool) -> range:
    return method.head_steps if of_head else method.tower_steps


def signal_share(method: Method, *, of_head: bool) -> float:
    """Return the signal in the steps that train the head, or else the towers, as a share of an ample one."""
    signal = method.clip_to_noise * math.sqrt(len(_steps(method, of_head)) / method.steps)
    return signal / _pace(method, of_head).ample_signal


def _adamw_rate(method: Method, parameter_count: int, from_scratch: bool, *, of_head: bool) -> float:
    pace, noise = _pace(method, of_head), method.release_noise
    reach = _REACH_FROM_SCRATCH if from_scratch else pace.reach if noise else pace.reach_without_noise
    if noise and not of_head and method.config.tune != "full":
        reach *= min(1.0, math.sqrt(_SMALL_LORA / parameter_count))
    if of_head and not noise:
        reach *= min(1.0, method.units / _AMPLE_UNITS)
    return reach / math.sqrt(len(_steps(method, of_head))) * min(1.0, signal_share(method, of_head=of_head))


def default_learning_rate(method: Method, parameter_count: int, from_scratch: bool = False, *, of_head: bool) -> float:
    """Return the peak rate for `parameter_count` weights of the head, or else of the towers."""
    config, rate = method.config, _adamw_rate(method, parameter_count, from_scratch, of_head=of_head)
    if config.optimizer == "sgd":  # AdamW divides by the size of a coordinate; SGD's rate has to
        length = _AGREEMENT * config.clip_norm if method.release_noise else 1.0
        rate *= (1 - (config.momentum or 0)) / math.hypot(method.release_noise, length / math.sqrt(parameter_count))
    return rate


def build_optimizer(
    head: Sequence[torch.Tensor], towers: Sequence[torch.Tensor], method: Method, from_scratch: bool = False
) -> tuple[torch.optim.Optimizer, float]:
    """Return the optimizer and its default peak rate: the head's if there is one, which the towers' then follows."""
    config, noise = method.config, method.release_noise
    parts = {of_head: tensors for of_head, tensors in ((True, head), (False, towers)) if tensors}
    rates = {
        of_head: default_learning_rate(method, sum(map(torch.numel, tensors)), from_scratch, of_head=of_head)
        for of_head, tensors in parts.items()
    }
    if method.takes_negatives and noise and len(head) == 2:
        rates[True] *= _TWO_MAPS
    peak = min(rates.values()) if config.is_plain_sgd else rates[bool(head)]
    groups: list[dict[str, Any]] = []
    for of_head, tensors in parts.items():
        # For the head, AdamW's estimate of each coordinate's size is mostly chance. A floor under it makes the
        # update nearly linear in the release, and the boost keeps a coordinate's step at about the rate.
        floor = _HEAD_NOISE_FLOOR if noise and of_head and config.optimizer == "adamw" else 0.0
        boost = (1 + floor) * (1 if config.is_plain_sgd else rates[of_head] / peak)
        shared = {"boost": boost, "of_head": of_head, "eps": floor * noise or 1e-8}
        decay = config.weight_decay / (1 + floor)
        groups.append({"params": [p for p in tensors if p.dim() >= 2], "weight_decay": decay, **shared})
        groups.append({"params": [p for p in tensors if p.dim() < 2], "weight_decay": 0.0, **shared})
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum or 0.0), peak
    beta1 = (0.5 if noise else 0.9) if config.momentum is None else config.momentum
    return torch.optim.AdamW(groups, betas=(beta1, 0.999), fused=True), peak


def set_rate(optimizer: torch.optim.Optimizer, method: Method, peak_rate: float, step: int) -> None:
    """Set the rate for `step`. The head and the towers each follow the schedule over their own steps."""
    for group in optimizer.param_groups:
        steps = _steps(method, group["of_head"])
        factor = rate_factor(method.config, step - steps.start, len(steps)) if step in steps else 0.0
        group["lr"] = peak_rate * factor * group["boost"]


def rate_factor(config: OptimizerSettings, step: int, steps: int) -> float:
    """Return the share of the peak rate at `step`, counted from 0. AdamW warms up for 5% of a decaying schedule."""
    if config.schedule == "constant":
        return 1.0
    warm_up = steps // 20 if config.optimizer == "adamw" else 0
    if step < warm_up:
        return (step + 1) / (warm_up + 1)
    done = (step - warm_up) / (steps - warm_up)
    return 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
