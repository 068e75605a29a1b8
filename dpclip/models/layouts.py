"""Checkpoints that AutoModel cannot open: those of sentence-transformers and of open_clip."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import MODEL_MAPPING, AutoConfig, AutoProcessor

from dpclip.models import open_clip
from dpclip.models.origin import BIN, MODULES, SAFETENSORS, Origin, tensors_only, unloadable
from dpclip.utils.errors import UserError, first_line

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # what DistributedDataParallel and torch.compile put before a name


class _Module(BaseModel):
    path: str
    type: str


def load_other_layout(origin: Origin) -> tuple[Any, Any] | None:
    """The float32 transformers model and its processor, or None to leave it to AutoModel."""
    name = origin.given
    try:
        if origin.checkpoint:
            model, processor = _convert(origin)
        elif origin.has(MODULES) and (part := _first_module(origin)):
            model, processor = _load(origin, part)
        elif origin.has(open_clip.CONFIG) and not is_stock(origin):
            model, processor = _convert(origin)
        elif name != origin.name:  # with open_clip's prefix
            model, processor = _load(origin)
        else:
            return None
    except UserError as error:
        raise UserError(f"Cannot load {name}: {error}") from error
    except (OSError, KeyError, RuntimeError, SafetensorError, StrictDataclassError, TypeError, ValueError) as error:
        raise unloadable(name, f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)) from error
    require_vocabulary(processor.tokenizer, name)
    model.name_or_path = model.config.name_or_path = origin.name
    return model, processor


def require_vocabulary(tokenizer: Any, name: str) -> None:
    """Refuse what transformers makes of no files: a tokenizer of the special tokens, and for some kinds a space."""
    if tokenizer.vocab_size <= len(set(tokenizer.all_special_ids)) + 1:
        raise UserError(
            f"The tokenizer of {name} has no vocabulary, so all captions would look alike. "
            "Save the base model's tokenizer files beside the weights."
        )


def _read(file: Path, shape: Any = dict[str, Any], remedy: str = "Mend it, or download it again.") -> Any:
    try:
        return TypeAdapter(shape).validate_python(json.loads(file.read_bytes()))
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'the whole file'}: {e['msg']}" for e in error.errors())
        faults = re.sub(r" or instance of \w+", "", faults).replace("Extra inputs are not permitted", "Not supported")
        raise UserError(f"its {file.name} is damaged or unsupported ({faults}). {remedy}") from error
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is not readable JSON ({first_line(error)}). Mend it, or download it again.") from error


def is_stock(origin: Origin) -> bool:
    """Whether AutoModel opens it. timm's repositories have a config.json too, and some have one for remote code."""
    if origin.checkpoint:
        return False
    has_weights = origin.has(*SAFETENSORS) or (origin.has(*BIN) and not origin.has(open_clip.WEIGHTS))
    config = _read(origin.fetch() / "config.json") if has_weights and origin.has("config.json") else {}
    return "model_type" in config and "vision_config" in config and "auto_map" not in config


def _first_module(origin: Origin) -> str | None:
    """The subfolder that holds a sentence-transformers model's two towers, if they are not in its root."""
    folder = origin.fetch().resolve()
    modules = _read(folder / MODULES, list[_Module])
    part = (folder / modules[0].path).resolve() if modules else folder
    if not part.is_relative_to(folder):
        raise UserError(f"{MODULES} points to {modules[0].path!r}, outside its folder. Move that module inside.")
    inside = part.relative_to(folder).as_posix()
    if "vision_config" not in _read(origin.fetch(part=inside) / "config.json"):
        return None
    known = r"sentence_transformers\..*\.(CLIPModel|Transformer)", r"sentence_transformers\..*\.Normalize"
    extras = [each.type for place, each in enumerate(modules) if not re.fullmatch(known[place > 0], each.type)]
    if (file := folder / "config_sentence_transformers.json").is_file():
        extras += [key for key in ("default_prompt_name", "truncate_dim") if _read(file).get(key)]
    if extras:
        raise UserError(
            f"its {extras[0]} would change the embeddings, and dpclip cannot apply it. To train the towers alone, "
            "save them with save_pretrained into a new folder, and pass that."
        )
    return None if part == folder else inside


def _convert(origin: Origin) -> tuple[Any, Any]:
    settings = _read(origin.fetch() / open_clip.CONFIG, open_clip.Settings, open_clip.SCOPE)
    file = _open_clip_weights(origin)
    with tensors_only(origin.name):
        found = load_file(file) if file.suffix == ".safetensors" else _unpickled(file)
    unwrapped = {_WRAPPERS.sub("", name): tensor for name, tensor in found.items()}
    config, tensors, processor = open_clip.convert(unwrapped, file.parent, settings)
    return _whole(None, config, state_dict=tensors), processor


def _open_clip_weights(origin: Origin) -> Path:
    """The file that was named, else the one that open_clip publishes, else the only one that its training left."""
    names = [origin.checkpoint.name] if origin.checkpoint else []
    if origin.folder and not (names or origin.has(open_clip.WEIGHTS, open_clip.BIN)):
        names = sorted(file.name for file in origin.folder.glob("*.pt"))
    if len(names) > 1:
        raise UserError(f"it has several checkpoints. Give --model one of them, as in {Path(origin.name, names[-1])}.")
    safe, pickled = open_clip.WEIGHTS, open_clip.BIN
    if names and names[0].endswith(".safetensors"):
        safe = names[0]
    elif names:
        safe, pickled = "", names[0]
    folder, is_safe = origin.weights((safe,) if safe else (), (pickled,))
    return folder / (safe if is_safe else pickled)


def _unpickled(file: Path) -> dict[str, torch.Tensor]:
    found = torch.load(file, "cpu", weights_only=True)
    found = found.get("state_dict", found) if isinstance(found, dict) else found  # beside an epoch and an optimizer
    if not (isinstance(found, dict) and all(map(torch.is_tensor, found.values()))):
        raise UserError(f"its {file.name} is no state dict, and has none under 'state_dict'. Save the model's own.")
    return found


def _load(origin: Origin, part: str = "") -> tuple[Any, Any]:
    folder, is_safe = origin.weights(SAFETENSORS, BIN, part)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with tensors_only(origin.name):
        model = _whole(folder, config, use_safetensors=is_safe, weights_only=True)
    return model, AutoProcessor.from_pretrained(folder, trust_remote_code=False)


def _whole(folder: Path | None, config: Any, **options: Any) -> Any:
    """The model, if its tensors and the checkpoint's pair off."""
    model, report = MODEL_MAPPING[type(config)].from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    for kind in ("unexpected", "missing", "mismatched"):
        if keys := report[f"{kind}_keys"]:
            raise UserError(f"its weights do not fit its config ({kind}: {min(keys)}). Use files of one model.")
    return model
