"""What must stay the same for two processes, or two sittings, to be one run."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path

from dpclip.config import DPConfig, flag
from dpclip.config_file import read_settings
from dpclip.errors import UserError, first_line
from dpclip.training.learner import Learner

FORMAT_VERSION = 1
# They say where things are, which the fingerprints check, or leave the trained weights as they are.
_MAY_CHANGE = {
    *("model", "data", "split", "image_column", "caption_column", "label_column", "labels", "templates"),
    *("image_root", "eval_data", "eval_split", "eval_limit", "eval_public", "output", "report_to"),
    *("micro_batch_size", "precision", "workers", "gradient_checkpointing", "cache", "cache_dir"),
    *("checkpoint_every", "resume"),
}
_MEANINGS = {
    "model": "the base model's weights (--model)",
    "units": "the units of --data",
    "texts": "the captions or labels of --data",
    "images": "the images of --data",
}


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(value).encode() + b"\n")
    return digest.hexdigest()


def fingerprints(learner: Learner, *, images: bool) -> dict[str, str]:
    """Private, like the data. With `images`, every image file is read."""
    records = learner.units.records
    parts: dict[str, Iterable[object]] = {
        "model": learner.tuning.base_fingerprint.values(),
        "units": records.unit_keys,
        "texts": learner.units.texts,
    }
    if images:
        parts["images"] = map(records.image_digest, range(len(records)))
    return {name: _digest(values) for name, values in parts.items()}


def fixed_settings(config: DPConfig) -> dict[str, object]:
    return {flag(s.name): getattr(config, s.name) for s in fields(config) if s.name not in _MAY_CHANGE}


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """Between two sets of fingerprints and fixed settings, in words."""
    return [
        _MEANINGS.get(name) or f"{name} ({_shown(first.get(name))}, not {_shown(value)})"
        for name, value in second.items()
        if first.get(name) != value
    ]


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def require_same_run(config: DPConfig, current: Mapping[str, str], settings_file: Path, stored_file: Path) -> None:
    try:
        stored = json.loads(stored_file.read_bytes())
        version = stored["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {stored_file} ({first_line(error)}). Restore it, or start anew.") from error
    if version != FORMAT_VERSION:
        raise UserError(f"{stored_file} is from a later dpclip. Upgrade to resume it.")
    earlier = fixed_settings(DPConfig(**read_settings(settings_file, DPConfig)))
    # A changed setting such as --image-size changes fingerprints too, and is the cause to name.
    if changed := differences(earlier, fixed_settings(config)) or differences(stored, current):
        raise UserError(
            f"--resume needs what the run started with, and these differ: {'; '.join(changed)}. "
            f"Put them back ({settings_file} has the settings), or start a new run in another --output."
        )
