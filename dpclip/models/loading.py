"""Opening a model: safetensors only, no remote code, float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModel, AutoProcessor, PreTrainedConfig

from dpclip.errors import UserError, first_line
from dpclip.hub import download_failure, is_hub_id
from dpclip.models.dual import DualEncoder
from dpclip.models.resizing import set_image_size

DUAL_TYPES = ("clip", "siglip", "siglip2")


def load_encoder(model: Any, processor: Any = None, image_size: int | None = None) -> DualEncoder:
    """From a Hub id, a folder or a transformers model. An object that is passed in gets changed."""
    if model is None:
        raise UserError("Name a model with --model, such as google/siglip-base-patch16-224.")
    if isinstance(model, str | Path):
        name = model_name(model)
        _require_supported(model_type_of(name), name)
        model = load_weights(name)
    else:
        name = getattr(model, "name_or_path", "")
        _require_supported(model_type_of(model), type(model).__name__)
        if hasattr(model, "peft_config") or not (hasattr(model, "text_model") and hasattr(model, "logit_scale")):
            raise UserError("Pass the plain model that AutoModel loads, with any adapter merged into it.")
        model.float()
    if not getattr(model.vision_model, "use_head", True):
        raise UserError(f"{name} has no image pooling head, so it gives no image embedding. Use a full model.")
    encoder = DualEncoder(model.eval(), processor or _load_processor(name), name)
    if image_size is not None:
        set_image_size(encoder, image_size)
    return encoder


def _require_supported(model_type: str | None, name: str) -> None:
    if model_type not in DUAL_TYPES:
        raise UserError(
            f"{name} is not a supported model: its type is {model_type!r}. Use a CLIP, SigLIP or SigLIP 2 "
            "with both towers, in the transformers format, such as google/siglip-base-patch16-224."
        )


def model_name(model: str | Path) -> str:
    return str(model) if is_hub_id(str(model)) else str(Path(model).expanduser())


def model_type_of(model: Any) -> str | None:
    """Of a Hub id, a folder or a transformers model."""
    if not isinstance(model, str | Path):
        return getattr(getattr(model, "config", None), "model_type", None)
    name = model_name(model)
    if not is_hub_id(name) and not Path(name, "config.json").is_file():
        run_model = Path(name, "model")
        remedy = f"Did you mean {run_model}?" if run_model.is_dir() else "Give a model's folder or a Hub id."
        raise UserError(f"There is no model at {name}: it has no config.json. {remedy}")
    with _reading(name):
        return PreTrainedConfig.get_config_dict(name)[0].get("model_type")


def load_weights(name: str, **options: Any) -> Any:
    with _reading(name):
        model, report = AutoModel.from_pretrained(
            name,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    if report["missing_keys"]:
        raise UserError(f"{name} lacks weights, such as {min(report['missing_keys'])}. Use a whole model.")
    return model


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if is_hub_id(name) and "safetensors" not in str(error):
            raise UserError(download_failure("model", name, error)) from error
        raise UserError(
            f"Cannot load {name} ({first_line(error)}). It needs whole weights in safetensors: pickled .bin "
            "files are never opened. Download it again, or convert it with save_pretrained."
        ) from error


def _load_processor(name: str) -> Any:
    remedy = "Save the base model's processor beside the weights, or pass processing_class."
    try:
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot load the processor of {name!r} ({first_line(error)}). {remedy}") from error
    if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
        raise UserError(f"{name} needs both a tokenizer and an image processor. {remedy}")
    return processor
