"""What must stay the same for two processes, or a run and its resumption, to be one run. It is private."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from dpclip.config.base import Settings, flag
from dpclip.config.file import read_run_settings
from dpclip.release.record import FILE_NAME, same_unit, sha256
from dpclip.runs.folder import RunFolder, read_own
from dpclip.utils.errors import UNREADABLE, UserError, explaining
from dpclip.utils.files import write_json
from dpclip.utils.processes import World

FORMAT_VERSION, RELEASE = 1, "release "
Fingerprints = dict[str, str | None]
_MEANINGS = {
    "model": "the base model's weights (--model)",
    "adapter": "the adapter (peft_config)",
    "ancestors": "the base model's ledger (--model; load an object anew)",
    "units": "the units of --data (dpclip 0.1 read a table as --split-column none does)",
    "texts": "the captions or labels of --data",
    "images": "the images of --data",
    "negatives": "the contents of --negatives, or the base model's pooled moments",
    "inputs": "its model or data",
    "account": "the account that pays (--account)",
    "candidates": "the candidates, which share its budget",
    "scored": "the evaluation data",
}


def write(folder: RunFolder, run_id: str, inputs: Mapping[str, Any]) -> None:
    """Store a new run's id, and the digests of its `inputs`."""
    write_json(folder.fingerprints, {"format_version": FORMAT_VERSION, "run_id": run_id, **inputs})


def read(folder: RunFolder) -> dict[str, Any]:
    """Return what `write` stored."""
    with explaining(UNREADABLE, f"Cannot read {folder.fingerprints}", "Restore it, or start anew."):
        if (stored := json.loads(folder.fingerprints.read_bytes()))["format_version"] != FORMAT_VERSION:
            raise UserError(f"{folder.fingerprints} is from a later dpclip. Upgrade to resume it.")
    return stored


def run_id(folder: RunFolder) -> str:
    """Return the id that marks each file of the run, and its entry in an account."""
    return str(read(folder).get("run_id"))


def run_ids(folder: RunFolder | None, runs: int) -> list[str | None]:
    """Return one of the `names` of each of the `runs` that made the model in `folder`, oldest first, or else None.

    A record has no id, and two runs may have equal ones. So each run notes these for its base model.
    """
    known: list[str | None] = []
    with suppress(UserError):
        stored = read(folder) if folder and runs else {}
        known = [*stored.get("lineage", [None] * (runs - 1)), stored.get("run_id")]
    return known if len(known) == runs else [None] * runs


def release_name(model: Path) -> str | None:
    """Return a name for the release in this folder, if there is one. It stays the same wherever that is copied."""
    return f"{RELEASE}{sha256(file)}" if (file := model / FILE_NAME).is_file() else None


def names(folder: RunFolder) -> set[str]:
    """Return a run's id, and the `release_name` of its model and of each export. One that cannot be read has none."""
    with suppress(UserError, OSError):
        own = run_id(folder)
        exports = (name for name in read_own(folder.exports, own) if name.startswith(RELEASE))
        return {own, *exports, *filter(None, [release_name(folder.model)])}
    return set()


def fixed_settings(config: Settings) -> dict[str, object]:
    """Return the settings that may not change once a run has begun, by flag."""
    return {flag(s.name): getattr(config, s.name) for s in fields(config) if not s.metadata["may_change"]}


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """Say in words how two sets of fingerprints and fixed settings differ."""
    changed = [name for name, value in second.items() if first.get(name) != value]
    if same_unit(first.get("--unit-column"), second.get("--unit-column")):
        changed = [name for name in changed if name != "--unit-column"]
    if "images" in changed and "texts" not in changed:  # the rows are the same, and an image's bytes may be its key
        changed = [name for name in changed if name != "units"]
    return [
        _MEANINGS.get(name) or f"{name} ({_shown(first.get(name))}, not {_shown(second[name])})" for name in changed
    ]


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def require_same_run(folder: RunFolder, config: Settings, inputs: Fingerprints) -> None:
    """Refuse to resume the run in `folder` with other settings or inputs."""

    def refuse(changed: list[str]) -> None:
        if changed:
            raise UserError(
                f"--resume needs what the run started with, and these differ: {'; '.join(changed)}. "
                f"Put them back ({folder.config} has the settings), or start a new run in another --output."
            )

    # Settings first: one such as --image-size changes fingerprints too, and is the cause to name.
    stored = type(config)(**read_run_settings(folder.config, type(config)))
    refuse(differences(fixed_settings(stored), fixed_settings(config)))
    with folder.explaining_format_1():
        refuse(differences(read(folder), inputs))


def require_alike(world: World, own: Mapping[str, object]) -> None:
    """Refuse, in every process, if any has other fingerprints or settings than the main one."""
    changed = differences(world.on_main(lambda: own), own)
    odd_ones = world.gather(torch.tensor([bool(changed)])).nonzero()[:, 0].tolist()
    if odd_ones:
        how = f" in: {'; '.join(changed)}" if changed else " (its log says how)"
        raise UserError(
            f"Process {world.rank if changed else odd_ones[0]} differs from the main one{how}. "
            "Give every node the same command, model and data."
        )
