"""How fast is private training, against stock non-private training at its best micro-batch?

By default this compares single steps, with no cache. With --cache-epochs it compares that many epochs on dpclip's cache
of frozen layers, building it included, with stock epochs that encode everything each time.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import contest
import steps
from workloads import SHAPES, SIGLIP, Workload

from dpclip import DPConfig
from dpclip.utils.tables import table

# For each flag: the name of its step, what builds that step, and the default micro-batches.
_KINDS: dict[str, tuple[str, Callable[..., contest.Step], list[int]]] = {
    "stock": ("stock", steps.stock, [16, 32]),
    "private": ("dpclip", steps.private, [32]),
    "opacus": ("stock Opacus (no valid ε)", partial(steps.stock, opacus=True), [32]),
}


def time_steps(
    workload: Workload, sizes: Mapping[str, Sequence[int]], rounds: int, **settings: Any
) -> tuple[list[contest.Contender], contest.Contender]:
    """Time each of the `_KINDS` of step at its micro-batch `sizes`. Return them all, and the best stock one."""
    config = partial(
        DPConfig,
        method="gcl",
        steps=rounds + 1,
        batch_size=workload.pairs,
        noise_multiplier=1.0,
        cache=False,
        **settings,
    )
    contenders = [
        contest.Contender(f"{name} at {size}", partial(build, workload, config(micro_batch_size=size)))
        for kind, (name, build, _) in _KINDS.items()
        for size in sizes.get(kind, ())
    ]
    contest.run(contenders, rounds)
    return contenders, max(contenders[: len(sizes["stock"])], key=lambda own: statistics.median(own.speeds))


def compare_steps(workload: Workload, options: argparse.Namespace) -> str:
    """Return a table of each kind of step's throughput and peak memory."""
    if options.tune == "full":  # Opacus's hooks miss the position embeddings and the pooling head
        options.opacus = []
    settings = {name: getattr(options, name) for name in ("tune", "image_size", "group_size")}
    contenders, best = time_steps(workload, vars(options), options.rounds, **settings)
    rows = [
        [
            contender.name + (" (best)" if contender is best else ""),
            f"{statistics.median(contender.speeds):.2f}",
            contest.ratio(contender.speeds, best.speeds),
            f"{contender.peak_bytes / 2**30:.2f}",
            f"{contender.peak_bytes / best.peak_bytes:.2f}",
        ]
        for contender in contenders
    ]
    return table(["step and micro-batch", "pairs/s", "throughput ratio", "peak GiB", "memory ratio"], rows)


def compare_epochs(workload: Workload, options: argparse.Namespace) -> str:
    """Return a table of the cache's speed-up, for the head and for the last two layers."""
    epochs = options.cache_epochs
    common = DPConfig(
        method="gcl", image_size=options.image_size, batch_size=options.pairs, steps=epochs, noise_multiplier=1
    )
    rows = []
    for name, config in {"head": replace(common, tune="head"), "last layers": replace(common, last_layers=2)}.items():
        size = _best_micro_batch(workload, config, options.stock)
        stock = _stock_at(size, workload, config)
        cached = contest.Contender("cached", partial(steps.private, workload, config))
        contest.run([stock, cached], epochs, warm_up=False)
        total = sum(cached.seconds)
        low, high = (epochs * pick(stock.seconds) / total for pick in (min, max))
        speed_up = f"{sum(stock.seconds) / total:.2f} ({low:.2f} to {high:.2f})"
        rows.append([name, str(size), f"{sum(stock.seconds):.1f}", f"{total:.1f}", speed_up])
    return table(["tuning", "stock micro-batch", "stock s", "cached s", "speed-up (by stock's epochs)"], rows)


def _best_micro_batch(workload: Workload, config: DPConfig, sizes: list[int]) -> int:
    trials = {size: _stock_at(size, replace(workload, pairs=max(sizes)), config) for size in sizes}
    contest.run(list(trials.values()), rounds=1)
    return max(sizes, key=lambda size: trials[size].speeds[0])


def _stock_at(size: int, workload: Workload, config: DPConfig) -> contest.Contender:
    return contest.Contender(f"stock at {size}", partial(steps.stock, workload, replace(config, micro_batch_size=size)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SIGLIP, help=f"or, with random weights: {', '.join(SHAPES)}")
    parser.add_argument("--tune", choices=("lora", "full"), default="lora")
    parser.add_argument("--data", metavar="SOURCE", help="pairs with embedded images (default: random pixels)")
    parser.add_argument("--captions", metavar="SOURCE", help="real captions, whose lengths matter to CLIP")
    parser.add_argument("--pairs", type=int, default=128)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--group-size", type=int, default=DPConfig.group_size)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache-epochs", type=int)
    for kind, (_, _, sizes) in _KINDS.items():
        parser.add_argument(f"--{kind}", type=int, nargs="*", default=sizes, help=f"micro-batches (default: {sizes})")
    options = parser.parse_args()
    workload = Workload(options.model, options.pairs, options.data, options.captions)
    compare = compare_epochs if options.cache_epochs else compare_steps
    print(compare(workload, options))


if __name__ == "__main__":
    main()
