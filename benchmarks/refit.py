"""SigLIP's log loss on held-out pairs: of the base model, as tuned, and as exported after the refit."""

import tempfile
from dataclasses import replace

import torch
from torch.nn import functional

from dpclip import DPConfig, DPTrainer
from dpclip.cli import run_script

_GALLERY = 1000  # the loss weighs matching pairs as if there were this many images, each with one caption


class Losses(dict):
    def to_json(self):
        return self


def log_loss(embeddings, scale, bias):
    """Of data with one caption an image, all distinct."""
    logits = scale * functional.normalize(embeddings.images) @ functional.normalize(embeddings.texts).T + bias
    others = ~torch.eye(len(logits), dtype=torch.bool)
    matching, unrelated = functional.softplus(-logits.diag()).mean(), functional.softplus(logits[others]).mean()
    return round(float(matching / _GALLERY + unrelated), 4)


def measure(config):
    with tempfile.TemporaryDirectory() as folder:
        trainer = DPTrainer(args=replace(config, output=folder))
        fit, scored = trainer.train().privacy["calibration"], trainer._scorers["assessment"]
    return Losses(
        base=log_loss(scored.before, fit["scale_before"], fit["bias_before"]),
        tuned=log_loss(scored.after, fit["scale_before"], fit["bias_before"]),
        exported=log_loss(scored.after, fit["scale"], fit["bias"]),
        source=fit["source"],
    )


if __name__ == "__main__":
    run_script(measure, DPConfig, __doc__, model="google/siglip-base-patch16-224", image_size=112, own_size=False)
