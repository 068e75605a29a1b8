"""Every setting, defined once for Python, flags and YAML. Nothing here imports torch."""

from dpclip.config.base import Lines as Lines
from dpclip.config.base import flag as flag
from dpclip.config.run import SMALL_NETWORK, BudgetConfig, DPConfig, EvalConfig, PlanConfig

__all__ = ["SMALL_NETWORK", "BudgetConfig", "DPConfig", "EvalConfig", "PlanConfig"]
