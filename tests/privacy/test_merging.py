"""Merged events give the guarantee of the events themselves."""

import pytest

from dpclip.privacy.accounting import Cap
from dpclip.privacy.composition import Run, total
from dpclip.privacy.events import Exponential, Gaussian, PoissonGaussian
from dpclip.privacy.merging import merged

EVENTS = (Gaussian(3.0), Gaussian(3.0), PoissonGaussian(1.0, 5.0, 2), PoissonGaussian(0.1, 2.0, 3), Exponential(0.1))
KINDS = {
    "plain": {},
    "disjoint": {"disjoint": True},
    "scored": {"held_out_events": (Gaussian(1.5), Gaussian(4.0))},
    "paid": {"account": ("id", Cap(2.0, 1e-5))},
}


@pytest.mark.parametrize("kinds", ["plain plain plain", "plain disjoint plain plain", "plain scored paid plain plain"])
def test_every_unit_keeps_its_epsilon(kinds):
    plain = {"private": True, "unit_column": "patient", "disjoint": False, "delta": 1e-5, "events": EVENTS}
    runs = [Run(**plain | KINDS[kind]) for kind in kinds.split()]
    before, after = (total(some).exposures for some in (runs, merged(runs)))
    assert [one.spent.epsilon for one in after] == pytest.approx([one.spent.epsilon for one in before], abs=0.003)
    assert all(len(short.events) < len(long.events) - 4 for short, long in zip(after, before, strict=True))
