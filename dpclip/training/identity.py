"""What must stay the same for two processes, or two sittings, to be one run."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import cast

import torch

from dpclip.config import DPConfig, flag
from dpclip.config.file import read_run_settings
from dpclip.data.keys import digest
from dpclip.models.tuning import Tuning
from dpclip.release.record import Record
from dpclip.training.engine import Engine
from dpclip.utils.errors import UNREADABLE, UserError, explaining
from dpclip.utils.files import write_json
from dpclip.utils.processes import World

FORMAT_VERSION = 1
Fingerprints = dict[str, str | None]
_MEANINGS = {
    "model": "the base model's weights (--model)",
    "adapter": "the adapter (peft_config)",
    "ancestors": "the base model's ledger (--model; load an object anew)",
    "units": "the units of --data (dpclip 0.1 read a table as --split-column none does)",
    "texts": "the captions or labels of --data",
    "images": "the images of --data",
    "negatives": "the contents of --negatives",
    "inputs": "its model or data",
    "account": "the account that pays (--account)",
    "candidates": "the candidates, which share its budget",
    "scored": "the evaluation data",
}


def fingerprints(engine: Engine, ancestors: Sequence[Record] = ()) -> Fingerprints:
    """Private, like the data."""
    records, payment = engine.units.records, engine.method.payment
    return {
        "model": digest(engine.tuning.base_fingerprint.values()),
        "ancestors": digest([json.dumps(list(ancestors), sort_keys=True)]),
        "units": digest(records.unit_keys),
        "texts": digest(engine.units.texts),
        "images": digest(records.image_digests()),
        "negatives": digest(engine.objective.public_inputs()),
        "adapter": engine.tuning.users_adapter,  # whole, for `dpclip export`
        "account": payment.account.id if payment else None,
    }


def require_one_run(engine: Engine, config: DPConfig, own_fingerprints: Fingerprints) -> None:
    """The sensitivity holds only if all processes deal the groups alike, and any gives a group the same gradient."""
    resolved = {"--micro-batch-size": engine.micro_batch, "--precision": "bf16" if engine.bf16 else "fp32"}
    resolved["pairs a pass, which --cache changes"] = engine.pairs_a_pass
    resolved["--cache"] = config.cache or config.tune != "lora+head"  # it changes the passes of the head's own steps
    require_alike(engine.world, {**own_fingerprints, **fixed_settings(config), **resolved})


def require_alike(world: World, own: Mapping[str, object]) -> None:
    changed = differences(world.on_main(lambda: own), own)
    odd_ones = world.gather(torch.tensor([bool(changed)])).nonzero()[:, 0].tolist()
    if odd_ones:
        how = f" in: {'; '.join(changed)}" if changed else " (its log says how)"
        raise UserError(
            f"Process {world.rank if changed else odd_ones[0]} differs from the main one{how}. "
            "Give every node the same command, model and data."
        )


def fixed_settings(config: DPConfig) -> dict[str, object]:
    return {flag(s.name): getattr(config, s.name) for s in fields(config) if not s.metadata["may_change"]}


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    """Between two sets of fingerprints and fixed settings, in words."""
    changed = [name for name, value in second.items() if first.get(name) != value]
    if "images" in changed and "texts" not in changed:  # the rows are the same, and an image's bytes may be its key
        changed = [name for name in changed if name != "units"]
    return [
        _MEANINGS.get(name) or f"{name} ({_shown(first.get(name))}, not {_shown(second[name])})" for name in changed
    ]


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def write_fingerprints(own: Fingerprints, stored_file: Path) -> None:
    write_json(stored_file, {"format_version": FORMAT_VERSION, "run_id": uuid.uuid4().hex, **own})


def run_id(stored_file: Path) -> str:
    return str(_read_fingerprints(stored_file).get("run_id"))


def _read_fingerprints(stored_file: Path) -> dict[str, object]:
    with explaining(UNREADABLE, f"Cannot read {stored_file}", "Restore it, or start anew."):
        if (stored := json.loads(stored_file.read_bytes()))["format_version"] != FORMAT_VERSION:
            raise UserError(f"{stored_file} is from a later dpclip. Upgrade to resume it.")
    return stored


def users_adapter(stored_file: Path) -> str | None:
    return cast(str | None, _read_fingerprints(stored_file).get("adapter"))


def require_same_base(tuning: Tuning, stored_file: Path) -> None:
    if _read_fingerprints(stored_file).get("model") != digest(tuning.base_fingerprint.values()):
        raise UserError(f"{tuning.encoder.name} is not the base model that this run tuned. Name that one with --model.")


def require_same_settings(config: DPConfig, settings_file: Path) -> None:
    """Ask this first: a changed setting such as --image-size changes fingerprints too, and is the cause to name."""
    earlier = fixed_settings(DPConfig(**read_run_settings(settings_file, DPConfig)))
    _refuse(differences(earlier, fixed_settings(config)), settings_file)


def require_same_inputs(current: Fingerprints, settings_file: Path, stored_file: Path) -> None:
    _refuse(differences(_read_fingerprints(stored_file), current), settings_file)


def _refuse(changed: Sequence[str], settings_file: Path) -> None:
    if changed:
        raise UserError(
            f"--resume needs what the run started with, and these differ: {'; '.join(changed)}. "
            f"Put them back ({settings_file} has the settings), or start a new run in another --output."
        )
