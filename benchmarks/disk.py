"""The most disk that opening a run takes beyond its source, over the distinct images' bytes. Linux only.

The data has COCO's shape, and the Hub is the tests' stand-in. Tables under 1 GiB would stay in memory and take no disk,
so that limit is set to 0.
"""

import argparse
import io
import logging
import multiprocessing
import os
import socket
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import torch
from coco_shape import captions, jpeg, write_parquet
from workloads import Workload

from dpclip import DPConfig, DPTrainer
from dpclip.data.readers import storage
from dpclip.utils.tables import table

REPO = "made-up/coco"
FORMS = ("parquet", "hub", "shards")


def write_shard(path: Path, images: int) -> None:
    """A sample for each caption, as the table has a row."""
    with tarfile.open(path, "w") as archive:
        for number in range(images):
            image = jpeg(number)
            for place, caption in enumerate(captions(number)):
                for suffix, data in (("jpg", image), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{number:09d}_{place}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def open_run(data: str, written: Path, environment: dict[str, str]) -> float:
    """Its CPU seconds."""
    os.environ.update(environment, ACCELERATE_USE_CPU="true")
    logging.disable(logging.WARNING)
    storage.MEMORY_LIMIT = 0
    config = DPConfig(
        method="gcl", data=data, output=str(written / "run"), cache_dir=str(written / "cache"), noise_multiplier=1
    )
    torch.manual_seed(0)  # all processes need the same model
    encoder, started = Workload("siglip-tiny", 0).encoder(config), time.process_time()
    DPTrainer(encoder.model, config, processing_class=encoder.processor)
    return time.process_time() - started


def disk_of(folder: Path) -> int:
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # renamed meanwhile
                status = Path(parent, name).lstat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def environments(count: int) -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(count)] if count > 1 else [{}]


def measure(data: str, count: int, watched: Path) -> tuple[int, float]:
    """The peak of bytes, looked at every 20 ms, and the CPU seconds of all processes."""
    context, peak = multiprocessing.get_context("forkserver"), 0
    with tempfile.TemporaryDirectory(dir=watched) as written, ProcessPoolExecutor(count, context) as processes:
        runs = [processes.submit(open_run, data, Path(written), own) for own in environments(count)]
        while wait(runs, 0.02).not_done:
            peak = max(peak, disk_of(watched))
        return max(peak, disk_of(watched)), sum(run.result() for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    given, lines = parser.parse_args(), []
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from loopback_hub import serving

    multiprocessing.set_forkserver_preload(["dpclip.training.trainer", "transformers.models.siglip.modeling_siglip"])
    with tempfile.TemporaryDirectory() as name:
        repo, shard, watched = Path(name, "repo"), Path(name, "train.tar"), Path(name, "watched")
        repo.mkdir()
        watched.mkdir()
        distinct = write_parquet(repo / "train.parquet", given.images)
        if "shards" in given.forms:
            write_shard(shard, given.images)
        sources = {"parquet": str(repo), "hub": REPO, "shards": str(shard)}
        with serving(REPO, repo) as endpoint:
            os.environ.update(HF_ENDPOINT=endpoint, HF_HOME=str(watched), TMPDIR=str(watched), NO_PROXY="*")
            for form, count in ((form, count) for form in given.forms for count in given.processes):
                peak, seconds = measure(sources[form], count, watched)
                lines.append([form, str(count), f"{peak / 1e6:.1f}", f"{peak / distinct:.3f}", f"{seconds:.1f}"])
    print(f"{given.images:,} distinct images take {distinct / 1e6:.1f} MB.\n")
    print(table(["source", "processes", "peak MB", "over the distinct images", "CPU s"], lines))


if __name__ == "__main__":
    main()
