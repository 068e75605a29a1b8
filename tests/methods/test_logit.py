"""Logit-DP: the sum is the brute-force one, and no unit moves it by more than the stated sensitivity."""

import json
import math
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
from oracle import brute_force_logit_sum, logit_loss, logit_sum
from tiny import flat
from torch.nn.functional import normalize

from dpclip import DPConfig, UserError
from dpclip.gradients import pairwise
from dpclip.methods import METHODS
from dpclip.methods.logit.objective import LogitObjective
from dpclip.privacy.plan import LogitPlan, clip_weights
from dpclip.release.verify import verify
from dpclip.utils.processes import World

B = 1e-3


def plan_of(units, temperature=1.0, spread_out=0.0):
    return LogitPlan(units, units, 1, B, 1.0, 1e-9, temperature, spread_out)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("siglip", {"tune": "head"}),
        ("clip", {"tune": "head", "spread_out": 0.7, "temperature": 0.3}),
        ("clip", {"tune": "head", "freeze": "text"}),
        ("siglip", {"tune": "lora", "spread_out": 2.0}),
        ("naflex", {"tune": "lora", "last_layers": 1, "temperature": 0.2}),
        ("clip", {"tune": "full"}),
    ],
)
def test_the_sum_equals_brute_force(models, rows, tmp_path, monkeypatch, family, settings):
    monkeypatch.setattr(pairwise, "MAX_COSINES", 10)
    engine = tiny.engine(models[family], rows, tmp_path, method="logit", **settings)
    (batch,) = tiny.terms_of(engine, [4])
    batch.append(batch[0])  # a copy stays a negative: the bound allows no masking
    expected, clip_rule, own_norms, loss = brute_force_logit_sum(engine, batch)
    result = logit_sum(engine, batch, clip_rule, micro_batch=3)
    assert (flat(result.sums) - expected).norm() < 2e-4 * expected.norm()
    torch.testing.assert_close(result.norms, own_norms, rtol=2e-4, atol=0)
    assert float(result.loss) == pytest.approx(loss / len(batch), rel=1e-4)


def test_with_no_clip_it_is_the_gradient_of_the_loss(models, rows):
    engine = tiny.engine(models["clip"], rows, method="logit", tune="head", spread_out=0.5)
    (batch,) = tiny.terms_of(engine, [9])
    images, texts, *_ = engine.objective.encode(batch, None)
    expected = flat(torch.autograd.grad(logit_loss(images[:, 0] @ texts.T, 1.0, 0.5), engine.objective.parameters))
    assert (flat(logit_sum(engine, batch, torch.ones_like).sums) - expected).norm() < 1e-4 * expected.norm()


def coefficients(embeddings, temperature, spread_out):
    sides = [pairwise.Side(side, side, None) for side in embeddings]
    return pairwise.BatchLoss(sides, temperature, spread_out).coefficients(slice(0, embeddings.shape[1]))[1]


def worst_move(embeddings, temperature, spread_out):
    """By the last unit, if each clipped gradient has length B and points whichever way adds most."""
    without = coefficients(embeddings[:, :-1], temperature, spread_out)
    change = coefficients(embeddings, temperature, spread_out) - torch.nn.functional.pad(without, (0, 1, 0, 1))
    return B * change.abs().sum()


@pytest.mark.parametrize(("units", "temperature", "spread_out"), [(2, 1, 0), (9, 0.1, 0), (60, 1, 0), (30, 2, 5)])
def test_a_search_over_hostile_embeddings_stays_within_the_sensitivity(units, temperature, spread_out):
    torch.manual_seed(0)
    opposed = torch.zeros(2, units, 3, dtype=torch.float64)
    opposed[0, :, 0], opposed[1, :, 0], opposed[1, -1, 0] = 1, -1, 1  # the new caption outbids all of the others
    found = 0.0
    for start in (opposed + 0.01 * torch.randn_like(opposed), torch.randn_like(opposed)):
        optimizer = torch.optim.Adam([start.requires_grad_()], lr=0.1, maximize=True)
        for _ in range(60):
            optimizer.zero_grad()
            move = worst_move(start, temperature, spread_out)
            move.backward()
            optimizer.step()
            found = max(found, move.item())
    sensitivity = plan_of(units, temperature, spread_out).sensitivity
    share = (1 + units / (1 + units * math.exp(-2 / temperature))) / (1 + math.exp(2 / temperature))  # at this size
    assert share * sensitivity / 5 < found <= sensitivity


def test_the_sensitivity_holds_for_a_batch_far_larger_than_n():
    opposed = torch.zeros(2, 400, 3, dtype=torch.float64)
    opposed[0, :, 0], opposed[1, :, 0], opposed[1, -1, 0] = 1, -1, 1
    assert 2 * B * (1 + math.exp(2) / (math.exp(2) + 1)) < worst_move(opposed, 1.0, 0.0) <= plan_of(1).sensitivity


def test_the_sensitivity_is_the_bound_at_an_endless_batch():
    assert plan_of(10**8).sensitivity == plan_of(1).sensitivity == pytest.approx(16.778 * B, rel=1e-4)
    assert plan_of(10, 0.5).sensitivity == pytest.approx(4 * B * (1 + math.exp(4)))
    assert plan_of(50, 1, 2).sensitivity - plan_of(50).sensitivity == pytest.approx(12 * B)


