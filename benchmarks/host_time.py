"""The host's time in a step at a batch of 8,192, with a tiny model and cached embeddings: all but the arithmetic.

With `--against FOLDER`, a checkout of another version takes turns with this one, each in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

BATCH, CAPTIONS_AN_IMAGE, ROUNDS, DRAWS = 8192, 5, 3, 50


def serve(method: str) -> None:
    """Takes a step for each line of input. It imports the dpclip and the benchmarks that PYTHONPATH names."""
    sys.path.pop(0)
    import steps
    from datasets import Dataset
    from workloads import Workload, random_jpeg

    from dpclip import DPConfig
    from dpclip.data.records import Records
    from dpclip.data.table import Table
    from dpclip.encoding.pairs import PairEncoder
    from dpclip.gradients import fast_path

    class Coco(Workload):
        def records(self, config: DPConfig) -> Records:
            images = [image for seed in range(BATCH) for image in [random_jpeg(seed, 8, 8)] * CAPTIONS_AN_IMAGE]
            captions = [f"a photo of item {row % (BATCH - 1)} on a table" for row in range(len(images))]
            return Records(Table(Dataset.from_dict({"image": images, "caption": captions})), config)

    spent = defaultdict[str, float](float)

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            spent[name] -= time.process_time()
            result = function(*arguments, **options)
            spent[name] += time.process_time()
            return result

        return call

    # Of the clipped sum, the gathering of embeddings and the packing of passes are the host's.
    fast_path.clipped_sum = timed("sum", fast_path.clipped_sum)
    fast_path.pack = timed("packing", fast_path.pack)
    for name in ("_images", "_texts") if hasattr(PairEncoder, "_texts") else ("tower",):
        setattr(PairEncoder, name, timed("gathering", getattr(PairEncoder, name)))
    config = DPConfig(method=method, tune="head", noise_multiplier=1, batch_size=BATCH, steps=100, image_size=16)
    with tempfile.TemporaryDirectory() as folder:
        step = timed("step", steps.private(Coco("siglip-tiny", BATCH), config, Path(folder)))
        for _ in sys.stdin:
            spent.clear()
            step()
            host = spent["step"] - spent["sum"] + spent["gathering"] + spent["packing"] / 2  # once more to announce
            print(json.dumps([host, spent["step"]]), flush=True)


def steps_of(folders: list[Path], method: str, warm_up: int) -> list[list[float]]:
    """For each version: the median CPU seconds of the host's part, and of the whole step."""
    command, pipe = [sys.executable, __file__, "--serve", method], subprocess.PIPE
    paths = [os.pathsep.join([str(folder), str(folder / "benchmarks")]) for folder in folders]
    servers = [
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1, env=os.environ | {"PYTHONPATH": path})
        for path in paths
    ]
    found: list[list[list[float]]] = [[] for _ in servers]
    for _ in range(warm_up + ROUNDS):
        for server, own in zip(servers, found, strict=True):
            assert server.stdin and server.stdout
            server.stdin.write("\n")
            own.append(json.loads(server.stdout.readline()))
    for server in servers:
        server.communicate()
    return [list(map(statistics.median, zip(*own[warm_up:], strict=True))) for own in found]


def seconds_to_draw(rows_a_person: int, people: int = 1024) -> float:
    """For a batch of them. People are few, so that the table stays small, and each is drawn several times."""
    from datasets import Dataset
    from workloads import random_jpeg

    from dpclip import DPConfig
    from dpclip.data.records import Records
    from dpclip.data.table import Table
    from dpclip.data.units import Units

    rows, config = range(people * rows_a_person), DPConfig(unit_column="person")
    columns = {"caption": [f"photo {row}" for row in rows], "person": [row % people for row in rows]}
    units = Units(
        Records(Table(Dataset.from_dict(columns | {"image": [random_jpeg(0, 1, 1)] * len(rows)})), config), config
    )
    seconds = []
    for _ in range(1 + DRAWS):  # the first numbers the pairs
        started = time.process_time()
        units.draw([number % people for number in range(BATCH)])
        seconds.append(time.process_time() - started)
    return statistics.mean(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--methods", nargs="*", default=["gcl", "anchored"])
    parser.add_argument("--warm-up", type=int, default=9, help="steps that fill the cache")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve)
    folders = [Path(__file__).resolve().parents[1], *filter(None, [arguments.against])]
    for method in arguments.methods:
        ours, *others = steps_of(folders, method, arguments.warm_up)
        print(f"{method}: the host takes {ours[0]:.3f} s of a step's {ours[1]:.3f}")
        for host, whole in others:
            print(f"  against {host:.3f} of {whole:.3f}: ratios {ours[0] / host:.2f} and {ours[1] / whole:.2f}")
    few, many = seconds_to_draw(5), seconds_to_draw(1000)
    print(f"drawing pairs: {few:.3f} s at 5 rows a person, {many:.3f} s at 1,000: ratio {many / few:.2f}")
    return None


if __name__ == "__main__":
    main()
