"""How long is a whole run of `--method moments`, against embedding the same pairs once with plain transformers?

Each is a process of its own, from its imports to its end. The data has the columns `image` and `caption`.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from pyarrow import parquet

from dpclip.utils.tables import table

_BATCH = 32


def stock(model: str, data: Path) -> None:
    """Embed every pair once."""
    import torch
    from datasets import Dataset

    from dpclip.models.loading import load_encoder  # transformers alone does not read open_clip's files

    encoder = load_encoder(model)
    padding = "max_length" if encoder.family.text == "padded" else "longest"
    for batch in Dataset.from_parquet(str(data), cache_dir=str(data.parent)).iter(_BATCH):
        with torch.inference_mode():
            encoder.model(
                **encoder.processor(images=batch["image"], text=batch["caption"], padding=padding, return_tensors="pt")
            )


def private(model: str, data: Path) -> None:
    """Tune and export the model."""
    from dpclip import DPConfig, DPTrainer

    DPTrainer(model, DPConfig(method="moments", epsilon=8, output=str(data.with_suffix(""))), str(data)).train()


def measured(job: Callable[[str, Path], None], model: str, data: Path) -> tuple[float, float]:
    """Run a job, and return its process's CPU seconds and peak memory in MB."""
    job(model, data)
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/vit_base_patch32_clip_224.openai")
    parser.add_argument("--data", type=Path, required=True, help="a Parquet file")
    parser.add_argument("--rows", type=int, nargs="+", default=[7000, 1000])
    options, rows = parser.parse_args(), []
    for count in options.rows:
        pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        with tempfile.TemporaryDirectory() as folder, pool:  # side by side, so that both meet the same machine
            parquet.write_table(parquet.read_table(options.data)[:count], data := Path(folder, "data.parquet"))
            jobs = [pool.submit(measured, job, options.model, data) for job in (stock, private)]
            (seconds, memory), (own_seconds, own_memory) = (job.result() for job in jobs)
        figures = (count, seconds, own_seconds, memory, own_memory)
        rows.append([*(f"{figure:.0f}" for figure in figures), f"{own_seconds / seconds:.2f}"])
    print(table(["rows", "stock s", "moments s", "stock MB", "moments MB", "time over stock's"], rows))


if __name__ == "__main__":
    main()
