"""Fewer events with the same guarantee. The accountant takes time for each, and a dozen runs may have a hundred."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dpclip.privacy.composition import Run
from dpclip.privacy.events import Event, Gaussian, PoissonGaussian


def merged(runs: Sequence[Run]) -> list[Run]:
    """Return runs that `total` gives the same guarantee, up to the accountant's own error.

    Guarantee:
        Gaussian releases on all of the units are together exactly one, with σ⁻² = Σ σᵢ⁻². Events move only among the
        unpaid runs that every chain ends with: those after the last that is disjoint or has held-out events.
    """
    first = max((place + 1 for place, run in enumerate(runs) if run.disjoint or run.held_out_events), default=0)
    pool = [run for run in runs[first:] if not run.account]
    pooled = [event for run in pool for event in run.events]
    events = {run: run.events for run in runs} | dict.fromkeys(pool, ()) | dict.fromkeys(pool[:1], tuple(pooled))
    return [replace(run, events=_merged(events[run]), held_out_events=_merged(run.held_out_events)) for run in runs]


def _merged(events: Sequence[Event]) -> tuple[Event, ...]:
    gaussians = (event for event in events if isinstance(event, Gaussian | PoissonGaussian))
    on_all = [event for event in gaussians if event.sampling_rate == 1 and event.noise_multiplier]
    if len(on_all) < 2:
        return tuple(events)
    noise = math.fsum(event.steps / event.noise_multiplier**2 for event in on_all) ** -0.5
    return (Gaussian(noise), *(event for event in events if event not in on_all))
