"""Selective release: its cost, its test, and that a rejection leaves no trace."""

import json
import math
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from releases import refusal
from scipy.stats import norm

from dpclip import DPConfig, UserError
from dpclip.comparison.trials import trials
from dpclip.config.compare import CompareConfig
from dpclip.gradients.tape import Tape
from dpclip.methods import METHODS
from dpclip.models import towers
from dpclip.privacy.accounting import compose, rdp_epsilon
from dpclip.privacy.events import Exponential, Gaussian, PlanError, PoissonGaussian, SelectiveGaussian, event_from_json
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.mechanism import ClippingMechanism
from dpclip.privacy.plan import GroupPlan
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.selective import BiasTest, Selection
from dpclip.release.verify import verify
from dpclip.training import engine as engine_module

EVENT = SelectiveGaussian(0.1, 4.0, 8.0, 1.0, 2.0, 200)


@pytest.mark.parametrize(
    ("event", "delta", "epsilon"),
    [
        (SelectiveGaussian(0.01, 1, 10, 3, 10, 1000), 1e-5, 2.37087),
        (SelectiveGaussian(0.05, 2, 5, 3, 10, 500), 1e-5, 3.48446),
        (EVENT, 1e-6, 8.85439),
        (SelectiveGaussian(1, 10, 20, 3, 10, 10), 1e-5, 2.15157),
    ],
)
def test_the_accountant_gives_the_test_vectors(event, delta, epsilon):
    assert rdp_epsilon([event], delta) == pytest.approx(epsilon, abs=1e-5)
    spent = compose([event], delta)
    assert (spent.epsilon, spent.accountant) == (math.ceil(epsilon * 1000) / 1000, "rdp")


@pytest.mark.parametrize(("event", "accountant"), [(EVENT, "rdp"), (Exponential(1.0), "prv+pure")])
def test_only_an_event_that_needs_rdp_takes_the_others_with_it(event, accountant):
    others = [Gaussian(3.0), PoissonGaussian(0.1, 2.0, 10)]
    spent = compose([event, *others], 1e-6)
    assert spent.accountant == accountant
    assert spent.epsilon > max(compose([event], 1e-6).epsilon, rdp_epsilon(others, 1e-6))
    assert event_from_json(event.to_json()) == event


@pytest.mark.parametrize("change", [{"noise_multiplier": 0}, {"bias_noise": 0}, {"test_noise": 1e-300}])
def test_a_release_without_noise_has_no_guarantee(change):
    assert compose([replace(EVENT, **change)], 1e-6).epsilon == math.inf


@pytest.mark.parametrize("change", [{"test_noise": 0}, {"threshold": -1}, {"bias_noise": "8"}, {"steps": 1.5}])
def test_an_impossible_event_is_refused(change):
    with pytest.raises(PlanError):
        event_from_json(EVENT.to_json() | change)


def test_each_term_adds_between_0_and_1_to_the_bias():
    norms, shares = [0, 2, 2.2, 11, 22, 1e300, math.inf, math.nan], [0, 0, 0.1, 0.5, 1, 1, 0, 0]
    found = [Selection().bias(torch.tensor([value], dtype=torch.float64), clip_norm=2) for value in norms]
    assert found == pytest.approx(shares)
    assert Selection(bias_cap=4).bias(torch.tensor([3.0, 5.0]), 2) == 1.75 and Selection().bias(torch.zeros(0), 2) == 0


@pytest.mark.parametrize(("bias", "advantage"), [(0, 2), (49, 1), (50.5, -0.5), (1e6, -2)])
def test_the_chance_of_acceptance_and_the_noise_on_the_reference(bias, advantage):
    test, references = BiasTest(EVENT, RandomStream("test", 0)), []
    for _ in range(3000):
        test.reference = 50.0
        if test.accepts(bias):
            references.append(test.reference)
        else:
            assert test.reference == 50
    assert len(references) / 3000 == pytest.approx(norm.sf((1 - advantage) / 2), abs=0.025)
    assert (torch.tensor(references) - bias).square().mean().sqrt() == pytest.approx(8, rel=0.15)


