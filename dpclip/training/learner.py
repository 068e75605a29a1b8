"""One step of training: draw, clip, release, update."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import Accelerator

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.data.units import Units
from dpclip.device import default_micro_batch, uses_bf16
from dpclip.gradients.packed import clipped_sum
from dpclip.methods import METHODS
from dpclip.methods.contrastive import ContrastiveObjective
from dpclip.models.dual import DualEncoder
from dpclip.models.pairs import pair_encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.mechanism import Mechanism
from dpclip.training.optimization import build_optimizer, default_learning_rate, rate_factor
from dpclip.training.preflight import require_clippable


@dataclass(frozen=True)
class StepLog:
    """Raw values, which no guarantee covers. They are for the data's owner alone."""

    step: int
    learning_rate: float
    pairs: int
    dropped_pairs: int
    loss: float | None
    median_norm: float | None
    clipped_share: float | None
    zeroed_terms: int
    seconds: float


class Learner:
    """Holds what a step needs. Building one spends nothing and writes nothing."""

    def __init__(self, encoder: DualEncoder, records: Records, config: DPConfig, accelerator: Accelerator) -> None:
        self.config = config
        self.units = Units(records, config, fixed_views=config.tune == "head")
        self.method = METHODS[config.method](config, len(self.units))
        self.tuning = Tuning(encoder, config)
        device = accelerator.device
        encoder.model.to(device)
        self.tuning.head_maps.to(device)
        self.bf16 = uses_bf16(accelerator, config.precision)
        autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=self.bf16)
        self.objective = ContrastiveObjective(pair_encoder(self.tuning, self.units, autocast), config)
        require_clippable(self.tuning, config, autocast)

        self.micro_batch = config.micro_batch_size or default_micro_batch(device)
        self.parameter_count = sum(parameter.numel() for parameter in self.objective.parameters)
        default_rate = default_learning_rate(config, self.method, self.parameter_count)
        self.peak_rate = default_rate if config.learning_rate is None else config.learning_rate
        self._optimizer = build_optimizer(
            self.objective.parameters, config, self.peak_rate, noisy=self.method.release_noise > 0
        )
        self.steps_done = 0

    def step(self, mechanism: Mechanism, on_progress: Callable[[float], object] = lambda share: None) -> StepLog:
        """`on_progress` is told each further share of the step that is done."""
        started = time.perf_counter()
        terms = [[pair for unit in term for pair in self.units.draw_pairs(unit)] for term in mechanism.draw()]
        pairs = [pair for term in terms for pair in term]
        pairs_a_pass = max(1, self.micro_batch // (1 + self.config.views))
        self.objective.pairs.prepare(pairs, pairs_a_pass)
        result = clipped_sum(
            self.objective,
            terms,
            mechanism.weights,
            pairs_a_pass,
            lambda done: on_progress(done / len(pairs)),
        )
        mechanism.release_(result.sums)

        rate = self.peak_rate * rate_factor(self.config, self.steps_done, self.method.steps)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        for parameter, release in zip(self.objective.parameters, result.sums, strict=True):
            parameter.grad = release
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.steps_done += 1

        finite = result.norms[result.norms.isfinite()]
        return StepLog(
            step=self.steps_done,
            learning_rate=rate,
            pairs=len(pairs),
            dropped_pairs=result.dropped_rows,
            loss=float(result.loss) / len(terms) if terms and result.loss.isfinite() else None,
            median_norm=float(finite.median()) if len(finite) else None,
            clipped_share=float((mechanism.weights(finite) < 1).float().mean()) if len(finite) else None,
            zeroed_terms=len(terms) - len(finite),
            seconds=time.perf_counter() - started,
        )
