"""Retrieval on made-up embeddings of COCO's shape: the time, the memory beyond them, and 1 process against 2.

The memory is the host's, as Linux counts it.
"""

import argparse
import os
import re
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from dpclip.evaluation.intervals import Cohort
from dpclip.evaluation.outcomes import Retrieval, estimates_of
from dpclip.evaluation.ranking import SelectedRows, retrieval_ranks
from dpclip.utils.devices import start_accelerator, world_of
from dpclip.utils.tables import table

CAPTIONS = 5  # of an image
Ranks = dict[str, np.ndarray]


def made_up(count: int, width: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Texts, images and owners. A caption is its image plus noise, and one in a hundred repeats another's."""
    random = torch.Generator().manual_seed(0)
    images, texts = (torch.randn(rows, width, generator=random) for rows in (count, CAPTIONS * count))
    texts.view(count, CAPTIONS, width).mul_(width**0.5 / 4).add_(images[:, None])
    texts[::100] = texts[50::100]
    return texts, images, torch.arange(len(texts)) // CAPTIONS


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def score(count: int, width: int, environment: dict[str, str]) -> tuple[Ranks, float, float]:
    """In a new process. Gives the ranks, the seconds, and how far the peak memory rose."""
    os.environ.update(environment)
    world = world_of(start_accelerator())
    retrieval_ranks(*made_up(1000, width), world)  # loads the kernels
    texts, images, owners = made_up(count, width)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, started = megabytes("VmRSS"), time.perf_counter()
    found = retrieval_ranks(SelectedRows(texts, torch.arange(len(texts))), images, owners, world)
    ranks, places = {side: own.numpy() for side, own in found.items()}, np.arange(count)
    outcomes = Retrieval("image", owners.numpy(), ranks["image"]), Retrieval("text", places, ranks["text"])
    estimates_of([*outcomes], Cohort.of_all(places))
    return ranks, time.perf_counter() - started, megabytes("VmHWM") - before


def launch(count: int, width: int, processes: int) -> tuple[Ranks, float, float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    shared |= {"ACCELERATE_USE_CPU": str(torch.cuda.device_count() < processes)}
    own = [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(processes)]
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        jobs = [pool.submit(score, count, width, environment if processes > 1 else {}) for environment in own]
        ranks, seconds, memory = zip(*(job.result() for job in jobs), strict=True)
    return ranks[0], max(seconds), max(memory)


def plain_hits(count: int, width: int) -> Ranks:
    """Whether each query's best item is its own, from the full matrix in float32."""
    texts, images, owners = made_up(count, width)
    scores = normalize(texts) @ normalize(images).T
    best = {"image": scores.argmax(1) == owners, "text": owners[scores.argmax(0)] == torch.arange(count)}
    return {side: hits.numpy() for side, hits in best.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[5_000, 50_000], help="multiples of 20")
    parser.add_argument("--width", type=int, default=32)
    options, rows = parser.parse_args(), []
    for count in options.images:
        runs = {processes: launch(count, options.width, processes) for processes in (1, 2)}
        alone = runs[1][0]
        if count == min(options.images):
            others = sum(((alone[side] < 1) != hits).sum() for side, hits in plain_hits(count, options.width).items())
            print(f"With {count:,} images, {others} queries hit or miss otherwise than in the full float32 matrix.")
        for processes, (ranks, seconds, memory) in runs.items():
            unlike = sum((ranks[side] != alone[side]).sum() for side in alone)
            figures = f"{seconds:.1f}", f"{memory:.1f}", f"{(ranks['image'] < 1).mean():.2%}", str(unlike)
            rows.append([f"{CAPTIONS * count:,} × {count:,}", str(processes), *figures])
    print(table(["captions × images", "processes", "seconds", "MB beyond", "recall@1", "ranks unlike 1's"], rows))


if __name__ == "__main__":
    main()
