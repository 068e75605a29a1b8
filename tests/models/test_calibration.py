"""The refit of the logits' scale and bias keeps the probabilities of unrelated pairs."""

import shutil

import pytest
import tiny
import torch
from releases import card_of, record_of
from safetensors.torch import load_file
from transformers import AutoModel

from dpclip.models.loading import load_encoder


def logits(model, rows):
    encoder = load_encoder(model)
    with torch.no_grad():
        return encoder.model(
            **encoder.image_inputs(rows[:]["image"]), **encoder.text_inputs(rows[:]["caption"])
        ).logits_per_image


@pytest.fixture
def clustered(models, tmp_path, monkeypatch):
    """Gives SigLIP what a pretrained one has: a large part that all of a tower's embeddings share."""
    folder = shutil.copytree(models["siglip"], tmp_path / "clustered")
    model, random = AutoModel.from_pretrained(models["siglip"]), torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        if "norm" in name and name.endswith("bias"):
            tensor.data += 8 * torch.randn(tensor.shape, generator=random)
    model.save_pretrained(folder)
    monkeypatch.setitem(models, "siglip", folder)


def assert_refitted(base, folder, data, source, gain=3):
    """The logits' mean and spread are `gain` times as near to the base model's as they would be without."""
    fit, before, after = record_of(folder)["calibration"], logits(base, data), logits(folder, data)
    unfitted = (after - fit["bias"]) / fit["scale"] * fit["scale_before"] + fit["bias_before"]
    moved = [abs(own.mean() - before.mean()) + abs(own.std() - before.std()) for own in (after, unfitted)]
    assert fit["source"] == source and moved[0] < moved[1] / gain and f"to {fit['bias']:.2f}" in card_of(folder)


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        ({"method": "anchored", "tune": "lora+head", "last_layers": 2}, "the bank of negatives"),
        ({"method": "anchored", "blend": 0.5}, "the bank of negatives"),
        ({"eval_public": True}, "public data"),
    ],
)
def test_unrelated_pairs_keep_their_probabilities(trainer, cli, models, rows, tmp_path, settings, source):
    held_out, settings = tiny.dataset(32, start=100), settings | {"noise_multiplier": 1e-4, "steps": 6}
    run = trainer(held_out=held_out, learning_rate=0.02, output=tmp_path / "run", **settings)
    result, data = run.train(), held_out if "eval_public" in settings else rows
    assert_refitted(models["siglip"], result.model_folder, data, source)
    assert run.model.logit_bias.item() == pytest.approx(result.privacy["calibration"]["bias"])
    export = ["export", tmp_path / "run", "--model", models["siglip"], "--output"]
    assert cli(*export, tmp_path / "again")[0] == cli(*export, tmp_path / "blend", "--blend", 0.4)[0] == 0
    assert torch.equal(logits(tmp_path / "again", data), logits(result.model_folder, data))
    assert_refitted(models["siglip"], tmp_path / "blend", data, source, gain=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"tune": "lora+head"},
        {"tune": "full", "temperature": 0.1},
        {"method": "anchored"},
    ],
    ids=str,
)
@pytest.mark.usefixtures("clustered")
def test_a_run_with_no_public_data_and_no_clear_sketch_is_refitted(trainer, cli, models, rows, tmp_path, settings):
    run, base = tmp_path / "run", models["siglip"]
    folder = trainer(output=run, learning_rate=0.06, insecure_seed=0, **settings).train().model_folder
    assert_refitted(base, folder, rows, "made-up inputs", gain=1)
    for share in (0, 0.5):
        assert cli("export", run, "--model", base, "--blend", share, "--output", tmp_path / str(share))[0] == 0
    assert_is_base(tmp_path / "0", base)
    assert_refitted(base, tmp_path / "0.5", rows, "made-up inputs", gain=1)


def assert_is_base(folder, base):
    found, expected = (load_file(own / "model.safetensors") for own in (folder, base))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert "calibration" not in record_of(folder)


@pytest.mark.parametrize(
    "settings", [{"eval_public": True}, {"method": "anchored", "noise_multiplier": 1e-4}, {"tune": "full"}], ids=str
)
def test_a_blend_of_0_is_the_base_model(trainer, cli, models, tmp_path, settings):
    settings, base = settings | {"held_out": tiny.dataset(9, start=100), "learning_rate": 0.03}, models["siglip"]
    assert_is_base(trainer(blend=0, **settings).train().model_folder, base)
    trainer(output=tmp_path / "run", **settings).train()
    assert cli("export", tmp_path / "run", "--model", base, "--blend", 0, "--output", tmp_path / "0")[0] == 0
    assert_is_base(tmp_path / "0", base)


def test_synthetic_pairs_that_move_each_their_own_way_bring_no_refit(trainer):
    """They say nothing of the data then, and in this run a refit would do harm."""
    assert "calibration" not in trainer(tune="head", learning_rate=0.03, insecure_seed=0).train().privacy


def test_a_trained_scale_is_exported_as_it_is(trainer, models):
    result = trainer(tune="full", learning_rate=0.03, held_out=tiny.dataset(9, start=100), eval_public=True).train()
    base, tuned = (load_file(own / "model.safetensors") for own in (models["siglip"], result.model_folder))
    trained = load_file(result.model_folder.parent / "private/checkpoint.safetensors")
    scale = trained["weight/logit_scale"]
    assert tuned["logit_scale"] == scale != base["logit_scale"] and tuned["logit_bias"] == base["logit_bias"]
    assert "calibration" not in result.privacy


@pytest.mark.usefixtures("clustered")
def test_the_refit_reads_no_private_data(trainer):
    runs = [trainer(held_out=tiny.dataset(9, start), method="anchored", insecure_seed=0) for start in (100, 200)]
    fits = [run.train().privacy["calibration"] for run in runs]
    assert fits[0] == fits[1]


@pytest.mark.usefixtures("clustered")
def test_the_checkpoint_of_an_unfinished_run_is_refitted(stop, cli, models, tmp_path):
    run = stop(2, method="anchored", insecure_seed=0)
    assert cli("export", run, "--model", models["siglip"], "--output", tmp_path / "early")[0] == 0
    assert record_of(tmp_path / "early")["calibration"]["source"] == "made-up inputs"


@pytest.mark.parametrize(
    "settings", [{"loss": "sigmoid"}, {"eval_public": True, "optimizer": "sgd", "schedule": "constant"}]
)
@pytest.mark.usefixtures("clustered")
def test_no_refit_comes_under_the_sigmoid_loss_or_plain_sgd(trainer, models, settings):
    result = trainer(held_out=tiny.dataset(9, start=100), **settings).train()
    base, tuned = (AutoModel.from_pretrained(name) for name in (models["siglip"], result.model_folder))
    assert "calibration" not in result.privacy and torch.equal(base.logit_bias, tuned.logit_bias)
    assert "sigmoid probabilities, so refit" in card_of(result.model_folder)
