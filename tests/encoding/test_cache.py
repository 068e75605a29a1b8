"""The cache of frozen layers gives what the whole model would, and is never stale."""

import shutil
from collections import Counter

import pytest
import tiny
import torch
from datasets import Dataset
from oracle import assert_same_as_reference
from safetensors.torch import load_file, save_file

from dpclip.encoding.embedder import Embedder
from dpclip.models import towers
from dpclip.models.tuning import Tuning

FAMILIES = ("clip", "siglip", "naflex", "align", "dino-roberta")
RECOMPUTED = {"tune": "full", "last_layers": 1, "freeze": "text", "gradient_checkpointing": True}


@pytest.fixture
def encoded(monkeypatch, no_dry_run):
    """Counts the inputs that go through the frozen layers."""
    counts, compute = Counter(), towers.lower_states

    def counting(encoder, side, depth, inputs):
        counts[side] += tiny.distinct(inputs)
        return compute(encoder, side, depth, inputs)

    monkeypatch.setattr(towers, "lower_states", counting)
    return counts


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"tune": "lora", "last_layers": 1}) for family in FAMILIES),
        *((family, {"tune": "head", "views": 1}) for family in ("clip", "naflex", "align")),
        *((family, {"tune": "lora", "freeze": "image"}) for family in ("siglip", "align")),
        *((family, {"tune": "full", "last_layers": 1, "views": 1}) for family in ("siglip", "dino-roberta")),
        *((family, RECOMPUTED) for family in ("clip", "naflex")),
    ],
    ids=str,
)
def test_cold_and_warm_the_cache_equals_the_reference_loop(models, rows, tmp_path, family, settings):
    engine = tiny.engine(models[family], rows, tmp_path, **settings)
    terms = tiny.terms_of(engine, [3, 1, 9, 2])
    assert_same_as_reference(engine, terms[:2], micro_batch=4)
    for micro_batch in (4, 32):  # partly warm, then wholly
        assert_same_as_reference(engine, terms[::-1], micro_batch)
    assert any(tmp_path.rglob("*.sqlite"))


def test_runs_share_a_cache_dir_and_encode_each_input_once(trainer, tmp_path, encoded):
    settings = {"last_layers": 1, "batch_size": 32, "steps": 3, "cache_dir": tmp_path / "cache"}
    for run in (trainer(**settings), trainer(**settings, tune="full")):
        encoded.clear()
        run.train()
        assert encoded == ({"image": 32, "text": 32} if run.args.tune == "lora" else {})
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700


def test_a_model_that_only_embeds_shares_the_entries_of_training(models, rows, tmp_path):
    engine = tiny.engine(models["clip"], rows, tune="head", cache_dir=str(tmp_path))
    for tuning in (engine.tuning, Tuning(tiny.load(models["clip"]))):
        embedder = Embedder(tuning, engine.world, None, engine.config)
        embedder.images(engine.units.records, range(4))
        embedder.texts(engine.units.records, ["a red dog"])
        assert len(list(tmp_path.rglob("*.sqlite"))) == 2
        assert [own.skips_tokens for own in tuning.shortcuts.values()] == [
            True,
            True,
        ]  # that can change bits


def test_without_a_cache_dir_the_cache_goes_with_the_run(trainer, encoded):
    run = trainer(last_layers=1, batch_size=32, steps=3)
    encoded.clear()
    run.train()
    assert encoded == {"image": 32, "text": 32}
    assert not any(run._folder.root.rglob("*.sqlite"))


def test_fresh_views_rule_out_the_image_cache_and_say_so(trainer, caplog, encoded):
    with caplog.at_level("INFO", "dpclip"):
        run = trainer(last_layers=1, batch_size=32, views=1)
    encoded.clear()
    run.train()
    assert encoded == {"text": 32} and "cached for text only" in caplog.text


def test_with_no_cache_equal_captions_still_pass_the_frozen_layers_once_a_pass(models, rows, tmp_path, encoded):
    engine = tiny.engine(models["clip"], rows, tmp_path, last_layers=1, label_column="colour", cache=False)
    encoded.clear()
    assert_same_as_reference(engine, tiny.terms_of(engine, [6, 6]), micro_batch=32)
    assert encoded == {"text": len(tiny.COLOURS)} and not any(tmp_path.iterdir())


def test_the_cache_is_never_stale(models, tmp_path, encoded):
    model = shutil.copytree(models["siglip"], tmp_path / "model")
    captions, settings = ["a", "b", "c"], {"last_layers": 1, "cache_dir": tmp_path / "cache", "image_root": tmp_path}
    for seed in range(3):
        tiny.picture(seed).save(tmp_path / f"{seed}.png")

    def misses():
        rows = Dataset.from_dict({"image": ["0.png", "1.png", "2.png"], "caption": captions})
        engine = tiny.engine(model, rows, **settings)
        encoded.clear()
        assert_same_as_reference(engine, tiny.terms_of(engine, [3]), 8, 0.5 if "precision" in settings else 2e-4)
        return encoded["image"], encoded["text"]

    def edit(name, old, new):
        assert old in (model / name).read_text()
        (model / name).write_text((model / name).read_text().replace(old, new))

    assert (misses(), misses()) == ((3, 3), (0, 0))
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["text_model.encoder.layers.0.mlp.fc1.weight"][0, 0] += 1
    save_file(tensors, model / "model.safetensors")
    assert misses() == (0, 3)
    edit("config.json", "gelu_pytorch_tanh", "relu")
    assert misses() == (3, 3)
    edit("processor_config.json", "0.5", "0.4")
    assert misses() == (3, 0)
    tiny.picture(9).save(tmp_path / "1.png")
    assert misses() == (1, 0)
    captions[0] = "z"
    assert misses() == (0, 1)
    settings["image_size"] = 16
    assert misses() == (3, 0)
    settings["precision"] = "bf16"
    assert misses() == (3, 3)


def test_a_cache_that_would_fill_the_disk_stops_growing_and_the_run_goes_on(trainer, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage("."): usage._replace(free=1000))  # noqa: B008
    assert trainer(tune="head").train().privacy["private"]
    assert "are not cached" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cache_past_its_limit_is_skipped_and_changes_no_bit(trainer, tmp_path, caplog, precision):
    def weights(name, **limit):
        settings = {"last_layers": 1, "insecure_seed": 0, "precision": precision, "cache_dir": str(tmp_path / name)}
        return load_file(trainer(**settings, **limit).train().model_folder / "model.safetensors")

    cached = weights("whole")
    assert "not cached" not in caplog.text and list((tmp_path / "whole").rglob("*.sqlite"))
    torch.testing.assert_close(weights("skipped", cache_limit=1e-6), cached, rtol=0, atol=0)
    assert "Raise --cache-limit" in caplog.text and not list((tmp_path / "skipped").rglob("*.sqlite"))
