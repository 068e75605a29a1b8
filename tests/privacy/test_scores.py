"""Private scores: their sensitivity by brute force, their noise, and their intervals."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from dpclip.privacy import scores
from dpclip.privacy.accounting import compose
from dpclip.privacy.events import Gaussian, PlanError
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import plan_scores
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import ITEM_CAPACITY, Task, max_flow, on_grid, recall_hits, release_scores


class Charges(list):
    charge = list.append


def small_cases(count):
    """Few distinct vectors make ties, a long item is a hub, and few captions make equal ones."""
    random = np.random.default_rng(0)
    for _ in range(count):
        units = random.integers(2, 10)
        queries, items = random.integers(-1, 3, (2, units, 3)).astype(float)
        if random.random() < 0.5:
            items = queries + random.integers(0, 2, items.shape)
        items[random.integers(units)] *= random.choice([1, 9])
        yield queries, items, random.integers(0, random.choice([3, 100]), units)


def plain_hits(queries, items, captions):
    similarities = queries @ items.T
    return int((~((similarities >= similarities.diagonal()[:, None]) & (captions[:, None] != captions)).any(1)).sum())


def largest_move(hits, count):
    moves = (
        abs(hits(*case) - hits(*(np.delete(part, unit, 0) for part in case)))
        for case in small_cases(count)
        for unit in range(len(case[0]))
    )
    return max(moves)


@pytest.mark.parametrize("capacity", [1, 2, 3])
def test_no_unit_moves_the_hits_by_more_than_the_capacity(capacity):
    assert largest_move(lambda *case: recall_hits(*case, capacity), 300) == capacity


def test_plain_recall_fails_the_same_test():
    assert largest_move(plain_hits, 300) > ITEM_CAPACITY


def test_the_hits_are_the_plain_ones_unless_an_item_causes_many_misses():
    for case in small_cases(200):
        assert plain_hits(*case) == recall_hits(*case, 9) <= recall_hits(*case)


def test_the_flow_is_that_of_a_plain_assignment():
    random = np.random.default_rng(1)
    for capacity, _ in itertools.product([1, 2, 3], range(150)):
        size = random.integers(1, 25)
        edges = random.random((size, size)) < random.random((size, 1)) ** 3 * random.random(size) ** 2 * 3
        slots = edges.repeat(capacity, 1)
        assert max_flow(edges, capacity) == slots[linear_sum_assignment(slots, maximize=True)].sum()


def tasks_of(random, units, models=2):
    def rows(count):
        return [torch.tensor(random.integers(-1, 3, (count, 3))).float() for _ in range(models)]

    return {
        "retrieval": Task(rows(units), rows(units), random.integers(0, 50, units)),
        "zeroshot": Task(rows(units), rows(3), random.integers(0, 3, units)),
    }


def without(tasks, unit):
    keep = np.arange(len(tasks["retrieval"].targets)) != unit
    return {
        name: Task(
            [x[keep] for x in task.images],
            [x[keep] if name == "retrieval" else x for x in task.texts],
            task.targets[keep],
        )
        for name, task in tasks.items()
    }


@pytest.fixture
def noised(monkeypatch):
    """Gives what gets the noise, and that noise's standard deviation at a multiplier of 1."""

    def run(tasks):
        random, seen = RandomStream("test", 0), []
        monkeypatch.setattr(random, "add_gaussian_", lambda tensor, std: seen.extend([tensor.clone(), std]))
        release_scores(tasks, 1, Gaussian(1.0), Charges(), random)
        return seen

    return run


def test_no_unit_moves_a_whole_release_by_more_than_its_noise_allows(noised):
    random = np.random.default_rng(2)
    for _ in range(25):
        values, std = noised(tasks := tasks_of(random, 7))
        assert all((values - noised(without(tasks, unit))[0]).norm() <= std for unit in range(7))
    assert std == pytest.approx(math.sqrt(1 + 2 * 2**2 + 1 + 2))


def test_a_hub_in_every_model_reaches_the_sensitivity_of_recall(noised):
    lean, hub = torch.full((6, 1), 2.0), torch.eye(7)[:1]
    images = torch.cat([hub, torch.cat([lean, torch.eye(6)], 1)])
    texts = torch.cat([hub, torch.cat([lean, -0.1 * (1 - torch.eye(6)) + 0.1 * torch.eye(6)], 1)])
    tasks = {"retrieval": Task([images], [texts], np.arange(7))}
    (values, std), (fewer, _) = noised(tasks), noised(without(tasks, 0))
    assert 0.5 * std < (values - fewer).norm() <= std


