"""The prototypes' mechanisms: sensitivity, noise, the samplers against enumeration, and the charge."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from dpclip.privacy.events import PlanError
from dpclip.privacy.prototypes import MeanPlan, Members, PublicPlan, draw_top, release
from dpclip.privacy.randomness import RandomStream

CLASSES, WIDTH = 3, 4


def hostile_rows(random, units):
    """Rows of any scale, some not finite or unlabelled, and several labels in a unit."""
    owners = random.permutation(np.repeat(np.arange(units), random.integers(1, 7, units)))
    rows = random.normal(1, 1, (len(owners), WIDTH))
    rows *= random.choice([0, 1e-20, 1, 1, 1e30, np.inf, np.nan], (len(owners), 1))
    return torch.tensor(rows).float(), owners, random.choice([None, *range(CLASSES)], len(owners))


def neighbours(seed):
    rows, owners, labels = hostile_rows(np.random.default_rng(seed), 6)
    return [Members.of_rows(rows[kept], owners[kept], labels[kept], CLASSES) for kept in (owners >= 0, owners > 0)]


def public_plan(top_k=1, epsilon=1.0, cosine_range=(-0.2, 0.6)):
    candidates = 5 * torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(0))
    return PublicPlan.create(100, None, epsilon, candidates, top_k, cosine_range)


def enumerated(scores, count, epsilon):
    sets = list(itertools.combinations(range(len(scores)), count))
    weights = np.exp([epsilon * min(scores[place] for place in places) for places in sets])
    return dict(zip(sets, weights / weights.sum(), strict=True))


def assert_follows(draws, chances):
    counts = Counter(map(tuple, draws))
    assert counts.keys() <= chances.keys()  # so each set is in the candidates' own order
    observed, expected = [counts[places] for places in chances], [len(draws) * chance for chance in chances.values()]
    assert min(expected) > 5 and stats.chisquare(observed, expected).pvalue > 1e-3


def test_a_unit_takes_its_commonest_usable_label_and_only_those_rows():
    rows = torch.tensor([[100.0, 0], [0, 1], [-1, -1], [torch.nan, 0], [torch.inf, 0], [5, 5], [1, 2]])
    members = Members.of_rows(rows, [0, 0, 0, 0, 0, 0, 1], [1, 1, 0, 0, 0, None, None], CLASSES)
    assert members.labels.tolist() == [1] and members.vectors.tolist() == [pytest.approx([0.5**0.5] * 2)]


def test_a_unit_moves_one_sum_by_at_most_the_sensitivity():
    plan, moves = MeanPlan(6, 1e-5, 0.0), []
    for seed in range(100):
        present, absent = (plan.draw(members, RandomStream("", 0)).by_class for members in neighbours(seed))
        assert present.isfinite().all() and ((present - absent).norm(dim=1) > 1e-9).sum() <= 1
        moves.append(float((present - absent).norm()))
    assert max(moves) == pytest.approx(plan.sensitivity, abs=1e-9)


class Replay:
    """Notes each sum that gets noise, and then gives the release that an earlier draw made, if there was one."""

    def __init__(self, releases=()):
        self.sums, self.stds, self.releases = [], [], list(releases)

    def add_gaussian_(self, tensor, std):
        self.sums.append(tensor.clone())
        self.stds.append(std)
        if len(self.releases) < len(self.sums):
            self.releases.append(tensor + std * 0.1)
        tensor.copy_(self.releases[len(self.sums) - 1])


def test_given_the_earlier_release_each_centred_one_moves_by_1_and_has_the_charged_noise():
    plan, moves, centres = MeanPlan(6, 1e-5, 0.01, centred=True), [], []
    for seed in range(100):
        present, absent = neighbours(seed)
        drawn = plan.draw(present, first := Replay())
        again = plan.draw(absent, second := Replay(first.releases))
        assert all(map(torch.equal, drawn, again))
        assert first.stds == second.stds == [event.noise_multiplier * plan.sensitivity for event in plan.events]
        moves.append([float((one - other).norm()) for one, other in zip(first.sums, second.sums, strict=True)])
        centres.append(float(drawn.centre.norm()))
    assert np.max(moves, axis=0) == pytest.approx([1, 1], abs=1e-9) and max(centres) > 0.3
    assert {round(move, 6) for _, move in moves} == {0, 1}  # however far from the centre the unit is


def test_a_unit_raises_the_scores_of_one_class_by_0_to_1():
    plan, moves = public_plan(), []
    for seed in range(100):
        present, absent = (np.stack(list(map(plan.scores, members.by_class()))) for members in neighbours(seed))
        assert (abs(present - absent).max(1) > 1e-9).sum() <= 1
        moves.append(present - absent)
    assert (np.min(moves), np.max(moves)) == pytest.approx((0, 1), abs=1e-9)


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_the_sampler_matches_enumeration(count):
    scores, random = np.array([1.0, 3.0, 0.0, 2.0, 3.0, 0.5]), RandomStream("", count)
    draws = [draw_top(scores + 1e6, count, 0.8, random).tolist() for _ in range(6000)]
    if count == len(scores):
        assert draws == [list(range(count))] * len(draws)
    else:
        assert_follows(draws, enumerated(scores, count, 0.8))


@pytest.mark.parametrize("top_k", [1, 2])
def test_each_class_draws_by_its_own_units_at_the_charged_epsilon(top_k):
    plan, random = public_plan(top_k), RandomStream("", 0)
    rows = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1))
    members = Members.of_rows(rows, range(5), [0, 0, 0, 1, 1], CLASSES)
    draws = torch.stack([plan.draw(members, random).by_class for _ in range(1500)])
    cosines = torch.cosine_similarity(rows[:, None], plan.candidates, dim=2).double()
    votes = ((1 + cosines).clamp(0.8, 1.6) - 0.8) / (1.6 - 0.8)
    for label, own in enumerate([votes[:3], votes[3:], votes[:0]]):
        assert_follows(draws[:, label].tolist(), enumerated(own.sum(0).tolist(), top_k, plan.events[0].epsilon))


def test_every_class_gets_its_own_noise_and_it_meets_the_exact_gaussian_curve(tmp_path):
    plan = MeanPlan.create(100, None, 1.0)
    nobody = Members.of_rows(torch.zeros(0, 4000), [], [], CLASSES)
    (sums, _), statement = release(plan, nobody, tmp_path / "ledger.json", 0)
    [event] = statement["events"]
    noise = event["noise_multiplier"]
    assert all(stats.kstest(row, "norm", args=(0, noise)).pvalue > 1e-3 for row in sums)
    assert (sums.corrcoef() - torch.eye(CLASSES)).abs().max() < 0.06
    delta = stats.norm.cdf(0.5 / noise - noise) - np.e * stats.norm.cdf(-0.5 / noise - noise)
    assert 0.5e-5 < delta <= statement["delta"] == 1e-5


def test_centring_shares_the_budget():
    plain, centred = (MeanPlan.create(100, None, 1.0, centred=centred) for centred in (False, True))
    together = sum(event.noise_multiplier**-2 for event in centred.events) ** -0.5
    assert len(centred.events) == 2 and together == pytest.approx(plain.noise_multiplier, rel=0.01)


@pytest.mark.parametrize("plan", [MeanPlan(100, 1e-5, 4.0), MeanPlan(100, 1e-5, 4.0, centred=True), public_plan(3)])
def test_the_charge_is_on_disk_before_the_draw_and_buys_one_release(plan, tmp_path, monkeypatch):
    ledger, seen = tmp_path / "ledger.json", []
    monkeypatch.setattr(type(plan), "draw", lambda *_: seen.append(json.loads(ledger.read_bytes())["events"]))
    _, statement = release(plan, neighbours(0)[0], ledger)
    assert seen == [statement["events"]] == [[event.to_json() for event in plan.events]] and statement["private"]
    with pytest.raises(FileExistsError):
        release(plan, neighbours(0)[0], ledger)
    assert len(seen) == 1


def test_only_an_insecure_seed_repeats_and_it_voids_the_guarantee(tmp_path):
    plan, members = MeanPlan(100, 1e-5, 4.0), neighbours(0)[0]
    runs = [release(plan, members, tmp_path / f"{n}.json", seed) for n, seed in enumerate([None, None, 0, 0])]
    assert not torch.equal(*(run[0].by_class for run in runs[:2])) and torch.equal(
        *(run[0].by_class for run in runs[2:])
    )
    assert (runs[2][1]["private"], runs[2][1]["epsilon"]) == (False, None)
    assert not release(MeanPlan(100, 1e-5, 0.0), members, tmp_path / "noiseless.json")[1]["private"]


@pytest.mark.parametrize("target", [0.001, 0.29, 1.0, 1.0005, 8.0])
def test_the_stated_epsilon_of_a_draw_is_within_the_target(target, tmp_path):
    _, statement = release(public_plan(epsilon=target), neighbours(0)[0], tmp_path / "ledger.json")
    assert target - 0.001 < statement["events"][0]["epsilon"] == statement["epsilon"] <= target


def test_a_plan_that_cannot_hold_is_refused():
    for settings in ({"top_k": 7}, {"epsilon": 1e-4}, {"cosine_range": (0.5, 0.5)}):
        with pytest.raises(PlanError):
            public_plan(**settings)
    with pytest.raises(PlanError, match="1/N"):
        MeanPlan.create(100, 0.01, 1.0)
