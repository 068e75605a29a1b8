"""Checkpoints that AutoModel cannot open: those of sentence-transformers and of open_clip."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import StrictDataclassError
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError
from transformers import MODEL_MAPPING, AutoConfig, AutoProcessor

from dpclip.errors import UserError, first_line
from dpclip.hub import fetching, is_hub_id
from dpclip.models import open_clip

_MODULES, HUB_PREFIX = "modules.json", "hf-hub:"
_WEIGHTS = {"model.safetensors", "model.safetensors.index.json"}
_SMALL_FILES = ["*.json", "*.txt", "*.model"]
_UNPICKLE = (
    'python -c "import torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() for k, v in '
    f"torch.load('open_clip_pytorch_model.bin', 'cpu', weights_only=True).items()}}, '{open_clip.WEIGHTS}')\""
)


class _Module(BaseModel):
    path: str
    type: str


def load_other_layout(name: str) -> tuple[Any, Any] | None:
    """The float32 transformers model and the processor of a folder or Hub id, or None to leave it to AutoModel."""
    source, files = _locate(name.removeprefix(HUB_PREFIX))
    try:
        if _MODULES in files and (part := _first_module(source)):
            model, processor = _load(_fetch(source, f"{part}/*.safetensors") / part)
        elif open_clip.CONFIG in files and not (files & _WEIGHTS and "config.json" in files and _is_stock(source)):
            model, processor = _convert(source, files)
        elif name.startswith(HUB_PREFIX):  # which AutoModel does not know
            model, processor = _load(_fetch(source, "model*.safetensors"))
        else:
            return None
    except UserError as error:
        raise UserError(f"Cannot load {name}: {error}") from error
    except (OSError, KeyError, RuntimeError, SafetensorError, StrictDataclassError, ValueError) as error:
        raise unloadable(name, f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)) from error
    if len(processor.tokenizer) <= len(processor.tokenizer.all_special_ids):  # what transformers makes of no files
        raise UserError(f"The tokenizer of {name} has no vocabulary. Save its files beside the weights.")
    model.name_or_path = model.config.name_or_path = name.removeprefix(HUB_PREFIX)
    return model, processor


def unloadable(name: str, cause: str) -> UserError:
    return UserError(
        f"Cannot load {name} ({cause}). It needs its processor's files and whole weights in safetensors: pickled "
        ".bin files are never opened. Download it again, or convert it with save_pretrained."
    )


def _locate(source: str) -> tuple[str, set[str]]:
    """Where to read, and the files there. The cache stands in for a Hub that is out of reach."""
    if is_hub_id(source):
        try:
            return source, {file.rfilename for file in model_info(source, timeout=10).siblings or ()}
        except Exception:  # the classes of network errors change with the client's version
            cached = (try_to_load_from_cache(source, file) for file in (_MODULES, open_clip.CONFIG))
            source = next((str(Path(file).parent) for file in cached if isinstance(file, str)), source)
    return source, {path.name for path in Path(source).expanduser().glob("*")}


def _fetch(source: str, *weights: str) -> Path:
    """A folder with the small files of `source`, and those that match `weights`."""
    if not is_hub_id(source):
        return Path(source).expanduser()
    with fetching("model", source):
        return Path(snapshot_download(source, allow_patterns=[*_SMALL_FILES, *weights]))


def _read(file: Path, shape: Any = dict[str, Any], remedy: str = "Mend it, or download it again.") -> Any:
    try:
        return TypeAdapter(shape).validate_python(json.loads(file.read_bytes()))
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'the whole file'}: {e['msg']}" for e in error.errors())
        faults = re.sub(r" or instance of \w+", "", faults).replace("Extra inputs are not permitted", "Not supported")
        raise UserError(f"its {file.name} is damaged or unsupported ({faults}). {remedy}") from error
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is not readable JSON ({first_line(error)}). Mend it, or download it again.") from error


def _is_stock(source: str) -> bool:
    """timm's repositories have a config.json too, and some others have one for remote code."""
    config = _read(_fetch(source) / "config.json")
    return "model_type" in config and "vision_config" in config and "auto_map" not in config


def _first_module(source: str) -> str | None:
    """The subfolder that holds a sentence-transformers model's two towers, if they are not in its root."""
    folder = _fetch(source).resolve()
    modules = _read(folder / _MODULES, list[_Module])
    part = (folder / modules[0].path).resolve() if modules else folder
    if not part.is_relative_to(folder):
        raise UserError(f"{_MODULES} points to {modules[0].path!r}, outside its folder. Move that module inside.")
    if "vision_config" not in _read(part / "config.json"):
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
    return None if part == folder else part.relative_to(folder).as_posix()


def _convert(source: str, files: set[str]) -> tuple[Any, Any]:
    settings = _read(_fetch(source) / open_clip.CONFIG, open_clip.Settings, open_clip.SCOPE)
    if open_clip.WEIGHTS not in files:
        raise UserError(
            f"it has no {open_clip.WEIGHTS}, and pickled .bin files are never opened. Download it to a folder "
            f"(`hf download NAME --local-dir FOLDER`), run this there, and pass the folder:\n{_UNPICKLE}"
        )
    config, tensors, processor = open_clip.convert(_fetch(source, open_clip.WEIGHTS), settings)
    return _whole(None, config, state_dict=tensors), processor


def _load(folder: Path) -> tuple[Any, Any]:
    model = _whole(folder, AutoConfig.from_pretrained(folder, trust_remote_code=False), use_safetensors=True)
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
