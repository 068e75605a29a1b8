"""SigLIP's log loss on held-out pairs: of the base model, as tuned, and as exported after the refit.

It takes the flags of `dpclip train`. The held-out data has one caption an image.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import functional

from dpclip import DPConfig, DPTrainer
from dpclip.cli import run_script
from dpclip.cli.command import TextReport
from dpclip.config import EvalConfig
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.held_out import HeldOut
from dpclip.evaluation.tasks import EvalSet
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.utils.processes import World
from dpclip.utils.tables import table


def cosines(model: object, config: DPConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the cosines of all images with all distinct captions, and which of them are pairs."""
    data = EvalSet(HeldOut.of(EvalConfig(data=config.eval_data)).records, ["retrieval"])
    tuning = Tuning(load_encoder(model, image_size=config.image_size))
    embedded = data.embed(Embedder(tuning, World(torch.device("cpu")), None, DPConfig(cache_dir=config.cache_dir)))
    found = functional.normalize(embedded.images) @ functional.normalize(embedded.texts).T
    is_pair = torch.zeros_like(found)
    is_pair[data.links(embedded)["retrieval"]] = 1
    return found, is_pair


def measure(config: DPConfig) -> TextReport:
    with tempfile.TemporaryDirectory() as folder:
        fit = DPTrainer(args=replace(config, output=folder)).train().privacy["calibration"]
        (base, is_pair), (tuned, _) = cosines(config.model, config), cosines(Path(folder, "model"), config)
    logits = {
        "base": fit["scale_before"] * base + fit["bias_before"],
        "as tuned": fit["scale_before"] * tuned + fit["bias_before"],
        "as exported": fit["scale"] * tuned + fit["bias"],
    }
    losses = {name: functional.binary_cross_entropy_with_logits(own, is_pair).item() for name, own in logits.items()}
    rows = [[name, f"{loss:.4f}"] for name, loss in losses.items()]
    return TextReport(losses, table([f"refitted by {fit['source']}", "log loss"], rows))


if __name__ == "__main__":
    run_script(measure, DPConfig, __doc__, model="google/siglip-base-patch16-224", image_size=112, own_size=False)
