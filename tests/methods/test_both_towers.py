"""Anchored negatives with adapters: the mean-field term, the phases, and the sketches between them."""

import signal

import pytest
import tiny
import torch
from oracle import assert_same_as_reference
from safetensors.torch import load_file
from torch.nn.functional import normalize, softplus

from dpclip import DPConfig, UserError
from dpclip.methods import METHODS
from dpclip.release.verify import verify
from dpclip.training.engine import Engine

PHASED = {"method": "anchored", "tune": "lora+head", "steps": 5, "adapter_steps": 3}
SKETCH = [None] * 4


def steps_of(result):
    return [event.get("steps") for event in result.privacy["events"]]


def prepared(model, rows, folder, steps_done, **settings):
    engine = tiny.engine(model, rows, folder / "cache", **PHASED | {"bank_size": 9} | settings)
    engine.steps_done = steps_done
    engine.prepare(engine.method.mechanism(folder / "ledger.json", 0), folder)
    engine.objective.begin_step(engine.world)
    return engine


def test_the_loss_is_infonce_plus_the_weighted_mean_field_term(models, rows, tmp_path):
    engine = prepared(models["siglip"], rows, tmp_path, 4)
    objective, [term] = engine.objective, tiny.terms_of(engine, [1])
    [loss] = objective.losses(objective.encode(term, None), term, torch.tensor([0]))
    image, text = (normalize(side.flatten(), dim=0) for side in engine.pairs.embed(term, None))
    images, texts = (objective._sides[side].negatives for side in ("image", "text"))
    scale, expected = engine.tuning.encoder.scale.exp(), 0
    for query, partner, candidates, items in ((image, text, texts, images), (text, image, images, texts)):
        own = (scale * torch.cat([partner[None], candidates]) @ query).softmax(0)[0]
        partitions = (scale * items @ candidates.T).logsumexp(1)
        expected += -own.log() + (1 - own) * softplus(scale * items @ partner - partitions).sum()
    assert loss.item() == pytest.approx(expected.item() / 2, rel=1e-4)


@pytest.mark.parametrize("cache", [True, False])
def test_at_rest_the_head_alone_trains_on_the_tuned_towers_embeddings(models, rows, tmp_path, cache):
    engine = prepared(models["naflex"], rows, tmp_path, 4, last_layers=1, cache=cache)
    assert engine.objective.pairs.is_fully_cached == cache and len(engine.objective.parameters) == 1
    assert_same_as_reference(engine, tiny.terms_of(engine, [1, 3, 0, 2]), 8)


def test_each_part_moves_in_its_own_steps_and_the_second_sketch_is_of_the_tuned_tower(trainer, rows, monkeypatch):
    run, moved, update = trainer(noise_multiplier=1e-4, learning_rate=0.02, **PHASED), [], Engine._update
    tuning = run._engine.tuning

    def watched(engine, releases):
        parts = (tuning.tower_parameters, tuning.head_maps)
        before = [tiny.flat(part.values()) for part in parts]
        update(engine, releases)
        moved.append([not torch.equal(tiny.flat(part.values()), old) for part, old in zip(parts, before, strict=True)])

    def mean_image():
        encoder = tuning.encoder
        return normalize(encoder.embed("image", encoder.image_inputs(rows[:]["image"]))).mean(0).detach().cpu()

    monkeypatch.setattr(Engine, "_update", watched)
    base, result = mean_image(), run.train()
    assert moved == [[step < 3, step >= 3] for step in range(5)]
    assert steps_of(result) == [*SKETCH, 3, *SKETCH, 2]
    sketched = load_file(result.model_folder.parent / "private/sketch.safetensors")["image/mean"]
    assert (sketched - mean_image()).norm() < 0.05 * (sketched - base).norm()
    verify(str(result.model_folder))


@pytest.mark.parametrize("negatives", ["sketch", "PUBLIC"])
def test_adapters_in_both_towers_get_a_new_bank_half_way(trainer, parquet, monkeypatch, negatives):
    source = parquet / "validation.parquet" if negatives == "PUBLIC" else negatives
    run, means = trainer("clip", method="anchored", tune="lora", steps=4, negatives=source, learning_rate=0.05), []
    bank, update = run._engine.objective._bank, Engine._update
    monkeypatch.setattr(Engine, "_update", lambda *given: (means.append(bank.sketches["text"].mean), update(*given)))
    result = run.train()
    assert [torch.equal(means[0], mean) for mean in means] == [True, True, False, False]
    assert steps_of(result) == ([*SKETCH, 2] * 2 if negatives == "sketch" else [4])
    adapter = load_file(result.model_folder / "adapter/adapter_model.safetensors")
    for tower in ("vision_model", "text_model"):
        assert any(tower in name and "lora_B" in name and tensor.any() for name, tensor in adapter.items())


@pytest.mark.parametrize(("step", "number"), [(2, None), (3, signal.SIGTERM), (4, None)])
def test_a_run_resumes_in_any_phase_and_ends_at_its_epsilon(trainer, stop, step, number):
    folder = stop(step, number, **PHASED)
    run = trainer(output=folder, resume=True, **PHASED)
    result = run.train()
    assert steps_of(result) == [*SKETCH, 3, *SKETCH, 2] and result.steps_lost == (number is None)
    assert result.epsilon == pytest.approx(run._engine.method.epsilon_after(5), abs=0.01)


def test_a_phased_run_takes_selective_release_and_workers(trainer):
    result = trainer(selective_release=True, batch_size=4, workers=1, last_layers=1, **PHASED).train()
    assert steps_of(result) == [*SKETCH, 3, *SKETCH, 2]


@pytest.mark.parametrize(
    ("units", "epsilon", "batch_size", "steps", "adapted"),
    [(7000, 8, 700, 416, 16), (7000, 1, 350, 70, 20), (10**6, 8, 8192, 523, 123)],
)
def test_the_default_schedule_follows_n_and_epsilon(monkeypatch, units, epsilon, batch_size, steps, adapted):
    monkeypatch.setattr("dpclip.privacy.plan.least_noise", lambda *_: 1.0)
    config = DPConfig(method="anchored", tune="lora+head", epsilon=epsilon)
    method = METHODS["anchored"](config, units)
    assert (method.batch_size, method.steps, method.tower_steps) == (batch_size, steps, range(adapted))
    assert method.plan.renewals == (adapted,)


def test_adapter_steps_need_both_parts(trainer):
    with pytest.raises(UserError, match="--adapter-steps is for --tune lora"):
        trainer(adapter_steps=1)
    with pytest.raises(UserError, match="needs --steps 6 or more"):
        trainer(**PHASED | {"adapter_steps": 5})


@pytest.mark.parametrize("method", ["anchored", "gcl", "nonprivate"])
def test_the_shortest_run_gives_each_part_a_step(method):
    config = DPConfig(method=method, tune="lora+head", epochs=0.01, noise_multiplier=None if "non" in method else 1)
    planned = METHODS[method](config, 100)
    assert (planned.tower_steps, planned.head_steps) == (range(1), range(1, 2))
