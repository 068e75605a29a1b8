"""The dry run: a step on synthetic inputs, on the real device, before any budget is spent.

It follows from the settings alone. It shows whether the largest pass fits in memory, and whether rounding lets one unit
change another's gradient, which would break the sensitivity. The drift is how far a sum of terms moves, as a share of
their length, when they have other neighbours in their pass. Each process repeats it, since nothing on disk could vouch
for a driver or a hook.
"""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from dpclip.config import DPConfig
from dpclip.encoding.cache import FrozenLayers, StateStore
from dpclip.encoding.pairs import PairEncoder
from dpclip.encoding.pixels import PixelFeed, training_decoder
from dpclip.gradients import fast_path
from dpclip.gradients.objective import Objective
from dpclip.models.health import require_finite
from dpclip.models.synthetic import WORDS, SyntheticImages, synthetic_pair
from dpclip.training.engine import Engine
from dpclip.utils.devices import exact_float32
from dpclip.utils.errors import UserError, first_line

logger = logging.getLogger(__name__)
# Float32's own summing stays below the first, and a flipped bit of bf16 does not.
# Float32 in fixed shapes has no fallback. Its errors do not line up, so 10,000 terms at the second move by 1%.
_DRIFT_TO_FALL_BACK, _DRIFT_TO_REFUSE = 1e-5, 1e-4
_MOST_TERMS_OVER_USUAL, _TRIED_COUNTS = 4, 40  # a pass of the smallest groups has more than the usual number
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "bad_alloc")
Sums = list[torch.Tensor]


def dry_run_step(engine: Engine, config: DPConfig) -> None:
    """Try a step, and fall back to fp32 in fixed shapes if it drifts. Every process calls it.

    Raises:
        UserError: If the step runs out of memory, or drifts even then.
    """
    require_finite(engine.tuning.encoder.model, "Use a base model whose weights are whole.")
    engine.follow_main()
    engine.world.on_each(engine.tuning.require_clippable)  # again, for hooks that came after the trainer
    drift = _drift(engine, config)
    if drift > _DRIFT_TO_FALL_BACK and (engine.bf16 or not engine.objective.fixed_shapes):
        logger.warning(
            "On this device, a unit's rounding in %s depends on which others share its pass, and ε would not hold. "
            "The run falls back to fp32, in passes of a fixed shape.",
            "bf16" if engine.bf16 else "fp32",
        )
        engine.compute_in(bf16=False, fixed_shapes=True)
        drift = _drift(engine, config)
    if drift > _DRIFT_TO_REFUSE:
        raise UserError(
            "Even in fp32, a unit's gradient on this device depends on which others share its pass, so ε would not "
            "hold. Nothing was spent. Remove any hook that mixes rows or draws random numbers, and any loss of your "
            "own that reads other terms. Else try --micro-batch-size 1, or another device, of one kind for all "
            "processes."
        )


def _drift(engine: Engine, config: DPConfig) -> float:
    """The most in any process, and in any kind of step. Which kinds there will be may depend on the count."""
    drifts = []
    for pairs in [engine.frozen_towers(), engine.pairs] if config.tune == "lora+head" else [engine.pairs]:
        engine.objective.set_encoder(pairs)
        drifts.append(_drift_of_a_step(engine, config))
    return max(drifts)


def _drift_of_a_step(engine: Engine, config: DPConfig) -> float:
    world, compared = engine.world, list[tuple[Sums, Sums, torch.Tensor]]()

    def run() -> None:
        with (
            _within_memory(),
            exact_float32(world.device),
            engine.tuning.nonzero_weights(),
            TemporaryDirectory() as own,
        ):
            step = _SyntheticStep(engine, config, Path(own))
            step.take_largest_passes()
            if engine.method.units_per_term is not None:  # a lone term has no neighbours
                compared.extend(step.sums_with_other_neighbours())

    world.on_each(run)
    drifts = [0.0]
    for first, second, size in compared:
        world.copy_from_main_(first)  # any process may be dealt any term
        moved = torch.nn.utils.get_total_norm(torch._foreach_sub(first, second))
        drifts.append(0.0 if moved == 0 else float((moved / size).nan_to_num(math.inf)))
    if (
        compared
        and engine.bf16
        and not all(layers.batch_invariant for layers in engine.objective.pairs.frozen.values())
    ):
        drifts.append(math.inf)
    return float(world.gather(torch.tensor([max(drifts)])).max())


class _RandomEmbeddings(FrozenLayers):
    """Stands in for a frozen tower. The cache has already tried its passes, for memory and for rounding."""

    def __init__(self, store: StateStore, shape: tuple[int, int]) -> None:
        super().__init__(None, store)
        self._shape = shape

    def states(self, keys: Sequence[bytes], *_: Any) -> list[torch.Tensor]:
        generators = (torch.Generator().manual_seed(int.from_bytes(key[:4])) for key in keys)
        return [torch.randn(self._shape, generator=generator) for generator in generators]


