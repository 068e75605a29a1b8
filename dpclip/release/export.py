"""Writing a model that plain transformers loads, with its adapter, its card and `privacy.json`."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpclip import __version__
from dpclip.files import write_json
from dpclip.hub import is_hub_id
from dpclip.models.tuning import Tuning
from dpclip.release.card import write_card

FORMAT_VERSION = 1


def export(tuning: Tuning, statement: Mapping[str, Any], public_scores: str | None, folder: Path) -> None:
    """Merges `tuning` into its model. Every argument must be public: all of it gets published."""
    encoder = tuning.encoder
    base_model = encoder.name if is_hub_id(encoder.name) else None  # a local path says who and where
    with tuning.adapter() as peft_model:
        if peft_model is not None:
            _save_adapter(peft_model, base_model, folder / "adapter")
    encoder.model.save_pretrained(folder)
    encoder.processor.save_pretrained(folder)
    privacy = {"format_version": FORMAT_VERSION, **statement, "base_model": base_model, "dpclip": __version__}
    write_card(folder / "README.md", privacy, public_scores, lower_case=encoder.tokenizer_keeps_case)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = {path.relative_to(folder).as_posix(): _sha256(path) for path in files}
    write_json(folder / "privacy.json", privacy | {"files": hashes})


def _save_adapter(peft_model: Any, base_model: str | None, folder: Path) -> None:
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    # peft writes the base model's path into its card and its config.
    (folder / "README.md").unlink(missing_ok=True)
    config = peft_model.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = base_model, True
    config.save_pretrained(folder)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
