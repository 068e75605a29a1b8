"""The releases that a run can be charged for. A noise multiplier is always the noise's std ÷ the sensitivity."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any


class PlanError(ValueError):
    """Privacy settings or records that cannot give the guarantee that they claim. The message is for the user."""


class _Event:
    def to_json(self: Any) -> dict[str, Any]:
        """Return the event as ledgers and `privacy.json` store it."""
        return {"kind": _NAMES[type(self)], **asdict(self)}


@dataclass(frozen=True)
class PoissonGaussian(_Event):
    """`steps` Gaussian releases, each on a sample that every unit joins with probability `sampling_rate`."""

    sampling_rate: float
    noise_multiplier: float
    steps: int


@dataclass(frozen=True)
class Gaussian(_Event):
    """One Gaussian release on all of the units."""

    noise_multiplier: float
    sampling_rate = 1.0
    steps = 1


@dataclass(frozen=True)
class SelectiveGaussian(_Event):
    """`steps` accepted steps of selective release. `selective.py` has the mechanism and its cost."""

    sampling_rate: float
    noise_multiplier: float
    bias_noise: float
    threshold: float
    test_noise: float
    steps: int


@dataclass(frozen=True)
class Exponential(_Event):
    """One draw of the exponential mechanism on a monotone score: ε-DP, and ε²/8-zCDP by bounded range."""

    epsilon: float
    steps = 1


Steps = PoissonGaussian | SelectiveGaussian
Event = Steps | Gaussian | Exponential
_KINDS: dict[str, type[Event]] = {
    "poisson_gaussian": PoissonGaussian,
    "selective_gaussian": SelectiveGaussian,
    "gaussian": Gaussian,
    "exponential": Exponential,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_ABOVE_ZERO = ("sampling_rate", "steps", "test_noise", "epsilon")


def event_from_json(stored: Any) -> Event:
    """Return the event that `to_json` wrote. Refuse anything else, and impossible values."""
    try:
        event = _KINDS[stored["kind"]](**{name: value for name, value in stored.items() if name != "kind"})
    except (KeyError, TypeError) as error:
        raise PlanError(f"{stored!r:.200} is no event that this dpclip knows.") from error
    if not all(_is_possible(name, value) for name, value in asdict(event).items()):
        raise PlanError(f"The event {stored!r:.200} has an impossible value.")
    return event


def _is_possible(name: str, value: Any) -> bool:
    if type(value) not in ((int,) if name == "steps" else (int, float)) or not 0 <= value < math.inf:
        return False
    return (value > 0 or name not in _ABOVE_ZERO) and (value <= 1 or name != "sampling_rate")


def extended(events: tuple[Event, ...], further: Sequence[Event]) -> tuple[Event, ...]:
    """Return `events` and then `further`, with consecutive steps of one kind merged into one event."""
    for event in further:
        last = events[-1] if events else None
        if isinstance(last, Steps) and replace(last, steps=event.steps) == event:
            events = (*events[:-1], replace(last, steps=last.steps + event.steps))
        else:
            events = (*events, event)
    return events


def shortfall(charged: Sequence[Event], shown: Sequence[Event]) -> list[Event]:
    """Return the events and steps that `shown` has and `charged` lacks, whatever their order."""
    missing: list[Event] = []
    for event, times in (_tally(shown) - _tally(charged)).items():
        missing += [replace(event, steps=times)] if isinstance(event, Steps) else [event] * times
    return missing


def union(charged: tuple[Event, ...], shown: Sequence[Event]) -> tuple[Event, ...]:
    """Return `charged`, extended by whatever it lacks of `shown`."""
    return extended(charged, shortfall(charged, shown))


def _tally(events: Sequence[Event]) -> Counter[Event]:
    tally: Counter[Event] = Counter()
    for event in events:
        tally[replace(event, steps=1) if isinstance(event, Steps) else event] += event.steps
    return tally
