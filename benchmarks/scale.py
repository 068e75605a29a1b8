"""What does a large data set cost on the host? The model is tiny, so that reading and decoding show.

The data is made up in COCO's shape, with five captions for each 640 × 480 JPEG. `startup` measures a run up to its
first step, and a resumed run. `feed` measures the images a second of a whole run, against a stock DataLoader,
alone and in a stock LoRA loop.
`join` measures --join, against the same rows in one table.
"""

import argparse
import csv
import io
import json
import logging
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from contest import peak_host_bytes
from peft import LoraConfig, get_peft_model
from PIL import Image
from pyarrow import parquet
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from workloads import random_model

from dpclip import DPConfig, DPTrainer
from dpclip.data.captions import count_texts
from dpclip.data.splits import read_splits
from dpclip.utils.tables import table

CAPTIONS = 5  # of an image
ORIGINALS = 1000  # a CSV table's other images are hard links to these
HELD_OUT = 100
STOCK_IMAGES, STEPS_A_TURN = 320, 3
FEED_MODEL = "siglip-tiny-32"
LOADER, LOOP, PRIVATE = "stock DataLoader alone", "stock LoRA loop with that loader", "whole private run"
_TARGETS = r".*\.self_attn\.(q|k|v|out)_proj"  # as in a private run
_WORDS = "a man woman dog cat bus red blue small large on in near the street table field with two holding"


def jpeg(number: int) -> bytes:
    """Return smooth shapes under grain, which compress as a photo does."""
    random = np.random.default_rng(number)
    coarse = Image.fromarray(random.integers(40, 216, (12, 16, 3), np.uint8))
    shapes = np.asarray(coarse.resize((640, 480), Image.Resampling.BICUBIC))
    grain = random.integers(0, 20, (480, 640, 1), np.uint8)
    file = io.BytesIO()
    Image.fromarray(shapes.clip(0, 235) + grain).save(file, "JPEG", quality=92, subsampling=0)
    return file.getvalue()


def captions(number: int) -> list[str]:
    """Return an image's captions, of ten random words each."""
    return [" ".join(words) for words in np.random.default_rng(number).choice(_WORDS.split(), (CAPTIONS, 10))]


def write_csv(path: Path, numbers: range) -> None:
    """Write a table and its images. dpclip finds, hashes and decodes each link as a file of its own."""
    texts = [captions(number) for number in range(ORIGINALS)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "cocoid", "caption"])
        for place, number in enumerate(numbers):
            name = f"images/{number:012d}.jpg"
            if place < ORIGINALS:
                (path.parent / name).write_bytes(jpeg(number))
            else:
                os.link(path.parent / f"images/{numbers[place % ORIGINALS]:012d}.jpg", path.parent / name)
            writer.writerows([name, number, f"{text} {number}"] for text in texts[number % ORIGINALS])


def write_parquet(path: Path, images: int) -> None:
    """Write a table like `jxie/coco_captions`, in which each caption's row repeats the image."""
    image_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    schema = pa.schema([("image", image_type), ("cocoid", pa.int32()), ("caption", pa.string())])
    with parquet.ParquetWriter(path, schema) as writer:
        for start in range(0, images, 20):  # a row group
            rows = []
            for number in range(start, min(images, start + 20)):
                image = {"bytes": jpeg(number), "path": f"{number:012d}.jpg"}
                rows += [{"image": image, "cocoid": number, "caption": caption} for caption in captions(number)]
            writer.write_table(pa.Table.from_pylist(rows, schema))


class _FirstStep(Exception):
    pass


class _StopAtFirstStep(TrainerCallback):
    def on_step_begin(self, *arguments: object, **options: object) -> None:
        raise _FirstStep


def start_run(folder: Path, resume: bool) -> tuple[float, float]:
    """Return the CPU seconds until the first step, and the peak MB beyond the imports and the model."""
    logging.disable(logging.WARNING)
    config = DPConfig(
        method="gcl",
        data=str(folder / "train.csv"),
        eval_data=str(folder / "validation.csv"),
        output=str(folder / "run"),
        epsilon=8,
        steps=100,
        batch_size=64,
        resume=resume,
        accept=("shared-image",),  # the links repeat their images
    )
    torch.manual_seed(0)  # a resumed run needs the same base model
    model, processor = random_model("siglip-tiny")
    before = peak_host_bytes()
    started = time.process_time()
    with suppress(_FirstStep):
        DPTrainer(model, config, processing_class=processor, callbacks=[_StopAtFirstStep()]).train()
    return time.process_time() - started, (peak_host_bytes() - before) / 1e6