def test_a_step_is_charged_once_before_its_first_attempt_and_only_an_accepted_one_is_released(tmp_path):
    plan = GroupPlan(100, 10, 30, 1.0, 0.1, 1e-5, group_size=5, selection=Selection(threshold=2, test_noise=1.5))
    mechanism, attempts, samples = ClippingMechanism(plan, tmp_path / "ledger.json", 0), [], set()
    for step in range(1, 31):
        attempts.append(0)
        while True:
            samples.add(str(mechanism.draw()))
            attempts[-1] += 1
            assert Ledger(tmp_path / "ledger.json", resume=True).events == (
                SelectiveGaussian(0.1, 0.1, 0.5, 2, 1.5, step),
            )
            with pytest.raises(RuntimeError):  # untested
                mechanism.release_([torch.zeros(1)])
            if mechanism.accepts(torch.zeros(0)):  # an empty batch is tested like any other
                break
            assert not any(mechanism.accepts(torch.zeros(0)) for _ in range(5))  # a verdict is final
            with pytest.raises(RuntimeError):
                mechanism.release_([torch.zeros(1)])
        mechanism.release_([torch.zeros(1)])
    assert attempts[0] == 1 and max(attempts) > 20 and len(samples) == sum(attempts)
    with pytest.raises(RuntimeError, match="spent"):
        mechanism.draw()


def sixteen_with_the_last_broken():
    broken = {"image": {"bytes": b"broken", "path": None}, "caption": "a", "colour": 0}
    return tiny.Dataset.from_list([*tiny.dataset(15).data.to_pylist(), broken])


