"""How long is each command, against a stock script that does the same job?

Each is a process of its own, from its imports to its end, and the two take turns. An input of R rows also stands for a
plan of 1,000 R units, an account of R / 10 jobs and an index of 100 R embeddings.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, Image
from PIL import Image as Pillow
from pyarrow import parquet

from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.entries import Entry
from dpclip.privacy.events import PoissonGaussian
from dpclip.runs.accounts import job_details
from dpclip.utils.tables import table

MODEL = "google/siglip-base-patch16-224"
COLOURS = ("red", "green", "blue", "yellow")
Clock = Callable[[], float]
Arguments = Sequence[object]  # of `python`

LOAD = """
import sys, torch
from transformers import AutoModel, AutoProcessor
model, processor = AutoModel.from_pretrained(sys.argv[1]), AutoProcessor.from_pretrained(sys.argv[1])
padding = "max_length" if "siglip" in model.config.model_type else "longest"
window = model.config.text_config.max_position_embeddings
tokens = lambda texts: processor(text=texts, padding=padding, max_length=window, truncation=True, return_tensors="pt")
"""
EMBED = f"""{LOAD}
import io
from PIL import Image
from pyarrow import parquet
for batch in parquet.ParquetFile(sys.argv[2]).iter_batches(32):
    images = [Image.open(io.BytesIO(cell["bytes"])).convert("RGB") for cell in batch["image"].to_pylist()]
    with torch.inference_mode():
        model.get_image_features(**processor(images=images, return_tensors="pt"))
        if "texts" in sys.argv:
            model.get_text_features(**tokens(batch["caption"].to_pylist()))
"""
SEARCH = f"""{LOAD}
from pyarrow import parquet
with torch.inference_mode():
    query = model.get_text_features(**tokens(["red"])).pooler_output[0].numpy()
