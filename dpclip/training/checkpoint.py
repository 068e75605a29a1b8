"""The trainable weights and the optimizer's state, in one safetensors file with JSON in its header.

Both follow from released gradients alone. No generator state is saved: a resumed run draws afresh.
The checkpoint before the latest is kept too. It stands in for a damaged one, and holds the room for the next.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from dpclip.runs import fingerprints, ledger_copies
from dpclip.runs.folder import RunFolder
from dpclip.utils import tensor_files
from dpclip.utils.files import atomic_write

FORMAT_VERSION = 2
Weights = Mapping[str, torch.Tensor]
_HEADER_FIELDS = ("format_version", "run_id", "steps_done", "steps_lost", "steps_planned", "runs")
_HEADER_BYTES, _ENTRY_BYTES = 1 << 14, 1 << 10  # generous, for the header and for each weight's entries


class Checkpoint(NamedTuple):
    """One that was read. The `runs` of its header are what an export needs to state ε without the data."""

    path: Path
    header: dict[str, Any]
    tensors: dict[str, torch.Tensor]


def reserve_room(folder: RunFolder, weights: Weights, optimizer_slots: int) -> None:
    """Take the disk space of two checkpoints, so that writing one needs no more. Each weight has `optimizer_slots`."""
    size = _HEADER_BYTES + sum(_ENTRY_BYTES + (1 + optimizer_slots) * weight.nbytes for weight in weights.values())
    folder.room.mkdir(exist_ok=True)
    for number in range(1 if folder.checkpoints else 2):
        tensor_files.save_filler(size, folder.room / str(number))


def snapshot(
    folder: RunFolder, weights: Weights, optimizer: Optimizer, header: Mapping[str, Any]
) -> Callable[[], None]:
    """Return what writes the latest checkpoint, with a copy of the ledger. `header` says how far the run has got.

    A device's tensors are copied to the host now, so its next step may run meanwhile. The CPU's are not.
    """
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in weights.items():
        slots = {"weight": weight, **optimizer.state.get(weight, {})}
        tensors |= {f"{slot}/{name}": value.detach().cpu() for slot, value in slots.items() if value is not None}
    metadata = {
        "dpclip": json.dumps({"format_version": FORMAT_VERSION, **header}),
        ledger_copies.KEY: ledger_copies.of_ledger(folder.ledger, header["run_id"]),
    }
    return partial(_write, folder, tensors, metadata)


def _write(folder: RunFolder, tensors: Weights, metadata: Mapping[str, str]) -> None:
    next(folder.room.glob("*"), folder.previous_checkpoint).unlink(missing_ok=True)
    with atomic_write(folder.checkpoint) as draft:
        tensor_files.save(tensors, draft, metadata)
        if folder.checkpoint.exists():
            folder.checkpoint.replace(folder.previous_checkpoint)


def load(folder: RunFolder, weights: Weights, optimizer: Optimizer | None = None) -> Checkpoint:
    """Copy the latest intact checkpoint into `weights`, and return it. With an `optimizer`, the run goes on from it."""
    remedy = "Restore it from a copy, or delete it to spend the remaining steps from the base model."
    restore = partial(_restore, weights, fingerprints.run_id(folder))
    found = tensor_files.load_first_intact(folder.checkpoints, "checkpoint", restore, remedy)
    if optimizer is None:
        return found
    order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    places = {parameter: place for place, parameter in enumerate(order)}
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, tensor in found.tensors.items():
        slot, name = key.split("/", 1)
        if slot != "weight":
            state.setdefault(places[weights[name]], {})[slot] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    if found.path != folder.checkpoint:  # or the next save would drop the only good copy
        with suppress(FileNotFoundError):
            folder.checkpoint.replace(folder.checkpoint.with_suffix(".damaged"))  # its fault may pass
        found.path.replace(folder.checkpoint)
    return found


@torch.no_grad()
def _restore(weights: Weights, run_id: str, path: Path) -> Checkpoint:
    tensors, metadata = tensor_files.load(path)
    header = {name: json.loads(metadata["dpclip"])[name] for name in _HEADER_FIELDS}
    tensor_files.check_header(path, header, metadata, run_id, FORMAT_VERSION)
    if not {key.partition("/")[2] for key in tensors} <= set(weights):
        raise tensor_files.Damaged("it names weights that this model lacks")
    for name, weight in weights.items():
        weight.copy_(tensors[f"weight/{name}"])
    return Checkpoint(path, header, tensors)
