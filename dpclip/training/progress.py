"""A bar with the ε spent and the time left."""

import math

from dpclip.methods import Method
from dpclip.utils import progress

_EPSILON_UPDATES = 10  # the accountant can take longer than a step
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left{postfix}"


def epsilon_bound(method: Method, step: int) -> float:
    """The ε at the end of the tenth of the run that `step` is in."""
    stride = math.ceil(method.steps / _EPSILON_UPDATES)
    return method.epsilon_after(min(method.steps, math.ceil(step / stride) * stride))


class Progress:
    def __init__(self, method: Method, steps_done: int, title: str | None, *, shown: bool) -> None:
        self._method, self._loss, self._shows_epsilon = method, "", shown and not title
        options = {"initial": steps_done, "total": method.steps, "leave": not title, "disable": not shown}
        self.bar = progress.bar(desc=title or "Training", bar_format=_FORMAT, smoothing=0.05, mininterval=1, **options)

    def start_step(self, step: int, *, is_private: bool) -> None:
        stage = self._method.tower_steps if step <= self._method.tower_steps.stop else self._method.head_steps
        if self.bar.total != stage.stop:  # a head's steps are far quicker, so each stage has its own forecast
            self.bar.reset(stage.stop)
            self.bar.n = self.bar.last_print_n = self.bar.initial = step - 1
        if not self._shows_epsilon:
            return
        epsilon = epsilon_bound(self._method, step)
        spent = f"ε ≤ {epsilon}" if is_private and math.isfinite(epsilon) else "no guarantee"
        self.bar.set_description_str(f"Step {step}/{self._method.steps}", refresh=False)
        self.bar.set_postfix_str(spent + self._loss, refresh=False)

    def advance(self, share_of_step: float) -> None:
        self.bar.update(min(share_of_step, self.bar.total - self.bar.n))

    def end_step(self, step: int, loss: float | None) -> None:
        self._loss, self.bar.n = "" if loss is None else f", loss {loss:.3f}", step