stored = parquet.read_table(sys.argv[2])["embedding"].combine_chunks().flatten().to_numpy()
print((stored.reshape(-1, len(query)) @ query).argsort()[-5:])
"""
SAVE = f"{LOAD}\nmodel.save_pretrained('out'), processor.save_pretrained('out')"
CALIBRATE = """
import sys
from opacus.accountants.utils import get_noise_multiplier
units, epochs = int(sys.argv[1]), 5
rate = min(8192, max(1024, units // 32)) / units
get_noise_multiplier(target_epsilon=3, target_delta=units**-1.1, sample_rate=rate, epochs=epochs, accountant="prv")
"""
READ_JSON = "import json, pathlib, sys; print(json.loads(pathlib.Path(sys.argv[1]).read_text()))"
VERIFY = """
import hashlib, json, pathlib, sys
from opacus.accountants import PRVAccountant
folder, accountant = pathlib.Path(sys.argv[1]), PRVAccountant()
stated = json.loads((folder / "privacy.json").read_text())
accountant.history = [(own["noise_multiplier"], own["sampling_rate"], own["steps"]) for own in stated["events"]]
accountant.get_epsilon(stated["delta"])
[hashlib.file_digest((folder / name).open("rb"), "sha256") for name in stated["files"]]
"""
DECODE = """
import sys
from datasets import Dataset
for row in Dataset.from_parquet(sys.argv[1], cache_dir="cache"):
    row["image"].convert("RGB")
"""
TRAINER = """
import sys
from dpclip import DPConfig, DPTrainer
DPTrainer(sys.argv[1], DPConfig(method="gcl", tune="head", steps=2, epsilon=8, output="out"), sys.argv[2]).train()
"""


def cpu_seconds() -> float:
    """The CPU time of the processes that have ended. Unlike the wall's, it holds on a busy machine."""
    return os.times().children_user + os.times().children_system


def run(arguments: Arguments, folder: Path) -> None:
    """Run Python in `folder`."""
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


@dataclass
class Inputs:
    """What the commands read, made in `folder` as it is needed. The rows are the first of `source`, or made up."""

    folder: Path
    model: str
    rows: int
    source: Path | None = None

    def emptied(self, name: str) -> Path:
        """Return an empty folder."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    @cached_property
    def data(self) -> Path:
        """The columns `image`, `caption`, and a `label` of no meaning."""
        labels = [COLOURS[row % len(COLOURS)] for row in range(self.rows)]
        if self.source:
            rows = parquet.read_table(self.source, columns=["image", "caption"])[: self.rows].to_pydict()
        else:
            captions = [f"a {label} pattern, number {row}" for row, label in enumerate(labels)]
            rows = {"image": list(map(_made_up_image, range(self.rows))), "caption": captions}
        data = Dataset.from_dict(rows | {"label": labels}).cast_column("image", Image())
        parquet.write_table(data.data.table, path := self.folder / "data.parquet")
        return path

    @cached_property
    def labels(self) -> Path:
        (path := self.folder / "labels.txt").write_text("\n".join(COLOURS))
        return path

    @cached_property
    def account(self) -> Path:
        account, jobs = Account.create(self.folder / "account", Cap(8.0, 1e-5), None), max(1, self.rows // 10)
        for job in range(jobs):
            account.reserve(Entry(str(job), 0.5 / jobs, None, job_details("train", f"runs/{job}")))
            account.record(str(job), "run", [], [PoissonGaussian(0.001, 2 + job / jobs, 10)])
            account.close(str(job))
        return account.folder

    @cached_property
    def index(self) -> Path:
        """One row that `embed` wrote, repeated with random embeddings."""
        folder = self.emptied("index")
        run(_dpclip("embed", *self.flags, "--eval-limit", 1, "--output", "one"), folder)
        rows = parquet.read_table(folder / "one").take([0] * 100 * self.rows)
        column = rows.schema.field("embedding")
        values = np.random.default_rng(0).random(len(rows) * column.type.list_size, np.float32)
        embeddings = pa.FixedSizeListArray.from_arrays(values, type=column.type)
        parquet.write_table(rows.drop_columns("embedding").append_column(column, embeddings), folder / "all")
        return folder / "all"

    @property
    def trained(self) -> Path:
        """The run that timing `train` has left, or a new one."""
        if not (self.folder / "train/out").exists():
            run(JOBS["train"](self)[0], self.emptied("train"))
        return self.folder / "train/out"

    @property
    def flags(self) -> Arguments:
        return "--model", self.model, "--data", self.data

    def embedding(self, *sides: str) -> Arguments:
        """Return the stock script that embeds the images, and with "texts" the captions."""
        return "-c", EMBED, self.model, self.data, *sides


def _made_up_image(seed: int) -> dict[str, bytes | None]:
    pixels = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Pillow.fromarray(pixels).resize((320, 240)).save(file := io.BytesIO(), "JPEG")
    return {"bytes": file.getvalue(), "path": None}


def _dpclip(*arguments: object) -> Arguments:
    return "-m", "dpclip", *arguments


_TWO_STEPS = ("--method", "gcl", "--tune", "head", "--steps", 2)
_SPENDING = ("--epsilon", 8, "--output", "out")
JOBS: dict[str, Callable[[Inputs], tuple[Arguments, Arguments]]] = {  # dpclip's process, and the stock one
    "plan": lambda of: (
        _dpclip("plan", "--units", 1000 * of.rows, "--epsilon", 3, "--method", "gcl"),
        ("-c", CALIBRATE, 1000 * of.rows),
    ),
    "account open": lambda _: (_dpclip("account", "open", "out", "--epsilon", 8), ("-c", "import opacus")),
    "account show": lambda of: (_dpclip("account", "show", of.account), ("-c", READ_JSON, of.account / "account.json")),
    "inspect": lambda of: (_dpclip("inspect", "--data", of.data), ("-c", DECODE, of.data)),
    "embed": lambda of: (_dpclip("embed", *of.flags, "--output", "out"), of.embedding()),
    "search": lambda of: (_dpclip("search", of.index, "--text", "red"), ("-c", SEARCH, of.model, of.index)),
    "eval": lambda of: (_dpclip("eval", "retrieval", *of.flags), of.embedding("texts")),
    "prototypes": lambda of: (_dpclip("prototypes", *of.flags, *_SPENDING, "--labels", of.labels), of.embedding()),
    "train": lambda of: (_dpclip("train", *of.flags, *_TWO_STEPS, *_SPENDING), of.embedding("texts")),
    "DPTrainer": lambda of: (("-c", TRAINER, of.model, of.data), of.embedding("texts")),
    "export": lambda of: (_dpclip("export", of.trained, "--output", "out"), ("-c", SAVE, of.model)),
    "verify": lambda of: (_dpclip("verify", of.trained / "model"), ("-c", VERIFY, of.trained / "model")),
    "push": lambda of: (
        _dpclip("push", of.trained / "model", "--repo", "owner/model", "--dry-run"),
        ("-c", VERIFY, of.trained / "model"),
    ),
}


def in_turns(inputs: Inputs, processes: dict[str, Arguments], rounds: int, clock: Clock) -> list[float]:
    """Return the median seconds of each process. Each runs in an empty folder of its name."""
    seconds: dict[str, list[float]] = {name: [] for name in processes}
    for _ in range(rounds):
        for name, arguments in processes.items():
            folder, start = inputs.emptied(name), clock()
            run(arguments, folder)
            seconds[name].append(clock() - start)
    return list(map(statistics.median, seconds.values()))


def _timed(
    processes: Callable[[Inputs], Sequence[Arguments]], model: str, source: Path | None, rounds: int, clock: Clock
) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), _from_anywhere(model), 40, source)
        return in_turns(inputs, dict(zip(("own", "stock"), processes(inputs), strict=False)), rounds, clock)


def _from_anywhere(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).exists() else model


def plan_seconds(rounds: int = 3, clock: Clock = cpu_seconds) -> float:
    """Return the time of `dpclip plan` for 50,000 units at ε = 3."""
    return _timed(lambda _: [_dpclip("plan", "--units", 50_000, "--epsilon", 3)], "", None, rounds, clock)[0]


def account_show_seconds(rounds: int = 3, clock: Clock = cpu_seconds) -> float:
    """Return the time of `dpclip account show` for four jobs."""
    return _timed(lambda of: JOBS["account show"](of)[:1], "", None, rounds, clock)[0]


def search_over_loading(model: str = MODEL, rounds: int = 3, clock: Clock = cpu_seconds) -> float:
    """Return the time of a search of 4,000 embeddings ÷ that of importing transformers and loading the model."""
    own, stock = _timed(lambda of: [JOBS["search"](of)[0], ("-c", LOAD, of.model)], model, None, rounds, clock)
    return own / stock


def two_steps_over_embedding(
    model: str = MODEL, data: Path | None = None, rounds: int = 1, clock: Clock = cpu_seconds
) -> float:
    """Return the time of two head steps on 40 rows ÷ that of importing, loading and embedding them."""
    own, stock = _timed(JOBS["train"], model, data, rounds, clock)
    return own / stock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", type=Path, help="Parquet with `image` and `caption` (default: made-up rows)")
    parser.add_argument("--rows", type=int, nargs="+", default=[40, 1000])
    parser.add_argument("--commands", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--wall", action="store_true", help="time by the wall clock, and not in CPU seconds")
    options, lines = parser.parse_args(), []
    clock = time.perf_counter if options.wall else cpu_seconds
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            inputs = Inputs(Path(folder), _from_anywhere(options.model), rows, options.data)
            for name in options.commands:
                processes = dict(zip((name, "stock"), JOBS[name](inputs), strict=True))
                own, stock = in_turns(inputs, processes, options.rounds, clock)
                lines.append([name, str(rows), *(f"{figure:.2f}" for figure in (own, stock, own / stock))])
    print(table(["command", "rows", "dpclip s", "stock s", "time over stock's"], lines))


if __name__ == "__main__":
    main()
