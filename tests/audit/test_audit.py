"""The audit's bound, and that it passes a sound loop and catches a broken one."""

import json
import string

import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from PIL import Image
from scipy import special
from transformers import AutoModel

from dpclip.audit import AuditConfig, run_audit
from dpclip.audit.canaries import CraftedObjective, PlantedUnits, likelihood_scores, mismatched
from dpclip.data.units import Pair, Units
from dpclip.gradients import fast_path, reference
from dpclip.methods import METHODS
from dpclip.privacy import mechanism, plan
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.tradeoff import SIGNIFICANCE, Game, Outcome
from dpclip.training.engine import Engine

RUN = {"steps": 2, "batch_size": 12, "tune": "head", "precision": "fp32", "insecure_seed": 0}


@pytest.fixture
def audit(models, rows, tmp_path):
    outputs = (tmp_path / f"audit{number}" for number in range(100))
    return lambda data=rows, **settings: run_audit(
        AuditConfig(output=next(outputs), **RUN | settings), models["clip"], data
    )


@pytest.mark.parametrize(
    ("outcome", "delta", "bound"),
    [((100, 100, 75), 0, 0.7022), ((1000, 100, 75), 1e-4, 0.6730), ((1000, 1000, 1000), 1e-5, 5.7823)],
)
def test_the_bound_matches_the_published_method(outcome, delta, bound):
    assert Outcome(*outcome).lower_bound(delta) == pytest.approx(bound, abs=1.01e-4)


