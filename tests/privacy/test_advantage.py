"""--max-advantage, against Google's accountant and closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting.pld import common, privacy_loss_distribution
from releases import card_of, forge, record_of, refusal, train_on

from dpclip import DPConfig, UserError
from dpclip.privacy.account import Account
from dpclip.privacy.accounting import Cap
from dpclip.privacy.advantage import advantage, cap_for_advantage
from dpclip.privacy.composition import Run, total
from dpclip.privacy.count import Count
from dpclip.privacy.events import Exponential, Gaussian, PoissonGaussian, SelectiveGaussian
from dpclip.release.record import parse_runs, runs_of
from dpclip.release.verify import verify
from dpclip.training import auto

GRID = 1e-4
BY_RISK = {"noise_multiplier": None, "max_advantage": 0.3}


def googles(events, count_epsilon=0.0):
    """δ at ε = 0, with the count composed as the worst ε-DP release."""
    pure = common.DifferentialPrivacyParameters(count_epsilon)
    loss = privacy_loss_distribution.from_privacy_parameters(pure, GRID)
    for event in events:
        step = privacy_loss_distribution.from_gaussian_mechanism(
            event.noise_multiplier, sampling_prob=event.sampling_rate, value_discretization_interval=GRID
        )
        loss = loss.compose(step.self_compose(event.steps))
    return loss.get_delta_for_epsilon(0)


def of(*events, count=None, account=None):
    return advantage(total([Run(True, None, False, 1e-5, events, count, account=account)]))


@pytest.mark.parametrize(
    "events",
    [
        [Gaussian(2.0), Gaussian(5.0)],
        [PoissonGaussian(0.01, 1.0, 1000)],
        [PoissonGaussian(0.05, 20.0, 100)],
        [Gaussian(4.0), PoissonGaussian(0.25, 1.5, 40)],
    ],
)
def test_an_advantage_is_true_and_tight(events):
    exact = googles(events)
    assert exact - 2 * GRID <= of(*events) <= 1.02 * exact + 2 * GRID
    with_count = of(*events, count=Count(100, "laplace", 0.1))
    assert (
        googles(events, 0.1) <= with_count == pytest.approx(1 - (1 - of(*events)) * (1 - math.tanh(0.05)), abs=2 * GRID)
    )


def test_events_with_no_privacy_loss_distribution_are_bounded_too():
    assert of(Exponential(1.0)) == pytest.approx(math.tanh(0.5), abs=GRID)
    plain = googles([PoissonGaussian(0.05, 2.0, 100)])
    assert plain < of(SelectiveGaussian(0.05, 2.0, 10.0, 3.0, 10.0, 100)) < 2 * plain
    assert advantage(None) == 1


@pytest.mark.parametrize("cap", [Cap(8.0, 1e-5), Cap(1.0, 1e-6), Cap(3.0, 1e-5, caps_order_2=False)])
def test_under_an_account_it_is_that_of_the_best_test_that_fits_the_cap(cap):
    absent, present = np.meshgrid(*[np.linspace(1e-4, 1 - 1e-4, 1500)] * 2)
    fits = np.ones_like(absent, bool)
    for order in cap.room.orders:
        for p, q in ((absent, present), (present, absent)):
            cost = np.log(p**order * q ** (1 - order) + (1 - p) ** order * (1 - q) ** (1 - order)) / (order - 1)
            fits &= cost <= cap.room.size_at(order)
    best = (present - absent)[fits].max()
    assert best <= of(Gaussian(1000.0), account=("id", cap)) <= best + 0.002


@pytest.mark.parametrize("most", [0.05, 0.5])
def test_a_cap_from_a_risk_is_the_largest_within_it(done, tmp_path, most):
    epsilon = done("account", "open", tmp_path / "account", "--max-advantage", most)["epsilon"]
    within, past = (of(account=("id", Cap(own, 1e-5))) for own in (epsilon, epsilon + 0.01))
    assert within <= most < past and epsilon == cap_for_advantage(most, 1e-5)


@pytest.mark.parametrize(
    "settings",
    [{}, {"declared_units": 5000}, {"blend": "auto"}, {"method": "gcl", "steps": 10, "private_scores": True}],
)
def test_the_budget_is_the_largest_that_covers_the_count_and_the_scores(settings):
    method = auto.planned(DPConfig(max_advantage=0.2, **settings), 5000)
    run = method.planned_run()
    exact = max(googles(run.events, run.count.epsilon), googles(run.held_out_events))
    assert (0.18 if run.count.epsilon else 0.199) < exact <= method.describe()["advantage"] + GRID <= 0.2 + GRID
    assert auto.planned(DPConfig(max_advantage=0.2, **settings), 5001).count.epsilon == run.count.epsilon


def test_it_covers_the_ancestors_and_is_on_the_card(trainer, rows, tmp_path):
    first = trainer(**BY_RISK | {"max_advantage": 0.2, "declared_units": None}).train().model_folder
    second = train_on(first, rows, tmp_path / "second", **BY_RISK, declared_units=None).train().model_folder
    runs = parse_runs(runs_of(verify(second).record))
    assert 0.25 < googles([*runs[0].events, *runs[1].events], runs[0].count.epsilon + runs[1].count.epsilon) <= 0.3
    assert "false-positive rate | 0.3 |" in card_of(second)
    with pytest.raises(UserError, match=r"The base model's runs allow 0\.(2|19\d+) already"):
        train_on(first, rows, tmp_path / "third", **BY_RISK | {"max_advantage": 0.15})
    assert not (tmp_path / "third").exists()
    forge(second, '"max_advantage": 0.3', '"max_advantage": 0.25', ["config.json", "privacy.json"])
    with pytest.raises(UserError, match=r"advantage at 0\.25"):
        verify(second)


def test_a_resumed_run_keeps_its_plan(stop, trainer, tmp_path):
    result = trainer(output=stop(2, **BY_RISK, steps=3), resume=True, **BY_RISK, steps=3).train()
    [event] = record_of(result.model_folder)["events"]
    assert event["steps"] == 3 and verify(result.model_folder)


def test_a_lost_sketch_gives_up_steps_to_stay_within_it(stop, trainer):
    settings = BY_RISK | {"method": "anchored", "tune": "head", "max_advantage": 0.4, "steps": 40, "batch_size": 2}
    for file in (run := stop(2, **settings)).glob("private/sketch*"):
        file.unlink()
    stated = verify(trainer(output=run, resume=True, **settings).train().model_folder).record
    assert 0.38 < googles(parse_runs([stated])[0].events) <= 0.4


def test_ancestors_must_leave_more_room_than_the_accountants_error():
    parent = Run(True, None, False, 1e-5, (Gaussian(2.0),), image_key="bytes")
    config, spent = DPConfig(method="gcl", tune="head", batch_size=32, steps=20, max_advantage=0.5), of(Gaussian(2.0))
    with pytest.raises(UserError, match="leaves no room"):
        auto.planned(replace(config, max_advantage=spent + 0.001), 32, None, [parent])
    forecast = auto.planned(replace(config, max_advantage=spent / 0.969), 32, None, [parent])
    paid = type(forecast)(forecast.config, 32, replace(forecast.count, units=900), [parent])
    assert spent < paid.describe()["advantage"] <= spent / 0.969


def test_a_small_risk_is_used_in_full():
    assert auto.planned(DPConfig(max_advantage=0.0019), 10**6).describe()["advantage"] == 0.0019


def test_a_kill_just_after_the_reservation_keeps_the_share(trainer, done, tmp_path, monkeypatch):
    done("account", "open", account := tmp_path / "account", "--epsilon", 1)
    settings, reserve = BY_RISK | {"output": tmp_path / "run", "account": account}, Account.reserve
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Account, "reserve", lambda *given, **options: reserve(*given, **options) or 1 / 0)
        trainer(**settings).train()
    assert trainer(resume=True, **settings).train().epsilon == 1


def test_an_account_pays_all_that_is_left_only_if_its_cap_is_within_the_risk(stop, trainer, cli, done, tmp_path):
    done("account", "open", account := tmp_path / "account", "--epsilon", 2)
    plan = ["plan", "--units", 5000, "--account", account, "--max-advantage"]
    assert "however little this job spends" in refusal(cli(*plan, 0.2, "--share", 0.01))
    allowed = done(*plan, 0.3, "--share", 0.25)["advantage"]
    assert allowed == of(account=("id", Cap(2.0, 1e-5))) > 0.2
    trainer(account=account, share=0.25, **BY_RISK).train()
    run = stop(2, account=account, **BY_RISK)
    trainer(output=run, resume=True, account=account, **BY_RISK).train()
    assert Account(account).entries[1].reserved == pytest.approx(0.75, abs=0.002) and Account(account).used > 0.99


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([0.2, "--epsilon", 1], "not both"),
        ([0.2, "--noise-multiplier", 1], "not both"),
        ([20], "below 1"),
        ([0], "above 0"),
        ([1e-6], "Raise it"),
        ([0.01, "--method", "gcl", "--selective-release", "--steps", 50], "drop --selective-release"),
    ],
)
def test_a_risk_that_cannot_be_met_is_refused(cli, flags, message):
    assert message in refusal(cli("plan", "--units", 5000, "--max-advantage", *flags))
