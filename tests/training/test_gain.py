"""The range of the gain comes from the committed benchmark, and promises no more than that showed."""

import importlib
from pathlib import Path

import pytest

from dpclip.config import BudgetConfig
from dpclip.training import auto
from dpclip.training.gain import BASIS, CURVE, expected_gain


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("forecast")


def gain(units, **settings):
    return expected_gain(auto.planned(BudgetConfig(**settings), units))


def test_the_constants_are_those_of_the_benchmark(benchmark, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["forecast"])
    benchmark.main()
    assert f"CURVE = {CURVE}\nBASIS = {BASIS}" in capsys.readouterr().out


def test_the_range_holds_each_left_out_set_and_a_narrower_one_would_not(benchmark):
    def least_held(spread):
        trials = benchmark.leaving_out(benchmark.read_cells())
        return min(min(benchmark.held(benchmark.fitted(rest)._replace(spread=spread), own)) for own, rest in trials)

    assert least_held(CURVE.spread) >= 0.8 > least_held(CURVE.spread - 0.1)


def test_the_range_never_falls_and_stays_at_what_was_measured(benchmark):
    grid = [[gain(units, epsilon=epsilon) for units in (300, 3000, 10**6)] for epsilon in (1, 3)]
    for line in [*grid, *zip(*grid, strict=True)]:
        for ends in ([own.low for own in line], [own.high for own in line]):
            assert ends == sorted(ends)
    (small, middle, huge), (_, higher, huger) = grid
    assert small.high < middle.high < higher.high and higher.units_needed < middle.units_needed
    assert (huge.low, huge.high) == (huger.low, huger.high)
    assert huge.high < max(max(cell.shares) for cell in benchmark.read_cells()) + 0.05


def test_methods_that_take_steps_are_promised_nothing_and_gained_no_more(benchmark):
    steps, closed = (gain(7000, noise_multiplier=1, method=method) for method in ("anchored", "moments"))
    assert steps.low <= 0 < closed.low and "no range of its own" in steps.caveats[-1]
    for row in ("anchored", "gcl, head", "batch, head", "logit, head"):
        cells = benchmark.read_cells(row=row)
        assert cells and all(max(cell.shares) < CURVE.range(cell.signal)[1] + 0.02 for cell in cells)


def test_the_range_holds_with_a_frozen_image_tower_which_it_was_not_fitted_to(benchmark):
    cells = benchmark.read_cells(row="moments, freeze image")
    assert len(cells) >= 4 and min(benchmark.held(CURVE, cells)) >= benchmark.WANTED
    assert min(share for cell in cells for share in cell.shares) > 0  # `auto` accepts each, so none may lose
    assert "without --freeze" in gain(7000, epsilon=8, freeze="image").caveats[-1]


def test_declaring_more_units_than_there_are_promises_no_more():
    assert gain(500, noise_multiplier=1, declared_units=5000).high <= gain(500, noise_multiplier=1).high + 0.02


@pytest.mark.parametrize(
    ("units", "epsilon", "outside"), [(3000, 1, []), (100, 3, ["100 units"]), (3000, 0.5, ["This run's own budget"])]
)
def test_it_says_what_it_rests_on_and_what_was_not_measured(units, epsilon, outside):
    basis, *others = gain(units, epsilon=epsilon).caveats
    assert f"{BASIS.data_sets} data sets" in basis and len(others) == len(outside)
    assert all(map(str.startswith, others, outside))


def test_no_noise_is_the_yardstick():
    found = gain(1000, method="nonprivate")
    assert (found.low, found.high, found.units_needed) == (1, 1, None)
