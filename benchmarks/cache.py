"""Private epochs on the cache of frozen layers, building it included, against stock ones that encode every time."""

import argparse
from dataclasses import replace
from functools import partial

import contest
import steps
from workloads import SIGLIP, Workload

from dpclip import DPConfig
from dpclip.utils.tables import table


def best_micro_batch(workload: Workload, config: DPConfig, sizes: list[int]) -> int:
    short = replace(workload, pairs=max(sizes))
    trials = {
        size: contest.Contender(f"trial at {size}", partial(steps.stock, short, replace(config, micro_batch_size=size)))
        for size in sizes
    }
    contest.run(list(trials.values()), rounds=1)
    return max(sizes, key=lambda size: trials[size].speeds[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SIGLIP)
    parser.add_argument("--data", metavar="SOURCE", help="pairs with embedded images (default: random pixels)")
    parser.add_argument("--pairs", type=int, default=256)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--last-layers", type=int, default=2)
    parser.add_argument("--stock", type=int, nargs="+", default=[16, 32, 64], help="micro-batches to try")
    options = parser.parse_args()
    workload = Workload(options.model, options.pairs, data=options.data)
    common = DPConfig(
        method="gcl", image_size=options.image_size, batch_size=options.pairs, steps=options.epochs, noise_multiplier=1
    )
    tunings = {"head": replace(common, tune="head"), "last layers": replace(common, last_layers=options.last_layers)}
    rows = []
    for name, config in tunings.items():
        size = best_micro_batch(workload, config, options.stock)
        stock = contest.Contender("stock", partial(steps.stock, workload, replace(config, micro_batch_size=size)))
        cached = contest.Contender("cached", partial(steps.private, workload, config))
        contest.run([stock, cached], options.epochs, warm_up=False)
        total = sum(cached.seconds)
        low, high = (options.epochs * pick(stock.seconds) / total for pick in (min, max))
        speed_up = f"{sum(stock.seconds) / total:.2f} ({low:.2f} to {high:.2f})"
        rows.append([name, str(size), f"{sum(stock.seconds):.1f}", f"{total:.1f}", speed_up])
    print(table(["tuning", "stock micro-batch", "stock s", "cached s", "speed-up (by stock's epochs)"], rows))


if __name__ == "__main__":
    main()
