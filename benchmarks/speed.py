"""A private step, with no cache, against a stock non-private one at its best micro-batch."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import contest
import steps
from workloads import SHAPES, SIGLIP, Workload

from dpclip import DPConfig
from dpclip.utils.tables import table

_KINDS: dict[str, tuple[str, Callable[..., contest.Step], list[int]]] = {
    "stock": ("stock", steps.stock, [16, 32]),
    "private": ("dpclip", steps.private, [32]),
    "opacus": ("stock Opacus (no valid ε)", partial(steps.stock, opacus=True), [32]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SIGLIP, help=f"or, with random weights: {', '.join(SHAPES)}")
    parser.add_argument("--tune", choices=("lora", "full"), default="lora")
    parser.add_argument("--captions", metavar="SOURCE", help="real captions, whose lengths matter to CLIP")
    parser.add_argument("--pairs", type=int, default=128)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--group-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    for kind, (_, _, sizes) in _KINDS.items():
        parser.add_argument(f"--{kind}", type=int, nargs="+", default=sizes, help=f"micro-batches (default: {sizes})")
    options = parser.parse_args()
    if options.tune == "full":  # Opacus's hooks miss the position embeddings and the pooling head
        options.opacus = []
    workload = Workload(options.model, options.pairs, captions=options.captions)
    settings = {name: getattr(options, name) for name in ("tune", "image_size", "group_size")}
    settings |= {"method": "gcl"}
    settings |= {"steps": options.rounds + 1, "batch_size": options.pairs, "noise_multiplier": 1.0, "cache": False}
    contenders = [
        contest.Contender(f"{name} at {size}", partial(build, workload, DPConfig(micro_batch_size=size, **settings)))
        for kind, (name, build, _) in _KINDS.items()
        for size in getattr(options, kind)
    ]
    contest.run(contenders, options.rounds)

    best = max(contenders[: len(options.stock)], key=lambda contender: statistics.median(contender.speeds))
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
    print(table(["step and micro-batch", "pairs/s", "throughput ratio", "peak GiB", "memory ratio"], rows))


if __name__ == "__main__":
    main()
