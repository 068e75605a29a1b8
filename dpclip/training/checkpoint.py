"""The trainable weights and the optimizer's state, in one safetensors file with JSON in its header.

Both follow from released gradients alone. No generator state is saved: a resumed run draws afresh.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dpclip.errors import UserError, first_line
from dpclip.files import replacing
from dpclip.models.tuning import Tuning
from dpclip.training.learner import Learner

FORMAT_VERSION = 1


def save(learner: Learner, path: Path, accounts: Mapping[str, Any]) -> None:
    """`accounts` goes in the header: it is what an export needs to state ε without the data."""
    tensors = {}
    for name, parameter in learner.tuning.named_parameters().items():
        tensors[f"weight/{name}"] = parameter.detach().contiguous()
        for slot, value in learner.optimizer.state.get(parameter, {}).items():
            if value is not None:
                tensors[f"{slot}/{name}"] = value.contiguous()
    header = {"format_version": FORMAT_VERSION, "steps_done": learner.steps_done, "steps_lost": learner.steps_lost}
    header |= {"steps_planned": learner.method.steps, **accounts}
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, {"dpclip": json.dumps(header)})
        except SafetensorError as error:
            raise OSError(first_line(error)) from error


def load(learner: Learner, path: Path, run_id: str) -> None:
    parameters = learner.tuning.named_parameters()
    order = [parameter for group in learner.optimizer.param_groups for parameter in group["params"]]
    places = {parameter: place for place, parameter in enumerate(order)}
    state: dict[int, dict[str, torch.Tensor]] = {}
    with _restoring(learner.tuning, path, run_id) as (file, header):
        for slot, name in (key.split("/", 1) for key in file.keys()):  # noqa: SIM118 (not a mapping)
            if slot != "weight":
                state.setdefault(places[parameters[name]], {})[slot] = file.get_tensor(f"{slot}/{name}").clone()
        learner.steps_done, learner.steps_lost = header["steps_done"], header["steps_lost"]
    learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": state})


def load_weights(tuning: Tuning, path: Path, run_id: str) -> dict[str, Any]:
    """Returns the header."""
    with _restoring(tuning, path, run_id) as (_, header):
        return {name: header[name] for name in ("steps_done", "steps_lost", "steps_planned", "runs", "charges")}


@contextmanager
def _restoring(tuning: Tuning, path: Path, run_id: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives `tuning` the weights, and yields the open file and its header."""
    try:
        with safe_open(path, "pt") as file, torch.no_grad():
            header = json.loads(file.metadata()["dpclip"])
            if header["format_version"] != FORMAT_VERSION:
                raise UserError(f"{path} is from a later dpclip. Upgrade to resume it.")
            if header["run_id"] != run_id:
                raise UserError(f"{path} is another run's, so this ledger does not cover it. Restore this run's own.")
            for name, parameter in tuning.named_parameters().items():
                parameter.copy_(file.get_tensor(f"weight/{name}"))
            yield file, header
    except (SafetensorError, OSError, KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise UserError(
            f"Cannot read the checkpoint {path} ({first_line(error)}). Restore it from a copy, or delete it to "
            "spend the remaining steps from the base model."
        ) from error