class _SyntheticStep:
    """The engine's objective on synthetic pairs, with a cache of its own."""

    def __init__(self, engine: Engine, config: DPConfig, cache: Path) -> None:
        self._views, self._most_pairs = config.views, config.pairs_per_unit
        self._engine, self._size, real = engine, engine.pairs_a_pass, engine.pairs

        def layers_like(pairs: PairEncoder) -> dict[str, FrozenLayers]:
            layers = {side: copy.copy(own) for side, own in pairs.frozen.items()}
            for side, own in layers.items():
                own.unusable, own.store = {}, own.store and StateStore(cache, f"{side}-{own.depth}")
                is_tried = own.depth is None and own.batch_invariant and not pairs.has_frozen_towers
                if is_tried and own.store and engine.world.size == 1:  # processes must be compared with each other
                    shape = (1 + config.views * (side == "image"), engine.tuning.encoder.width)
                    layers[side] = _RandomEmbeddings(own.store, shape)
            return layers

        feed = PixelFeed(training_decoder(SyntheticImages(), engine.tuning.encoder, reduces=config.reduce_jpegs))
        self._pairs = PairEncoder(
            engine.tuning, feed, layers_like(real), real.autocast, real.pairs_at_once, fixed_shapes=real.fixed_shapes
        )
        if engine.objective.pairs.has_frozen_towers:
            self._pairs = self._pairs.frozen_towers(layers_like(engine.objective.pairs))
        self._objective: Objective[Any] = engine.objective.for_dry_run(self._pairs)

    def take_largest_passes(self) -> None:
        """Take a pass with terms of the usual size, one with as many terms as it can have, and any larger between."""
        engine, method, most = self._engine, self._engine.method, self._most_pairs
        weights = engine.tuning.trained.values()
        moments = [torch.ones_like(weight) for weight in weights for _ in range(engine.optimizer_slots)]
        rows = min(self._size, method.max_units_per_step * most)
        # Past one pass a term is encoded twice, in the same memory whatever its size.
        usual = min((method.units_per_term or method.max_units_per_step) * most, self._size + 1)
        passes = {(max(1, rows // size), size) for size in (usual, 1 if method.units_per_term else usual)}
        steps = [self._terms(count, size) for count, size in passes]
        if method.units_per_term and engine.config.tune == "full" and engine.world.device.type != "cpu":
            # Gradients take the most memory just short of the number of terms at which they are factored.
            [everyone], most_terms = self._terms(1, rows), min(rows, math.ceil(_MOST_TERMS_OVER_USUAL * rows / usual))
            counts = np.unique(np.geomspace(1, most_terms, _TRIED_COUNTS).round().astype(int))
            steps += [[everyone[start::count] for start in range(count)] for count in counts]
        for terms in steps:
            fast_path.clipped_sum(self._objective, terms, method.weights, self._size)
        del moments

    def sums_with_other_neighbours(self) -> Iterator[tuple[Sums, Sums, torch.Tensor]]:
        """Yield, for each kind of pass, two sums of the same terms beside other neighbours, and their length."""
        fixed = self._objective.fixed_shapes
        # A pass of a free shape is cut to its contents, so a short one shows more, and costs less.
        count = max(1, self._size // 2 - 1) if fixed else 2
        kinds = {self._objective.kind_of(self._terms(1, 1, words)[0]): words for words in WORDS}
        for words in kinds.values() if fixed else [0]:
            *terms, neighbour = self._terms(count + 1, 2, words)
            hostile = [self._row(-1, words if fixed else WORDS[0]), self._row(0, words)]
            first, size = self._sum(terms, [], [neighbour] * fixed)
            for order in (-1, 1) if count == 1 else (-1,):  # a lone term's two rows try few places
                yield first, self._sum([term[::order] for term in terms], [hostile], [])[0], size

    def _sum(self, terms: list[Any], before: list[Any], after: list[Any]) -> tuple[Sums, torch.Tensor]:
        """Of `terms` alone, and the root of their squared lengths."""
        clip_rule = self._engine.method.weights
        counted = torch.tensor([False] * len(before) + [True] * len(terms) + [False] * len(after))
        if 2 * len(counted) > self._size:  # they would not share a pass
            result = fast_path.clipped_sum(self._objective, terms, clip_rule, self._size)
            return result.sums, (clip_rule(result.norms) * result.norms).norm()
        counted, everyone = counted.to(self._engine.world.device), [*before, *terms, *after]
        result = fast_path.clipped_sum(self._objective, everyone, lambda norms: clip_rule(norms) * counted, self._size)
        return result.sums, (clip_rule(result.norms) * result.norms)[counted].norm()

    def _terms(self, count: int, size: int, words: int = WORDS[0]) -> list[list[object]]:
        return [[self._row(term * size + i, words) for i in range(size)] for term in range(count)]

    def _row(self, number: int, words: int) -> object:
        """Inputs repeat, so that frozen layers take one pass for them all."""
        engine, seed = self._engine, min(number, number % max(2, self._pairs.pairs_at_once))
        return engine.objective.dry_run_row(synthetic_pair(engine.tuning.encoder, number, seed, words, self._views))


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise UserError(
            f"A trial step ran out of memory ({first_line(error)}), so nothing was spent. Lower --micro-batch-size or "
            "--bank-size, add --gradient-checkpointing, or give --negatives classes fewer classes or templates."
        ) from error
