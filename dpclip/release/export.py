"""Writing a model that plain transformers loads, with its adapter, its card and `privacy.json`."""

import shutil
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dpclip.models import adapters, calibration, health
from dpclip.models.encoder import Encoder
from dpclip.models.tuning import Tuning
from dpclip.release import lineage, record, towers
from dpclip.release.card import licence_metadata, write_card
from dpclip.release.record import Record
from dpclip.utils.errors import Refusal, refuse
from dpclip.utils.files import write_json
from dpclip.utils.hub import hub_id_of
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
) -> Record:
    """Merge the tuning into the model, and write a release. Every argument is published, so each must be public.

    Args:
        tuning: The model and what was trained in it.
        statement: What `record.statement` returns.
        folder: Where to write. `privacy.json` gets the digest of every file there.
        licence: The card's, if not the base model's.
        scores: The `scores` and `public_set_scores` of `privacy.json`.
        checkpoint_step: The step that an unfinished run has reached.
        kind: The card's template in `kinds/`, if not that of the encoder.
        card_details: Further values for that template.

    Returns:
        `statement`, which now also says which towers changed.
    """
    encoder = tuning.encoder
    hub_id = hub_id_of(encoder.name)
    adapter_base = None if encoder.is_converted else hub_id  # AutoModel must open it as the very model that was tuned
    divergence = tuning.divergence()
    with tuning.adapter() as peft_model:
        if peft_model is not None:
            _save_adapter(peft_model, folder / "adapter", adapter_base, encoder.commit)
    calibration.apply(encoder.model, statement)
    if tuning.trained:
        _require_sound(tuning, divergence)
    statement = towers.stated(statement, encoder.sides, tuning.kept_towers())
    runs = record.runs_of(statement)
    lineage.stamp(encoder.model, runs)
    _save_model(encoder, folder)

    # A local dpclip model is named by its own base.
    base = lineage.record_beside(encoder) or {"base_model": hub_id, "base_model_commit": encoder.commit}
    privacy = {
        "format_version": record.FORMAT_VERSION,
        **statement,
        "checkpoint_step": checkpoint_step,
        "scores": None,
        **(scores or {}),
        **{name: base.get(name) for name in ("base_model", "base_model_commit")},
        "dpclip": __version__,
        "libraries": _library_versions(),
    }
    write_card(
        folder,
        privacy,
        licence_metadata(licence, encoder.name, encoder.commit),
        kind or ("dual" if encoder.has_text else "image"),
        lower_case=encoder.needs_lower_case,
        is_resized=encoder.at_own_size is not None,
        has_bias=hasattr(encoder.model, "logit_bias"),
        is_continued=len(runs) > 1 and hub_id is None,
        adapter_lacks_base=peft_model is not None and adapter_base is None,
        **card_details,
    )
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:  # safetensors ignores the umask, so that no other account could serve the weights
        shutil.copymode(folder / "config.json", path)
    digests = {path.relative_to(folder).as_posix(): record.sha256(path) for path in files}
    write_json(folder / record.FILE_NAME, privacy | {"files": digests})
    return statement


def _require_sound(tuning: Tuning, divergence: str | None) -> None:
    """Refuse a merged model that is not finite, has collapsed or has diverged."""
    embeddings = health.embeddings_of(tuning.encoder)
    health.require_finite(tuning.encoder.model, _NOT_EXPORTED, embeddings)
    faults = [
        f"The tuned {side} tower has collapsed: it gives different inputs the same embedding."
        for side in health.collapsed_sides(tuning.base_embeddings, embeddings)
    ]
    if divergence:
        faults.append(f"Training has diverged: {divergence}.")
    if faults:
        refuse([Refusal(health.CODE, " ".join([*faults, _NOT_EXPORTED]))], tuning.accepted)


def _save_model(encoder: Encoder, folder: Path) -> None:
    config = encoder.model.config
    for tower in (getattr(config, name) for name in config.sub_configs):
        # A tower that is loaded alone, as by CLIPVisionModelWithProjection, reads its own part of the config.
        if hasattr(tower, "projection_dim") and hasattr(config, "projection_dim"):
            tower.projection_dim = config.projection_dim
    encoder.model.save_pretrained(folder)
    if encoder.has_text:
        _write_sentence_transformers_files(encoder, folder)
        # A tokenizer saves the settings of its last call. They must be training's, and owe nothing to a caption.
        encoder.tokenised([""])
    encoder.processor.save_pretrained(folder)


def _write_sentence_transformers_files(encoder: Encoder, folder: Path) -> None:
    """Without these, it pads to the longest text, which ruins a tower that pools its last position."""
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}
    write_json(folder / "modules.json", [module])
    settings = {
        "modality_config": {
            side: {"method": f"get_{side}_features", "method_output_name": "pooler_output"} for side in encoder.sides
        },
        "module_output_name": "sentence_embedding",
        "do_lower_case": encoder.needs_lower_case,
    }
    if encoder.family.text == "padded":
        text = {"padding": "max_length", "max_length": encoder.processor.tokenizer.model_max_length, "truncation": True}
        settings["processing_kwargs"] = {"text": text}
    write_json(folder / "sentence_bert_config.json", settings)


def _save_adapter(peft_model: Any, folder: Path, base_id: str | None, commit: str | None) -> None:
    """Save the adapter without the base model's local path, which peft writes into its card and its config."""
    adapters.mark(peft_model)
    folder.mkdir(parents=True, exist_ok=True)
    card = folder / "README.md"
    card.write_text("---\n{}\n---\n")  # with no card to update, peft compiles a long template
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    card.unlink()
    config = peft_model.peft_config["default"]
    config.base_model_name_or_path = base_id
    config.revision = (commit or config.revision) if base_id else None
    config.inference_mode = True
    config.task_type = None
    base_class = type(peft_model.get_base_model())
    config.auto_mapping = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    config.save_pretrained(folder)


@cache
def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}