def test_each_unit_draws_its_own_gallery():
    """Equal pieces would let a new unit move others."""
    rows, random = torch.ones(6, 2), RandomStream("test", 0)  # all tie, so only a unit that is alone has a hit
    tasks = {"retrieval": Task([rows], [rows], np.arange(6))}
    alone = [release_scores(tasks, 3, None, None, random)[0][scores.MEAN_RECALL].hits for _ in range(400)]
    assert np.mean(alone) == pytest.approx(6 * (2 / 3) ** 5, abs=0.12)
    assert [scores.gallery_count(units) for units in (-30, 1000, 7000, 50_000)] == [1, 1, 1, 10]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_similarity_has_the_same_bits_in_any_company(dtype):
    rows = torch.randn(300, 768, generator=torch.Generator().manual_seed(0)).to(dtype) * 1e3
    whole = on_grid(rows) @ on_grid(rows).T
    for some in ([5], [7, 200, 3], list(range(1, 130))):
        assert np.array_equal(on_grid(rows[some]) @ on_grid(rows[some]).T, whole[np.ix_(some, some)])
    cosines = torch.nn.functional.normalize(rows.double()) @ torch.nn.functional.normalize(rows.double()).T
    assert np.abs(whole / 2.0**48 - cosines.numpy()).max() < 1e-5


def test_a_unit_that_is_not_finite_is_absent(noised):
    tasks = tasks_of(np.random.default_rng(3), 9)
    for task in tasks.values():
        task.images[1][4, 0] = math.nan
    assert torch.equal(noised(tasks)[0], noised(without(tasks, 4))[0])


def test_nothing_is_released_before_it_is_charged(tmp_path):
    ledger, tasks = Ledger(tmp_path / "ledger.json"), tasks_of(np.random.default_rng(4), 5)
    stale, random = Ledger(tmp_path / "ledger.json", resume=True), RandomStream("test", 0)
    scores.release_count(5, Gaussian(2.0), ledger, random)
    release_scores(tasks, 1, Gaussian(3.0), ledger, random)
    assert Ledger(tmp_path / "ledger.json", resume=True).events == (Gaussian(2.0), Gaussian(3.0))
    with pytest.raises(PlanError):
        release_scores(tasks, 1, Gaussian(3.0), stale, random)
    counts = [scores.release_count(5, Gaussian(2.0), Charges(), random) for _ in range(1000)]
    assert np.std(counts) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("units", [20, 300])
def test_the_noise_is_as_stated_and_the_intervals_cover(units):
    events, generator = plan_scores(["count", "scores"], 1.0, 1e-5), torch.Generator().manual_seed(0)
    assert 0.99 < compose(list(events.values()), 1e-5).epsilon <= 1
    images = torch.randn(units, 8, generator=generator)
    texts, random = images + 0.7 * torch.randn(units, 8, generator=generator), RandomStream("test", 0)
    tasks = {
        "retrieval": Task([images], [texts], np.arange(units)),
        "zeroshot": Task([images], [texts], np.arange(units)),
    }
    [exact] = release_scores(tasks, 1, None, None, random)
    draws = [release_scores(tasks, 1, events["scores"], Charges(), random)[0] for _ in range(300)]
    for name, truth in exact.items():
        own = [draw[name] for draw in draws]
        assert np.std([x.hits for x in own]) == pytest.approx(own[0].hits_noise, rel=0.15)
        assert np.std([x.units for x in own]) == pytest.approx(own[0].units_noise, rel=0.15)
        assert np.mean([low <= truth.value <= high for low, high in (x.interval for x in own)]) >= 0.92
        assert units < 100 or np.mean([np.diff(x.interval) for x in own]) < 0.3


@pytest.mark.parametrize(("units", "noise"), [(2, 50), (5, 20), (12, 7), (40, 20), (300, 20)])
@pytest.mark.parametrize("truth", [0.02, 0.5, 0.98])
def test_intervals_on_few_units_cover_and_are_never_narrower_than_the_noise(units, noise, truth):
    random = np.random.default_rng(0)
    hits, counted = random.normal([random.binomial(units, truth, 600), np.full(600, units)], noise)
    low, high = np.array([scores.Estimate(*own, noise, noise).interval for own in zip(hits, counted, strict=True)]).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert (high - low >= np.minimum(1, 1.9 * noise / np.maximum(1, counted))).all()
