"""Whole image-only runs: what moves, the release, resuming and several processes."""

import json
import re
import runpy
import signal
import sys
from pathlib import Path

import launching
import numpy as np
import pytest
import tiny
import torch
import transformers
from peft import PeftModel
from releases import card_of, record_of, refusal
from safetensors.torch import load_file

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.config import SMALL_NETWORK
from dpclip.release.verify import verify

ROOT = Path(__file__).parents[2]
PLAIN_SGD = {"optimizer": "sgd", "schedule": "constant"}


@pytest.fixture
def models(vision_models):
    """In place of the image-text models, for the fixtures `trainer` and `stop`."""
    return vision_models | {"small": SMALL_NETWORK}


def weights(model):
    return tiny.load(model).model.state_dict()


def run_script(path, *arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=r"^0$"):
        patch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(str(ROOT / path), run_name="__main__")


def assert_release_works(run, monkeypatch):
    result = run.train()
    assert verify(result.model_folder).recomputed_epsilon == result.epsilon > 0
    card, seen = card_of(result.model_folder), {}
    assert "pipeline_tag: image-feature-extraction" in card and "not itself private" in card
    monkeypatch.chdir(result.model_folder)
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], seen)
    trained = tiny.load(run.model, run.processing_class)
    torch.testing.assert_close(seen["embedding"], trained.embed("image", trained.image_inputs([seen["image"]])))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("small", {"tune": "full", "views": 1}),
        ("resnet", {"method": "batch", "selective_release": True, "batch_size": 4}),
        ("vit", {"method": "logit", "batch_size": 3, "image_size": 16}),
        ("dinov2", {"tune": "full"}),
    ],
)
def test_the_release_verifies_and_its_card_runs_in_plain_transformers(trainer, rows, monkeypatch, family, settings):
    assert_release_works(trainer(family, rows.select_columns("image"), **settings), monkeypatch)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_a_pretrained_encoder(download, rows, tmp_path, monkeypatch, name):
    settings = {"image_size": 112, "batch_size": 4, "micro_batch_size": 8, "steps": 1, "precision": "fp32"}
    run = DPTrainer(download(name), DPConfig(output=tmp_path, noise_multiplier=1, **settings), rows)
    assert_release_works(run, monkeypatch)


@pytest.mark.parametrize("family", ["resnet", "dinov2"])
def test_the_adapter_gives_the_merged_model(trainer, models, family):
    folder = trainer(family, learning_rate=0.01).train().model_folder
    adapted = PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(models[family]), folder / "adapter")
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), weights(folder))


@pytest.mark.parametrize(
    ("family", "settings", "moved"),
    [
        ("resnet", {"tune": "full"}, r"convolution"),
        ("resnet", {"tune": "full", "method": "nonprivate"}, r"convolution"),
        ("bottleneck", {"tune": "lora", "last_layers": 1}, r"stages\.1\.layers\.1.*convolution"),
        ("vit", {"tune": "full", "last_layers": 1}, r"layers\.1|^layernorm"),
        ("dinov2", {"tune": "lora"}, r"([qkvo]_proj|query|key|value|output\.dense)\.weight"),
    ],
)
def test_only_the_chosen_tensors_move_and_batch_norm_never(trainer, models, family, settings, moved):
    run = trainer(family, held_out=tiny.dataset(24, 100), learning_rate=0.01, weight_decay=0.1, **settings)
    run.model.train()  # as a user might, from habit
    before, after = weights(models[family]), weights(run.train().model_folder)
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if re.search(moved, name)
    }


def test_every_trained_tensor_gets_the_noise(trainer):
    noise = {"noise_multiplier": 500.0, "clip_norm": 1e-4, "steps": 1, "learning_rate": 1.0}
    run = trainer("small", tune="full", **noise, **PLAIN_SGD)
    tuning = run._engine.tuning
    before = {name: tensor.detach().clone() for name, tensor in tuning.trained.items()}
    run.train()
    assert "projector.weight" in before
    for name, tensor in tuning.trained.items():
        assert (tensor.detach() - before[name]).std() == pytest.approx(2 * 1e-4 * 500 / 3, rel=0.35), name


def test_training_from_scratch_learns_without_reading_labels_or_captions(trainer, rows):
    settings = {"tune": "full", "noise_multiplier": 0.01, "insecure_seed": 0, "steps": 12, "batch_size": 32}
    folders = [trainer("small", data, **settings).train().model_folder for data in (rows, rows.select_columns("image"))]
    torch.testing.assert_close(*map(weights, folders), rtol=0, atol=0)
    losses = [json.loads(line)["loss"] for line in (folders[0].parent / "private/steps.jsonl").read_text().splitlines()]
    assert np.mean(losses[-4:]) < 0.85 * np.mean(losses[:2])


@pytest.mark.parametrize("public", [False, True])
def test_probe_scores_reach_the_card_only_if_public(trainer, public):
    result = trainer("vit", held_out=tiny.dataset(24, 100), eval_public=public).train()
    assert result.tuned["knn_acc1"] > 0.5
    assert (
        (record_of(result.model_folder)["scores"] is not None) == ("knn_acc1" in card_of(result.model_folder)) == public
    )
    assert "knn_acc1" in (result.model_folder.parent / "private/report.html").read_text()


