"""Sampling, randomness, noise and the ledger, apart from any model."""

import copy
import json
import os
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from dpclip.privacy import mechanism as mechanism_module
from dpclip.privacy.events import PlanError, PoissonGaussian
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.mechanism import ClippingMechanism, NoMechanism
from dpclip.privacy.plan import GroupPlan, LogitPlan
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.selective import BiasTest, Selection


def plan(**changes):
    settings = {"units": 200, "batch_size": 40, "steps": 5, "group_size": 8, "clip_norm": 0.5, "noise_multiplier": 3.0}
    return GroupPlan.create(**settings | changes)


@pytest.fixture
def ledger_path(tmp_path):
    return tmp_path / "ledger.json"


def test_each_unit_joins_by_its_own_coin(ledger_path, monkeypatch):
    monkeypatch.setattr(Ledger, "charge", lambda *_: None)  # 800 durable writes are slow
    steps = 800
    mechanism, joined = ClippingMechanism(plan(steps=steps), ledger_path, 0), np.zeros((steps, 200))
    for step in range(steps):
        np.add.at(joined[step], np.concatenate(mechanism.draw()), 1)
    assert joined.max() == 1
    assert joined.mean() == pytest.approx(0.2, abs=0.005)
    assert joined.sum(1).var() == pytest.approx(200 * 0.2 * 0.8, rel=0.15)  # fixed-size batches give 0
    assert joined.sum(0).var() == pytest.approx(steps * 0.2 * 0.8, rel=0.3)  # shuffled epochs give 0
    assert (joined[1:] * joined[:-1]).mean() == pytest.approx(0.2**2, abs=0.003)


@pytest.mark.parametrize(("batch_size", "group_size", "groups"), [(40, 8, 5), (40, 7, 6), (3, 8, 1), (40, 40, 1)])
def test_the_release_is_the_noisy_sum_over_a_public_constant(ledger_path, batch_size, group_size, groups):
    planned = plan(batch_size=batch_size, group_size=group_size)
    mechanism = ClippingMechanism(planned, ledger_path, 0, population=300)  # which N = 200 hides
    for _ in range(3):
        mechanism.draw()
        sums = [torch.full((300, 301), 6.0)]
        mechanism.release_(sums)
        assert sums[0].mean() * groups == pytest.approx(6.0, abs=0.05)
        assert sums[0].std() * groups == pytest.approx(2 * 0.5 * 3.0, rel=0.01)


def test_noise_is_gaussian_and_never_repeats_within_a_tensor():
    noise = torch.zeros(1_000_001, dtype=torch.float64)
    RandomStream("test", 0).add_gaussian_(noise, 2.0)
    assert stats.kstest(noise / 2, "norm").pvalue > 0.01
    assert 4.2 < noise.abs().max() / 2 < 6
    assert len(noise.abs().unique()) == len(noise)
    autocorrelation = torch.fft.irfft(torch.fft.rfft(noise).abs().square())
    assert autocorrelation[1:].abs().max() < 0.01 * autocorrelation[0]  # at every lag


def test_integers_are_uniform():
    assert stats.chisquare(np.bincount(RandomStream("test", 0).integers(70_000, 7), minlength=7)).pvalue > 0.01


def test_the_key_is_256_bits_from_the_operating_system(monkeypatch):
    def first_draws(key):
        monkeypatch.setattr(os, "urandom", lambda count: key[:count])
        return RandomStream("noise").uniform(4).tolist()

    assert first_draws(bytes(32)) == first_draws(bytes(32))
    assert first_draws(bytes(32)) != first_draws(bytes(31) + b"\1")


def test_seeding_the_libraries_fixes_neither_sample_nor_noise(tmp_path):
    samples, noises = [], []
    for name in ("first.json", "second.json"):
        torch.manual_seed(0)
        np.random.seed(0)
        mechanism, sums = ClippingMechanism(plan(), tmp_path / name), [torch.zeros(100)]
        samples.append(sorted(np.concatenate(mechanism.draw())))
        mechanism.release_(sums)
        noises.append(sums[0])
    assert samples[0] != samples[1]
    assert not (noises[0] == noises[1]).any()


