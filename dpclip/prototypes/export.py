"""The release: the encoder as plain transformers loads it, with the prototypes and their classes beside it."""

import copy
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from dpclip.config import Lines
from dpclip.files import write_json
from dpclip.models.encoder import Encoder
from dpclip.prototypes.classifier import Classifier
from dpclip.prototypes.result import PrototypeResult
from dpclip.release.export import write_release

FORMAT_VERSION = 1


def export(
    encoder: Encoder,
    classifier: Classifier,
    classes: Lines,
    result: PrototypeResult,
    folder: Path,
    licence: str | None,
) -> None:
    tensors = {"prototypes": classifier.prototypes.contiguous(), "centre": classifier.centre}
    save_file(tensors, folder / "prototypes.safetensors", {"format_version": str(FORMAT_VERSION)})
    write_json(folder / "classes.json", {"format_version": FORMAT_VERSION, "classes": classes})
    model = copy.copy(encoder.model)  # the ledger goes into the config, but the caller's model has learnt nothing
    model.config = copy.deepcopy(model.config)
    write_release(
        replace(encoder, model=model),
        result.privacy,
        folder,
        "prototypes",
        licence,
        result.public_scores(),
        classes=classes,
        model_type=model.config.model_type,
    )
