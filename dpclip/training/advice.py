"""What to run, and whether it is worth running, from N and the budget alone."""

from dataclasses import dataclass
from typing import cast

from dpclip.config import BudgetConfig
from dpclip.methods import Method
from dpclip.methods.base import PrivateMethod
from dpclip.privacy.count import Count
from dpclip.privacy.plan import USEFUL_SIGNAL
from dpclip.training import auto
from dpclip.training.optimization import signal_share

_LEAST_USEFUL = 1 / 3  # of an ample signal
_FAR = 0.2  # of the number of units


@dataclass(frozen=True)
class Advice:
    settings: dict[str, object]  # by field of `DPConfig`
    reasons: list[str]
    too_small: str | None


def recommend(units: int, epsilon: float, delta: float | None) -> Advice:
    """What `--method auto` does with a pretrained dual encoder."""
    config = BudgetConfig(epsilon=epsilon, delta=delta)
    choices, refusal = auto.choices(config), next(auto.no_gain(auto.planned(config, units)), None)
    settings = {choice.name: choice.value for choice in choices}
    return Advice(settings, list(map(str, choices)), f"--method auto would stop. {refusal}" if refusal else None)


def too_small(method: Method, has_text: bool = True) -> str | None:
    """A warning, if noise will leave the model much as it was."""
    if not method.takes_steps:
        shortfall = USEFUL_SIGNAL / cast(PrivateMethod, method).plan.signal
    else:
        shortfall = _LEAST_USEFUL / signal_share(method, of_head=method.config.trains_head)
    if shortfall <= 1:
        return None
    enough = f"It takes about {float(f'{method.units * shortfall:.2g}'):,.0f} units"
    better = "moments" if has_text else "gcl"
    remedy = enough if method.config.method == better else f"Try --method {better}, more units"
    return (
        f"{method.units:,} units are too few for this budget and these settings, so expect little gain. "
        f"{remedy}, or a higher --epsilon."
    )


def far_count(planned: Count, units: int) -> str | None:
    """A warning, for the terminal alone, if N will be far from the exact number of `units`."""
    if abs(planned.units - units) > _FAR * units:
        return (
            f"--declared-units is {planned.units:,}, which is far from the {units:,} units that the data has. "
            "ε holds, but batches will be larger or smaller than planned, by the same factor."
        )
    if planned.noise_std > _FAR * units:
        return (
            f"N is published with noise of about ±{planned.noise_std:.0f}, which is much for {units:,} units. "
            "--declared-units takes a figure that does not depend on who is in the data, at no cost."
        )
    return None
