"""Nothing is spent on a model that cannot tell inputs apart, and none that training ruined is exported."""

import json

import pytest
import tiny
import torch
from transformers import AutoModel, AutoProcessor, TrainerCallback

from dpclip import UserError
from dpclip.comparison import CompareConfig, compare
from dpclip.config import EvalConfig

PLAIN_SGD = {"optimizer": "sgd", "schedule": "constant"}


def ruined(source, folder, side, value=0.0):
    """Its last norm gives every input the bias."""
    model = AutoModel.from_pretrained(source)
    norm = model.text_model.final_layer_norm if side == "text" else model.vision_model.post_layernorm
    norm.weight.data.fill_(value)
    model.save_pretrained(folder)
    AutoProcessor.from_pretrained(source).save_pretrained(folder)
    return folder


def steps_charged(run):
    return sum(
        event["steps"] for event in json.loads((run / "private/ledger.json").read_text())["events"] if "steps" in event
    )


@pytest.mark.parametrize(
    ("command", "side"),
    [("train", "image"), ("train", "text"), ("prototypes", "image"), ("eval", "text"), ("audit", "image")],
)
def test_no_command_spends_on_a_collapsed_tower(cli, models, parquet, tmp_path, command, side):
    base, account, run = ruined(models["clip"], tmp_path / "base", side), tmp_path / "account", tmp_path / "run"
    (labels := tmp_path / "labels.txt").write_text("\n".join(tiny.COLOURS))
    assert cli("account", "open", account, "--epsilon", 8, "--delta", 1e-5)[0] == 0
    before, paying = (account / "account.json").read_bytes(), ["--account", account, "--share", 0.5]
    arguments = {
        "train": ["train", *paying, "--output", run],
        "prototypes": ["prototypes", *paying, "--labels", labels, "--output", run],
        "eval": ["eval", "retrieval", *paying],
        "audit": ["audit", "--epsilon", 8, "--output", run],
    }[command]
    status, _, errors = cli(*arguments, "--model", base, "--data", parquet)
    assert status == 2 and f"{side} tower gives different inputs" in errors and "--accept collapsed-model" in errors
    assert (account / "account.json").read_bytes() == before and not list(run.rglob("ledger.json"))


def test_a_paid_sweep_spends_nothing_on_a_collapsed_tower(cli, models, parquet, tmp_path):
    base, account = ruined(models["clip"], tmp_path / "base", "text"), tmp_path / "account"
    assert cli("account", "open", account, "--epsilon", 8, "--delta", 1e-5)[0] == 0
    before, settings = (account / "account.json").read_bytes(), {"methods": ["gcl"], "rate_factors": [1], "steps": 1}
    with pytest.raises(UserError, match="text tower gives different inputs"):
        compare(
            CompareConfig(model=base, data=parquet, account=account, share=0.5, output=tmp_path / "out", **settings)
        )
    assert (account / "account.json").read_bytes() == before


@pytest.mark.parametrize("value", [0.0, 1e30, torch.nan])
def test_only_a_collapsed_base_can_be_accepted(cli, models, parquet, tmp_path, value):
    flags = ["--model", ruined(models["clip"], tmp_path / "base", "text", value), "--data", parquet, "--epsilon", 8]
    for command in (["train", "--steps", 1, "--output", tmp_path / "run"], ["eval", "retrieval"]):
        status, _, errors = cli(*command, *flags, "--accept", "collapsed-model")
        assert (status, "not finite" in errors) == ((0, False) if value == 0 else (2, True)), errors


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ({"tune": "head"}, 1e12),
        ({"tune": "lora"}, 1e30),
        ({"tune": "full"}, 1e12),
        ({"method": "anchored", "tune": "lora+head"}, 1e12),
        ({"method": "nonprivate", "tune": "head", "noise_multiplier": None, "declared_units": None}, 1e30),
        ({"method": "logit", "tune": "head", "optimizer": "sgd"}, 1e30),
        ({"tune": "head", **PLAIN_SGD}, 1e12),
    ],
    ids=str,
)
def test_a_ruinous_rate_costs_one_step_and_exports_nothing(trainer, cli, models, tmp_path, settings, rate):
    run, settings = tmp_path / "run", settings | {"output": tmp_path / "run", "steps": 4, "learning_rate": rate}
    for resume in (False, True):
        with pytest.raises(UserError, match="lower --learning-rate"):
            trainer("clip", resume=resume, **settings).train()
    assert not (run / "model").exists()
    assert settings.get("method") == "nonprivate" or steps_charged(run) == 1
    status, _, errors = cli("export", run, "--model", models["clip"], "--output", tmp_path / "again")
    assert status == 2 and "Nothing was exported" in errors and not (tmp_path / "again").exists()


def test_embeddings_that_are_not_finite_cannot_be_accepted(trainer, tmp_path):
    with pytest.raises(UserError, match="embeddings are not finite"):
        trainer(tune="head", steps=1, learning_rate=1e30, accept=["collapsed-model"], output=tmp_path).train()
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("side", ["image", "text"])
def test_a_collapsed_run_keeps_a_checkpoint_that_a_blend_saves(trainer, cli, models, tmp_path, side):
    class Collapse(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            norm = model.text_model.final_layer_norm if side == "text" else model.vision_model.post_layernorm
            norm.weight.data.fill_(1e-4)

    run, settings = tmp_path / "run", {"tune": "full", "steps": 1, "learning_rate": 1e-6}
    with pytest.raises(UserError, match=f"{side} tower has collapsed.*--blend.*--accept collapsed-model"):
        trainer("clip", output=run, callbacks=[Collapse()], **settings).train()
    assert not (run / "model").exists()
    export = ["export", run, "--model", models["clip"], "--output"]
    assert cli(*export, tmp_path / "whole")[0] == 2 and not (tmp_path / "whole").exists()
    assert cli(*export, tmp_path / "blend", "--blend", 0.25)[0] == 0
    assert cli(*export, tmp_path / "whole", "--accept", "collapsed-model")[0] == 0
    assert (
        trainer("clip", output=run, resume=True, accept=["collapsed-model"], **settings).train().model_folder.exists()
    )


@pytest.mark.parametrize("name", ["timm/vit_base_patch32_clip_224.openai", "google/siglip-base-patch16-224"])
def test_real_models_pass(download, name):
    assert tiny.load(download(name), image_size=96, how=EvalConfig(epsilon=1)).has_text
