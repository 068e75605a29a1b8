"""Each benchmark runs, on a tiny model."""

import gzip
import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.fixture
def run(load, monkeypatch, capsys):
    """Run a benchmark, and return the rows of its table by their first cells."""

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        load(name).main()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
        return {row[0]: row[1:] for row in rows}

    return run


@pytest.fixture
def in_process(load, monkeypatch, tmp_path_factory):
    """Let each contender take one step here, since a process of its own takes seconds to import torch."""

    def run(contenders, rounds, warm_up=True):
        for contender in contenders:
            step = contender.build(tmp_path_factory.mktemp("contender"))
            contender.speeds = [step()]
            contender.seconds = [1.0]
            contender.peak_bytes = 1

    monkeypatch.setattr(load("contest"), "run", run)


def test_every_benchmark_imports(load):
    """mypy cannot see which names `dpclip` loads lazily."""
    for path in FOLDER.glob("*.py"):
        load(path.stem)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_speed_compares_three_kinds_of_step(in_process, run, models):
    sizes = ["--pairs", 8, "--image-size", 16, "--rounds", 1, "--stock", 4, "--private", 4, "--opacus", 4]
    rows = run("speed", "--model", models["siglip"], *sizes)
    assert list(rows) == ["stock at 4 (best)", "dpclip at 4", "stock Opacus (no valid ε) at 4"]


def test_speed_compares_cached_epochs_with_stock_ones(in_process, run, models):
    sizes = ["--pairs", 8, "--image-size", 16, "--stock", 4]
    assert list(run("speed", "--model", models["siglip"], "--cache-epochs", 2, *sizes)) == ["head", "last layers"]


def test_utility_scores_each_row_once(refusing_small_data, load, run, models, parquet, tmp_path, monkeypatch):
    utility = load("utility")
    monkeypatch.setitem(utility.MODELS, "clip", (str(models["clip"]), None))
    flags = ["--data", parquet, "--models", "clip", "--units", 0, "--epsilons", 8, "--seeds", 1]
    flags += ["--cache-dir", tmp_path / "cache", "--output", tmp_path / "results.json"]
    flags += ["--rows", "auto", "nonprivate, tuned head"]
    run("utility", *flags)
    monkeypatch.delattr(utility.Task, "run")
    run("utility", *flags)
    results = {key.split("/", 2)[2]: row for key, row in json.loads((tmp_path / "results.json").read_text()).items()}
    assert results["all/8/auto"]["refused"] and results["all/8/auto"]["recall"] == [0, 0]
    assert results["all/none/nonprivate, tuned head"]["mrr"][1] > 0 and 0 < results["base"]["mrr"] < 100


def test_scores_compares_noisy_recall_with_the_exact_one(run, models, parquet):
    rows = run("scores", "noisy", "--model", models["clip"], "--data", parquet, "--image-size", 16, "--draws", 2)
    assert list(rows) == ["mean_recall@1", "image_retrieval_recall@1", "text_retrieval_recall@1"]


def test_prototypes_scores_fashion_mnist_from_its_files(load, run, models, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for prefix in ("train", "t10k"):
        files = {"images-idx3": random.integers(0, 256, (40, 28, 28)), "labels-idx1": np.arange(40) % 10}
        for name, values in files.items():
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + values.astype("u1").tobytes()))
    for split, start in {"train": 0, "validation": 8, "public": 12}.items():
        tiny.dataset(8, start).to_parquet(tmp_path / f"{split}.parquet")
    monkeypatch.setattr(load("prototypes"), "VARIANTS", {"public": {"variant": "public"}})
    flags = ["--products", tmp_path, "--fashion-mnist", tmp_path, "--cache-dir", tmp_path / "cache"]
    rows = run(
        "prototypes", *flags, "--model", models["clip"], "--image-size", 16, "--tasks", "fashion-10", "--seeds", 1
    )
    assert list(rows) == ["zero-shot", "public", "class means, not private"]


def test_a_per_unit_account_is_timed_beside_a_plain_one(run):
    assert list(run("per_unit", "--units", 200)) == ["1", "2", "3"]


@pytest.mark.parametrize(("account", "last"), [("per-unit", "3"), ("plain", "2")])
def test_monthly_releases_go_on_only_with_a_cap_for_each_unit(load, run, models, tmp_path, monkeypatch, account, last):
    monkeypatch.setitem(load("utility").MODELS, "clip", (str(models["clip"]), None))
    for name, start in (("train", 0), ("validation", 100)):
        tiny.dataset(24, start).add_column("id", range(start, start + 24)).to_parquet(tmp_path / f"{name}.parquet")
    flags = ["--data", tmp_path, "--cache-dir", tmp_path / "cache", "--months", 3, "--scored", 1, 2, 3, "--share", 0.5]
    assert list(run("months", *flags, "--account", account, "--continued"))[-1] == last