@pytest.mark.parametrize("save", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_stream_cannot_be_saved(save):
    with pytest.raises(TypeError, match="cannot be saved"):
        save(RandomStream("noise"))


def test_a_step_is_on_disk_before_its_batch_is_drawn(ledger_path, monkeypatch):
    mechanism, seen, sample = ClippingMechanism(plan(), ledger_path), [], mechanism_module.poisson_sample
    monkeypatch.setattr(
        mechanism_module, "poisson_sample", lambda *a: seen.append(json.loads(ledger_path.read_text())) or sample(*a)
    )
    mechanism.draw()
    mechanism.draw()
    event = {"kind": "poisson_gaussian", "sampling_rate": 0.2, "noise_multiplier": 3.0}
    assert seen == [{"format_version": 1, "events": [event | {"steps": steps}]} for steps in (1, 2)]


def test_a_step_that_cannot_be_charged_is_not_drawn(ledger_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    mechanism = ClippingMechanism(plan(), ledger_path)
    mechanism.draw()
    mechanism.release_([])
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        mechanism.draw()
    with pytest.raises(RuntimeError, match="not paid for"):
        mechanism.release_([torch.zeros(1)])
    assert json.loads(ledger_path.read_text())["events"][0]["steps"] == 1


def test_nothing_is_released_beyond_what_was_charged(ledger_path):
    mechanism = ClippingMechanism(plan(steps=1), ledger_path)
    mechanism.draw()
    mechanism.release_([torch.zeros(1)])
    with pytest.raises(RuntimeError, match="not paid for"):
        mechanism.release_([torch.zeros(1)])
    with pytest.raises(RuntimeError, match="spent"):
        mechanism.draw()


def test_sums_narrower_than_float32_are_refused(ledger_path):
    mechanism = ClippingMechanism(plan(), ledger_path)
    mechanism.draw()
    with pytest.raises(TypeError, match="float32"):
        mechanism.release_([torch.zeros(4, dtype=torch.bfloat16)])


def test_the_statement_counts_drawn_steps_whether_or_not_they_finished(ledger_path):
    mechanism = ClippingMechanism(plan(), ledger_path)
    mechanism.draw()
    mechanism.draw()
    assert mechanism.statement()["epsilon"] == plan().spent_after(2).epsilon < plan().spent_after(5).epsilon


@pytest.mark.parametrize(("drawn", "writes"), [(0, 1), (2, 1), (5, 0)])
def test_an_early_stop_charges_the_whole_plan_at_once_and_ends_the_run(ledger_path, monkeypatch, drawn, writes):
    mechanism, written, write = ClippingMechanism(plan(), ledger_path), [], Ledger._write
    for _ in range(drawn):
        mechanism.draw()
    monkeypatch.setattr(Ledger, "_write", lambda *given: written.append(write(*given)))
    monkeypatch.delattr(RandomStream, "_words")
    mechanism.charge_remaining()
    mechanism.charge_remaining()
    assert len(written) == writes and Ledger(ledger_path, resume=True).events == (plan().event(5),)
    assert mechanism.statement()["epsilon"] == plan().spent_after(5).epsilon
    with pytest.raises(RuntimeError, match="not paid for"):
        mechanism.release_([torch.zeros(1)])
    for ended in (mechanism, ClippingMechanism(plan(), ledger_path, resume=True)):
        with pytest.raises(RuntimeError, match="spent"):
            ended.draw()


def test_an_early_stop_after_a_rejected_batch_allows_no_further_attempt(ledger_path, monkeypatch):
    monkeypatch.setattr(BiasTest, "accepts", lambda self, bias: False)
    mechanism = ClippingMechanism(plan(selection=Selection()), ledger_path)
    mechanism.draw()
    assert not mechanism.accepts(torch.ones(3))
    mechanism.charge_remaining()
    with pytest.raises(RuntimeError, match="spent"):
        mechanism.draw()


def test_a_ledger_keeps_unlike_events_apart_and_is_never_started_over(ledger_path):
    ledger = Ledger(ledger_path)
    for noise in (1.0, 1.0, 2.0):
        ledger.charge(PoissonGaussian(0.5, noise, 1))
    with pytest.raises(FileExistsError):
        Ledger(ledger_path)
    events = json.loads(ledger_path.read_text())["events"]
    assert [(event["noise_multiplier"], event["steps"]) for event in events] == [(1.0, 2), (2.0, 1)]


@pytest.mark.parametrize(
    "changes", [{"delta": 1 / 200}, {"batch_size": 201}, {"clip_norm": 0}, {"noise_multiplier": -1}, {"steps": 0}]
)
def test_an_unsound_plan_is_refused(changes):
    with pytest.raises(PlanError):
        plan(**changes)


def test_logit_dp_cannot_be_planned_with_selective_release():
    with pytest.raises(PlanError, match="not analysed"):
        LogitPlan(200, 40, 5, 0.5, 3.0, 1e-5, temperature=1.0, selection=Selection())


def test_non_private_batches_are_whole_and_cover_an_epoch():
    mechanism = NoMechanism(units=12, batch_size=4)
    mechanism.charge_remaining()
    epoch = [mechanism.draw() for _ in range(3)]
    assert [[len(term) for term in terms] for terms in epoch] == [[4]] * 3
    assert sorted(np.concatenate(epoch, axis=None)) == list(range(12))
    assert mechanism.weights(torch.tensor([1e9])).tolist() == [1]


def test_noise_made_in_lanes_reaches_every_entry_once_and_no_two_lanes_share_it(monkeypatch):
    monkeypatch.setattr("dpclip.privacy.randomness._LEAST_FOR_LANES", 1)
    monkeypatch.setattr("dpclip.privacy.randomness._LANE_PIECE", 4000)
    stream, steps = RandomStream("test", 0), [[torch.zeros(4000), torch.zeros(11, 4000)] for _ in range(2)]
    for tensors in steps:
        stream.add_gaussian_to_all_(tensors, 3.0)
    pieces = torch.cat([tensor.view(-1, 4000) for tensors in steps for tensor in tensors])
    assert (pieces.std(1) - 3).abs().max() < 0.15 and pieces.count_nonzero() == pieces.numel()
    assert (pieces.corrcoef() - torch.eye(24)).abs().max() < 0.08