@pytest.mark.parametrize("settings", [{"method": "gcl"}, {"method": "anchored", "negatives": "classes"}])
def test_rejections_leave_no_trace(trainer, monkeypatch, tmp_path, settings):
    """Two runs accept the same batches. One tries many others in between, which are slow and have a broken image."""
    settings = settings | {"selective_release": True, "tune": "head", "insecure_seed": 0, "steps": 3}
    if "negatives" in settings:
        settings |= {"label_column": "colour", "labels": list(tiny.COLOURS)}
    draw, clock = ClippingMechanism.draw, [0.0]

    def traces(rejections):
        rejected, verdict, shown = [([15, 14, 3], False)] * rejections, [], []
        attempts = iter([([0, 1], True), *rejected, ([4, 5], True), *rejected, ([8, 9], True)])

        def scripted(mechanism):
            draw(mechanism)
            units, accepted = next(attempts)
            verdict[:], clock[0] = [accepted], clock[0] + 1
            return [torch.tensor(units).numpy()]

        with monkeypatch.context() as patch:
            patch.setattr(ClippingMechanism, "draw", scripted)
            patch.setattr(BiasTest, "accepts", lambda *_: verdict[0])
            patch.setattr("dpclip.runs.job.uuid", SimpleNamespace(uuid4=lambda: SimpleNamespace(hex="one id")))
            patch.setattr(engine_module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
            patch.setattr("dpclip.training.engine.Progress.advance", lambda _, share: shown.append(share))
            run = trainer(train=sixteen_with_the_last_broken(), cache_dir=tmp_path / f"cache{rejections}", **settings)
            private = run.train().model_folder.parent / "private"
        assert next(attempts, None) is None
        cache = sorted(path.read_bytes() for path in (tmp_path / f"cache{rejections}").rglob("*.sqlite"))
        files = [(private / name).read_bytes() for name in ("steps.jsonl", "ledger.json", "../model/model.safetensors")]
        assert cache
        return files, cache, shown

    assert traces(12) == traces(0)


def test_a_rejected_batchs_unreadable_images_are_not_reported(models, tmp_path, monkeypatch):
    engine = tiny.engine(models["siglip"], sixteen_with_the_last_broken(), selective_release=True, batch_size=16)
    mechanism = engine.method.mechanism(tmp_path / "ledger.json", 0)
    monkeypatch.setattr(BiasTest, "accepts", lambda *_: False)
    assert engine._attempt(mechanism, mechanism.weights, print) is None
    assert not engine.feed.unreadable_rows


def test_the_cache_is_filled_by_the_frozen_layers_alone_and_then_sealed(models, rows, tmp_path, monkeypatch):
    settings = {"selective_release": True, "last_layers": 1, "cache_dir": tmp_path, "batch_size": 4}
    engine = tiny.engine(models["siglip"], rows, **settings)
    pairs = engine.objective.pairs
    with monkeypatch.context() as patch:
        patch.delattr(towers, "embed_from")
        pairs.complete_and_seal_cache(engine.units, engine.world)
    filled = {path: path.read_bytes() for path in tmp_path.rglob("*.sqlite")}
    [pair] = engine.units.draw_pairs(0)
    pairs.embed([pair._replace(caption="red green blue red green")], Tape())
    assert len(filled) == 2 and filled == {path: path.read_bytes() for path in tmp_path.rglob("*.sqlite")}


def test_only_a_finished_run_exports(stop, trainer, cli, models, tmp_path):
    settings = {"selective_release": True, "steps": 3, "batch_size": 2}
    run = stop(2, signal.SIGTERM, **settings)
    export = ["export", run, "--model", models["siglip"], "--output", tmp_path / "early"]
    assert "--resume" in refusal(cli(*export))
    trainer(output=run, resume=True, **settings).train()
    assert cli(*export)[0] == 0


@pytest.mark.parametrize("method", ["gcl", "anchored"])
def test_a_run_resumes_within_its_budget_and_verifies(stop, trainer, method):
    settings = {"method": method, "selective_release": True, "noise_multiplier": None, "epsilon": 4, "steps": 4}
    settings["batch_size"] = 2
    result = trainer(output=stop(2, **settings), resume=True, **settings).train()
    stated = verify(result.model_folder).record
    event = stated["events"][-1]
    assert 3.9 < stated["epsilon"] <= 4 and stated["accountant"] == "rdp" and result.steps_lost == 1
    assert (event["kind"], event["steps"], event["threshold"], event["test_noise"]) == ("selective_gaussian", 4, 3, 10)
    assert event["bias_noise"] == 5 * event["noise_multiplier"]
    assert "rejected batches" in (result.model_folder / "README.md").read_text()
    stated["events"][-1]["test_noise"] = 2.0
    (result.model_folder / "privacy.json").write_text(json.dumps(stated))
    with pytest.raises(UserError, match="its events give"):
        verify(result.model_folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"method": "nonprivate"}, "gcl, batch and anchored"),
        ({"selective_release": False, "selective_threshold": 0}, "--selective-threshold"),
        ({"selective_noise": 0.1}, "thousands of batches"),
        ({"batch_size": 1000, "epsilon": 1}, "whatever the noise"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, named):
    config = DPConfig(**{"method": "gcl", "selective_release": True, "epsilon": 8, "tune": "head"} | settings)
    with pytest.raises(UserError, match=named):
        METHODS[config.method].check(config)
        METHODS[config.method](config, 1000)


def test_a_comparison_gives_each_method_its_own_settings():
    settings = {"methods": ("gcl", "gcl+selective", "logit"), "seeds": 1, "epsilons": 3, "views": 1}
    found = trials(CompareConfig(**settings, selective_noise=20, spread_out=1))
    assert [
        (trial.label, trial.config.selective_release, trial.config.selective_noise, trial.config.spread_out)
        for trial in found
    ] == [("gcl", False, None, 0), ("gcl+selective", True, 20, 0), ("logit", False, None, 1)]
    with pytest.raises(UserError, match=r"gcl\+selective"):
        trials(CompareConfig(selective_release=True))


@pytest.mark.parametrize("outlet", ["push", "tracker"])
def test_nothing_outside_records_when_a_run_ends(trainer, monkeypatch, tmp_path, outlet):
    monkeypatch.setattr("dpclip.runs.job.check_destination", lambda *_, **__: None)
    settings = {"push_to_hub": "org/model"} if outlet == "push" else {"trackers": [object()]}
    with pytest.raises(UserError, match="how many batches were rejected"):
        trainer(selective_release=True, output=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
