"""The one training loop, and its step: draw, clip, release, update."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from peft import LoraConfig

from dpclip.config import DPConfig
from dpclip.data.records import Records
from dpclip.data.units import VIEWS_A_PAIR, Pair, Units, ViewUnits
from dpclip.encoding.cache import frozen_layers
from dpclip.encoding.pairs import PairEncoder
from dpclip.encoding.pixels import PixelFeed, explaining_dead_workers, training_decoder
from dpclip.gradients.objective import ClippedSum, ClipRule
from dpclip.methods import METHODS
from dpclip.methods.moments.closed_form import ClosedForm
from dpclip.models import health
from dpclip.models.encoder import Encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.count import Count
from dpclip.privacy.mechanism import Mechanism
from dpclip.training.footprint import skip_what_does_not_fit
from dpclip.training.heap import keeping_freed_memory
from dpclip.training.optimization import build_optimizer, rate_factor, set_rate
from dpclip.training.progress import Progress
from dpclip.utils.devices import default_micro_batch, default_workers, exact_float32, uses_bf16, world_of
from dpclip.utils.errors import UserError
from dpclip.utils.refusals import Refusal, refuse

logger = logging.getLogger(__name__)
_LOOKED_UP_PASS = 8  # micro-batches; such a pass holds embeddings and no activations
# In float32, other shapes move a term by about a millionth, and `dry_run_step` allows 1e-5. So many add up to 1% at most.
_MOST_TERMS_IN_FREE_SHAPES = 1000


@dataclass(frozen=True)
class StepLog:
    """Raw values, which no guarantee covers. They are for the data's owner alone."""

    step: int
    pairs: int
    dropped_pairs: int
    seconds: float
    learning_rate: float = 0.0
    loss: float | None = None
    median_norm: float | None = None
    clipped_share: float | None = None
    signal_norm: float = 0.0  # of the clipped sum, before the noise
    zeroed_terms: int = 0


