"""How fast are `embed`, `--append` and `search`, against a stock transformers loop and FAISS's flat index?

All times are the wall's, so the machine must be idle. dpclip and the stock code take turns in one run.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import faiss
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import parquet

from dpclip.data.sources import open_source
from dpclip.data.table import Source
from dpclip.serving import EmbedConfig, Index, Model, build_index, index_file
from dpclip.serving.index import about_of
from dpclip.utils.tables import table

MODEL = "timm/vit_base_patch32_clip_224.openai"
BATCH_SIZES = {"image": (8, 32, 64), "text": (32, 64, 128, 256)}
# The peak counts from the end of the model's loading, which would otherwise hide the search.
PEAK = """
import pathlib, re, sys
from dpclip.serving import Index
index = Index(sys.argv[1])
index.model.embed_texts("a red shoe")
pathlib.Path("/proc/self/clear_refs").write_text("5")
size = lambda name: int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024
before = size("VmRSS")
index.search("a red shoe", top_k=10)
print([size("VmHWM"), size("VmHWM") - before])
"""


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def in_turns(jobs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Return each job's median seconds."""
    os.sync()  # or writing the inputs would still take a core
    return list(map(statistics.median, zip(*([seconds(job) for job in jobs] for _ in range(rounds)), strict=True)))


@torch.inference_mode()
def stock_loop(model: Model, side: str, rows: pd.DataFrame, size: int) -> None:
    """Call transformers' own model and processor, as their documentation does."""
    stock, processor = model.encoder.model, model.encoder.processor
    padding = "max_length" if model.encoder.family.text == "padded" else True
    for start in range(0, len(rows), size):
        some = rows[start : start + size]
        if side == "text":
            stock.get_text_features(
                **processor(text=list(some.caption), padding=padding, truncation=True, return_tensors="pt")
            )
        else:
            images = [Image.open(path).convert("RGB") for path in some.image]
            stock.get_image_features(**processor(images=images, return_tensors="pt"))


def photos(source: Path, folder: Path, count: int, longest: int | None) -> list[str]:
    """Save `count` distinct JPEGs from those below `source`, enlarged to a `longest` side if that is given."""
    files, paths = sorted(source.rglob("*.jpg")), []
    folder.mkdir()
    for number in range(count):
        paths.append(str(folder / f"{number}.jpg"))
        if number >= len(files):  # bytes after the end make it another file, so that it is embedded too
            Path(paths[-1]).write_bytes(Path(paths[number % len(files)]).read_bytes() + str(number).encode())
        elif longest:
            image = Image.open(files[number]).convert("RGB")
            image.resize([side * longest // max(image.size) for side in image.size]).save(paths[-1], quality=90)
        else:
            shutil.copy(files[number], paths[-1])
    return paths


def embedding(model: Model, side: str, rows: pd.DataFrame, folder: Path, rounds: int) -> list[str]:
    """Return dpclip's throughput over stock's, and the share that appending 1% takes. Loading the model is aside."""
    first, output = rows[: len(rows) * 100 // 101], folder / "index"

    def embed(some: pd.DataFrame, append: bool = False) -> float:
        """The clock starts when the data is opened, which follows the model's loading."""
        if not append:
            output.unlink(missing_ok=True)
        some.to_csv(data := folder / "rows.csv", index=False)
        config = EmbedConfig(model=model.settings.model, data=str(data), output=str(output), side=side, append=append)
        starts = []

        def opening(*arguments: Any) -> Source:
            starts.append(time.perf_counter())
            return open_source(*arguments)

        with mock.patch("dpclip.serving.build.open_source", opening):
            build_index(config)
        return time.perf_counter() - starts[0]

    trial = first[: max(BATCH_SIZES[side])]
    best = min(BATCH_SIZES[side], key=lambda size: seconds(partial(stock_loop, model, side, trial, size)))
    embed(rows[:65])  # the imports
    loop = partial(stock_loop, model, side, first, best)
    turns = [(embed(first), embed(rows, append=True), seconds(loop)) for _ in range(rounds)]
    whole, more, stock = map(statistics.median, zip(*turns, strict=True))
    return [str(len(first)), f"{stock:.1f}", str(best), f"{stock / whole:.2f}", f"{more / whole:.1%}"]


def searching(model: Model, rows: int, folder: Path, rounds: int) -> list[str]:
    """Return dpclip's time over that of FAISS, with its vectors in memory and in a file, and dpclip's memory."""
    width, random, flat = model.encoder.width, np.random.default_rng(0), faiss.IndexFlatIP(model.encoder.width)

    def vectors(part: slice) -> Any:
        faiss.normalize_L2(some := random.standard_normal((len(range(rows)[part]), width), np.float32))
        flat.add(some)
        return some

    columns = pa.table({"id": range(rows), "caption": [f"product number {row}" for row in range(rows)]})
    with (path := folder / "index").open("wb") as file:
        index_file.write(file, about_of(model, "image"), columns, width, vectors)
    faiss.write_index(flat, saved := str(folder / "flat"))
    index, figures = Index(path, model), []

    def from_file(queries: Any) -> None:
        faiss.read_index(saved).search(queries, 10)

    for count in (1, 10, 100, 1000):
        queries = random.standard_normal((count, width), np.float32)
        jobs: list[Any] = [partial(index.search_vectors, queries, top_k=10), partial(flat.search, queries, 10)]
        if [row["id"] for row in jobs[0]()[0]] != jobs[1]()[1][0].tolist():
            raise RuntimeError("The results differ from FAISS's.")
        own, *stock = in_turns([*jobs, partial(from_file, queries)], rounds)
        figures.append(f"{own / stock[0]:.2f}, {own / stock[1]:.2f} ({own:.2f} s)")
    peaks = json.loads(subprocess.run([sys.executable, "-c", PEAK, path], capture_output=True, check=True).stdout)
    return [f"{rows:,}", *figures, *(f"{peak:.0f}" for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("embed", "search"))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--photos", type=Path, help="for embed: a folder with JPEGs")
    parser.add_argument("--captions", type=Path, help="for embed: Parquet with distinct texts in `caption`")
    parser.add_argument("--rows", type=int, nargs="+", help="photos, with ten times the captions; or vectors")
    parser.add_argument("--rounds", type=int, default=3)
    options, lines = parser.parse_args(), []
    if options.job == "embed" and not (options.photos and options.captions):
        parser.error("embed needs --photos and --captions")
    model = Model(options.model)
    for rows in options.rows or ([303] if options.job == "embed" else [100_000, 1_000_000]):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if options.job == "search":
                lines.append(searching(model, rows, folder, options.rounds))
                continue
            as_given, large = (photos(options.photos, folder / str(side), rows, side) for side in (None, 4032))
            captions = parquet.read_table(options.captions, columns=["caption"])[: 10 * rows].to_pandas()
            for title, side, data in (
                ("captions", "text", captions.assign(image=as_given[0])),
                ("photos", "image", pd.DataFrame({"image": as_given})),
                ("photos at 4,032 px", "image", pd.DataFrame({"image": large})),
            ):
                lines.append([title, *embedding(model, side, data, folder, options.rounds)])
                print(lines[-1], file=sys.stderr)
    if options.job == "search":
        print(
            table(
                [
                    "vectors",
                    "time ÷ FAISS, loaded and not: 1 query",
                    "10",
                    "100",
                    "1,000",
                    "peak MB",
                    "the search's part",
                ],
                lines,
            )
        )
    else:
        stock = ["input", "rows", "stock s", "its batch"]
        print(table([*stock, "speed ÷ stock", "appending 1%"], lines))


if __name__ == "__main__":
    main()
