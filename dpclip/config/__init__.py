"""Every setting, defined once for Python, flags and YAML. Nothing here imports torch."""

from dpclip.config.base import ALTERNATIVES, Lines, Numbers, Settings, flag, kinds
from dpclip.config.run import SMALL_NETWORK, BudgetConfig, DPConfig, EvalConfig, PlanConfig

__all__ = [
    "ALTERNATIVES",
    "SMALL_NETWORK",
    "BudgetConfig",
    "DPConfig",
    "EvalConfig",
    "Lines",
    "Numbers",
    "PlanConfig",
    "Settings",
    "flag",
    "kinds",
]
