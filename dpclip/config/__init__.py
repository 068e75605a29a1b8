"""Every setting, defined once for Python, flags and YAML. Nothing here imports torch."""

from dpclip.config.base import Lines as Lines
from dpclip.config.base import flag as flag
from dpclip.config.commands import DPConfig, EvalConfig, PlanConfig
from dpclip.config.compare import CompareConfig
from dpclip.config.method import BudgetConfig
from dpclip.config.model import SMALL_NETWORK

__all__ = ["SMALL_NETWORK", "BudgetConfig", "CompareConfig", "DPConfig", "EvalConfig", "PlanConfig"]
