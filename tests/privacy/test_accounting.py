"""The stated ε against Google's dp-accounting, which covers both adding and removing a unit."""

import math

import numpy as np
import pytest
from google_accountant import assert_true_and_tight, google_epsilon
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy import optimize, stats

from dpclip.privacy import accounting
from dpclip.privacy.accounting import compose, default_delta, least_noise, privacy_loss, rdp_epsilon
from dpclip.privacy.events import PlanError, PoissonGaussian


def calibrate(epsilon, delta, rate, steps):
    return least_noise(epsilon, delta, lambda noise: [PoissonGaussian(rate, noise, steps)])


@pytest.mark.parametrize(
    ("rate", "noise", "steps", "delta"),
    [
        (0.146, 2.1, 60, 1e-5),
        (1.0, 3.8, 40, 1e-5),
        (1.0, 1.0, 1, 1e-5),
        (0.99, 0.8, 3, 1e-3),
        (0.01, 1.0, 1000, 1e-5),
        (0.031, 0.62, 161, 2.7e-6),
        (0.001, 0.7, 10_000, 1e-7),
        (0.5, 40.0, 10, 1e-5),
        (0.5, 0.7, 50, 1e-5),
    ],
)
def test_epsilon_is_true_and_tight(rate, noise, steps, delta):
    assert_true_and_tight([PoissonGaussian(rate, noise, steps)], delta)


@pytest.mark.parametrize("seed", range(12))
def test_epsilon_is_true_and_tight_for_random_compositions(seed):
    random = np.random.default_rng(seed)
    events = [
        PoissonGaussian(10 ** random.uniform(-2.5, 0), 10 ** random.uniform(0, 1), int(10 ** random.uniform(0, 2.3)))
        for _ in range(random.integers(1, 4))
    ]
    assert_true_and_tight(events, 10 ** random.uniform(-8, -4))


@pytest.mark.parametrize(
    ("step_noise", "steps", "delta"),
    [
        (0.02, 1, 1e-5),
        (0.06, 1, 1e-5),
        (0.2, 1, 1e-5),
        (2.0, 1, 1e-14),
        (2.0, 1, 1e-18),
        (50.0, 3000, 2e-13),  # PRV alone gives 8.128 for a true 8.242
        (100.0, 10_000, 1e-12),
        (50.0, 3000, 4e-10),  # just within PRV's range
    ],
)
def test_epsilon_stays_true_at_extremes(step_noise, steps, delta):
    """Against the Gaussian mechanism's exact curve (Balle and Wang, arXiv 1805.06530)."""
    noise = step_noise / math.sqrt(steps)

    def excess(epsilon):
        first = stats.norm.cdf(0.5 / noise - epsilon * noise)
        return first - math.exp(epsilon + stats.norm.logcdf(-0.5 / noise - epsilon * noise)) - delta

    exact = optimize.brentq(excess, 0, 1e4)
    assert exact <= compose([PoissonGaussian(1.0, step_noise, steps)], delta).epsilon <= 1.2 * exact


@pytest.mark.parametrize(("epsilon", "rate", "steps"), [(8, 0.146, 20), (1, 1.0, 40), (0.1, 0.05, 100), (50, 0.5, 5)])
def test_calibration_meets_the_target_without_waste(epsilon, rate, steps):
    events = [PoissonGaussian(rate, calibrate(epsilon, 1e-5, rate, steps), steps)]
    assert 0.99 * epsilon <= compose(events, 1e-5).epsilon <= epsilon
    assert google_epsilon(events, 1e-5) <= epsilon


@pytest.mark.parametrize("error", [0.5, 1.0, 2.0, math.inf])
def test_the_coarse_guess_never_decides_the_noise(monkeypatch, error):
    exact = accounting._compose

    def guessing_wrongly(events, delta, as_guess=False):
        spent = exact(events, delta, as_guess=as_guess)
        return accounting.Spent(error * spent.epsilon, spent.accountant) if as_guess else spent

    monkeypatch.setattr(accounting, "_compose", guessing_wrongly)
    assert calibrate(1.0, 1e-5, 0.05, 100) == 1.001**767


def test_epsilon_is_rounded_up(monkeypatch):
    monkeypatch.setattr("dpclip.privacy.accounting._prv_epsilon", lambda *_: 1.2340001)
    assert compose([PoissonGaussian(0.987, 0.5, 7)], 1e-5).epsilon == 1.235


def test_no_noise_is_no_guarantee_and_no_steps_cost_nothing():
    assert compose([PoissonGaussian(0.1, 0.0, 1)], 1e-5).epsilon == math.inf
    assert compose([PoissonGaussian(0.1, 1.0, 0)], 1e-5).epsilon == 0


def test_a_target_that_cannot_be_certified_is_refused():
    with pytest.raises(PlanError, match="Raise --epsilon"):
        calibrate(1e-4, 1e-5, 1.0, 1)


def test_default_delta():
    assert default_delta(7000) == 1e-5
    assert default_delta(10**6) == pytest.approx(10**-6.6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("history", [[(1.0, 0.01, 300)], [(3.0, 1.0, 1), (0.8, 0.1, 20), (3.0, 1.0, 1)]])
def test_skipping_orders_changes_neither_of_opacus_accountants(history):
    events = [PoissonGaussian(rate, noise, steps) for noise, rate, steps in history]
    rdp, prv = RDPAccountant(), PRVAccountant()
    rdp.history = prv.history = history
    assert rdp_epsilon(events, 1e-5) == pytest.approx(rdp.get_epsilon(1e-5), abs=1e-12)
    _, _, upper = privacy_loss(events, 0.005, 1e-8).compute_epsilon(1e-5, 1e-8, 0.005)
    assert upper == pytest.approx(prv.get_epsilon(1e-5, eps_error=0.005), abs=1e-12)
