"""What a run can be charged for. A noise multiplier is always noise std ÷ sensitivity."""

import math
from dataclasses import asdict, dataclass
from typing import Any


class PlanError(ValueError):
    """Privacy settings that cannot give the guarantee that they ask for."""


@dataclass(frozen=True)
class PoissonGaussian:
    """`steps` Gaussian releases, each on a Poisson sample."""

    sampling_rate: float
    noise_multiplier: float
    steps: int

    def to_json(self) -> dict[str, Any]:
        return {"kind": "poisson_gaussian", **asdict(self)}


@dataclass(frozen=True)
class Gaussian:
    """One Gaussian release on all of the units."""

    noise_multiplier: float
    sampling_rate = 1.0
    steps = 1

    def to_json(self) -> dict[str, Any]:
        return {"kind": "gaussian", **asdict(self)}


Event = PoissonGaussian | Gaussian
_KINDS: dict[str, type[Event]] = {"poisson_gaussian": PoissonGaussian, "gaussian": Gaussian}


def event_from_json(stored: Any) -> Event:
    """Raises PlanError for anything but exactly what `to_json` writes."""
    try:
        event = _KINDS[stored["kind"]](**{name: value for name, value in stored.items() if name != "kind"})
    except (KeyError, TypeError) as error:
        raise PlanError(f"{stored!r:.200} is no event that this dpclip knows.") from error
    rate, noise, steps = event.sampling_rate, event.noise_multiplier, event.steps
    numbers = type(rate) in (int, float) and type(noise) in (int, float) and type(steps) is int
    if not (numbers and 0 < rate <= 1 and 0 <= noise < math.inf and steps > 0):
        raise PlanError(f"The event {stored!r:.200} has an impossible value.")
    return event