def test_the_bound_is_the_largest_refuted_epsilon_and_grows_with_success():
    random = np.random.default_rng(0)
    for _ in range(10):
        guesses, delta = int(random.integers(1, 300)), 10 ** random.uniform(-8, -4)
        rights = [0, *np.sort(random.integers(guesses // 2, guesses + 1, 2)), guesses]
        outcomes = [Outcome(2 * guesses, guesses, int(right)) for right in rights]
        bounds = [outcome.lower_bound(delta) for outcome in outcomes]
        assert bounds == sorted(bounds) and bounds[0] == 0 and bounds[-1] == outcomes[0].ceiling(delta)
        for outcome, bound in zip(outcomes, bounds, strict=True):
            assert outcome.p_value(bound + 1e-4, delta) > SIGNIFICANCE
            assert bound == 0 or outcome.p_value(bound, delta) <= SIGNIFICANCE


def test_the_best_attack_on_a_true_claim_rarely_refutes_it():
    """Randomised response leaks exactly ε, so the share of false alarms is as high as it can be."""
    random, alarms = np.random.default_rng(0), 0
    for seed in range(400):
        game = Game(400, 100, seed)
        answers = game.included ^ (random.random(400) > special.expit(1.0))
        alarms += game.play(answers.astype(float)).p_value(1.0, 0) <= SIGNIFICANCE
    assert 2 <= alarms <= 30


@pytest.mark.parametrize("score", [0.0, np.nan])
def test_coins_are_fair_and_secret_and_scores_that_say_nothing_show_nothing(score):
    game = Game(4000, 400, 0)
    assert abs(game.included.mean() - 0.5) < 0.03
    assert game.play(np.full(4000, score)).lower_bound(1e-5) == 0
    assert (Game(200, 1).included != Game(200, 1).included).any()


@pytest.mark.parametrize("epsilon", [1, 8])
def test_an_audit_states_the_epsilon_that_train_does(audit, rows, epsilon):
    result = audit(epsilon=epsilon)
    trained = METHODS["gcl"](AuditConfig(**RUN, epsilon=epsilon, declared_units=len(rows)), len(rows)).plan
    assert result.events == [trained.event(trained.steps).to_json()]
    assert (result.epsilon, result.delta) == (trained.spent_after(trained.steps).epsilon, trained.delta)


def test_a_sound_run_stands_an_audit_that_could_have_refuted_it(audit):
    result = audit(epsilon=1)
    assert result.epsilon_lower_bound < result.epsilon < result.ceiling
    assert not result.refuted and "could not have refuted" not in str(result)


def test_at_a_high_epsilon_the_attack_sees_through_the_noise_a_little_and_says_that_it_proves_nothing(audit):
    result = audit(epsilon=8)
    assert result.epsilon_lower_bound > 0 and "could not have refuted" in str(result)


@pytest.mark.parametrize(
    "settings",
    [
        {"noise_multiplier": 0.0},
        {"noise_multiplier": 0.0, "method": "batch", "canaries": 400, "guesses": 80},
        {"method": "nonprivate", "canaries": 400, "guesses": 80},
    ],
)
def test_without_noise_the_bound_exceeds_three(audit, settings):
    result = audit(**settings)
    assert result.epsilon_lower_bound > 3
    assert result.epsilon is None and not result.refuted


def test_noise_cut_tenfold_in_secret_is_refuted(audit, monkeypatch):
    add = RandomStream.add_gaussian_
    monkeypatch.setattr(RandomStream, "add_gaussian_", lambda stream, tensor, std: add(stream, tensor, std / 10))
    result = audit(epsilon=1)
    assert result.epsilon <= 1 < result.epsilon_lower_bound
    assert result.to_json()["refuted"] and "REFUTED" in str(result)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (plan, "clip_weights", lambda norms, clip_norm: torch.ones_like(norms)),
        (mechanism.ClippingMechanism, "release_", lambda self, sums: None),
        (plan, "independent_groups", lambda sample, groups, random: list(sample[:, None]) * 12),
    ],
    ids=["no clip", "no release", "a unit in many groups"],
)
def test_a_fault_elsewhere_in_the_loop_is_refuted(audit, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert audit(epsilon=1, canaries=200, guesses=20, group_size=1).refuted


@pytest.mark.parametrize(("tuning", "events"), [({}, 5), ({"tune": "lora+head", "adapter_steps": 1}, 10)])
def test_anchored_stands_and_is_refuted_with_a_tenth_of_its_noise(audit, monkeypatch, tuning, events):
    settings = {"method": "anchored", "epsilon": 1, "canaries": 600, "guesses": 60, "group_size": 1} | tuning
    sound = audit(**settings)
    assert not sound.refuted and len(sound.events) == events
    add = RandomStream.add_gaussian_
    monkeypatch.setattr(RandomStream, "add_gaussian_", lambda self, tensor, std: add(self, tensor, std / 10))
    assert audit(**settings).refuted


def test_a_crafted_gradient_takes_its_groups_clip_and_leaves_other_groups_alone(models, rows):
    engine = tiny.engine(models["siglip"], rows, clip_norm=0.5)
    terms, clip_rule = tiny.terms_of(engine, [3, 4, 7]), engine.method.weights
    crafted = CraftedObjective(engine.objective, [4, 20, 7, 13], strength=1e6)  # alone, unsampled, and two together
    fast = fast_path.clipped_sum(crafted, terms, clip_rule, micro_batch=4)
    torch.testing.assert_close(fast.sums, reference.clipped_sum(crafted, terms, clip_rule).sums)
    torch.testing.assert_close(fast.sums[-1].flatten(), torch.tensor([0.5, 0, 0.5 / 2**0.5, 0.5 / 2**0.5]))
    untouched = reference.clipped_sum(engine.objective, terms[:1], clip_rule).sums
    torch.testing.assert_close(fast.sums[:-1], untouched, atol=1e-4, rtol=0)


def test_scores_find_rare_large_pushes_that_a_sum_would_lose():
    random, game = np.random.default_rng(0), Game(400, 40, 0)
    releases = random.normal(size=(1500, 400)) + 6 * game.included * (random.random((1500, 400)) < 0.002)
    assert game.play(likelihood_scores(torch.tensor(releases), 0.002).numpy()).right == 40
    assert game.play(releases.sum(0)).right < 36


def test_mismatched_pairs_are_found_only_without_noise(audit):
    random = np.random.default_rng(0)  # a tiny model can memorise only what is easy to tell apart
    images = [tiny.png(Image.fromarray(pixels)) for pixels in random.integers(256, size=(96, 4, 4, 3), dtype=np.uint8)]
    captions = ["".join(letters) for letters in random.choice(list(string.ascii_lowercase), (96, 4))]
    settings = {
        "canary": "pair",
        "canaries": 96,
        "guesses": 20,
        "data": Dataset.from_dict({"image": images, "caption": captions}),
    }
    settings |= {"method": "batch", "batch_size": 96, "steps": 20, "tune": "full", "learning_rate": 0.002}
    assert audit(noise_multiplier=0.0, **settings).epsilon_lower_bound > 0
    assert audit(noise_multiplier=30.0, **settings).epsilon_lower_bound == 0


def test_a_mismatched_pair_keeps_its_image_and_never_its_meaning():
    random = np.random.default_rng(0)
    for _ in range(20):
        labels = [0, 1, *random.integers(3, size=10).tolist()]
        pairs = [Pair(unit, unit, f"class {label}", label) for unit, label in enumerate(labels)]
        for before, after in zip(pairs, mismatched(pairs), strict=True):
            assert (after.unit, after.row) == (before.unit, before.row)
            assert after.meaning != before.meaning and after.caption == f"class {after.meaning}"


def test_a_canary_that_is_left_out_leaves_an_empty_slot(audit, monkeypatch):
    step, logs = Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda *arguments: logs.append(step(*arguments)) or logs[-1])
    audit(canary="pair", canaries=20, noise_multiplier=0.0, batch_size=32)
    assert [log.pairs for log in logs] == [12 + Game(20, 1, 0).included.sum()] * 2


def test_planted_units_replace_empty_and_add_slots(rows):
    units = Units(tiny.records(rows), AuditConfig())
    planted = PlantedUnits(units, 40, {1: [], 2: units.draw_pairs(7), 35: units.draw_pairs(8)})
    expected = {0: [0], 1: [], 2: [7], 31: [31], 32: [], 35: [8], 39: []}
    assert {slot: [pair.row for pair in planted.draw_pairs(slot)] for slot in expected} == expected


def test_the_audit_leaves_a_model_object_untrained_and_held_out_units_alone(models, rows, tmp_path):
    model = AutoModel.from_pretrained(models["clip"])
    before = tiny.flat(model.parameters())
    settings = RUN | {"tune": "full", "batch_size": 4, "eval_fraction": 0.5, "canaries": 4, "noise_multiplier": 0.0}
    result = run_audit(AuditConfig(output=tmp_path, **settings), model, rows)
    assert torch.equal(tiny.flat(model.parameters()), before)
    assert result.events[0]["sampling_rate"] > 4 / len(rows)


@pytest.fixture
def command(cli, models, parquet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", models["siglip"], "--data", parquet, "--noise-multiplier", 1, "--steps", 2, "--batch-size", 12]
    return lambda *more: cli("audit", *flags, *more)


def test_the_command_writes_private_files_only_and_overwrites_nothing(command, tmp_path):
    status, out, _ = command("--canaries", 20, "--last-layers", 1, "--views", 1, "--json")
    private = tmp_path / "runs/audit-1/private"
    assert status == 0
    assert json.loads(out) == json.loads((private / "audit.json").read_text())
    assert list(private.parent.iterdir()) == [private] and private.stat().st_mode & 0o077 == 0
    assert {path.name for path in private.iterdir()} - {"lock"} == {"audit.json", "ledger.json"}
    status, _, error = command("--output", private.parent, "--resume")
    assert status == 2 and "choose a new --output" in error


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--canaries", 10, "--guesses", 11], "there are 10 canaries"),
        (["--canaries", 5000, "--delta", 0.001], "lower --delta"),
        (["--canary", "pair", "--canaries", 33], "only 32 units"),
        (["--canary", "pair", "--canaries", 1], "two different captions"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(command, tmp_path, flags, phrase):
    status, _, error = command(*flags, "--output", "run")
    assert status == 2 and phrase in error
    assert not any(tmp_path.iterdir())
