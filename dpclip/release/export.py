"""Writing a model that plain transformers loads, with its adapter, its card and `privacy.json`."""

from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dpclip import __version__
from dpclip.files import write_json
from dpclip.hub import is_hub_id
from dpclip.models.tuning import Tuning
from dpclip.release import lineage, record
from dpclip.release.card import write_card
from dpclip.release.licence import licence_metadata
from dpclip.release.record import Record

_LIBRARIES = ("opacus", "torch", "transformers", "peft", "accelerate", "cryptography", "numpy", "scipy")


def export(
    tuning: Tuning,
    statement: Record,
    folder: Path,
    licence: str | None = None,
    public_scores: Record | None = None,
    checkpoint_step: int | None = None,
) -> None:
    """Merges `tuning` into its model. Every argument must be public: all of it gets published."""
    encoder = tuning.encoder
    base_model = encoder.name if is_hub_id(encoder.name) else None  # a local path says who and where
    with tuning.adapter() as peft_model:
        if peft_model is not None:
            _save_adapter(peft_model, base_model, folder / "adapter")
    lineage.stamp(encoder.model, record.runs_of(statement))
    encoder.model.save_pretrained(folder)
    encoder.processor.save_pretrained(folder)
    privacy = {
        "format_version": record.FORMAT_VERSION,
        **statement,
        "checkpoint_step": checkpoint_step,
        "scores": public_scores,
        "base_model": base_model,
        "dpclip": __version__,
        "libraries": library_versions(),
    }
    write_card(folder, privacy, licence_metadata(licence, encoder.name), lower_case=encoder.tokenizer_keeps_case)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = {path.relative_to(folder).as_posix(): record.sha256(path) for path in files}
    write_json(folder / record.FILE_NAME, privacy | {"files": hashes})


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def _save_adapter(peft_model: Any, base_model: str | None, folder: Path) -> None:
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    # peft writes the base model's path into its card and its config.
    (folder / "README.md").unlink(missing_ok=True)
    config = peft_model.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = base_model, True
    config.save_pretrained(folder)
