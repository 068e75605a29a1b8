"""Trains each of `CASES` in however many processes it is launched with: distributed_runs.py MODELS OUTPUT"""

import json
import os
import sys
from pathlib import Path

import tiny

from dpclip import DPConfig, DPTrainer
from dpclip.methods.base import STEP_SETTINGS

CASES = {
    "gcl": ("siglip", {"views": 1}),
    "gcl-full": ("clip", {"tune": "full", "group_size": 3}),
    "gcl-cached": ("naflex", {"last_layers": 1, "workers": 1}),
    "gcl-bf16": ("clip", {"precision": "bf16", "micro_batch_size": 8, "steps": 1}),
    "head": ("clip", {"tune": "head", "views": 1}),
    "anchored": ("clip", {"method": "anchored", "precondition": True}),
    "anchored-classes": (
        "siglip",
        {
            "method": "anchored",
            "tune": "lora",
            "freeze": "text",
            "negatives": "classes",
            "label_column": "colour",
            "labels": list(tiny.COLOURS),
        },
    ),
    "anchored-phases": (
        "siglip",
        {"method": "anchored", "tune": "lora+head", "adapter_steps": 1, "last_layers": 1, "precondition": True},
    ),
    "moments": ("clip", {"method": "moments"}),
    "idle-anchored": ("siglip", {"method": "anchored", "batch_size": 1, "steps": 6}),
    "batch": ("clip", {"method": "batch", "tune": "full", "micro_batch_size": 3}),
    "batch-sigmoid": ("siglip", {"method": "batch", "loss": "sigmoid", "views": 1}),
    "logit": ("siglip", {"method": "logit", "batch_size": 4, "spread_out": 0.5, "micro_batch_size": 3, "workers": 1}),
    "idle-logit": ("clip", {"method": "logit", "tune": "head", "batch_size": 2, "steps": 8}),
    "selective": ("clip", {"tune": "head", "views": 1, "selective_release": True}),
    "selective-batch": ("siglip", {"method": "batch", "batch_size": 4, "selective_release": True}),
    "nonprivate": ("siglip", {"method": "nonprivate", "tune": "full", "micro_batch_size": 4}),
    "idle-gcl": ("siglip", {"batch_size": 2, "group_size": 1, "steps": 10}),
    "idle-batch": ("siglip", {"method": "batch", "batch_size": 1, "steps": 12}),
    "noise": (
        "siglip",
        {"tune": "full", "noise_multiplier": 500.0, "clip_norm": 1e-4, "steps": 1, "insecure_seed": None}
        | {"declared_units": 24},
    ),
}
_COMMON = {
    "method": "gcl",
    "noise_multiplier": 0.002,
    "steps": 3,
    "batch_size": 14,
    "group_size": 4,
    "insecure_seed": 0,
}
_COMMON |= {"optimizer": "sgd", "schedule": "constant", "learning_rate": 0.1, "precision": "fp32", "clip_norm": 1.0}


def cases_for(processes):
    """A third process adds uneven shares and a middle rank, which one case of each kind of step shows."""
    of_three = ("gcl", "batch", "anchored", "logit", "moments", "idle-gcl", "idle-batch", "noise")
    return {name: case for name, case in CASES.items() if processes < 3 or name in of_three}


def run_all(models, output):
    rows = tiny.Dataset.from_list(
        [*tiny.dataset(23).data.to_pylist(), {"image": {"bytes": b"broken", "path": None}, "caption": "a", "colour": 0}]
    )
    for name, (family, settings) in cases_for(int(os.environ.get("WORLD_SIZE", 1))).items():
        common = {key: value for key, value in _COMMON.items() if name != "moments" or key not in STEP_SETTINGS}
        config = DPConfig(output=output / name, **common | settings)
        trainer = DPTrainer(models / family, config, rows, tiny.dataset(2 if "idle" in name else 11, start=100))
        result = trainer.train()
        seen = {"result": result.to_json() | {"model": None}, "sum": tiny.flat(trainer.model.parameters()).sum().item()}
        (output / f"{name}.{trainer.accelerator.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    run_all(*map(Path, sys.argv[1:]))