class Engine:
    """Holds what a step needs. Building one spends nothing and writes nothing."""

    def __init__(
        self,
        encoder: Encoder,
        records: Records,
        config: DPConfig,
        accelerator: Accelerator,
        run_cache: Path | None = None,
        peft_config: LoraConfig | None = None,
    ) -> None:
        self.config, self.world, device = config, world_of(accelerator), accelerator.device
        kind, split = Units if encoder.has_text else ViewUnits, encoder.splitter(config.long_text)
        self.units = kind(records, config, fixed_views=config.tune == "head", split=split)
        self.method = METHODS[config.method](config, len(self.units))
        encoder.model.to(device)
        self.tuning = Tuning(encoder, config, peft_config)
        health.require_usable_base(encoder, self.tuning.at_start, config.accept)
        self.tuning.require_clippable()
        workers = default_workers(device) if config.workers is None else config.workers
        decoder = training_decoder(records, encoder, reduces=config.reduce_jpegs)
        self.feed = PixelFeed(decoder, workers, device.type == "cuda")
        self.micro_batch = config.micro_batch_size or default_micro_batch(device) * encoder.batch_multiplier
        self._run_cache, bf16 = run_cache, uses_bf16(accelerator, config.precision)
        least_n = max(self.method.batch_size, self.method.units - 10 * self.method.count.noise_std)  # once it is drawn
        sampled, size = len(self.units) * self.method.batch_size / least_n, self.method.units_per_term
        self.compute_in(bf16=bf16, fixed_shapes=bool(size and (bf16 or sampled / size > _MOST_TERMS_IN_FREE_SHAPES)))

        self.parameter_count = sum(parameter.numel() for parameter in self.tuning.trained.values())
        self.moments = 2 if config.optimizer == "adamw" else int(bool(config.momentum))  # of each weight
        self._build_optimizer()
        self.updating = threading.RLock()  # held while the weights are not those of `steps_done`
        self.steps_done = 0  # counts the lost ones
        self.steps_lost = 0  # charged, but undone by a crash

    def compute_in(self, *, bf16: bool, fixed_shapes: bool) -> None:
        """Before `prepare`."""
        config, self.bf16 = self.config, bf16
        autocast = partial(torch.autocast, self.world.device.type, torch.bfloat16, enabled=bf16)
        at_once = max(1, self.micro_batch // ((1 if self.tuning.encoder.has_text else VIEWS_A_PAIR) + config.views))
        frozen = frozen_layers(self.tuning, config, bf16, self._run_cache, at_once)
        self.pairs = PairEncoder(self.tuning, self.feed, frozen, autocast, at_once, fixed_shapes=fixed_shapes)
        self.objective = self.method.objective(self.pairs, config, self.units, self._run_cache)

    @property
    def pairs_a_pass(self) -> int:
        return self.pairs.pairs_at_once * (_LOOKED_UP_PASS if self.objective.pairs.is_fully_cached else 1)

    def frozen_towers(self) -> PairEncoder:
        """`pairs`, through the towers as they stand and with no gradient for them."""
        pairs, settings = self.pairs, (self.tuning, self.config, self.bf16, self._run_cache)
        whole_towers = frozen_layers(*settings, pairs.pairs_at_once, frozen_towers=True)
        return pairs.frozen_towers(whole_towers) if whole_towers else pairs

    def plan_for(self, count: Count) -> None:
        """Until this call, the plan is a forecast from the exact number of units, and nothing may be published."""
        self.method = type(self.method)(self.config, len(self.units), count)
        self._build_optimizer()

    def _build_optimizer(self) -> None:
        config, tuning = self.config, self.tuning
        head, towers = list(tuning.head_maps.values()), list(tuning.tower_parameters.values())
        self.optimizer, default_rate = build_optimizer(head, towers, self.method, tuning.encoder.is_untrained)
        self.peak_rate = config.rate_factor * (default_rate if config.learning_rate is None else config.learning_rate)

    @explaining_dead_workers()
    def prepare(self, mechanism: Mechanism | None, folder: Path, run_id: str = "") -> None:
        """Before a sitting's first step, in every process. `folder` has the ledger. This may spend budget."""
        self.follow_main()
        pairs, self._ledger_folder, self._run_id = self.pairs, folder, run_id
        if self.steps_done < self.method.steps:
            # Anew, since a checkpoint or a late hook may have changed what the frozen layers give.
            pairs.frozen = frozen_layers(self.tuning, self.config, self.bf16, self._run_cache, pairs.pairs_at_once)
            skip_what_does_not_fit(pairs, self.units, self.method)
            self._begin_phase(mechanism)
        self.follow_main()

    def _begin_phase(self, mechanism: Mechanism | None) -> None:
        """This may spend budget, on a sketch."""
        towers_train, self._phase_start = self.steps_done in self.method.tower_steps, self.steps_done
        with exact_float32(self.world.device):
            frozen_towers = self.frozen_towers() if self.method.takes_negatives or not towers_train else self.pairs
            self.objective.set_encoder(self.pairs if towers_train else frozen_towers)
            self.objective.prepare(frozen_towers, self.units, mechanism, self.world, self._ledger_folder, self._run_id)
            if self.config.selective_release:
                for pairs in dict.fromkeys([self.pairs, self.objective.pairs]):
                    pairs.complete_and_seal_cache(self.units, self.world)

    def follow_main(self) -> None:
        """Take the main process's weights and place in the run."""
        self.steps_done = self.world.on_main(lambda: self.steps_done)
        self.world.copy_from_main_(list(self.tuning.state.values()))

    def require_data(self) -> None:
        """Before a charge. With its images gone, a run would spend everything on empty units."""
        try:
            self.world.on_each(self.units.records.require_reachable)
        except UserError as error:
            raise UserError(f"{error} No more budget is spent. Once it is back, add --resume.") from error

    @explaining_dead_workers()
    def train(
        self,
        mechanism: Mechanism | None,
        before_step: Callable[[], object] = lambda: None,
        after_step: Callable[[StepLog], object] = lambda log: None,
        title: str | None = None,
    ) -> None:
        """The steps that are left. Every process calls it. A `title` is for a run that releases no model."""
        progress, dropped, zeroed = Progress(self.method, self.steps_done, title, shown=self.world.is_main), 0, 0
        with closing(self.feed), progress.bar, keeping_freed_memory(self.world.device):
            while self.steps_done < self.method.steps:
                self.require_data()
                if self.steps_done == 1 and title is None:
                    self._require_sound_first_step()
                if self.steps_done in self.method.phase_starts - {self._phase_start}:
                    self._begin_phase(mechanism)
                before_step()
                progress.start_step(self.steps_done + 1, is_private=self.config.insecure_seed is None)
                log = self.step(mechanism, progress.advance)
                progress.end_step(log.step, log.loss)
                dropped, zeroed = dropped + log.dropped_pairs, zeroed + log.zeroed_terms
                after_step(log)
        unreadable_here = torch.tensor(list(self.feed.unreadable_rows), dtype=torch.long)
        if unreadable := self.world.gather(unreadable_here).unique().tolist():
            places = "; ".join(map(self.units.records.place, unreadable[:10]))
            logger.warning("%d images were unreadable and left out, as at: %s.", len(unreadable), places)
        if dropped or zeroed:
            logger.warning(
                "%d drawn pairs and %d clipped terms were unusable, and left out of their steps.", dropped, zeroed
            )

    def _require_sound_first_step(self) -> None:
        """A ruinous rate shows at once. The step is fixed, since ε so far would not cover a stop at a chosen one."""
        if cause := self.tuning.divergence():
            reason = (
                f"Training diverged in its first step: {cause}. The run stops and spends no more, and nothing was "
                "exported. Its ledger and checkpoint are kept. Train anew with a lower --learning-rate."
            )
            refuse([Refusal(health.CODE, reason)], self.config.accept)

    def step(self, mechanism: Mechanism | None, on_progress: Callable[[float], object] = lambda share: None) -> StepLog:
        """Only the main process has a mechanism. It draws, adds the noise and updates; all share the gradient's work.

        `on_progress` is told each further share of the step that is done. The log is whole in the main process.
        """
        if isinstance(self.objective, ClosedForm):
            return self._solve(self.objective, mechanism)
        clip_rule, attempt = (mechanism or self.method).weights, None
        while attempt is None:
            started = time.perf_counter()  # anew, since the log must not show a rejection
            with exact_float32(self.world.device):
                attempt = self._attempt(mechanism, clip_rule, on_progress)
        terms, result = attempt
        rate = self.peak_rate * rate_factor(self.config, self.steps_done, self.method.steps)
        signal = torch.nn.utils.get_total_norm(result.sums)
        if mechanism:
            mechanism.release_(result.sums)
        with self.updating, exact_float32(self.world.device):
            if mechanism:
                self._update(result.sums)
            self.steps_done += 1
        self.world.copy_from_main_(self.objective.parameters)

        finite = result.norms[result.norms.isfinite()]
        return StepLog(
            step=self.steps_done,
            learning_rate=rate,
            pairs=sum(map(len, terms)),
            dropped_pairs=result.dropped_rows,
            loss=float(result.loss) / len(terms) if terms and result.loss.isfinite() else None,
            median_norm=float(finite.median()) if len(finite) else None,
            clipped_share=float((clip_rule(finite) < 1).float().mean()) if len(finite) else None,
            signal_norm=float(signal.nan_to_num()),
            zeroed_terms=len(result.norms) - len(finite),
            seconds=time.perf_counter() - started,
        )

    @torch.no_grad()
    def _solve(self, form: ClosedForm, mechanism: Mechanism | None) -> StepLog:
        """The one step of the moments method, which has no gradient."""
        started, weights = time.perf_counter(), dict[str, torch.Tensor]()
        self.world.on_main(lambda: mechanism and weights.update(form.solve(mechanism)))
        with self.updating:
            for side, weight in weights.items():
                self.tuning.head_maps[side].copy_(weight)
            self.steps_done += 1
        self.world.copy_from_main_(form.parameters)
        return StepLog(self.steps_done, form.pairs_embedded, form.pairs_dropped, time.perf_counter() - started)

    def _attempt(
        self, mechanism: Mechanism | None, clip_rule: ClipRule, on_progress: Callable[[float], object]
    ) -> tuple[list[list[Pair]], ClippedSum] | None:
        """A batch's terms and their sum. None, and no other trace, if selective release rejects it."""
        selective, feed = self.config.selective_release, self.feed
        unreadable_before = set(feed.unreadable_rows) if selective else set()
        drawn = self.world.on_main(lambda: mechanism and self._draw(mechanism))
        terms = drawn if self.world.size == 1 else [list(map(Pair.from_json, term)) for term in drawn]
        self.objective.begin_step(self.world)
        shown = (lambda share: None) if selective else on_progress
        result = self.objective.clipped_sum(terms, clip_rule, self.pairs_a_pass, self.world, shown)
        if selective and not self.world.on_main(lambda: mechanism and mechanism.accepts(result.norms)):
            feed.unreadable_rows &= unreadable_before
            return None
        return terms, result

    def _draw(self, mechanism: Mechanism) -> list[list[Pair]]:
        terms = mechanism.draw()
        by_unit = iter(self.units.draw(np.concatenate(terms).tolist() if terms else []))
        return [list(chain.from_iterable(islice(by_unit, len(term)))) for term in terms]

    def _update(self, releases: Sequence[torch.Tensor]) -> None:
        set_rate(self.optimizer, self.method, self.peak_rate, self.steps_done)
        for parameter, release in zip(self.objective.parameters, releases, strict=True):
            parameter.grad = self.objective.optimizer_gradient(release.to(parameter.dtype), parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()
