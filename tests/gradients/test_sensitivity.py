"""One unit moves the clipped sum by at most 2C, and the negative controls show that this can fail."""

import math
from functools import partial
from itertools import product

import numpy as np
import pytest
import tiny
import torch
from datasets import concatenate_datasets
from tiny import flat

from dpclip.gradients import fast_path, reference
from dpclip.gradients.forms import Factored, TermRows
from dpclip.gradients.tape import Tape
from dpclip.privacy.mechanism import ClippingMechanism
from dpclip.privacy.plan import GroupPlan, clip_weights
from dpclip.privacy.randomness import RandomStream, independent_groups, poisson_sample

C = 0.01  # far below every norm, so that the bound is at its tightest
CLIP = partial(clip_weights, clip_norm=C)
ORDINARY, COPY = 31, 32
HOSTILE_PIXELS = {30: 1e4, 29: 1e18, 28: 1e30, 27: math.inf, 26: math.nan, 25: 0.0}
TUNES = ("lora", "head", "full")
EVERY_TUNING = pytest.mark.parametrize(("family", "tune"), list(product(("clip", "siglip"), TUNES)))


@pytest.fixture
def hostile_engine(models, rows, monkeypatch):
    """Units 25 to 30 have their pixels multiplied by `HOSTILE_PIXELS`, and unit 32 copies unit 0."""

    def build(family, **settings):
        copy = rows.select([0]).map(
            lambda row: {"image": {"bytes": tiny.png(row["image"]), "path": "copy.png"}}, keep_in_memory=True
        )
        engine = tiny.engine(models[family], concatenate_datasets([rows, copy]), image_key="path", **settings)
        tiny.scale_pixels(monkeypatch, engine, HOSTILE_PIXELS)
        return engine

    return build


@pytest.mark.parametrize("tune", TUNES)
@pytest.mark.parametrize(
    ("family", "loss"), [*((family, "infonce") for family in tiny.FAMILIES), ("clip", "sigmoid"), ("siglip", "sigmoid")]
)
def test_a_term_is_clipped_whole_and_a_unit_moves_the_sum_by_at_most_2c(hostile_engine, tmp_path, family, tune, loss):
    engine = hostile_engine(family, tune=tune, loss=loss, views=1, clip_norm=C)
    mechanism = engine.method.mechanism(tmp_path / "ledger.json", 0)

    def clipped_sum(terms, micro_batch=4):
        return flat(fast_path.clipped_sum(engine.objective, terms, mechanism.weights, micro_batch).sums)

    terms = tiny.terms_of(engine, [2, 1, 0, 4])  # one more unit makes the last group need gradient caching
    for micro_batch in (2, 8):
        assert clipped_sum(terms[-1:], micro_batch).norm() == pytest.approx(C, rel=1e-5)
    without, moves = clipped_sum(terms), []
    first_group = tiny.FAMILIES.index(family) + TUNES.index(tune)  # over the cases, each unit joins every group
    joins = [(unit, group % 4) for group, unit in enumerate([ORDINARY, COPY, *HOSTILE_PIXELS], first_group)]
    for unit, joined in {(ORDINARY, 1), *joins}:
        grown = [term + engine.units.draw_pairs(unit) * (i == joined) for i, term in enumerate(terms)]
        moves.append(float((clipped_sum(grown) - without).norm()))
    assert mechanism.statement()["sensitivity"] == 2 * C
    assert all(move <= 2 * C * (1 + 1e-4) for move in moves)  # a NaN fails too
    assert max(moves) > 0.99 * C


@EVERY_TUNING
def test_a_non_finite_pair_is_dropped_and_its_group_goes_on(hostile_engine, family, tune):
    engine = hostile_engine(family, tune=tune)
    terms = tiny.terms_of(engine, [3, 4])
    expected = fast_path.clipped_sum(engine.objective, terms, CLIP, 16)
    poisoned = [engine.units.draw_pairs(26) + terms[0], terms[1] + engine.units.draw_pairs(27)]
    for run in (
        partial(fast_path.clipped_sum, micro_batch=16),
        partial(fast_path.clipped_sum, micro_batch=1),
        reference.clipped_sum,
    ):
        result = run(engine.objective, [*poisoned, engine.units.draw_pairs(26)], CLIP)
        assert result.dropped_rows == 3
        assert (flat(result.sums) - flat(expected.sums)).norm() < 1e-3 * C


@EVERY_TUNING
def test_a_wild_gradient_leaves_the_other_terms_of_its_pass_unchanged(models, rows, monkeypatch, family, tune):
    engine = tiny.engine(models[family], rows, tune=tune, image_size=16)
    terms = tiny.terms_of(engine, [2, 3, 2, 2])
    others = fast_path.clipped_sum(engine.objective, terms[1:], CLIP, 16)
    encode = engine.objective.encode

    def wild_backward_for_unit_zero(pairs, tape):
        outputs = encode(pairs, tape)
        is_wild = torch.tensor([[pair.unit == 0] for pair in pairs], device=outputs[1].device)
        outputs[1].register_hook(lambda grad: torch.where(is_wild, grad * factor, grad))
        return outputs

    monkeypatch.setattr(engine.objective, "encode", wild_backward_for_unit_zero)
    for factor in (math.nan, math.inf, 1e30, 1e12):
        result = fast_path.clipped_sum(engine.objective, terms, CLIP, 16)
        torch.testing.assert_close(result.norms[1:], others.norms, rtol=1e-4, atol=0)
        assert result.norms[0].isfinite() or factor > 1e12 or math.isnan(factor)
        own_share = C if result.norms[0].isfinite() else 0
        assert (flat(result.sums) - flat(others.sums)).norm() == pytest.approx(own_share, abs=1e-3 * C)


