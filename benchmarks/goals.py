"""Does dpclip meet its goals for speed and memory? This prints one table, in about half an hour on two idle cores.

Each ratio is from one run, in which dpclip and stock code take turns. `speed.py`, `scale.py` and `commands.py` have the
methods, and more detail.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any, NamedTuple

import commands
import scale
import speed
from workloads import SIGLIP, Workload

from dpclip.utils.tables import table

_PAIRS = 128


class Goal(NamedTuple):
    """A figure, and the least or the most that it should be."""

    title: str
    measure: Callable[[], float]
    least: float = 0.0
    most: float = float("inf")


def throughput(workload: Workload, rounds: int, **settings: Any) -> float:
    """Return a private step's speed over a stock step's, at the better of stock's two micro-batches."""
    (*_, private), stock = speed.time_steps(workload, {"stock": [16, 32], "private": [32]}, rounds, **settings)
    return statistics.median(map(truediv, private.speeds, stock.speeds))


def memory(workload: Workload, groups: int) -> float:
    """Return the peak memory of full tuning over a stock step's, where all the groups can share one micro-batch."""
    sizes = dict.fromkeys(["stock", "private"], (workload.pairs,))
    (_, private), stock = speed.time_steps(workload, sizes, 1, tune="full", group_size=workload.pairs // groups)
    return private.peak_bytes / stock.peak_bytes


def on_made_up_data(measure: Callable[[int, Path], float], rows: int) -> float:
    """Return a figure of `scale.py`, from a process of its own, since it sets the number of threads."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, rows, Path(folder)).result()


def goals(captions: str | None, rounds: int) -> dict[str, Goal]:
    """Return the goals, by the names that --only takes."""
    siglip, clip = Workload(SIGLIP, _PAIRS), Workload("clip-b32", _PAIRS, captions=captions)
    small_siglip = partial(throughput, siglip, rounds, image_size=112)
    return {
        "siglip": Goal("LoRA step ÷ stock, SigLIP at 112 px", partial(small_siglip, tune="lora"), least=1.2),
        "clip": Goal("LoRA step ÷ stock, CLIP", partial(throughput, clip, rounds, tune="lora"), least=1.3),
        "full": Goal("full tuning ÷ stock, SigLIP at 112 px", partial(small_siglip, tune="full"), least=1.0),
        "memory-4": Goal("peak memory of full tuning ÷ stock, CLIP, 4 groups", partial(memory, clip, 4), most=1.5),
        "memory-64": Goal("the same, 64 groups", partial(memory, clip, 64), most=1.5),
        "run": Goal("a whole run ÷ a stock loop", partial(on_made_up_data, scale.feed_ratio, 20_000), least=2),
        "start": Goal(
            "start-up on 1,000,000 rows, s", partial(on_made_up_data, scale.startup_seconds, 10**6), most=100
        ),
        "short": Goal("two head steps on 40 rows ÷ embedding them", commands.two_steps_over_embedding, most=2),
        "plan": Goal("`plan`, s", commands.plan_seconds, most=3),
        "search": Goal("`search` ÷ loading the model", commands.search_over_loading, most=1.2),
        "account": Goal("`account show`, s", commands.account_show_seconds, most=1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captions", metavar="SOURCE", help="real captions, whose lengths matter to CLIP")
    parser.add_argument("--rounds", type=int, default=3, help="of the steps")
    parser.add_argument("--only", nargs="+", choices=goals(None, 0), default=list(goals(None, 0)))
    options, rows = parser.parse_args(), []
    for title, measure, least, most in map(goals(options.captions, options.rounds).__getitem__, options.only):
        figure, goal = measure(), f"at least {least:g}" if least else f"at most {most:g}"
        print(f"{title}: {figure:.2f}", file=sys.stderr)
        rows.append([title, f"{figure:.2f}", goal, "yes" if least <= figure <= most else "NO"])
    print(table(["figure", "measured", "goal", "met"], rows))


if __name__ == "__main__":
    main()
