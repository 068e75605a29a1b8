"""Every setting, defined once for Python, flags and YAML. Nothing here imports torch."""

import math
import numbers
import os
import types
from dataclasses import Field, dataclass, field, fields
from typing import Any, get_args

from dpclip.errors import UserError

Lines = tuple[str, ...]
ALTERNATIVES = (("epsilon", "noise_multiplier"), ("steps", "epochs"))


def _setting(group: str, text: str, default: Any = None, **limits: Any) -> Any:
    """A field. `limits` are `choices`, `above`, `least` and `below`."""
    return field(default=default, metadata={"group": group, "help": text, **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds(setting: Field[Any]) -> tuple[Any, ...]:
    """The types that a setting admits, the main one first."""
    return get_args(setting.type) if isinstance(setting.type, types.UnionType) else (setting.type,)


def _checked(setting: Field[Any], value: Any) -> Any:
    """`value` as the setting's own type, or an error that names the flag."""
    admitted, limits, name = kinds(setting), setting.metadata, flag(setting.name)
    if value is None and types.NoneType in admitted:
        return None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if Lines in admitted and isinstance(value, list | tuple) and all(isinstance(v, str) for v in value):
        return tuple(value)
    kind = admitted[0]
    if kind == Lines and isinstance(value, str):
        return (value,)
    accepted, noun = {
        bool: (bool, "true or false"),
        int: (numbers.Integral, "a whole number"),
        float: (numbers.Real, "a number"),
    }.get(kind, (str, "text"))
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise UserError(f"{name} must be {noun}, but is {value!r}.")
    value = kind(value)
    if kind is float and not math.isfinite(value):
        raise UserError(f"{name} must be a finite number, but is {value}.")
    if value == "":
        raise UserError(f"{name} is empty. Give it a value, or leave it out.")
    if value not in limits.get("choices", [value]):
        raise UserError(f"{name} must be one of {', '.join(limits['choices'])}, but is {value!r}.")
    if "above" in limits and value <= limits["above"]:
        raise UserError(f"{name} must be above {limits['above']}, but is {value:g}.")
    if "least" in limits and value < limits["least"]:
        raise UserError(f"{name} must be at least {limits['least']}, but is {value:g}.")
    if "below" in limits and value >= limits["below"]:
        raise UserError(f"{name} must be below {limits['below']}, but is {value:g}.")
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its type and limits."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        for first, second in ALTERNATIVES:
            if getattr(self, first, None) is not None and getattr(self, second, None) is not None:
                raise UserError(f"Give {flag(first)} or {flag(second)}, not both: each fixes the other.")


@dataclass(frozen=True, kw_only=True)
class BudgetConfig(Settings):
    """The settings that fix the guarantee, together with the number of units."""

    epsilon: float | None = _setting("privacy", "the budget: lower is more private; 1 to 8 is usual", above=0)
    noise_multiplier: float | None = _setting(
        "privacy", "noise std ÷ sensitivity, in place of --epsilon; 0 gives no guarantee", least=0
    )
    delta: float | None = _setting("privacy", "below 1/N (default: min(1e-5, N^-1.1))", above=0)
    clip_norm: float = _setting("privacy", "bound on each group's gradient norm", 1.0, least=1e-12)
    method: str = _setting(
        "method",
        "gcl clips small groups; batch clips the whole batch; nonprivate gives no guarantee",
        "gcl",
        choices=("gcl", "batch", "nonprivate"),
    )
    group_size: int = _setting("method", "expected units in a gcl group", 8, least=1)
    batch_size: int | None = _setting("optimisation", "expected units a step (default: from N)", least=1)
    steps: int | None = _setting("optimisation", "optimizer steps, in place of --epochs", least=1)
    epochs: float | None = _setting("optimisation", "expected passes over the units (default: 5)", above=0)


@dataclass(frozen=True, kw_only=True)
class PlanConfig(BudgetConfig):
    """The settings of `dpclip plan`."""

    units: int | None = _setting("data", "N, the number of images", least=1)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(Settings):
    """A model and data to put through it: the settings of `dpclip eval`."""

    model: str | None = _setting("model", "Hub id or folder of a CLIP, SigLIP or SigLIP 2")
    image_size: int | None = _setting("model", "side in pixels (default: the model's own)", least=1)
    data: str | None = _setting("data", "Hub id, Parquet file, glob or folder, or COCO JSON file or folder")
    split: str | None = _setting("data", "split of --data (default: train to train; held-out to evaluate)")
    image_column: str | None = _setting("data", "images, as files or paths (default: found by type or name)")
    caption_column: str | None = _setting("data", "a caption or a list of them (default: found by name)")
    label_column: str | None = _setting("data", "class labels; prompts made from them stand in for captions")
    labels: str | Lines | None = _setting("data", "file of public class names, one a line")
    templates: str | Lines | None = _setting("data", "file of prompts, one a line, with {} for the class")
    image_root: str | None = _setting("data", "folder that image paths are relative to")
    eval_limit: int | None = _setting("data", "score only this many images", least=1)
    micro_batch_size: int | None = _setting(
        "run", "images in one forward pass, which sets memory (default: 32; 128 on a GPU)", least=1
    )
    cache_dir: str | None = _setting("run", "keeps data and frozen layers between runs; mode 0700")


@dataclass(frozen=True, kw_only=True)
class DPConfig(EvalConfig, BudgetConfig):
    """The settings of `DPTrainer` and `dpclip train`. Each field is also a flag and a YAML key."""

    insecure_seed: int | None = _setting("privacy", "makes the run repeatable, and voids the guarantee")
    views: int = _setting("method", "augmented copies of each image, as extra negatives", 0, least=0)
    loss: str = _setting("method", "the contrastive loss", "infonce", choices=("infonce", "sigmoid"))
    temperature: float | None = _setting("method", "fixed for the loss (default: the model's own)", above=0)
    tune: str = _setting("model", "what trains", "lora", choices=("lora", "head", "full"))
    lora_rank: int = _setting("model", "rank of each LoRA", 8, least=1)
    last_layers: int | None = _setting("model", "train only this many top layers of each tower", least=1)
    freeze: str | None = _setting("model", "a tower to leave as it is", choices=("image", "text"))
    learning_rate: float | None = _setting("optimisation", "peak rate (default: from the plan)", least=0)
    optimizer: str = _setting("optimisation", "the optimizer", "adamw", choices=("adamw", "sgd"))
    schedule: str = _setting("optimisation", "decay of the rate", "linear", choices=("cosine", "linear", "constant"))
    momentum: float | None = _setting(
        "optimisation", "SGD's momentum (default: 0), or AdamW's β₁ (default: 0.5; 0.9 with no noise)", least=0, below=1
    )
    weight_decay: float = _setting("optimisation", "decay of weight matrices", 0.0, least=0)
    eval_data: str | None = _setting("data", "data to score on (default: a held-out split of --data)")
    eval_split: str | None = _setting("data", "split to score on (default: validation, else test)")
    eval_public: bool = _setting("data", "the evaluation data is public, so its scores may be published", False)
    output: str | None = _setting("run", "a new folder for the run")
    precision: str = _setting(
        "run",
        "of forward and backward; auto is bf16 on a GPU that has it",
        "auto",
        choices=("auto", "bf16", "fp32"),
    )
    gradient_checkpointing: bool = _setting("run", "recompute each layer in the backward pass, to save memory", False)
    workers: int | None = _setting("run", "processes that decode images (default: up to 8; 0 on a CPU)", least=0)
    cache: bool = _setting("run", "compute frozen layers once, and keep their output on disk (default: on)", True)
    checkpoint_every: int | None = _setting("run", "steps between checkpoints (default: 1; 10 for full)", least=1)
    resume: bool = _setting("run", "continue the run in --output, if there is one", False)
    report_to: Lines = _setting("run", "trackers: tensorboard, wandb, mlflow", ())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tune == "head" and self.last_layers is not None:
            raise UserError("--tune head trains no layers. Drop --last-layers, or use --tune lora or full.")
