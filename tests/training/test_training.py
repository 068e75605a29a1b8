"""The privacy rules as the whole trainer keeps them, and what each option trains."""

import json
import re
from collections import Counter

import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file
from scipy import stats
from tiny import flat
from transformers import AutoModel, AutoProcessor

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.gradients import parallel, reference
from dpclip.models.encoder import Encoder
from dpclip.training.optimizer import rate_factor

PLAIN_SGD = {"optimizer": "sgd", "schedule": "constant", "learning_rate": 1.0}
EVERY_TUNING = pytest.mark.parametrize(
    ("family", "tune"), [(family, tune) for family in ("clip", "siglip") for tune in ("lora", "head", "full")]
)


def one_step(engine, ledger_path, seed=0):
    """What a step subtracts from each trainable tensor."""
    before = {name: parameter.detach().clone() for name, parameter in engine.tuning.trained.items()}
    engine.step(engine.method.mechanism(ledger_path, seed))
    return {name: before[name] - parameter.detach() for name, parameter in engine.tuning.trained.items()}


def weights(result):
    return load_file(result.model_folder / "model.safetensors")


@EVERY_TUNING
def test_every_trainable_tensor_gets_the_stated_noise(models, rows, tmp_path, family, tune):
    settings = {"batch_size": 12, "group_size": 4, "clip_norm": 0.002, "noise_multiplier": 100.0, "loss": "sigmoid"}
    engine = tiny.engine(models[family], rows, tune=tune, steps=40, micro_batch_size=8, **settings, **PLAIN_SGD)
    start = {name: parameter.detach().clone() for name, parameter in engine.tuning.trained.items()}
    mechanism, moves = engine.method.mechanism(tmp_path / "ledger.json", 0), {name: [] for name in start}
    for _ in range(40):
        engine.step(mechanism)
        for name, parameter in engine.tuning.trained.items():
            moves[name].append(parameter.detach() - start[name])
            parameter.data.copy_(start[name])
    stated = mechanism.statement()
    std = stated["sensitivity"] * stated["events"][0]["noise_multiplier"] / stated["groups"]
    assert std == pytest.approx(2 * 0.002 * 100 / 3)
    for name, steps in moves.items():
        noise = flat(steps) / std
        low, high = stats.chi2.interval(1 - 1e-6, len(noise))
        assert low < noise.square().sum() < high, name
        assert (torch.stack(steps).square().mean(0).sqrt() > 0.3 * std).all(), name  # each coordinate
    assert flat([move for steps in moves.values() for move in steps]).std() == pytest.approx(std, rel=0.02)


@EVERY_TUNING
def test_no_two_runs_share_their_noise(trainer, no_dry_run, family, tune):
    moves = []
    for _ in range(2):
        torch.manual_seed(0)
        run = trainer(family, tune=tune, steps=1, clip_norm=1e-4, noise_multiplier=1000.0, **PLAIN_SGD)
        parameters = run._engine.objective.parameters
        start = flat(parameters)
        run.train()
        moves.append(flat(parameters) - start)
    assert torch.corrcoef(torch.stack(moves))[0, 1].abs() < 6 / len(moves[0]) ** 0.5


@pytest.mark.parametrize(("method", "groups"), [("gcl", 3), ("batch", 1)])
def test_plain_sgd_subtracts_exactly_the_release(models, rows, tmp_path, method, groups):
    settings = {"method": method, "batch_size": 12, "group_size": 4, "clip_norm": 0.5, "noise_multiplier": 0.0}
    engine = tiny.engine(models["clip"], rows, tune="full", **settings, **PLAIN_SGD | {"learning_rate": 0.3})
    twin = engine.method.mechanism(tmp_path / "twin.json", 0)
    mechanism = engine.method.mechanism(tmp_path / "ledger.json", 0)
    for _ in range(2):  # momentum would show in the second
        terms = [[pair for unit in term for pair in engine.units.draw_pairs(unit)] for term in twin.draw()]
        assert len(terms) == groups
        release = flat(reference.clipped_sum(engine.objective, terms, twin.weights).sums) / groups
        before = flat(engine.objective.parameters)
        engine.step(mechanism)
        assert (before - flat(engine.objective.parameters) - 0.3 * release).norm() < 1e-3 * release.norm()


def test_nonprivate_is_the_plain_gradient_with_the_whole_batch_as_negatives(models, rows, tmp_path):
    settings = {"method": "nonprivate", "batch_size": 32, "micro_batch_size": 5, "clip_norm": 1e-6}
    engine = tiny.engine(models["clip"], rows, tune="full", **settings, **PLAIN_SGD)
    encoder = engine.tuning.encoder
    inputs = tiny.model_inputs(encoder, rows[:])
    expected = flat(torch.autograd.grad(encoder.model(**inputs, return_loss=True).loss, engine.objective.parameters))
    assert (flat(one_step(engine, tmp_path / "ledger.json").values()) - expected).norm() < 1e-3 * expected.norm()