def head_sum(inputs, maps):
    sides = [pairwise.Side(rows + rows @ weight.T, rows, weight) for rows, weight in zip(inputs, maps, strict=True)]
    objective = SimpleNamespace(temperature=1.0, spread_out=1.0, parameters=maps, sides=lambda *_: sides)
    clip_rule = partial(clip_weights, clip_norm=B)
    return flat(pairwise.clipped_sum(objective, range(inputs.shape[1]), clip_rule, 8, World(inputs.device)).sums)


@pytest.mark.parametrize("seed", range(5))
def test_embeddings_that_a_map_cancels_or_aligns_stay_within_the_sensitivity(seed):
    torch.manual_seed(seed)
    inputs, maps = torch.randn(2, 7, 4), [torch.eye(4) * -(1 - 1e-7 * seed), torch.zeros(4, 4)]
    without = head_sum(inputs[:, :-1], maps)
    for scale in (0, 1e-30, 1, 1e30):
        inputs[:, -1] = scale * normalize(inputs[0, 0], dim=0)
        assert (head_sum(inputs, maps) - without).norm() <= plan_of(7, 1, 1).sensitivity


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_a_hostile_image_stays_within_the_sensitivity_and_an_unusable_one_changes_nothing(
    models, rows, monkeypatch, tune
):
    engine = tiny.engine(models["clip"], rows, method="logit", tune=tune, clip_norm=B)
    factors = {30: 1e4, 29: 1e30, 28: math.nan, 27: 0.0}
    tiny.scale_pixels(monkeypatch, engine, factors)
    (batch,), clip_rule = tiny.terms_of(engine, [3]), engine.method.weights
    without = flat(logit_sum(engine, batch, clip_rule).sums)
    for unit in (0, 31, *factors):
        result = logit_sum(engine, [*engine.units.draw_pairs(unit), *batch], clip_rule)
        move = (flat(result.sums) - without).norm()
        assert move <= (1e-4 * B if result.dropped_rows else engine.method.plan.sensitivity)
        assert result.dropped_rows or unit != 28
    for nothing in ([], engine.units.draw_pairs(28), batch[:1]):
        assert flat(logit_sum(engine, nothing, clip_rule).sums).norm() < 1e-6 * B


def test_the_noise_follows_the_sensitivity_and_the_divisor_is_public(tmp_path):
    config = DPConfig(method="logit", noise_multiplier=2.0, batch_size=10, clip_norm=B, spread_out=1.0)
    mechanism = METHODS["logit"](config, 1000).mechanism(tmp_path / "ledger.json", 0)
    assert len(mechanism.draw()) == 1
    mechanism.release_([total := torch.zeros(100_000)])
    assert total.std() == pytest.approx(2 * plan_of(1000, 1, 1).sensitivity / 10, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"pairs_per_unit": 2}, "--pairs-per-unit"),
        ({"views": 1}, "--views"),
        ({"loss": "sigmoid"}, "sigmoid"),
        ({"selective_release": True}, "--selective-release"),
        ({"temperature": 0.04}, "--temperature"),
        ({"method": "gcl", "spread_out": 1.0}, "--spread-out"),
    ],
)
def test_what_the_bound_does_not_cover_is_refused(trainer, settings, named):
    with pytest.raises(UserError, match=named):
        trainer(**{"method": "logit"} | settings)


def test_the_temperature_never_trains(models, rows):
    engine = tiny.engine(models["siglip"], rows, method="logit", tune="full")
    assert not {"logit_scale", "logit_bias"} & set(engine.tuning.trained)
    engine.tuning.encoder.model.logit_scale.requires_grad_()
    with pytest.raises(UserError, match="trained temperature"):
        LogitObjective(engine.objective.pairs, engine.config, engine.method.plan)


def test_a_run_learns_resumes_and_verifies(stop, trainer):
    settings = {"method": "logit", "tune": "head", "steps": 8, "batch_size": 32, "learning_rate": 0.01}
    settings |= {"noise_multiplier": 0.3, "clip_norm": 1.0}
    result = trainer(output=stop(3, **settings), resume=True, **settings).train()
    stated = verify(result.model_folder).record
    assert result.steps_lost == 1 and stated["events"][0]["steps"] == 8
    assert stated["sensitivity"] == pytest.approx(plan_of(32).sensitivity / B) and stated["temperature"] == 1
    assert "Logit-DP" in (result.model_folder / "README.md").read_text()
    quiet = trainer(**settings | {"noise_multiplier": 0.0}).train().model_folder.parent
    losses = [json.loads(line)["loss"] for line in (quiet / "private/steps.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] - 0.02


def test_an_adapter_and_then_the_head_train(trainer):
    result = trainer(method="logit", tune="lora+head", batch_size=4).train()
    assert result.privacy["events"][0]["steps"] == 2


def test_the_audit_takes_pair_canaries_only(cli, models, parquet, tmp_path):
    flags = ["audit", "--model", models["clip"], "--data", parquet, "--method", "logit", "--tune", "head"]
    flags += ["--noise-multiplier", 2, "--steps", 1, "--output", tmp_path / "audit"]
    status, _, errors = cli(*flags, "--canary", "gradient")
    assert status == 2 and "--canary pair" in errors
    status, out, _ = cli(*flags, "--canary", "pair", "--json")
    assert status == 0 and json.loads(out)["method"] == "logit"
