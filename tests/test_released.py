"""Programs written against release 1504222 keep working. `released/` has its scripts and its interface, unchanged."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from released.interface import interface

from dpclip import DPConfig
from dpclip.training.forecast import forecast

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--json"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(RELEASED / name), run_name="__main__")
        return json.loads(capsys.readouterr().out)

    return run


def test_every_released_name_argument_and_flag_is_still_there():
    assert set(json.loads((RELEASED / "interface.json").read_text())) - set(interface()) == set()


def test_the_released_recipe_and_eval_scripts(script, models, parquet):
    result = script("recipes/coco.py", "--model", models["siglip"], "--data", parquet, "--steps", 2)
    assert 7.9 < result["epsilon"] <= 8
    tasks = {"retrieval": "image_retrieval_recall@1", "zeroshot": "acc1", "probe": None}
    for task, metric in tasks.items():
        scores = script(f"eval/{task}.py", "--model", result["model"], "--data", parquet)["metrics"]
        assert scores[metric] == result["tuned"][metric] if metric else "knn_acc1" in scores


def test_the_released_recipes_forecast(models, caplog):
    with caplog.at_level("INFO", "dpclip"):
        forecast(DPConfig(model=models["clip"], epsilon=8), units=113_287, scored_images=5_000, captions_each=5)
    assert ("the run will take" in caplog.text) != torch.cuda.is_available()


def test_the_released_image_only_recipe(script, parquet):
    assert 9.9 < script("recipes/image_only.py", "--data", parquet, "--steps", 2)["epsilon"] <= 10


def test_the_released_comparison_recipe(script, models, parquet):
    sizes = ["--steps", 2, "--seeds", 1, "--epsilons", 3, "--methods", "gcl", "nonprivate"]
    result = script("recipes/compare.py", "--model", models["clip"], "--data", parquet, *sizes)
    assert [run["label"] for run in result["runs"]] == ["gcl", "nonprivate"]