@pytest.mark.parametrize("seed", range(20))
def test_huge_outer_products_that_cancel_cannot_hide_from_the_clip(seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, grads = torch.randn(2, 3, 64, generator=generator)
    inputs[1], grads[0] = inputs[0], grads[0] * 10 ** (3 + seed / 2)
    grads[1] = -grads[0]
    tape, weight, total = Tape(), torch.zeros(64, 64), torch.zeros(64, 64)
    tape.add(weight, Factored(inputs[None], grads[None], TermRows([1], inputs.device)))
    tape.add_clipped({weight: total}, CLIP)
    assert 0 < total.norm() <= C * (1 + 1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_huge_outer_products_that_cancel_do_not_blur_another_term(seed):
    inputs, grads = torch.randn(2, 2, 3, 64, generator=torch.Generator().manual_seed(seed))
    grads[1, 0] *= 1e5
    inputs[1, 2], grads[1, 2] = inputs[1, 0], -grads[1, 0]
    tape, weight, total = Tape(2), torch.zeros(64, 64), torch.zeros(64, 64)
    tape.add(weight, Factored(inputs, grads, TermRows([1, 1], inputs.device)))
    weights = CLIP(tape.add_clipped({weight: total}, CLIP))
    exact = (weights[:, None, None] * (grads.double().mT @ inputs.double())).sum(0)
    assert (total - exact).norm() <= 1e-5 * C


def test_clip_weights():
    norms = torch.tensor([0.0, 1.0, 2.0, 8.0, math.inf, math.nan])
    assert clip_weights(norms, 2.0).tolist() == [1, 1, 1, 0.25, 0, 0]


@pytest.mark.parametrize(("family", "tune"), [("clip", "lora"), ("siglip", "head")])
def test_control_per_example_clipping_breaks_its_bound(models, rows, family, tune):
    """What stock Opacus does: each pair's share of an in-batch loss's gradient is clipped to C."""
    engine = tiny.engine(models[family], rows, tune=tune, temperature=0.003)
    objective, batches = engine.objective, tiny.terms_of(engine, [4, 6, 8])

    def per_example_sum(pairs):
        outputs = objective.encode(pairs, None)
        embeddings = [output for output in outputs if output.requires_grad]
        [loss] = objective.losses(outputs, pairs, torch.zeros(len(pairs), dtype=torch.long))
        grads, total = torch.autograd.grad(loss, embeddings, retain_graph=True), 0
        for i in range(len(pairs)):
            own = [embedding[i] for embedding in embeddings]
            share = flat(torch.autograd.grad(own, objective.parameters, [g[i] for g in grads], retain_graph=True))
            total = total + share * CLIP(share.norm())
        return total

    def group_sum(pairs):
        return flat(fast_path.clipped_sum(objective, [pairs], CLIP, 16).sums)

    def largest_move(clipped_sum):
        wholes = [(batch, clipped_sum(batch)) for batch in batches]
        return max((whole - clipped_sum(b[:i] + b[i + 1 :])).norm() for b, whole in wholes for i in range(len(b)))

    assert largest_move(per_example_sum) > 1.2 * C  # it assumes C
    assert largest_move(group_sum) <= 2 * C


def mean_shift_by_a_canary(grouper, size=4, canary=32, keys=4000):
    """In units of C, when a group's gradient is +C if it holds the canary or is not of size S, else -C."""

    def mean_sum(units):
        sums = [sum(1 if canary in g or len(g) != size else -1 for g in grouper(units, key)) for key in range(keys)]
        return np.mean(sums)

    return abs(mean_sum(canary + 1) - mean_sum(canary))


def real_grouper(units, key):
    random = RandomStream("control", 2 * key + units)
    return independent_groups(poisson_sample(units, 1.0, random), 8, random)


def test_control_equal_pieces_break_the_bound_and_the_real_grouper_does_not():
    def shuffled(units, key):
        return np.random.default_rng(key).permutation(units)

    assert mean_shift_by_a_canary(lambda *a: np.array_split(shuffled(*a), 8)) > 2.5
    assert mean_shift_by_a_canary(lambda *a: np.split(shuffled(*a), range(4, a[0], 4))) > 2.5
    assert mean_shift_by_a_canary(real_grouper) < 1


def test_the_mechanism_deals_each_unit_to_a_group_independently(tmp_path):
    steps = 600
    mechanism = ClippingMechanism(GroupPlan(32, 32, steps, 1.0, 1.0, 1e-5, group_size=4), tmp_path / "ledger.json", 0)
    draws = [mechanism.draw() for _ in range(steps)]
    assert all(sorted(np.concatenate(groups)) == list(range(32)) and len(groups) <= 8 for groups in draws)
    sizes = np.array([[*map(len, groups), *[0] * (8 - len(groups))] for groups in draws])
    assert sizes.var() == pytest.approx(32 * (1 / 8) * (7 / 8), rel=0.08)  # binomial: never capped or balanced
    assert sizes.max() >= 11
    for first, second in [(0, 1), (0, 8), (30, 31)]:
        together = np.mean([any(first in g and second in g for g in groups) for groups in draws])
        assert together == pytest.approx(1 / 8, abs=0.05)