@pytest.mark.parametrize("label", [None, 0, -1])
def test_held_out_images_without_labels_give_no_scores(trainer, caplog, label):
    held_out = tiny.dataset(4, 100).map(lambda _: {"colour": label})
    assert (
        trainer("vit", held_out=held_out.select_columns("image") if label is None else held_out).train().tuned is None
    )
    assert "no labels" in caplog.text


def test_training_on_inherits_the_ledger(trainer, rows, tmp_path):
    first = trainer("small", tune="full").train()
    config = DPConfig(output=tmp_path / "second", noise_multiplier=1.0, steps=2, batch_size=12)
    second = DPTrainer(first.model_folder, config, rows).train()
    assert verify(second.model_folder).recomputed_epsilon > first.epsilon


@pytest.mark.parametrize(("family", "tune"), [("small", "full"), ("dinov2", "lora")])
def test_a_resumed_run_ends_where_an_unbroken_one_does(trainer, stop, monkeypatch, family, tune):
    """With every unit in one group, no noise and fixed views, nothing is random."""
    monkeypatch.setattr("dpclip.data.units.ViewUnits._views", lambda _, row: ((0.3,) * 9, (0.8,) * 9))
    settings = {"family": family, "tune": tune, "method": "batch", "batch_size": 32, "noise_multiplier": 0}
    settings |= {"steps": 4, "insecure_seed": 0, "learning_rate": 0.003}
    run = stop(2, signal.SIGTERM, **settings)
    resumed, unbroken = trainer(output=run, resume=True, **settings).train(), trainer(**settings).train()
    torch.testing.assert_close(weights(resumed.model_folder), weights(unbroken.model_folder))


def test_a_crash_is_paid_for_and_its_checkpoint_exports(trainer, stop, cli, tmp_path):
    settings = {"family": "small", "tune": "full", "steps": 5, "checkpoint_every": 2}
    run = stop(3, **settings)
    assert cli("export", run, "--model", SMALL_NETWORK, "--output", tmp_path / "early")[0] == 0
    assert (
        verify(tmp_path / "early").recomputed_epsilon > 0 and record_of(tmp_path / "early")["events"][0]["steps"] == 3
    )
    assert "images alone" in card_of(tmp_path / "early")
    with pytest.raises(UserError, match="base model's weights"):
        trainer(output=run, resume=True, **settings | {"family": "resnet"})
    result = trainer(output=run, resume=True, **settings).train()
    assert (result.steps_lost, result.privacy["events"][0]["steps"]) == (1, 5)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("small", ["--views", 1, "--workers", 1]),
        ("vit", ["--method", "batch", "--micro-batch-size", 4]),
        ("resnet", ["--method", "logit", "--batch-size", 3, "--workers", 1]),
        ("dinov2", ["--method", "nonprivate", "--tune", "full"]),
    ],
)
def test_two_processes_give_the_weights_of_one(models, parquet, cli, tmp_path, family, flags):
    arguments = ["train", "--model", models[family], "--data", parquet, "--noise-multiplier", 0.002, "--clip-norm", 1]
    arguments += ["--steps", 2, "--batch-size", 14, "--insecure-seed", 0, "--learning-rate", 0.05, "--optimizer", "sgd"]
    arguments += ["--precision", "fp32", *flags, "--output"]
    assert launching.finish(launching.start([*arguments, tmp_path / "two"], tmp_path / "log", processes=2)) == [0, 0]
    assert cli(*arguments, tmp_path / "one")[0] == 0
    folders = (models[family], tmp_path / "one/model", tmp_path / "two/model")
    base, alone, together = (tiny.flat(weights(folder).values()) for folder in folders)
    assert (together - alone).norm() < 1e-3 * (alone - base).norm()


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--method", "anchored"], "Use gcl, batch or logit"),
        (["--tune", "head"], "--tune lora or full"),
        (["--tune", "lora"], "Use --tune full"),
        (["--freeze", "text"], "Drop --freeze"),
        (["--caption-column", "caption"], "Drop --caption-column"),
        (["--method", "logit", "--views", 1], "Drop --views"),
        (["--eval-limit", 1], "--eval-limit"),
    ],
)
def test_what_does_not_apply_is_refused_before_anything_is_spent(cli, parquet, tmp_path, flags, remedy):
    arguments = ["--model", SMALL_NETWORK, "--data", parquet, "--noise-multiplier", 1, "--output", tmp_path / "run"]
    assert remedy in refusal(cli("train", *arguments, *flags))
    assert not (tmp_path / "run/private/ledger.json").exists()


def test_a_resnet_that_normalises_by_its_batch_is_refused(models):
    model = transformers.AutoModel.from_pretrained(models["resnet"])
    model.embedder.embedder.normalization = torch.nn.BatchNorm2d(8, track_running_stats=False)
    with pytest.raises(UserError, match="BatchNorm was changed"):
        tiny.load(model)


def test_the_recipe_and_the_probe_script(parquet, tmp_path, capsys):
    run_script("recipes/image_only.py", "--data", parquet, "--output", tmp_path / "run", "--json")
    out, errors = capsys.readouterr()
    result = json.loads(out)
    assert "Data: 32 images" in errors and 9.9 < result["epsilon"] <= 10
    assert not any("projector" in name for name in load_file(tmp_path / "run/model/model.safetensors"))
    run_script("eval/probe.py", "--model", result["model"], "--data", parquet / "validation.parquet", "--json")
    assert json.loads(capsys.readouterr().out)["metrics"] == result["tuned"]
