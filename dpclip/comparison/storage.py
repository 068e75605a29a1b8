"""`comparison.json`, from which a sweep goes on."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from dpclip.comparison.summary import FORMAT_VERSION
from dpclip.config import DPConfig
from dpclip.training import identity
from dpclip.utils.errors import UNREADABLE, UserError, explaining
from dpclip.utils.files import write_json
from dpclip.utils.refusals import DATA_CODES

FILE_NAME = "comparison.json"
Config = TypeVar("Config", bound=DPConfig)


def resume(path: Path, own_identity: dict[str, object], start: dict[str, object]) -> dict[str, Any]:
    """What is stored, or else a new sweep with the fields of `start`."""
    if not path.exists():
        return {"format_version": FORMAT_VERSION, "identity": own_identity, **start, "runs": []}
    with explaining(UNREADABLE, f"Cannot read {path}", "Restore it, or choose another --output."):
        stored = json.loads(path.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} is from a later dpclip. Upgrade to go on with it.")
        # It may be older than a setting.
        earlier = identity.fixed_settings(DPConfig(image_key="path")) | stored["identity"]
        changed = identity.differences(earlier, own_identity)
        stored["runs"] = [dict(run) for run in stored["runs"]]
    if changed:
        raise UserError(
            f"{path} is of another comparison. These differ: {'; '.join(changed)}. Choose another --output."
        )
    return stored


def as_begun(config: Config, path: Path) -> Config:
    """A stored sweep keeps its rule for keys. One that stored none began with its data unchecked, and goes on so."""
    with suppress(*UNREADABLE):
        stored = json.loads(path.read_bytes())["identity"].get("--image-key")
        accept = config.accept if stored else DATA_CODES
        return replace(config, image_key=config.image_key or stored or "path", accept=accept)
    return config


def write(path: Path, stored: dict[str, Any]) -> None:
    with explaining(OSError, f"Cannot write {path}", "Free some space, and repeat the command."):
        write_json(path, stored)
