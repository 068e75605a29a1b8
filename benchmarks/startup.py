"""A run's time and memory from its imports to its first step, and a resumed run's. Each gets a new process. Linux only.

The model is tiny and the data has five rows an image, with 500 rows held out. Each size is `--rows`, in a CSV table
whose images are hard links to 1,000 JPEGs, or in a Parquet file with a JPEG of its own for each image.
"""

import argparse
import csv
import logging
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from coco_shape import CAPTIONS_AN_IMAGE, captions, jpeg, write_parquet
from indexing import peak_megabytes
from transformers import TrainerCallback
from workloads import Workload

from dpclip import DPConfig, DPTrainer
from dpclip.data.keys import SETTLED_NS
from dpclip.utils.tables import table

_ORIGINALS, _HELD_OUT = 1000, 100


class _Started(Exception):
    pass


class _StopAtFirstStep(TrainerCallback):
    def on_step_begin(self, *arguments: object, **options: object) -> None:
        raise _Started


def write_csv(path: Path, numbers: range, size: tuple[int, int]) -> None:
    """To the reader each link is a file of its own, which it finds, hashes and decodes."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "cocoid", "caption"])
        texts = list(map(captions, range(_ORIGINALS)))
        for place, number in enumerate(numbers):
            name = f"images/{number:012d}.jpg"
            if place < _ORIGINALS:
                (path.parent / name).write_bytes(jpeg(number, size))
            else:
                os.link(path.parent / f"images/{numbers[place % _ORIGINALS]:012d}.jpg", path.parent / name)
            writer.writerows([name, number, f"{text} {number}"] for text in texts[number % _ORIGINALS])


def write_data(folder: Path, form: str, images: int, size: tuple[int, int]) -> None:
    (folder / "images").mkdir()
    write_csv(folder / "validation.csv", range(images, images + _HELD_OUT), size)
    if form == "csv":
        write_csv(folder / "train.csv", range(images), size)
    else:
        write_parquet(folder / "train.parquet", images, size)
    time.sleep(SETTLED_NS / 1e9)  # the hash of a file that was written just now is not kept


def start(folder: Path, form: str, resume: bool) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds, and the peak in MB beyond the imports and the model."""
    logging.disable(logging.WARNING)
    data, held_out, output = (str(folder / name) for name in (f"train.{form}", "validation.csv", "run"))
    config = DPConfig(
        method="gcl", data=data, eval_data=held_out, output=output, epsilon=8, steps=100, batch_size=64, resume=resume
    )
    config = replace(config, accept=("shared-image",))  # the links repeat their images
    torch.manual_seed(0)  # a resumed run needs the same base model
    encoder = Workload("siglip-tiny", 0).encoder(config)
    before, wall, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    try:
        DPTrainer(encoder.model, config, processing_class=encoder.processor, callbacks=[_StopAtFirstStep()]).train()
    except _Started:
        return time.perf_counter() - wall, time.process_time() - cpu, peak_megabytes() - before
    raise SystemExit("The run took no step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), help="of the JPEGs")
    parser.add_argument("--form", choices=("csv", "parquet"), default="csv")
    given, measured = parser.parse_args(), []
    multiprocessing.set_forkserver_preload(["dpclip.training.trainer", "transformers.models.siglip.modeling_siglip"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as processes:
        for rows in given.rows:
            with tempfile.TemporaryDirectory() as name:
                write_data(Path(name), given.form, rows // CAPTIONS_AN_IMAGE, tuple(given.size))
                first, again = (processes.submit(start, Path(name), given.form, x).result() for x in (False, True))
                measured.append((rows, first, again))
    _, (_, least_cpu, least_memory), _ = measured[0]
    lines = [
        [
            f"{rows:,}",
            *(f"{figure:.1f}" for figure in (*first, *again)),
            *(f"{ratio:.2f}" for ratio in (first[1] / least_cpu, first[2] / least_memory, again[1] / first[1])),
        ]
        for rows, first, again in measured
    ]
    figures = [f"{sitting} {figure}" for sitting in ("first", "resumed") for figure in ("wall s", "CPU s", "MB")]
    print(table(["rows", *figures, "growth of CPU time", "growth of memory", "resumed over first"], lines))


if __name__ == "__main__":
    main()
