"""The recipe, the scripts in eval/ and the benchmark, each started as a user starts it."""

import json
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import loopback_hub
import pytest
import tiny

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "recipes/coco.py"


def python(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_the_recipe_under_accelerate_and_both_eval_scripts(models, parquet, tmp_path):
    coco = tiny.save_official_coco(tmp_path / "coco", {"train2017": range(10), "val2017": range(20, 26)})
    launch = ["-m", "accelerate.commands.launch", "--num_processes", "1"]
    done = python(*launch, RECIPE, "--model", models["siglip"], "--data", coco, "--json", cwd=tmp_path)
    result, model = json.loads(done.stdout), tmp_path / "runs/coco/model"
    assert result["private"] and "Data: 10 images" in done.stderr
    assert 7.9 < result["epsilon"] <= 8
    assert f"ε ≤ {result['epsilon']}" in done.stderr and " left" in done.stderr

    retrieval = json.loads(python("eval/retrieval.py", "--model", model, "--data", coco, "--json").stdout)
    assert retrieval["metrics"] == result["tuned"]
    zeroshot = json.loads(python("eval/zeroshot.py", "--model", model, "--data", parquet, "--json").stdout)
    assert zeroshot["task"] == "zeroshot"
    assert set(zeroshot["metrics"]) == {"acc1", "acc5", "mean_per_class_recall"}


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Runs one in this process, and gives its JSON."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--json"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(ROOT / name), run_name="__main__")
        return json.loads(capsys.readouterr().out)

    return run


def test_the_image_only_recipe_and_the_probe_script(script, parquet):
    result = script("recipes/image_only.py", "--data", parquet, "--steps", 2)
    assert 9.9 < result["epsilon"] <= 10
    assert "knn_acc1" in script("eval/probe.py", "--model", result["model"], "--data", parquet)["metrics"]


def test_the_comparison_recipe(script, models, parquet):
    sizes = ["--steps", 2, "--seeds", 1, "--epsilons", 3, "--methods", "gcl", "nonprivate"]
    result = script("recipes/compare.py", "--model", models["clip"], "--data", parquet, *sizes)
    assert [run["label"] for run in result["runs"]] == ["gcl", "nonprivate"]


@pytest.fixture
def hub(tmp_path):
    for split, seeds in {"train": range(9), "validation": range(20, 25), "test": range(30, 33)}.items():
        tiny.coco_rows(seeds).to_parquet(tmp_path / f"repo/data/{split}-00000-of-00001.parquet")
    with loopback_hub.serving("jxie/coco_captions", tmp_path / "repo") as endpoint:
        yield endpoint


def test_the_recipe_takes_coco_from_the_hub_and_keeps_it_out_of_the_default_caches(models, hub, tmp_path):
    done = loopback_hub.run_script(RECIPE, "--model", models["clip"], "--json", endpoint=hub, home=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert "Data: 9 images" in done.stderr
    if "fp32" in done.stderr:
        assert done.stderr.index("On this CPU the run will take") < done.stderr.index("Data: 9 images")

    arguments = ["--model", result["model"], "--data", "jxie/coco_captions", "--json"]
    streamed = loopback_hub.run_script(ROOT / "eval/retrieval.py", *arguments, endpoint=hub, home=tmp_path)
    assert streamed.returncode == 0, streamed.stderr
    assert json.loads(streamed.stdout)["metrics"] == result["tuned"]

    def holds_data(folder):
        return any(b"of thing" in path.read_bytes() for path in folder.rglob("*") if path.is_file())

    assert holds_data(tmp_path / "runs/cache") and not holds_data(tmp_path / "defaults")
    assert (tmp_path / "runs/cache").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("what", ["model", "data set"])
def test_no_network_is_one_clear_error(models, tmp_path, what):
    arguments = ["--data", "some/data", "--model", "some/model" if what == "model" else models["clip"]]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = loopback_hub.run_script(RECIPE, *arguments, endpoint=endpoint, home=tmp_path)
    assert done.returncode == 2
    assert f"no local {what}" in done.stderr and "network connection" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "runs/coco").exists()


def test_help_imports_no_heavy_library():
    scripts = (RECIPE, "recipes/image_only.py", "eval/zeroshot.py", "eval/probe.py")
    for arguments in (["-m", "dpclip", "train"], *([script] for script in scripts)):
        done = python("-X", "importtime", *arguments, "--help")
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "dpclip.config" in imported and "--image-size" in done.stdout
        assert not imported & {"torch", "transformers", "datasets", "numpy", "pydantic"}


def test_output_survives_a_terminal_without_greek(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"AdamW's \u03b2" in " ".join(python("-m", "dpclip", "train", "--help").stdout.split())


def test_the_benchmark_compares_both_kinds_of_step(models):
    sizes = ["--pairs", 8, "--image-size", 16, "--rounds", 1, "--stock", 4, "--private", 4, "--opacus", 4]
    lines = python("benchmarks/speed.py", "--model", models["siglip"], *sizes).stdout.splitlines()
    assert [line.split("|")[1].strip() for line in lines[2:]] == [
        "stock at 4 (best)",
        "dpclip at 4",
        "stock Opacus (no valid ε) at 4",
    ]


def test_every_benchmark_imports():
    """mypy cannot see which names `dpclip` loads lazily. CLIP_benchmark is no dependency."""
    names = sorted({path.stem for path in ROOT.glob("benchmarks/*.py")} - {"clip_benchmark_check"})
    assert not python("-c", f"import {', '.join(names)}", cwd=ROOT / "benchmarks").stdout
