"""The recipes and the scripts in eval/."""

import json
import socket
import subprocess
import sys

import loopback_hub
import pytest
import scripts
import tiny

RECIPE = "recipes/coco.py"


@pytest.fixture(autouse=True)
def in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def in_one_interpreter(*commands, endpoint, home):
    """The Hub's client reads its endpoint and its caches' folders once, as it is imported."""
    done = loopback_hub.run_script(scripts.__file__, json.dumps(commands, default=str), endpoint=endpoint, home=home)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert "a test tried to reach" not in done.stdout, done.stdout
    return json.loads(done.stdout)


def test_the_recipe_under_accelerate_and_both_eval_scripts(models, parquet, tmp_path):
    coco = tiny.save_official_coco(tmp_path / "coco", {"train2017": range(10), "val2017": range(20, 26)})
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", scripts.ROOT / RECIPE]
    command = [*launch, "--model", models["siglip"], "--data", coco, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    result, model = json.loads(done.stdout), tmp_path / "runs/coco/model"
    assert result["private"] and "Data: 10 images" in done.stderr
    assert 7.9 < result["epsilon"] <= 8
    assert f"ε ≤ {result['epsilon']}" in done.stderr and " left" in done.stderr

    assert scripts.done("eval/retrieval.py", "--model", model, "--data", coco)["metrics"] == result["tuned"]
    zeroshot = scripts.done("eval/zeroshot.py", "--model", model, "--data", parquet)
    assert zeroshot["task"] == "zeroshot"
    assert set(zeroshot["metrics"]) == {"acc1", "acc5", "mean_per_class_recall"}


def test_the_image_only_recipe_and_the_probe_script(parquet):
    result = scripts.done("recipes/image_only.py", "--data", parquet, "--steps", 2)
    assert 9.9 < result["epsilon"] <= 10
    assert "knn_acc1" in scripts.done("eval/probe.py", "--model", result["model"], "--data", parquet)["metrics"]


def test_the_comparison_recipe(models, parquet):
    sizes = ["--steps", 2, "--seeds", 1, "--epsilons", 3, "--methods", "gcl", "nonprivate"]
    result = scripts.done("recipes/compare.py", "--model", models["clip"], "--data", parquet, *sizes)
    assert [run["label"] for run in result["runs"]] == ["gcl", "nonprivate"]


def test_the_recipe_takes_coco_from_the_hub_and_keeps_it_out_of_the_default_caches(models, tmp_path):
    for split, seeds in {"train": range(9), "validation": range(20, 25), "test": range(30, 33)}.items():
        tiny.coco_rows(seeds).to_parquet(tmp_path / f"repo/data/{split}-00000-of-00001.parquet")
    train = [RECIPE, "--model", models["clip"], "--steps", 2, "--json"]
    score = ["eval/retrieval.py", "--model", "runs/coco/model", "--data", "jxie/coco_captions", "--json"]
    with loopback_hub.serving("jxie/coco_captions", tmp_path / "repo") as hub:
        (status, trained, log), (scored_status, scored, scored_log) = in_one_interpreter(
            train, score, endpoint=hub, home=tmp_path
        )
    assert (status, scored_status) == (0, 0), log + scored_log
    assert "Data: 9 images" in log
    if "fp32" in log:
        assert log.index("On this CPU the run will take") < log.index("Data: 9 images")
    assert json.loads(scored)["metrics"] == json.loads(trained)["tuned"]

    def holds_data(folder):
        return any(b"of thing" in path.read_bytes() for path in folder.rglob("*") if path.is_file())

    assert holds_data(tmp_path / "runs/cache") and not holds_data(tmp_path / "defaults")
    assert (tmp_path / "runs/cache").stat().st_mode & 0o777 == 0o700


def test_no_network_is_one_clear_error(models, tmp_path):
    commands = [[RECIPE, "--data", "some/data", "--model", model] for model in ("some/model", models["clip"])]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcomes = in_one_interpreter(*commands, endpoint=f"http://127.0.0.1:{closed.getsockname()[1]}", home=tmp_path)
    for what, (status, _, log) in zip(["model", "data set"], outcomes, strict=True):
        assert status == 2 and "Traceback" not in log
        assert f"no local {what}" in log and "network connection" in log
    assert not (tmp_path / "runs/coco").exists()