def starts(rows: int, folder: Path, names: Sequence[str] = ("first", "resumed")) -> list[tuple[float, float]]:
    """Write the data into an empty `folder`, and return what `start_run` does for each start, in a new process."""
    images = rows // CAPTIONS
    (folder / "images").mkdir()
    write_csv(folder / "train.csv", range(images))
    write_csv(folder / "validation.csv", range(images, images + HELD_OUT))
    time.sleep(2)  # dpclip does not remember the hash of a newer file
    multiprocessing.set_forkserver_preload(["dpclip.training.trainer", "transformers.models.siglip.modeling_siglip"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as processes:
        return [processes.submit(start_run, folder, name == "resumed").result() for name in names]


def startup_seconds(rows: int, folder: Path) -> float:
    """Return the CPU seconds, of all threads, until a new run's first step."""
    return starts(rows, folder, ["first"])[0][0]


def startup(rows: int, folder: Path) -> str:
    """Return a table of a first and a resumed start."""
    found = zip(("first", "resumed"), starts(rows, folder), strict=True)
    lines = [[name, f"{seconds:.1f}", f"{megabytes:.0f}"] for name, (seconds, megabytes) in found]
    return table([f"start, {rows:,} rows", "CPU s", "MB"], lines)


def _stock_seconds(folder: Path, *, trains: bool) -> float:
    """Time an image of the file in a DataLoader: alone, or in a LoRA loop of transformers and peft.

    Reading the file and building the model are not timed. Workers would add cores, and not speed for each.
    """
    model, processor = random_model(FEED_MODEL)
    model = get_peft_model(model, LoraConfig(r=DPConfig().lora_rank, target_modules=_TARGETS)).train()
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], fused=True)
    batches = parquet.ParquetFile(folder / "train.parquet").iter_batches(CAPTIONS)
    rows = [batch.to_pylist()[0] for batch in islice(batches, STOCK_IMAGES)]

    def collate(batch: list[dict[str, Any]]) -> Any:
        images = [Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB") for row in batch]
        if not trains:
            return processor.image_processor(images, return_tensors="pt")
        texts = [row["caption"] for row in batch]
        return processor(images=images, text=texts, padding="max_length", max_length=64, return_tensors="pt")

    started = time.process_time()
    for inputs in DataLoader(rows, 32, collate_fn=collate):  # type: ignore[arg-type]
        if trains:
            model(**inputs, return_loss=True).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return (time.process_time() - started) / len(rows)


class _StockTurns(TrainerCallback):
    """Times the stock contenders between a run's steps, so that all meet the same machine."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.seconds_each, self.seconds = folder, list[list[float]](), 0.0

    def on_step_begin(self, args: Any, state: Any, *others: object, **options: object) -> None:
        if state.global_step % STEPS_A_TURN == 0:
            started = time.process_time()
            self.seconds_each.append([_stock_seconds(self._folder, trains=trains) for trains in (False, True)])
            self.seconds += time.process_time() - started


def feed_rates(rows: int, folder: Path) -> dict[str, float]:
    """Return the images a CPU second of each contender."""
    torch.set_num_threads(1)
    write_parquet(folder / "train.parquet", rows // CAPTIONS)
    model, processor = random_model(FEED_MODEL)
    config = DPConfig(method="gcl", output=str(folder / "run"), epsilon=8, unit_column="cocoid")

    stock, started = _StockTurns(folder), time.process_time()
    DPTrainer(model, config, str(folder / "train.parquet"), processing_class=processor, callbacks=[stock]).train()
    seconds = time.process_time() - started - stock.seconds

    log = (folder / "run/private/steps.jsonl").read_text().splitlines()
    loader, loop = (1 / np.mean(stock.seconds_each, 0)).tolist()
    return {LOADER: loader, LOOP: loop, PRIVATE: sum(json.loads(line).get("pairs", 0) for line in log) / seconds}


def feed_ratio(rows: int, folder: Path) -> float:
    """Return the speed of a whole private run over that of a stock loop with a stock loader."""
    rates = feed_rates(rows, folder)
    return rates[PRIVATE] / rates[LOOP]


def feed(rows: int, folder: Path) -> str:
    """Return a table of `feed_rates`."""
    rates = feed_rates(rows, folder)
    lines = [[name, f"{rate:.0f}", f"{rates[PRIVATE] / rate:.2f}"] for name, rate in rates.items()]
    return table(["", "images a CPU second", "private ÷ this"], lines)


def _reading_seconds(data: Path, **flags: Any) -> float:
    started = time.process_time()
    records, _ = read_splits(DPConfig(unit_column="patient", **flags), data, None, None)
    count_texts(records.captions)
    return time.process_time() - started


def join(rows: int, folder: Path) -> str:
    """Return a table of the least of three times to read a join, and the same rows from one table.

    Each row has a match of its own, in another order. The rows share a few images, so that files cost little.
    """
    for number in range(HELD_OUT):
        (folder / f"{number}.jpg").write_bytes(jpeg(number))
    lines = []
    for size in (rows // 10, rows):
        texts = [captions(number)[0] for number in range(ORIGINALS)]
        whole = pd.DataFrame(
            [(f"s{row}", f"{row % HELD_OUT}.jpg", f"{texts[row % ORIGINALS]} {row}", row // 3) for row in range(size)],
            columns=["study", "image", "caption", "patient"],
        )
        parts = {
            "whole": whole,
            "images": whole[["study", "image"]],
            "texts": whole.drop(columns="image").sample(frac=1),
        }
        for suffix in ("csv", "parquet"):
            for name, part in parts.items():
                getattr(part, f"to_{suffix}")(folder / f"{name}.{suffix}", index=False)
            flags = {"join": str(folder / f"texts.{suffix}"), "on": "study"}
            times = [
                (_reading_seconds(folder / f"whole.{suffix}"), _reading_seconds(folder / f"images.{suffix}", **flags))
                for _ in range(3)
            ]
            alone, joined = np.min(times, 0)
            lines.append([f"{size:,} rows, {suffix}", f"{alone:.2f}", f"{joined:.2f}", f"{joined / alone:.2f}"])
    return table(["CPU s", "one table", "joined", "ratio"], lines)


def main() -> None:
    measures = {"startup": startup, "feed": feed, "join": join}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--rows", type=int, default=20_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(measures[options.measure](options.rows, Path(folder)))


if __name__ == "__main__":
    main()
