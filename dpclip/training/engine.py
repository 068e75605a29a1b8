"""The one training loop, and its step: draw, clip, release, update."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from peft import LoraConfig

from dpclip.config import DPConfig
from dpclip.data.keys import digest
from dpclip.data.records import Records
from dpclip.data.units import VIEWS_A_PAIR, Pair, Units, ViewUnits
from dpclip.encoding.cache import frozen_layers
from dpclip.encoding.pairs import PairEncoder
from dpclip.encoding.pixels import PixelFeed, explaining_dead_workers, training_decoder
from dpclip.gradients.objective import ClippedSum, ClipRule
from dpclip.methods import METHODS, Method
from dpclip.methods.moments.closed_form import ClosedForm
from dpclip.models import calibration, health
from dpclip.models.encoder import Encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.composition import Run
from dpclip.privacy.count import Count
from dpclip.privacy.mechanism import Mechanism
from dpclip.release.record import Record
from dpclip.runs.fingerprints import Fingerprints, fixed_settings, require_alike
from dpclip.training.forecast import skip_what_does_not_fit
from dpclip.training.optimizer import build_optimizer, rate_factor, set_rate
from dpclip.utils import progress
from dpclip.utils.devices import default_micro_batch, default_workers, exact_float32, keeping_freed_memory, uses_bf16
from dpclip.utils.errors import Refusal, UserError, refuse
from dpclip.utils.launch import world_of

logger = logging.getLogger(__name__)
_CACHED_PASS = 8  # micro-batches; a pass that only reads the cache holds embeddings and no activations
# In float32, other shapes move a term by about a millionth, and the dry run allows 1e-5. So many add up to 1% at most.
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
    """The loop, with all that a step needs. Building one spends nothing and writes nothing.

    Args:
        encoder: The model, which is tuned in place.
        records: The training data.
        config: The settings, with any `method="auto"` resolved.
        accelerator: Has the device and the processes.
        run_cache: A private folder for frozen layers that `--cache-dir` does not keep.
        peft_config: The user's own adapter.
        ancestors: The records of the runs that made the model, whose ε is part of this one's.
    """

    def __init__(
        self,
        encoder: Encoder,
        records: Records,
        config: DPConfig,
        accelerator: Accelerator,
        run_cache: Path | None = None,
        peft_config: LoraConfig | None = None,
        ancestors: Sequence[Record] = (),
    ) -> None:
        self.world, device = world_of(accelerator), accelerator.device
        self.micro_batch = config.micro_batch_size or default_micro_batch(device) * encoder.batch_multiplier
        config = self.config = replace(config, micro_batch_size=self.micro_batch)
        kind, split = Units if encoder.has_text else ViewUnits, encoder.splitter(config.long_text)
        self.units = kind(records, config, fixed_views=config.tune == "head", split=split)
        self.method = METHODS[config.method](config, len(self.units), None, list(map(Run.from_json, ancestors)))
        encoder.model.to(device)
        self.tuning = Tuning(encoder, config, peft_config)
        health.require_usable_base(encoder, self.tuning.base_embeddings, config.accept)
        self.tuning.require_clippable()
        workers = default_workers(device) if config.workers is None else config.workers
        decoder = training_decoder(records, encoder, reduces=config.reduce_jpegs)
        self.feed = PixelFeed(decoder, workers, device.type == "cuda")
        self._run_cache, bf16 = run_cache, uses_bf16(accelerator, config.precision)
        least_n = max(self.method.batch_size, self.method.units - 10 * self.method.count.noise_std)  # once it is drawn
        sampled, size = len(self.units) * self.method.batch_size / least_n, self.method.units_per_term
        self.compute_in(bf16=bf16, fixed_shapes=bool(size and (bf16 or sampled / size > _MOST_TERMS_IN_FREE_SHAPES)))

        self.parameter_count = sum(parameter.numel() for parameter in self.tuning.trained.values())
        self.optimizer_slots = 2 if config.optimizer == "adamw" else int(bool(config.momentum))  # of each weight
        self._build_optimizer()
        self.updating = threading.RLock()  # held while the weights are not those of `steps_done`
        self.steps_done = 0  # counts the lost ones
        self.steps_lost = 0  # charged, but undone by a crash

    def compute_in(self, *, bf16: bool, fixed_shapes: bool) -> None:
        """Set the passes' precision, and whether they are padded to fixed shapes. It must come before `prepare`."""
        config, self.bf16 = self.config, bf16
        autocast = partial(torch.autocast, self.world.device.type, torch.bfloat16, enabled=bf16)
        at_once = max(1, self.micro_batch // ((1 if self.tuning.encoder.has_text else VIEWS_A_PAIR) + config.views))
        frozen = frozen_layers(self.tuning, config, bf16, self._run_cache, at_once)
        self.pairs = PairEncoder(self.tuning, self.feed, frozen, autocast, at_once, fixed_shapes=fixed_shapes)
        self.objective = self.method.objective(self.pairs, config, self.units, self._run_cache)

    @property
    def pairs_a_pass(self) -> int:
        """The most pairs in one forward pass."""
        return self.pairs.pairs_at_once * (_CACHED_PASS if self.objective.pairs.is_fully_cached else 1)

    def frozen_towers(self) -> PairEncoder:
        """Return `pairs` with the towers frozen as they stand, for a sketch or for the head's own steps."""
        pairs, settings = self.pairs, (self.tuning, self.config, self.bf16, self._run_cache)
        whole_towers = frozen_layers(*settings, pairs.pairs_at_once, frozen_towers=True)
        return pairs.frozen_towers(whole_towers) if whole_towers else pairs

    def plan_for(self, count: Count) -> None:
        """Plan by the published `count`. Until then the plan is from the exact number of units, and is private."""
        self.method = type(self.method)(self.config, len(self.units), count, self.method.ancestors)
        self._build_optimizer()

    def _build_optimizer(self) -> None:
        config, tuning = self.config, self.tuning
        head, towers = list(tuning.head_maps.values()), list(tuning.tower_parameters.values())
        self.optimizer, default_rate = build_optimizer(head, towers, self.method, tuning.encoder.is_untrained)
        self.peak_rate = config.rate_factor * (default_rate if config.learning_rate is None else config.learning_rate)

    def fingerprints(self, ancestors: Sequence[Record] = ()) -> Fingerprints:
        """Return digests of the model, its `ancestors` and the data. They are as private as the data."""
        records, payment = self.units.records, self.method.payment
        return {
            "model": digest(self.tuning.base_fingerprint.values()),
            "ancestors": digest([json.dumps(list(ancestors), sort_keys=True)]),
            "units": digest(records.unit_keys),
            "texts": digest(self.units.texts),
            "images": digest(records.image_digests()),
            "negatives": digest(self.objective.public_inputs()),
            "adapter": self.tuning.users_adapter,  # whole, for `dpclip export`
            "account": payment.account.id if payment else None,
        }

    def require_one_run(self, inputs: Fingerprints) -> None:
        """Refuse processes whose `inputs` or settings differ: each must give a term the same gradient."""
        resolved = {
            "--micro-batch-size": self.micro_batch,
            "--precision": "bf16" if self.bf16 else "fp32",
            "pairs a pass, which --cache changes": self.pairs_a_pass,
            "--cache": self.config.cache or self.config.tune != "lora+head",  # it changes the head's own passes
        }
        require_alike(self.world, {**inputs, **fixed_settings(self.config), **resolved})

    def known_cosines(self) -> dict[str, Any]:
        """Return what public or released values show, by now, of the "base" and the "tuned" model's cosines."""
        if isinstance(self.objective, ClosedForm):
            return {**self.objective.cosines, "source": "the released moments"} if self.objective.cosines else {}
        sketches, known = self.objective.sketches, {}
        if not (self.tuning.calibration_start and self.config.trains_head and len(sketches) == 2):
            return {}  # with no head, the towers go on moving after the last sketch
        if self.steps_done == 0 or not self.config.trained_towers:  # a later sketch replaces the base model's
            known["base"] = calibration.of_sketches(sketches, {})
        if self.steps_done == self.method.steps:
            known["tuned"] = calibration.of_sketches(sketches, dict(self.tuning.head_maps.items()))
        return known

    @explaining_dead_workers()
    def prepare(self, mechanism: Mechanism | None, folder: Path, run_id: str = "") -> None:
        """Get ready for the next step, in every process. This may spend budget, on a sketch.

        Args:
            mechanism: The method's, which only the main process has.
            folder: Has the ledger, and gets any sketch.
            run_id: Marks that sketch as this run's.
        """
        self.follow_main()
        pairs, self._ledger_folder, self._run_id = self.pairs, folder, run_id
        if self.steps_done < self.method.steps:
            # Anew, since a checkpoint or a late hook may have changed what the frozen layers give.
            pairs.frozen = frozen_layers(self.tuning, self.config, self.bf16, self._run_cache, pairs.pairs_at_once)
            skip_what_does_not_fit(pairs, self.units, self.method)
            self._begin_phase(mechanism)
        self.follow_main()

    def _begin_phase(self, mechanism: Mechanism | None) -> None:
        """Set whether the towers or the head train, and renew the negatives."""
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
        """Refuse to go on if the images are gone, or the run would spend everything on empty units."""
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
        """Take the steps that are left. Every process calls it, after `prepare`.

        Args:
            mechanism: The method's, which only the main process has.
            before_step, after_step: Called around each step.
            title: Names the progress bar of a run that releases no model.
        """
        shown = Progress(self.method, self.steps_done, title, shown=self.world.is_main)
        dropped = zeroed = 0
        with closing(self.feed), shown.bar, keeping_freed_memory(self.world.device):
            while self.steps_done < self.method.steps:
                self.require_data()
                if self.steps_done == 1 and title is None:
                    self._require_sound_first_step()
                if self.steps_done in self.method.phase_starts - {self._phase_start}:
                    self._begin_phase(mechanism)
                before_step()
                shown.start_step(self.steps_done + 1)
                log = self.step(mechanism, shown.advance)
                shown.end_step(log.step, log.loss)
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
        """Take one step: sample, sum the clipped gradients, add the noise and update the weights.

        Args:
            mechanism: Only the main process has one. It samples, adds the noise and updates; all share the gradients.
            on_progress: Is told each further share of the step that is done.

        Returns:
            The step's raw values, which are whole in the main process.
        """
        if isinstance(self.objective, ClosedForm):
            return self._solve(self.objective, mechanism)
        clip_rule, attempt = (mechanism or self.method).weights, None
        while attempt is None:
            started = time.perf_counter()  # anew, since the log must not show a rejection
            with exact_float32(self.world.device), self.tuning.unchanged_weights():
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


def epsilon_bound(method: Method, step: int) -> float:
    """Return the ε at the end of the tenth of the run that `step` is in. The accountant can be slower than a step."""
    stride = math.ceil(method.steps / 10)
    return method.epsilon_after(min(method.steps, math.ceil(step / stride) * stride))


class Progress:
    """A bar with the time left and, unless it has a `title`, the ε spent."""

    def __init__(self, method: Method, steps_done: int, title: str | None, *, shown: bool) -> None:
        self._method, self._loss, self._shows_epsilon = method, "", shown and not title
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left{postfix}"
        options = {"initial": steps_done, "total": method.steps, "leave": not title, "disable": not shown}
        self.bar = progress.bar(desc=title or "Training", bar_format=layout, smoothing=0.05, mininterval=1, **options)

    def start_step(self, step: int) -> None:
        stage = self._method.tower_steps if step <= self._method.tower_steps.stop else self._method.head_steps
        if self.bar.total != stage.stop:  # a head's steps are far quicker, so each stage has its own forecast
            self.bar.reset(stage.stop)
            self.bar.n = self.bar.last_print_n = self.bar.initial = step - 1
        if not self._shows_epsilon:
            return
        epsilon = epsilon_bound(self._method, step)
        is_private = self._method.config.insecure_seed is None
        spent = f"ε ≤ {epsilon}" if is_private and math.isfinite(epsilon) else "no guarantee"
        self.bar.set_description_str(f"Step {step}/{self._method.steps}", refresh=False)
        self.bar.set_postfix_str(spent + self._loss, refresh=False)

    def advance(self, share_of_step: float) -> None:
        self.bar.update(min(share_of_step, self.bar.total - self.bar.n))

    def end_step(self, step: int, loss: float | None) -> None:
        self._loss, self.bar.n = "" if loss is None else f", loss {loss:.3f}", step
