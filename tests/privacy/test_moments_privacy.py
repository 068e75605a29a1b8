"""The moments' mechanism: each release's sensitivity, its noise and its charge."""

import math

import pytest
import torch
from google_accountant import assert_true_and_tight

from dpclip.privacy.events import PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.moments import MomentsMechanism, MomentsPlan, product_sum

FACTORS = torch.tensor([0.0, 1e-30, 0.3, 1.0, 1.0, 7.0, 1e30, 1e200, math.inf, math.nan], dtype=torch.float64)


def plan(**changes):
    return MomentsPlan.create(**{"units": 200, "batch_size": 200, "steps": 1, "clip_norm": 1.0, "epsilon": 2} | changes)


def any_rows(count, width, generator):
    rows = torch.randn(count, width, generator=generator, dtype=torch.float64)
    return rows * FACTORS[torch.randint(len(FACTORS), (count, 1), generator=generator)]


@pytest.mark.parametrize("seed", range(10))
def test_removing_any_unit_moves_the_sum_by_at_most_one(seed):
    generator = torch.Generator().manual_seed(seed)
    left, right = any_rows(60, 3, generator), any_rows(60, 2, generator)
    owners = torch.randint(25, (60,), generator=generator)
    whole = product_sum([(left, right, owners)])
    moves = [
        (whole - product_sum([(left[k], right[k], owners[k])])).norm() for k in owners != torch.arange(25)[:, None]
    ]
    assert 1 - 1e-9 < max(moves) <= 1 + 1e-12 and all(move.isfinite() for move in moves)


def test_the_sum_is_that_of_a_plain_loop_in_any_pieces():
    generator = torch.Generator().manual_seed(0)
    left, right = (0.6 * torch.randn(12, width, generator=generator, dtype=torch.float64) for width in (3, 2))
    owners, expected = torch.tensor([0, 0, 0, 1, 2, 2, 5, 5, 5, 5, 8, 9]), 0
    for unit in owners.unique():
        terms = [torch.outer(a, b) for a, b in zip(left[owners == unit], right[owners == unit], strict=True)]
        expected += sum(term / max(1, term.norm()) for term in terms) / len(terms)
    pieces = zip(*(part.split([4, 0, 8]) for part in (left, right, owners)), strict=True)
    torch.testing.assert_close(product_sum(pieces), expected)


def test_each_release_is_charged_first_and_has_the_noise_that_the_ledger_shows(tmp_path):
    nothing, releases = [(torch.zeros(0, 150), torch.zeros(0, 150), torch.zeros(0, dtype=torch.long))], []

    def stored():
        return Ledger(tmp_path / "ledger.json", resume=True).events

    for place in range(9):
        mechanism = MomentsMechanism(plan(), tmp_path / "ledger.json", resume=place > 0)
        add_noise, charged = mechanism._noise.add_gaussian_, []
        mechanism._noise.add_gaussian_ = lambda *given: (charged.append(len(stored())), add_noise(*given))  # noqa: B023
        releases.append(mechanism.release_products(nothing).flatten())
        noise = mechanism.noise_stds[place]
        assert charged == [place + 1] and noise == stored()[place].noise_multiplier / 200
        assert releases[-1].std() == pytest.approx(noise, rel=0.03)
    assert (torch.corrcoef(torch.stack(releases)) - torch.eye(9)).abs().max() < 0.05
    for spend in (mechanism.draw, lambda: mechanism.release_products(nothing)):
        with pytest.raises(RuntimeError):
            spend()
    assert_true_and_tight(stored(), mechanism.plan.delta)
    assert 1.99 < mechanism.statement()["epsilon"] <= 2 and {event.sampling_rate for event in stored()} == {1}


def test_a_choice_of_blend_takes_its_share_of_the_whole():
    costs = [event.noise_multiplier**-2 for event in plan(score_stages=("choice",)).events(1)]
    assert costs[-1] / sum(costs) == pytest.approx(0.15)


@pytest.mark.parametrize("change", [{"batch_size": 100}, {"steps": 2}, {"clip_norm": 2.0}])
def test_a_plan_that_the_mechanism_would_not_follow_is_refused(change):
    with pytest.raises(PlanError, match="once, of all units"):
        plan(**change)