def test_an_empty_batch_is_noised_stepped_and_charged(models, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("dpclip.privacy.mechanism.poisson_sample", lambda *_: torch.arange(0).numpy())
    engine = tiny.engine(models["siglip"], rows, batch_size=16, group_size=4, clip_norm=1, **PLAIN_SGD)
    assert flat(one_step(engine, tmp_path / "ledger.json").values()).std() == pytest.approx(2 / 4, rel=0.05)
    assert json.loads((tmp_path / "ledger.json").read_text())["events"][0]["steps"] == 1


def test_the_micro_batch_changes_neither_gradient_nor_noise(models, rows, tmp_path):
    settings = {"batch_size": 20, "group_size": 5, "views": 1, **PLAIN_SGD}
    small, large = (
        one_step(tiny.engine(models["siglip"], rows, micro_batch_size=size, **settings), tmp_path / f"{size}.json")
        for size in (3, 64)
    )
    torch.testing.assert_close(small, large, rtol=0, atol=1e-5)


def test_a_crash_is_neither_retried_nor_refunded(trainer, monkeypatch):
    run, calls, clipped_sum = trainer(steps=5), [], parallel.clipped_sum

    def crash_in_the_second_step(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise MemoryError
        return clipped_sum(*arguments)

    monkeypatch.setattr(parallel, "clipped_sum", crash_in_the_second_step)
    with pytest.raises(MemoryError):
        run.train()
    with pytest.raises(UserError):
        run.train()
    with pytest.raises(UserError, match="already holds a run"):
        trainer(output=run.args.output)
    assert len(calls) == 2
    assert json.loads(run._folder.ledger.read_text())["events"][0]["steps"] == 2
    assert not run._folder.model.exists()


@pytest.mark.parametrize("tune", ["lora", "head"])
@pytest.mark.parametrize("family", ["clip", "naflex"])
def test_unusable_rows_count_in_n_and_stop_nothing(trainer, caplog, family, tune):
    good = [{"image": tiny.png(tiny.picture(i)), "caption": f"thing {i}"} for i in range(6)]
    bad = [
        {"image": b"not an image", "caption": "a"},
        {"image": tiny.png(tiny.picture(7))[:200], "caption": "b"},
        {"image": tiny.png(tiny.picture(8)), "caption": None},
        {"image": tiny.png(tiny.picture(9).resize((1, 1))), "caption": "<|endoftext|></s><mask>\0" + "x" * 10**6},
        {"image": tiny.png(tiny.picture(10).resize((1, 5000))), "caption": "c"},
        {"image": tiny.png(tiny.picture(11).resize((40, 3))), "caption": "d"},
    ]
    result = trainer(family, Dataset.from_list(good + bad), tune=tune, batch_size=12, views=1, accept="markup").train()
    assert result.privacy["units"] == 12
    assert flat(weights(result).values()).isfinite().all()
    assert re.search(r"3 images were unreadable and left out, as at: row 6 [^;]*; row 7 [^;]*; row 10 ", caplog.text)


def test_one_image_under_several_keys_is_refused(trainer, caplog):
    rows = tiny.coco_rows(range(4))
    trainer(train=rows, batch_size=4, steps=1).train()
    assert "repeat another" not in caplog.text
    with pytest.raises(UserError, match="8 images repeat another under a different key"):
        trainer(train=rows.remove_columns("cocoid").add_column("image_id", list(range(12))), batch_size=4)


def test_an_insecure_seed_repeats_a_run_and_voids_its_guarantee(trainer):
    first, again, other = (trainer(insecure_seed=seed, views=1).train() for seed in (0, 0, 1))
    torch.testing.assert_close(weights(first), weights(again))
    assert not torch.allclose(flat(weights(first).values()), flat(weights(other).values()))
    assert (first.privacy["private"], first.epsilon) == (False, None)


def test_pair_choice_and_views_are_secret_without_a_seed(models, rows):
    def views():
        torch.manual_seed(0)
        return tiny.engine(models["clip"], rows, views=1, insecure_seed=None).units.draw_pairs(0)[0].views

    assert views() != views()


def test_dropout_is_off(models, rows, tmp_path):
    model = AutoModel.from_pretrained(models["clip"]).train()
    run = DPTrainer(model, DPConfig(output=tmp_path, noise_multiplier=1), rows)
    assert not any(module.training for module in run.model.modules())


def test_evaluation_does_not_steer_training(trainer):
    scored, unscored = (trainer(held_out=rows, insecure_seed=0).train() for rows in (tiny.dataset(8, 100), None))
    torch.testing.assert_close(weights(scored), weights(unscored))


@pytest.mark.parametrize(
    ("family", "settings", "moved"),
    [
        ("siglip", {"tune": "head"}, lambda name: name.startswith("text_model.head.")),
        ("clip", {"tune": "head"}, lambda name: "_projection" in name),
        ("clip", {"tune": "head", "freeze": "text"}, lambda name: name == "visual_projection.weight"),
        ("siglip", {"tune": "lora"}, lambda name: "self_attn" in name and name.endswith("weight")),
        (
            "clip",
            {"tune": "lora", "last_layers": 1, "freeze": "image"},
            lambda name: name.startswith("text_model.encoder.layers.1.self_attn") and name.endswith("weight"),
        ),
        ("clip", {"tune": "full"}, lambda name: True),
        ("naflex", {"tune": "full", "loss": "sigmoid"}, lambda name: True),
        ("siglip", {"tune": "full"}, lambda name: name != "logit_bias"),
        ("siglip", {"tune": "full", "temperature": 0.1}, lambda name: not name.startswith("logit")),
        ("clip", {"tune": "full", "freeze": "image"}, lambda name: not name.startswith("vis")),
        (
            "clip",
            {"tune": "full", "last_layers": 1},
            lambda name: not any(part in name for part in ("embeddings", "layers.0", "pre_layrnorm")),
        ),
    ],
)
def test_only_the_chosen_tensors_move(trainer, models, family, settings, moved):
    base = load_file(models[family] / "model.safetensors")
    result = trainer(family, learning_rate=0.01, **settings).train()
    tuned, refitted = weights(result), {"logit_scale", "logit_bias"} if "calibration" in result.privacy else set()
    assert {name for name in base if not torch.equal(base[name], tuned[name])} == set(filter(moved, base)) | refitted


def test_head_encodes_each_input_and_its_fixed_views_once(trainer, monkeypatch, no_dry_run):
    run = trainer(tune="head", views=2, batch_size=32, steps=4, held_out=tiny.dataset(8, 100))
    monkeypatch.setattr("dpclip.release.export._require_sound", lambda *_: None)  # these two embed made-up inputs
    monkeypatch.setattr("dpclip.models.calibration.Start.synthetic_cosines", lambda *_: None)
    monkeypatch.setattr("dpclip.training.trainer.announce_cpu_time", lambda *_: None)
    encoded, embed = Counter(), Encoder.embed

    def counting(encoder, side, inputs):
        encoded[side] += tiny.distinct(inputs)
        return embed(encoder, side, inputs)

    monkeypatch.setattr(Encoder, "embed", counting)
    run.train()
    assert encoded == {"image": 32 * 3 + 8, "text": 32 + 8 + len(tiny.COLOURS)}


@pytest.mark.parametrize(
    ("family", "tune", "method", "rate"),
    [
        ("clip", "head", "gcl", 0.02),
        ("siglip", "head", "gcl", 0.02),
        ("siglip", "lora", "gcl", 0.03),
        ("clip", "full", "nonprivate", 0.002),
    ],
)
def test_training_at_epsilon_8_beats_the_base(trainer, family, tune, method, rate):
    run = trainer(
        family,
        tiny.dataset(400),
        tiny.dataset(40, start=1000),
        **{"tune": tune, "method": method, "learning_rate": rate, "label_column": "colour", "templates": ["{}"]},
        **{"noise_multiplier": None, "epsilon": 8, "steps": 25, "batch_size": 160, "insecure_seed": 0},
        micro_batch_size=256,
    )
    result = run.train()
    assert result.tuned["acc1"] >= result.base["acc1"] + 0.4


def test_a_model_object_and_its_processor_can_be_passed_in(models, rows, tmp_path):
    model = AutoModel.from_pretrained(models["clip"], dtype=torch.bfloat16)
    config = DPConfig(output=tmp_path / "run", noise_multiplier=1, steps=1)
    processor = AutoProcessor.from_pretrained(models["clip"])
    run = DPTrainer(model, config, rows, tiny.dataset(8, 100), processing_class=processor)
    result = run.train()
    assert run.evaluate() == result.tuned
    assert {tensor.dtype for tensor in weights(result).values()} == {torch.float32}
    run.save_model(tmp_path / "copy")
    assert (tmp_path / "copy/privacy.json").read_text() == (result.model_folder / "privacy.json").read_text()
    with pytest.raises(UserError, match="not empty"):
        run.save_model(tmp_path / "copy")
    with pytest.raises(UserError, match="spent its budget"):
        run.train()


def test_schedules():
    def factors(steps, **settings):
        return [rate_factor(DPConfig(**settings), step, steps) for step in range(steps)]

    assert factors(40, schedule="constant") == [1] * 40
    assert factors(4, schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert factors(3, schedule="cosine") == pytest.approx([1, 0.75, 0.25])
    assert factors(40)[:3] == pytest.approx([1 / 3, 2 / 3, 1])
    assert factors(40, optimizer="sgd")[0] == 1
