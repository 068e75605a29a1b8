"""Does a model that is released every month get better under one cap?

The training rows arrive in equal months, one customer a row, and every customer stays. Each release is a real job of a
real account, given all rows so far.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from datasets import Dataset
from utility import MODELS

from dpclip import DPConfig, DPTrainer
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.utils.tables import table


def release_monthly(options: argparse.Namespace, folder: Path) -> dict[int, tuple[int, float]]:
    """Return the published N and the recall@1 of each scored month's release, and the base model's as month 0."""
    rows = Dataset.from_parquet(str(options.data / "train.parquet"), cache_dir=str(folder), keep_in_memory=True)
    held_out = Dataset.from_parquet(str(options.data / "validation.parquet"), cache_dir=str(folder))
    cap = Cap(options.epsilon, 1e-5, per_unit=options.account == "per-unit")
    account, (base, size) = Account.create(folder / "account", cap, "id"), MODELS[options.model]
    scores: dict[int, tuple[int, float]] = {}
    settings = {"method": "moments", "account": account.folder, "share": options.share, "unit_column": "id"}
    settings |= {"image_size": size, "own_size": False, "cache_dir": options.cache_dir}
    settings["accept"] = ["shared-image"]  # a few photos are there twice
    for month in range(1, options.months + 1):
        if not Account(account.folder).fits(options.share):
            break
        config = DPConfig(output=str(folder / f"month-{month}"), **settings)
        so_far = rows.select(range(len(rows) * month // options.months))
        result = DPTrainer(base, config, so_far, held_out if month in options.scored else None).train()
        if found := result.assessment:
            scores.setdefault(0, (0, 100 * found["main"]["baseline"]))
            scores[month] = (result.privacy.get("runs", [result.privacy])[-1]["units"], 100 * found["main"]["value"])
        shutil.rmtree(folder / f"month-{month - 1}/model", ignore_errors=True)
        base = str(result.model_folder) if options.continued else base
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has train.parquet and validation.parquet, with ids")
    parser.add_argument("--cache-dir", type=Path, default=Path("runs/cache"))
    parser.add_argument("--model", choices=MODELS, default="clip")
    parser.add_argument("--account", choices=("per-unit", "plain"), default="per-unit")
    parser.add_argument("--epsilon", type=float, default=8.0, help="the cap")
    parser.add_argument("--share", type=float, default=0.25, help="of the cap, for each release")
    parser.add_argument("--continued", action="store_true", help="start from last month's model, and not the base")
    parser.add_argument("--months", type=int, default=12)
    parser.add_argument("--scored", type=int, nargs="+", default=[1, 4, 8, 12], help="these months, with the first")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    repeats = []
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as folder:
            repeats.append(release_monthly(options, Path(folder)))
    by_month = {month: np.array([scores[month] for scores in repeats]).T for month in repeats[0]}
    rows = [
        [str(month), f"{units.mean():.0f}", f"{recall.mean():.2f}", json.dumps(recall.round(2).tolist())]
        for month, (units, recall) in by_month.items()
    ]
    print(table(["month", "N", "recall@1 (%)", "each repeat"], rows))


if __name__ == "__main__":
    main()
