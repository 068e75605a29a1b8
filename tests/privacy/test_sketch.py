"""The private sketch: each release's sensitivity and noise, its charge, and what a crash costs."""

import math

import pytest
import torch
from google_accountant import assert_true_and_tight, google_epsilon
from torch.nn.functional import normalize

from dpclip.privacy import sketch
from dpclip.privacy.accounting import compose
from dpclip.privacy.events import Gaussian, PlanError, event_from_json
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import UnitPlan
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.sketch import AnchoredMechanism

WIDTH = 24


def plan(**changes):
    sizes = {"units": 200, "batch_size": 100, "steps": 10, "clip_norm": 0.5, "sketched_towers": 2, "sketch_share": 0.2}
    return UnitPlan.create(**sizes | {"noise_multiplier": 4.0} | changes)


def embeddings(count, seed=0):
    """With a mean, and two directions that stand out."""
    sizes = torch.tensor([2.0, 1.5, *[0.5] * (WIDTH - 2)])
    return 1 + sizes * torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def release(mechanism):
    return mechanism.release_sketches({"image": embeddings(200), "text": embeddings(200, 1)}, torch.arange(200))


def events_of(mechanism):
    return list(map(event_from_json, mechanism.statement()["events"]))


@pytest.mark.parametrize("rows", [1, 3, 5000])
@pytest.mark.parametrize("factor", [1.0, 1e-30, 0.0, 1e30, math.inf, math.nan])
def test_a_unit_moves_each_release_by_at_most_one(rows, factor):
    others, mean = embeddings(30), 0.6 * normalize(torch.ones(WIDTH, dtype=torch.float64), dim=0)
    everyone = torch.cat([others, -factor * embeddings(1, seed=rows).expand(rows, -1)])
    owners = torch.arange(30 + rows).clamp(max=30)
    for total in (sketch.embedding_sum, lambda *data: sketch.outer_product_sum(*data, mean)):
        move = (total(everyone, owners) - total(others, owners[:30])).norm()
        assert move <= 1 + 1e-12
        assert move > 1 - 1e-9 or factor != 1


def test_each_release_gets_the_noise_that_the_ledger_states_and_only_after_it(tmp_path, monkeypatch):
    mechanism, seen, add = AnchoredMechanism(plan(), tmp_path / "ledger.json", 0), [], RandomStream.add_gaussian_

    def watched(stream, tensor, std):
        assert len(Ledger(tmp_path / "ledger.json", resume=True).events) == 4
        seen.append((tensor.shape, Gaussian(std)))
        add(stream, tensor, std)

    monkeypatch.setattr(RandomStream, "add_gaussian_", watched)
    release(mechanism)
    assert seen == list(zip([(WIDTH,), (WIDTH, WIDTH)] * 2, events_of(mechanism), strict=True))
    with pytest.raises(RuntimeError, match="one sketch"):
        release(mechanism)


def test_a_sketch_is_a_function_of_the_two_noisy_sums_and_n(monkeypatch):
    """With the sums swapped for fixed ones after their noise, no trace of the data or of its size is left."""
    centres, products = [], sketch.outer_product_sum
    monkeypatch.setattr(sketch, "outer_product_sum", lambda *given: centres.append(given[2]) or products(*given))

    class Fixed:
        def add_gaussian_(self, tensor, std):
            tensor.copy_(torch.arange(tensor.numel()).cos().view_as(tensor))

    first, second = (sketch.release(embeddings(n, n), torch.arange(n), 50, (1.0, 0.1), Fixed()) for n in (7, 40))
    torch.testing.assert_close(vars(first), vars(second), rtol=0, atol=0)
    assert torch.equal(*centres)


def test_draws_match_the_embeddings_and_pure_noise_resolves_no_direction():
    rows, owners = normalize(embeddings(4000)), torch.arange(4000)
    drawn = sketch.release(rows, owners, 4000, (3.0, 3.0), RandomStream("noise", 0)).draw(4000, RandomStream("bank", 0))
    assert (drawn.mean(0) - rows.mean(0)).norm() < 0.05
    assert (drawn.T.cov() - rows.T.cov()).norm() < 0.25 * rows.T.cov().norm()
    drowned = sketch.release(rows[:0], owners[:0], 10, (50.0, 50.0), RandomStream("noise", 0))
    assert drowned.variances.tolist() == pytest.approx([1 / WIDTH] * WIDTH) and drowned.mean.norm() <= 1 + 1e-6


@pytest.mark.parametrize(("epsilon", "batch_size", "towers"), [(1.0, 200, 2), (8.0, 40, 2), (3.0, 100, 1)])
def test_dp_accounting_agrees_with_the_epsilon_of_sketch_and_steps(tmp_path, epsilon, batch_size, towers):
    planned = plan(noise_multiplier=None, epsilon=epsilon, batch_size=batch_size, sketched_towers=towers)
    mechanism = AnchoredMechanism(planned, tmp_path / "ledger.json")
    mechanism.release_sketches(dict.fromkeys("ab"[:towers], embeddings(200)), torch.arange(200))
    for _ in range(10):
        mechanism.draw()
    *sketches, steps = events = events_of(mechanism)
    assert len(sketches) == 2 * towers and 0.99 * epsilon < mechanism.statement()["epsilon"] <= epsilon
    assert_true_and_tight(events, 1e-5)
    on_sketch = sum(event.noise_multiplier**-2 for event in sketches)
    assert on_sketch / (10 * (steps.sampling_rate / steps.noise_multiplier) ** 2) == pytest.approx(0.2 / 0.8)


