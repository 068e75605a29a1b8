"""The moments of a model's runs so far, pooled, so that a model which is continued month after month improves.

A closed form on top of a closed form sharpens the same axes again, and adds up the errors of both. So each run undoes
the earlier maps, averages its moments with the earlier ones, and solves anew. All of that is post-processing.
"""

import math
from collections.abc import Mapping

import torch

_KEPT = 0.95  # of the earlier runs' weight, since data drifts
_MOST_SIGNAL = 1e30  # a file holds only finite numbers


class Pool:
    """Weighted means of noisy moments, by name, in the coordinates of the model that the first run began from."""

    def __init__(self, earlier: Mapping[str, torch.Tensor] | None = None) -> None:
        self.tensors = {name: tensor.double() for name, tensor in (earlier or {}).items()}

    def signal(self, own: float) -> float:
        """Return the signal of all runs together, given this one's."""
        together = math.hypot(own, _KEPT**0.5 * float(self.tensors.get("signal", 0.0)))
        self.tensors["signal"] = torch.tensor(min(together, _MOST_SIGNAL))
        return together

    def add(
        self,
        name: str,
        moment: torch.Tensor,
        noise: float,
        frames: tuple[torch.Tensor, torch.Tensor] | None = None,
        *,
        keeps_trace: bool = False,
    ) -> tuple[torch.Tensor, float]:
        """Return the mean of `moment` and the earlier ones, weighted by their precision, and the noise of that mean.

        Args:
            name: What it is a moment of.
            moment, noise: A release, and the standard deviation of an entry's noise.
            frames: Where each run has coordinates of its own, left @ `moment` @ right.T is in common ones.
            keeps_trace: Its factors have length 1, so a change of coordinates must not change its trace.
        """

        def like(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
            return new * (old.trace() / new.trace()).nan_to_num(1.0).clamp(1e-3, 1e3) if keeps_trace else new

        if (stored := self.tensors.get(name)) is not None:
            earlier = stored
            if frames:
                earlier = like(torch.linalg.solve(frames[1], torch.linalg.solve(frames[0], stored).T).T, stored)
            variance = float(self.tensors[f"{name}/noise"]) ** 2 / _KEPT
            weight = variance / (variance + noise**2)
            moment, noise = earlier.lerp(moment, weight), noise * weight**0.5
        self.tensors[name] = like(frames[0] @ moment @ frames[1].T, moment) if frames else moment
        self.tensors[f"{name}/noise"] = torch.tensor(noise, dtype=torch.float64)
        return moment, noise
