"""Writing a model that plain transformers loads, with its adapter, its card and `privacy.json`."""

import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dpclip.models import adapters, calibration, health
from dpclip.models.encoder import Encoder
from dpclip.models.health import require_finite
from dpclip.models.tuning import Tuning
from dpclip.release import lineage, record
from dpclip.release.card import write_card
from dpclip.release.licence import licence_metadata
from dpclip.release.record import Record
from dpclip.utils.files import write_json
from dpclip.utils.hub import is_hub_id
from dpclip.utils.refusals import Refusal, refuse
from dpclip.version import __version__

_LIBRARIES = ("opacus", "torch", "transformers", "peft", "accelerate", "cryptography", "numpy", "scipy")
_NOT_EXPORTED = (
    "Nothing was exported, and the run's ledger and checkpoint are kept. `dpclip export RUN --blend 0.25 --output "
    "FOLDER`, or a smaller --blend, may still give a sound model at no cost. Else train anew with a lower "
    "--learning-rate."
)


def export(
    tuning: Tuning,
    statement: Record,
    folder: Path,
    licence: str | None = None,
    scores: Record | None = None,
    checkpoint_step: int | None = None,
    kind: str | None = None,
    **card_details: object,
) -> None:
    """Merges `tuning`, and adds the model, a card of its `kind`, and `privacy.json`, which vouches for all of `folder`.

    Every argument must be public: all of it gets published. `scores` has those fields of `privacy.json`.
    """
    encoder, divergence = tuning.encoder, tuning.divergence()
    with tuning.adapter() as peft_model:
        if peft_model is not None:
            _save_adapter(peft_model, encoder, folder / "adapter")
    calibration.apply(encoder.model, statement)
    if tuning.trained:
        _require_sound(tuning, divergence)
    _state_the_width_in_each_tower(encoder.model.config)
    lineage.stamp(encoder.model, record.runs_of(statement))
    encoder.model.save_pretrained(folder)
    if encoder.has_text:  # a tokenizer saves the settings of its last call, which private captions may have chosen
        encoder.tokenised([""])
    encoder.processor.save_pretrained(folder)
    if encoder.has_text:
        _write_for_sentence_transformers(encoder, folder)
    privacy = {
        "format_version": record.FORMAT_VERSION,
        **statement,
        "checkpoint_step": checkpoint_step,
        "scores": None,
        **(scores or {}),
        **_base_on_the_hub(encoder),
        "dpclip": __version__,
        "libraries": library_versions(),
    }
    lower_case, kind = encoder.needs_lower_case, kind or ("dual" if encoder.has_text else "image")
    details: Record = {"lower_case": lower_case, "is_resized": encoder.at_own_size is not None, **card_details}
    details["has_bias"] = hasattr(encoder.model, "logit_bias")
    details["is_continued"] = len(record.runs_of(statement)) > 1 and _hub_id(encoder) is None
    details["adapter_lacks_base"] = peft_model is not None and _base_of_adapter(encoder) is None
    write_card(folder, privacy, licence_metadata(licence, encoder.name, encoder.commit), kind, **details)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:  # safetensors ignores the umask, so that no other account could serve the weights
        shutil.copymode(folder / "config.json", path)
    hashes = {path.relative_to(folder).as_posix(): record.sha256(path) for path in files}
    write_json(folder / record.FILE_NAME, privacy | {"files": hashes})


def _require_sound(tuning: Tuning, divergence: str | None) -> None:
    """Of the merged model, as it would be published."""
    embeddings = health.embeddings_of(tuning.encoder)
    require_finite(tuning.encoder.model, _NOT_EXPORTED, embeddings)
    faults = [
        f"The tuned {side} tower has collapsed: it gives different inputs the same embedding."
        for side in health.collapsed_sides(tuning.at_start, embeddings)
    ]
    faults += [f"Training has diverged: {divergence}."] if divergence else []
    if faults:
        refuse([Refusal(health.CODE, " ".join([*faults, _NOT_EXPORTED]))], tuning.accepted)


def _state_the_width_in_each_tower(config: Any) -> None:
    """A tower that is loaded alone, as by CLIPVisionModelWithProjection, reads it from its own part of the config."""
    for tower in (getattr(config, name) for name in config.sub_configs):
        if hasattr(tower, "projection_dim") and hasattr(config, "projection_dim"):
            tower.projection_dim = config.projection_dim


def _write_for_sentence_transformers(encoder: Encoder, folder: Path) -> None:
    """Left alone, it pads to the longest text, which ruins a tower that pools its last position."""
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    write_json(folder / "modules.json", [module])
    methods = {
        side: {"method": f"get_{side}_features", "method_output_name": "pooler_output"} for side in encoder.sides
    }
    settings: Record = {"modality_config": methods, "module_output_name": "sentence_embedding"}
    settings["do_lower_case"] = encoder.needs_lower_case
    if encoder.family.text == "padded":
        text = {"padding": "max_length", "max_length": encoder.processor.tokenizer.model_max_length, "truncation": True}
        settings["processing_kwargs"] = {"text": text}
    write_json(folder / "sentence_bert_config.json", settings)


@cache
def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def _hub_id(encoder: Encoder) -> str | None:
    return encoder.name if is_hub_id(encoder.name) else None  # a local path says who and where


def _base_on_the_hub(encoder: Encoder) -> Record:
    """For a local dpclip export, the one that its own record names."""
    file = Path(encoder.name, record.FILE_NAME)
    if encoder.name and file.is_file():
        earlier = record.read(file)
        return {name: earlier.get(name) for name in ("base_model", "base_model_commit")}
    return {"base_model": _hub_id(encoder), "base_model_commit": encoder.commit}


def _base_of_adapter(encoder: Encoder) -> str | None:
    """Only a repository that AutoModel opens as the very model that the adapter was trained on."""
    return None if encoder.is_converted else _hub_id(encoder)


def _save_adapter(peft_model: Any, encoder: Encoder, folder: Path) -> None:
    adapters.mark(peft_model)
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    # peft writes the base model's path into its card and its config.
    (folder / "README.md").unlink(missing_ok=True)
    config = peft_model.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = _base_of_adapter(encoder), True
    config.revision = (encoder.commit or config.revision) if config.base_model_name_or_path else None
    kind = type(peft_model.get_base_model())
    config.task_type = None
    config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    config.save_pretrained(folder)