def test_each_unit_is_a_term_and_the_noise_is_for_one_clip_over_the_expected_batch(tmp_path):
    mechanism, sums = AnchoredMechanism(plan(sketched_towers=0), tmp_path / "ledger.json", 0), [torch.ones(40_000)]
    terms = mechanism.draw()
    mechanism.release_(sums)
    assert {len(term) for term in terms} == {1} and len(terms) != 100
    assert sums[0].mean() == pytest.approx(1 / 100, rel=0.03) and sums[0].std() == pytest.approx(0.02, rel=0.02)
    assert mechanism.statement()["sensitivity"] == 0.5


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_lost_sketch_is_charged_again_and_the_run_still_ends_within_its_epsilon(tmp_path, steps_before):
    planned, path = plan(), tmp_path / "ledger.json"
    release(first := AnchoredMechanism(planned, path))
    for _ in range(steps_before):
        first.draw()
    kept = AnchoredMechanism(planned, path, resume=True, has_sketch=True)
    assert not kept.needs_sketch and kept.steps_charged == steps_before
    release(second := AnchoredMechanism(planned, path, resume=True))
    last = AnchoredMechanism(planned, path, resume=True, has_sketch=True)
    assert last.steps_charged == second.steps_charged > steps_before
    while last.steps_charged < 10:
        last.draw()
    events, target = events_of(last), planned.spent_after(10).epsilon
    assert sum(isinstance(event, Gaussian) for event in events) == 8
    assert google_epsilon(events, 1e-5) <= target < google_epsilon([*events, planned.event(1)], 1e-5) + 0.02


@pytest.mark.parametrize("sketched", [False, True])
@pytest.mark.parametrize("lost", [0, 1])
def test_an_early_stop_pays_for_the_sketch_and_not_for_steps_that_were_given_up(tmp_path, lost, sketched):
    planned, path = plan(), tmp_path / "ledger.json"
    if lost:
        release(AnchoredMechanism(planned, path))
    mechanism = AnchoredMechanism(planned, path, resume=bool(lost))
    if sketched:
        release(mechanism)
        mechanism.draw()
    mechanism.charge_remaining()
    events, target = events_of(mechanism), planned.spent_after(10).epsilon
    assert sum(isinstance(event, Gaussian) for event in events) == 4 * (1 + lost)
    assert mechanism.statement()["epsilon"] <= target < compose([*events, planned.event(1)], 1e-5).epsilon
    with pytest.raises(RuntimeError, match="no other"):
        release(mechanism)
    with pytest.raises(RuntimeError, match="spent"):
        AnchoredMechanism(planned, path, resume=True, has_sketch=True).draw()


def test_a_sketch_that_cannot_be_paid_for_or_was_never_charged_is_refused(tmp_path):
    planned, path = plan(sketch_share=0.6), tmp_path / "ledger.json"
    first = AnchoredMechanism(planned, path)
    with pytest.raises(PlanError, match="lacks the charge"):
        AnchoredMechanism(planned, path, resume=True, has_sketch=True)
    release(first)
    with pytest.raises(PlanError, match="cannot pay"):
        AnchoredMechanism(planned, path, resume=True)


def test_large_data_is_sketched_from_a_sample_of_coins(tmp_path, monkeypatch):
    mechanism = AnchoredMechanism(plan(), tmp_path / "ledger.json", 0)
    assert len(mechanism.units_to_sketch()) == 200
    monkeypatch.setattr(sketch, "MOST_SKETCHED_UNITS", 50)
    sizes = torch.tensor([float(len(mechanism.units_to_sketch())) for _ in range(400)])
    assert sizes.mean() == pytest.approx(50, rel=0.03) and sizes.var() == pytest.approx(37.5, rel=0.25)


def run_out(mechanism):
    while mechanism.steps_charged < 10:
        if mechanism.needs_sketch:
            release(mechanism)
        mechanism.draw()
    return events_of(mechanism)


def test_renewals_come_at_their_fixed_places_within_the_sketchs_share(tmp_path):
    planned = plan(renewals=(3, 7), noise_multiplier=None, epsilon=3.0)
    mechanism = AnchoredMechanism(planned, tmp_path / "ledger.json")
    events = run_out(mechanism)
    assert [event.to_json().get("steps") for event in events] == [x for n in (3, 4, 3) for x in (*[None] * 4, n)]
    assert 2.97 < mechanism.statement()["epsilon"] <= 3.005
    assert_true_and_tight(events, 1e-5)
    on_sketches = sum(event.noise_multiplier**-2 for event in events if isinstance(event, Gaussian))
    assert on_sketches / (10 * (0.5 / planned.noise_multiplier) ** 2) == pytest.approx(0.2 / 0.8)
    assert [len(planned.events(steps)) for steps in (3, 4, 10)] == [5, 9, 13]


@pytest.mark.parametrize("ending", ["kept", "lost", "stopped"])
def test_a_crash_or_a_stop_changes_no_total_while_a_renewal_is_left(tmp_path, ending):
    planned, path = plan(renewals=(5,)), tmp_path / "ledger.json"
    release(first := AnchoredMechanism(planned, path))
    first.draw()
    second = AnchoredMechanism(planned, path, resume=True, has_sketch=ending != "lost")
    assert second.needs_sketch == (ending == "lost")
    if ending == "stopped":
        second.charge_remaining()
    events = run_out(second)
    assert (sum(isinstance(event, Gaussian) for event in events), sum(event.steps for event in events)) == (8, 18)


@pytest.mark.parametrize("renewals", [(0,), (10,), (4, 4)])
def test_a_sketch_needs_a_step_after_it(renewals):
    with pytest.raises(PlanError, match="after each sketch"):
        plan(renewals=renewals)
