"""The cache of frozen layers, and the workers that decode images."""

import shutil
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from oracle import assert_same_as_reference
from safetensors.torch import load_file, save_file

from dpclip.encoding.cache import StateStore
from dpclip.encoding.embedder import Embedder
from dpclip.encoding.pixels import Decoder
from dpclip.models import towers
from dpclip.models.tuning import Tuning


@pytest.fixture
def encoded(monkeypatch, unrehearsed):
    """Counts the inputs that go through the frozen layers."""
    counts, compute = Counter(), towers.lower_states

    def counting(encoder, side, depth, inputs):
        counts[side] += tiny.distinct(inputs)
        return compute(encoder, side, depth, inputs)

    monkeypatch.setattr(towers, "lower_states", counting)
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"tune": "head", "views": 1},
        {"tune": "lora", "last_layers": 1},
        {"tune": "lora", "freeze": "image"},
        {"tune": "full", "last_layers": 1, "views": 1},
        {"tune": "full", "last_layers": 1, "freeze": "text", "gradient_checkpointing": True},
    ],
)
@pytest.mark.parametrize("family", ["clip", "siglip", "naflex", "align", "dino-roberta"])
def test_cold_and_warm_the_cache_equals_the_reference_loop(models, rows, tmp_path, family, settings):
    engine = tiny.engine(models[family], rows, tmp_path, **settings)
    terms = tiny.terms_of(engine, [3, 1, 9, 2])
    assert_same_as_reference(engine, terms[:2], micro_batch=4)
    for micro_batch in (4, 32):  # partly warm, then wholly
        assert_same_as_reference(engine, terms[::-1], micro_batch)
    assert any(tmp_path.rglob("*.data"))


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
        assert len(list(tmp_path.rglob("*.data"))) == 2
        assert tuning._skips_tokens == {"image": True, "text": True}  # on some devices, that changes the bits


def test_without_a_cache_dir_the_cache_goes_with_the_run(trainer, encoded):
    run = trainer(last_layers=1, batch_size=32, steps=3)
    encoded.clear()
    run.train()
    assert encoded == {"image": 32, "text": 32}
    assert not any(run._folder.root.rglob("*.data"))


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


@pytest.mark.parametrize("change", ["weights", "activation", "normalisation", "size", "image", "caption", "precision"])
def test_the_cache_is_never_stale(models, tmp_path, encoded, change):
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
    if change == "weights":
        tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
        tensors["text_model.encoder.layers.0.mlp.fc1.weight"][0, 0] += 1
        save_file(tensors, model / "model.safetensors")
    elif change == "activation":
        edit("config.json", "gelu_pytorch_tanh", "relu")
    elif change == "normalisation":
        edit("processor_config.json", "0.5", "0.4")
    elif change == "image":
        tiny.picture(9).save(tmp_path / "1.png")
    elif change == "caption":
        captions[0] = "z"
    else:
        settings |= {"image_size": 16} if change == "size" else {"precision": "bf16"}
    expected = {"weights": (0, 3), "normalisation": (3, 0), "size": (3, 0), "image": (1, 0), "caption": (0, 1)}
    assert misses() == expected.get(change, (3, 3))


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_store_gives_the_right_matrix_or_none(tmp_path, seed):
    random = np.random.default_rng(seed)
    matrices = {random.bytes(32): torch.randn(*random.integers(1, 9, 2)) for _ in range(12)}
    for part in (dict(list(matrices.items())[:6]), dict(list(matrices.items())[6:])):
        StateStore(tmp_path, "test").put(part)
    file = random.choice(sorted(path for path in tmp_path.rglob("*") if path.is_file()))
    data, place = bytearray(file.read_bytes()), random.integers(file.stat().st_size)
    data[place] ^= 1 << random.integers(8)
    file.write_bytes(data if seed % 2 else data[:place])
    store = StateStore(tmp_path, "test")
    store.refresh()
    found = {key: state for key in matrices if (state := store.get(key)) is not None}
    assert 6 <= len(found) < 12
    assert all(torch.equal(state, matrices[key]) for key, state in found.items())


def test_a_cache_that_would_fill_the_disk_stops_growing_and_the_run_goes_on(trainer, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage("."): usage._replace(free=1000))  # noqa: B008
    assert trainer(tune="head").train().privacy["private"]
    assert "are not cached" in caplog.text


def test_the_limit_is_for_all_the_stores_of_a_folder(tmp_path, caplog):
    stores = [StateStore(tmp_path, name, limit=1000) for name in "ab"]
    for number in range(8):
        stores[number % 2].put({bytes([number]) * 32: torch.ones(5, 10)})
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.data")) == 1000
    assert "stops growing" in caplog.text and not any(store.is_growing for store in stores)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cache_past_its_limit_is_skipped_and_changes_no_bit(trainer, tmp_path, caplog, precision):
    def weights(name, **limit):
        settings = {"last_layers": 1, "insecure_seed": 0, "precision": precision, "cache_dir": str(tmp_path / name)}
        return load_file(trainer(**settings, **limit).train().model_folder / "model.safetensors")

    cached = weights("whole")
    assert "not cached" not in caplog.text and list((tmp_path / "whole").rglob("*.data"))
    torch.testing.assert_close(weights("skipped", cache_limit=1e-6), cached, rtol=0, atol=0)
    assert "Raise --cache-limit" in caplog.text and not list((tmp_path / "skipped").rglob("*.data"))


@pytest.mark.parametrize("settings", [{"views": 1}, {"last_layers": 1}])
def test_workers_decode_every_image_and_change_nothing(trainer, rows, monkeypatch, caplog, unrehearsed, settings):
    broken = Dataset.from_list([{"image": {"bytes": b"broken", "path": None}, "caption": "a", "colour": 0}])
    table = Dataset.from_list([*rows.data.to_pylist(), *broken.data.to_pylist()])
    settings = settings | {"train": table, "insecure_seed": 0, "batch_size": 33, "group_size": 6, "micro_batch_size": 8}
    alone, helped = (trainer(workers=workers, **settings) for workers in (0, 2))
    expected = load_file(alone.train().model_folder / "model.safetensors")
    decode, decoded_here = Decoder.__getitem__, []
    monkeypatch.setattr(Decoder, "__getitem__", lambda self, pairs: decoded_here.extend(pairs) or decode(self, pairs))
    caplog.clear()
    torch.testing.assert_close(load_file(helped.train().model_folder / "model.safetensors"), expected)
    assert len(decoded_here) == 0
    assert "as at: row 32" in caplog.text
