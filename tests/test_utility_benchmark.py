"""The utility benchmark runs, and keeps its results."""

import importlib
import json
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def utility(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("utility")


def test_it_scores_each_row_once(refusing_small_data, utility, models, parquet, tmp_path, monkeypatch):
    monkeypatch.setitem(utility.MODELS, "clip", (str(models["clip"]), None))
    flags = ["--data", parquet, "--models", "clip", "--units", 0, "--epsilons", 8, "--seeds", 1]
    flags += ["--cache-dir", tmp_path / "cache", "--output", tmp_path / "results.json"]
    monkeypatch.setattr(sys, "argv", ["utility.py", *map(str, flags), "--rows", "auto", "nonprivate, tuned head"])
    utility.main()
    monkeypatch.delattr(utility.Task, "run")
    utility.main()
    results = {key.split("/", 2)[2]: row for key, row in json.loads((tmp_path / "results.json").read_text()).items()}
    assert results["all/8/auto"]["refused"] and results["all/8/auto"]["recall"] == [0, 0]
    assert results["all/none/nonprivate, tuned head"]["mrr"][1] > 0 and 0 < results["base"]["mrr"] < 100
