"""What does a per-unit account add to a job on very many people?

It times a whole run's calls into its account, beside those of a plain account: choosing who pays, leaving out the rest,
reserving, charging ten steps and closing. Each job reads `--units` people, a tenth of whom are new.
"""

import argparse
import io
import random
import tempfile
import time
import uuid
from pathlib import Path

from datasets import Dataset
from PIL import Image

from dpclip import DPConfig
from dpclip.cli.account import show
from dpclip.config.model import SMALL_NETWORK
from dpclip.data.records import Records
from dpclip.data.table import Table
from dpclip.evaluation.ranking import ONE_PROCESS
from dpclip.models.loading import load_encoder
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.count import Count
from dpclip.privacy.events import PoissonGaussian
from dpclip.runs.folder import RunFolder
from dpclip.runs.job import ModelJob
from dpclip.utils.tables import table

SHARE, STEPS = 0.4, 10  # so that from the third job on, most people cannot pay


def people(keys: list[str]) -> Records:
    """Return a row for each key. They share one image."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    columns = {"customer": keys, "image": [{"bytes": file.getvalue(), "path": None}] * len(keys), "caption": keys}
    return Records(Table(Dataset.from_dict(columns)), DPConfig(unit_column="customer"))


def seconds_of_job(account: Account, records: Records, output: Path) -> tuple[float, float]:
    """Return the CPU and the wall seconds of one job, without its model's work and its record of images."""
    config = DPConfig(account=str(account.folder), share=SHARE, unit_column="customer", output=str(output))
    job = ModelJob("train", config, load_encoder(SMALL_NETWORK, any_kind=True), RunFolder(output), ONE_PROCESS)
    cpu, wall = time.process_time(), time.perf_counter()
    job.admit(records, None, ONE_PROCESS)
    job.open(SHARE, Count(len(records), "declared"), [], lambda: None)
    ledger = job.ledger(job.folder.ledger)
    for _ in range(STEPS):
        ledger.charge(PoissonGaussian(0.001, 2.0, 1))
    job.close()
    job.unlock()
    return time.process_time() - cpu, time.perf_counter() - wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=1_000_000)
    parser.add_argument("--jobs", type=int, default=3)
    options = parser.parse_args()
    draw, new, rows = random.Random(0), options.units // 10, []
    keys = [str(uuid.UUID(int=draw.getrandbits(128))) for _ in range(options.units + options.jobs * new)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        each = Account.create(folder / "each", Cap(8.0, 1e-8, per_unit=True), "customer")
        for job in range(options.jobs):
            records = people(keys[job * new :][: options.units])
            plain = Account.create(folder / f"plain-{job}", Cap(8.0, 1e-8), "customer")
            times = [seconds_of_job(own, records, folder / f"run-{own.id}-{job}") for own in (plain, each)]
            started = time.process_time()
            show(str(each.folder))
            added = [f"{own - other:.1f}" for other, own in zip(*times, strict=True)]
            megabytes = sum(file.stat().st_size for file in each.folder.iterdir()) / 1e6
            rows.append([str(job + 1), *added, f"{time.process_time() - started:.2f}", f"{megabytes:.0f}"])
    print(table(["job", "added CPU s", "added wall s", "show, CPU s", "account, MB"], rows))


if __name__ == "__main__":
    main()
