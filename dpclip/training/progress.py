"""What the data's owner sees in the terminal: the plan, then a bar with ε spent and time left."""

import logging
import math
from pathlib import Path

from tqdm.auto import tqdm

from dpclip.training.learner import Learner, StepLog

logger = logging.getLogger(__name__)
_EPSILON_UPDATES = 20  # the accountant can take longer than a step
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} done, {remaining} left{postfix}"


def announce_plan(learner: Learner) -> None:
    config, method, columns = learner.config, learner.method, learner.units.records.columns
    text = f"prompts for {columns.label!r}" if learner.units.uses_labels else f"captions in {columns.caption!r}"
    key = repr(columns.coco_id) if columns.coco_id else "path, or else by content"
    logger.info("Data: %d images in %r, told apart by %s, with %s.", method.units, columns.image, key, text)
    logger.info(
        "Training: %s, %d steps of %d images; --tune %s (%s weights) at rate %.3g, in %s.",
        *(config.method, method.steps, method.batch_size, config.tune, f"{learner.parameter_count:,}"),
        *(learner.peak_rate, "bf16" if learner.bf16 else "fp32"),
    )
    plan = method.describe()
    if plan["epsilon"] is None or config.insecure_seed is not None:
        logger.warning("This run will have NO privacy guarantee.")
    else:
        logger.info(
            "Privacy: ε = %(epsilon)s at δ = %(delta).3g, by a noise multiplier of %(noise_multiplier).4g.",
            plan,
        )
    if repeats := learner.units.records.repeats_across_units:
        logger.warning(
            "%d images repeat another under a different key. Each copy is a unit of its own, so ε does not cover "
            "such an image as a whole. Give its copies one key (%s), or remove them.",
            *(repeats, repr(columns.coco_id) if columns.coco_id else "one path"),
        )
    if unused := learner.units.rows_without_text:
        logger.warning("%d rows have no caption or known label. They count in N, and teach nothing.", unused)
    if Path(learner.tuning.encoder.name, "privacy.json").is_file():
        logger.warning("The base model is an earlier dpclip run. This run's ε does not include what that one spent.")


class Progress:
    def __init__(self, learner: Learner, *, shown: bool) -> None:
        self._method, self._seeded, self._loss = learner.method, learner.config.insecure_seed is not None, ""
        extent = {"initial": learner.steps_done, "total": learner.method.steps}
        self.bar = tqdm(desc="Training", bar_format=_FORMAT, smoothing=0.05, mininterval=1, disable=not shown, **extent)

    def start_step(self, step: int) -> None:
        if self.bar.disable:
            return
        stride = math.ceil(self._method.steps / _EPSILON_UPDATES)
        epsilon = self._method.epsilon_after(min(self._method.steps, math.ceil(step / stride) * stride))
        spent = f"ε ≤ {epsilon}" if math.isfinite(epsilon) and not self._seeded else "no guarantee"
        self.bar.set_description_str(f"Step {step}/{self._method.steps}", refresh=False)
        self.bar.set_postfix_str(spent + self._loss, refresh=False)

    def advance(self, share_of_step: float) -> None:
        self.bar.update(min(share_of_step, self._method.steps - self.bar.n))

    def end_step(self, log: StepLog) -> None:
        self._loss = "" if log.loss is None else f", loss {log.loss:.3f}"
        self.bar.n = log.step
