"""The trainable weights and the optimizer's state, in one safetensors file with JSON in its header.

Both follow from released gradients alone. No generator state is saved: a resumed run draws afresh.
The checkpoint before the latest is kept too. It stands in for a damaged one, and holds the room for the next.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dpclip.models.tuning import Tuning
from dpclip.runs import ledger_copies
from dpclip.training.engine import Engine
from dpclip.training.run_folder import RunFolder
from dpclip.utils import tensor_files
from dpclip.utils.files import atomic_write
from dpclip.utils.tensor_files import Damaged

FORMAT_VERSION = 2
_HEADER_FIELDS = ("format_version", "run_id", "steps_done", "steps_lost", "steps_planned", "runs")
_HEADER_BYTES, _ENTRY_BYTES = 1 << 14, 1 << 10  # generous, for the accounts and for each weight's entries


class Checkpoint(NamedTuple):
    path: Path
    header: dict[str, Any]
    tensors: dict[str, torch.Tensor]


def reserve_room(engine: Engine, folder: RunFolder) -> None:
    """Take the room of two checkpoints, of which `save` then needs no more. At least one is really written."""
    parameters = engine.tuning.state.values()
    size = _HEADER_BYTES + sum(_ENTRY_BYTES + (1 + engine.moments) * parameter.nbytes for parameter in parameters)
    folder.room.mkdir(exist_ok=True)
    for number in range(1 if folder.checkpoints else 2):
        tensor_files.save_filler(size, folder.room / str(number))


def save(engine: Engine, folder: RunFolder, accounts: Mapping[str, Any], receipt: str) -> None:
    """`accounts` goes in the header: it is what an export needs to state ε without the data."""
    tensors: dict[str, torch.Tensor] = {}
    for name, parameter in engine.tuning.state.items():
        slots = {"weight": parameter, **engine.optimizer.state.get(parameter, {})}
        tensors |= {f"{slot}/{name}": value for slot, value in slots.items() if value is not None}
    header = {"format_version": FORMAT_VERSION, "steps_done": engine.steps_done, "steps_lost": engine.steps_lost}
    header |= {"steps_planned": engine.method.steps, **accounts}
    next(folder.room.glob("*"), folder.previous_checkpoint).unlink(missing_ok=True)
    with atomic_write(folder.checkpoint) as draft:
        tensor_files.save(tensors, draft, {"dpclip": json.dumps(header), ledger_copies.KEY: receipt})
        if folder.checkpoint.exists():
            folder.checkpoint.replace(folder.previous_checkpoint)


def load_weights(tuning: Tuning, folder: RunFolder, run_id: str) -> Checkpoint:
    """Gives `tuning` those of the latest checkpoint that is whole."""
    remedy = "Restore it from a copy, or delete it to spend the remaining steps from the base model."
    return tensor_files.load_first_intact(folder.checkpoints, "checkpoint", partial(_restore, tuning, run_id), remedy)


def load(engine: Engine, folder: RunFolder, run_id: str) -> None:
    path, header, tensors = load_weights(engine.tuning, folder, run_id)
    parameters = engine.tuning.state
    order = [parameter for group in engine.optimizer.param_groups for parameter in group["params"]]
    places = {parameter: place for place, parameter in enumerate(order)}
    state: dict[int, dict[str, torch.Tensor]] = {}
    for slot, name in (key.split("/", 1) for key in tensors):
        if slot != "weight":
            state.setdefault(places[parameters[name]], {})[slot] = tensors[f"{slot}/{name}"]
    engine.optimizer.load_state_dict(engine.optimizer.state_dict() | {"state": state})
    engine.steps_done, engine.steps_lost = header["steps_done"], header["steps_lost"]
    if path != folder.checkpoint:  # or the next save would drop the only good copy
        with suppress(FileNotFoundError):
            folder.checkpoint.replace(folder.checkpoint.with_suffix(".damaged"))  # its fault may pass
        path.replace(folder.checkpoint)


@torch.no_grad()
def _restore(tuning: Tuning, run_id: str, path: Path) -> Checkpoint:
    tensors, metadata = tensor_files.load(path)
    header = {name: json.loads(metadata["dpclip"])[name] for name in _HEADER_FIELDS}
    tensor_files.check_header(path, header, metadata, run_id, FORMAT_VERSION)
    if not {key.partition("/")[2] for key in tensors} <= set(tuning.state):
        raise Damaged("it names weights that this model lacks")
    for name, parameter in tuning.state.items():
        parameter.copy_(tensors[f"weight/{name}"])
    return Checkpoint(path, header, tensors)
