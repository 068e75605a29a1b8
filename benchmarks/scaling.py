"""How a private step grows: memory with the batch, time with the units, and speed with the processes."""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import contest
import pyarrow as pa
import steps
from pyarrow import parquet
from workloads import Workload, random_jpeg

from dpclip import DPConfig, DPTrainer
from dpclip.utils.tables import table

_Measured = dict[str, Sequence[Sequence[float]]]  # each quantity's rounds, at the small and at the large size


def batch(options: argparse.Namespace) -> _Measured:
    workload, above_idle = Workload(options.model, max(options.sizes)), []
    for size in options.sizes:
        config = DPConfig(
            method="gcl", batch_size=size, steps=1, micro_batch_size=32, image_size=112, noise_multiplier=1
        )
        build = partial(steps.private, workload, config)
        contenders = [contest.Contender(f"batch {size}", build) for _ in range(options.rounds)]
        contest.run(contenders, rounds=1, warm_up=False)
        above_idle.append([(contender.peak_bytes - contender.idle_bytes) / 2**20 for contender in contenders])
    return {"memory above idle, MiB": above_idle}


def units(options: argparse.Namespace) -> _Measured:
    with tempfile.TemporaryDirectory() as folder:
        by_size = []
        for size in options.sizes:
            file, image = Path(folder, f"{size}.parquet"), random_jpeg(0, 8, 8)
            columns = {"image": [image + b"%d" % i for i in range(size)], "caption": [f"item {i}" for i in range(size)]}
            parquet.write_table(pa.table(columns), file)
            build = partial(_from_file, options.model, file, min(1024, *options.sizes))
            by_size.append([contest.Contender(f"{size} units", build) for _ in range(options.rounds)])
        for both in zip(*by_size, strict=True):
            contest.run(both, rounds=5)
    return {
        "start-up, s": [[contender.set_up_seconds for contender in same] for same in by_size],
        "a step, ms a pair": [[1000 / statistics.median(contender.speeds) for contender in same] for same in by_size],
    }


def _from_file(model: str, file: Path, batch_size: int, folder: Path) -> contest.Step:
    config = DPConfig(
        method="gcl", output=str(folder / "run"), image_size=32, batch_size=batch_size, steps=6, noise_multiplier=1
    )
    encoder = Workload(model, 0).encoder(config)
    return steps.engine_step(DPTrainer(encoder.model, config, file, None, encoder.processor)._engine, folder)


def processes(options: argparse.Namespace) -> _Measured:
    config = DPConfig(
        method="gcl", batch_size=options.pairs, steps=options.rounds + 1, image_size=112, noise_multiplier=1
    )
    build = partial(steps.private, Workload(options.model, options.pairs), config)
    contenders = [contest.Contender(f"{size} of one thread", build, size, threads=1) for size in options.sizes]
    contest.run(contenders, options.rounds)
    return {"pairs/s": [contender.speeds for contender in contenders]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for measure, model, sizes in (
        (batch, "siglip-one-layer", [256, 8192]),
        (units, "siglip-tiny", [100_000, 1_000_000]),
        (processes, "siglip-b16", [1, 2]),
    ):
        command = commands.add_parser(measure.__name__)
        command.add_argument("--model", default=model)
        command.add_argument("--sizes", type=int, nargs=2, default=sizes)
        command.add_argument("--rounds", type=int, default=3)
        command.set_defaults(measure=measure)
    commands.choices["processes"].add_argument("--pairs", type=int, default=256)
    options = parser.parse_args()
    rows = [
        [name, f"{statistics.median(small):.2f}", f"{statistics.median(large):.2f}", contest.ratio(large, small)]
        for name, (small, large) in options.measure(options).items()
    ]
    print(table([options.measure.__name__, *map(str, options.sizes), "ratio"], rows))


if __name__ == "__main__":
    main()
