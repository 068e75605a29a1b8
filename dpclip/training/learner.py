"""One step of training: draw, clip, release, update."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.data.units import Pair, Units
from dpclip.device import default_micro_batch, default_workers, team_of, uses_bf16
from dpclip.gradients.objective import ClippedSum, Weigh
from dpclip.methods import METHODS
from dpclip.models.dual import DualEncoder
from dpclip.models.frozen import frozen_layers
from dpclip.models.pairs import PairEncoder
from dpclip.models.pixels import Decoder, PixelFeed
from dpclip.models.tuning import Tuning
from dpclip.privacy.mechanism import Mechanism
from dpclip.training.heap import keeping_freed_memory
from dpclip.training.optimization import build_optimizer, default_learning_rate, rate_factor, set_rate
from dpclip.training.preflight import require_clippable
from dpclip.training.sealed_cache import complete_and_seal_cache

_LOOKED_UP_PASS = 8  # micro-batches; such a pass holds embeddings and no activations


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
    signal_norm: float  # of the clipped sum, before the noise
    zeroed_terms: int
    seconds: float


class Learner:
    """Holds what a step needs. Building one spends nothing and writes nothing."""

    def __init__(
        self,
        encoder: DualEncoder,
        records: Records,
        config: DPConfig,
        accelerator: Accelerator,
        run_cache: Path | None = None,
    ) -> None:
        self.config, self.team = config, team_of(accelerator)
        self.units = Units(records, config, fixed_views=config.tune == "head")
        self.method = METHODS[config.method](config, len(self.units))
        self.tuning = Tuning(encoder, config)
        device = accelerator.device
        encoder.model.to(device)
        self.tuning.head_maps.to(device)
        self.bf16 = uses_bf16(accelerator, config.precision)
        autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=self.bf16)
        workers = default_workers(device) if config.workers is None else config.workers
        feed = PixelFeed(Decoder(records, encoder.processor.image_processor), workers, device.type == "cuda")
        frozen = frozen_layers(self.tuning, config, self.bf16, run_cache)
        self.micro_batch = config.micro_batch_size or default_micro_batch(device)
        pairs = PairEncoder(self.tuning, feed, frozen, autocast, max(1, self.micro_batch // (1 + config.views)))
        self.pairs_a_pass = pairs.pairs_at_once * (_LOOKED_UP_PASS if pairs.is_looked_up else 1)
        self.objective = self.method.objective(pairs, config, self.units, run_cache)
        require_clippable(self.tuning, config, autocast)

        self.parameter_count = sum(parameter.numel() for parameter in self.objective.parameters)
        default_rate = default_learning_rate(config, self.method, self.parameter_count)
        self.peak_rate = default_rate if config.learning_rate is None else config.learning_rate
        self.optimizer = build_optimizer(self.objective.parameters, config, self.method.release_noise)
        self.steps_done = 0  # counts the lost ones
        self.steps_lost = 0  # charged, but undone by a crash

    def prepare(self, mechanism: Mechanism | None, folder: Path, run_id: str = "") -> None:
        """Before a sitting's first step, in every process. `folder` has the ledger. This may spend budget."""
        done, lost = self.team.on_main(lambda: (self.steps_done, self.steps_lost))
        if done < self.method.steps:
            self.objective.prepare(self.units, mechanism, self.team, folder, run_id, at_start=done == lost)
            if self.config.selective_release:
                complete_and_seal_cache(self.objective.pairs, self.units, self.team)
        self.follow_main()

    def follow_main(self) -> None:
        """Take the main process's weights and place in the run."""
        self.steps_done = self.team.on_main(lambda: self.steps_done)
        self.team.copy_from_main_(self.objective.parameters)

    def step(self, mechanism: Mechanism | None, on_progress: Callable[[float], object] = lambda share: None) -> StepLog:
        """Only the main process has a mechanism. It draws, adds the noise and updates; all share the gradient's work.

        `on_progress` is told each further share of the step that is done. The log is whole in the main process.
        """
        weigh, attempt = (mechanism or self.method).weights, None
        while attempt is None:
            started = time.perf_counter()  # anew, since the log must not show a rejection
            attempt = self._attempt(mechanism, weigh, on_progress)
        terms, result = attempt
        rate = self.peak_rate * rate_factor(self.config, self.steps_done, self.method.steps)
        signal = torch.nn.utils.get_total_norm(result.sums)
        if mechanism:
            mechanism.release_(result.sums)
            self._update(result.sums, rate)
        self.team.copy_from_main_(self.objective.parameters)
        self.steps_done += 1

        finite = result.norms[result.norms.isfinite()]
        return StepLog(
            step=self.steps_done,
            learning_rate=rate,
            pairs=sum(map(len, terms)),
            dropped_pairs=result.dropped_rows,
            loss=float(result.loss) / len(terms) if terms and result.loss.isfinite() else None,
            median_norm=float(finite.median()) if len(finite) else None,
            clipped_share=float((weigh(finite) < 1).float().mean()) if len(finite) else None,
            signal_norm=float(signal.nan_to_num()),
            zeroed_terms=len(result.norms) - len(finite),
            seconds=time.perf_counter() - started,
        )

    def _attempt(
        self, mechanism: Mechanism | None, weigh: Weigh, on_progress: Callable[[float], object]
    ) -> tuple[list[list[Pair]], ClippedSum] | None:
        """A batch's terms and their sum. None, and no other trace, if selective release rejects it."""
        selective, feed = self.config.selective_release, self.objective.pairs.feed
        unreadable_before = set(feed.unreadable_rows) if selective else set()
        drawn = self.team.on_main(lambda: mechanism and self._draw(mechanism))
        terms = [list(map(Pair.from_json, term)) for term in drawn]
        self.objective.begin_step(self.team)
        shown = (lambda share: None) if selective else on_progress
        with keeping_freed_memory(self.team.device):
            result = self.method.clipped_sum(self.objective, terms, weigh, self.pairs_a_pass, self.team, shown)
        if selective and not self.team.on_main(lambda: mechanism and mechanism.accepts(result.norms)):
            feed.unreadable_rows &= unreadable_before
            return None
        return terms, result

    def _draw(self, mechanism: Mechanism) -> list[list[object]]:
        return [
            [pair.to_json() for unit in term.tolist() for pair in self.units.draw_pairs(unit)]
            for term in mechanism.draw()
        ]

    def _update(self, releases: Sequence[torch.Tensor], rate: float) -> None:
        set_rate(self.optimizer, rate)
        for parameter, release in zip(self.objective.parameters, releases, strict=True):
            parameter.grad = self.objective.gradient_from(release, parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()
