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

    method: str = option("method", "has no effect here: give --methods", "gcl", choices=METHOD_NAMES)
    tune: str = option("model", "what trains", "head", choices=TUNINGS)
    methods: Lines = option(
        "method",
        "to compare; gcl+selective and the like add selective release",
        ("anchored", "gcl", "batch", "nonprivate"),
        may_change=True,
    )
    epsilons: Numbers = option("privacy", "the budgets to compare", (1.0, 3.0, 8.0), above=0, may_change=True)
    seeds: int = option("run", "runs of each setting", 3, least=1, most=1000, may_change=True)
    rate_factors: Numbers = option(
        "optimisation",
        "multiples of its learning rate that every method tries",
        (1.0,),
        above=0,
        most=1e6,
        may_change=True,
    )
    units: int | None = option("data", "train on this many of the units, chosen at random once", least=1)
