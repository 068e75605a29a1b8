"""The settings of a comparison."""

from dataclasses import dataclass

from dpclip.config.base import Lines, Numbers, option
from dpclip.config.commands import DPConfig
from dpclip.config.method import METHOD_NAMES
from dpclip.config.model import TUNINGS


@dataclass(frozen=True, kw_only=True)
class CompareConfig(DPConfig):
    """The settings that all of a sweep's runs share, and those that it varies.

    Example:
        CompareConfig(methods=["anchored", "gcl"], epsilons=[1, 8], seeds=3)
    """

    # Stored comparisons and shared config files name a method, so the key stays.
    method: str = option("has no effect here: give --methods", "gcl", choices=METHOD_NAMES)
    tune: str = option("what trains", "head", choices=TUNINGS)
    methods: Lines = option(
        "to compare. gcl+selective and the like add selective release",
        ("anchored", "gcl", "batch", "nonprivate"),
        common=True,
        may_change=True,
    )
    epsilons: Numbers = option("the budgets to compare", (1.0, 3.0, 8.0), common=True, above=0, may_change=True)
    seeds: int = option("runs of each setting", 3, least=1, most=1000, may_change=True)
    rate_factors: Numbers = option(
        "multiples of its learning rate that every method tries", (1.0,), above=0, most=1e6, may_change=True
    )
    units: int | None = option("train on this many of the units, chosen at random once", least=1)
