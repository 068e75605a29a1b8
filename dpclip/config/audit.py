"""The settings of an audit."""

from dataclasses import dataclass

from dpclip.config.base import option
from dpclip.config.run import DPConfig


@dataclass(frozen=True, kw_only=True)
class AuditConfig(DPConfig):
    """The settings of `dpclip audit`: those of the run to audit, and the canaries to plant in it.

    Example:
        AuditConfig(data="pairs.parquet", epsilon=2, canaries=1000, output="runs/audit")
    """

    canary: str = option(
        "privacy",
        "gradient plants crafted gradients, the strong test; pair plants mismatched pairs",
        "gradient",
        choices=("gradient", "pair"),
    )
    canaries: int | None = option(
        "privacy", "how many, each included by a coin (default: from the plan)", least=1, most=10**6
    )
    guesses: int | None = option(
        "privacy", "canaries to name as included (default: from the plan)", least=1, most=10**6
    )
