"""Opening a model: safetensors unless a .bin is allowed, no remote code, float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from safetensors import SafetensorError
from transformers import AutoModel, AutoProcessor, PreTrainedConfig

# In transformers 5.17, the top-level name asks for torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from dpclip.config import SMALL_NETWORK
from dpclip.config.commands import EvalConfig, PrototypeConfig
from dpclip.config.model import LoadingSettings, ModelSettings
from dpclip.models import adapters, health, open_clip
from dpclip.models.encoder import Encoder
from dpclip.models.families import FAMILIES
from dpclip.models.layouts import is_stock, load_other_layout, require_vocabulary
from dpclip.models.origin import BIN, SAFETENSORS, Origin, locate, require_no_revision, tensors_only, unloadable
from dpclip.models.resizing import set_image_size, twin
from dpclip.models.small_network import small_network
from dpclip.utils.errors import UserError, explaining, first_line

Config = TypeVar("Config", bound=ModelSettings)
_OLD_EOS = 2  # with this `eos_token_id`, CLIP pools at a caption's highest token


def load_encoder(
    model: Any,
    processor: Any = None,
    image_size: int | None = None,
    *,
    any_kind: bool = False,
    how: LoadingSettings | None = None,
) -> Encoder:
    """From a Hub id, a folder, a transformers model or a `PeftModel`. An object that is passed in gets changed.

    It must be a dual encoder, unless `any_kind` allows a vision model too. If `how` is a job that spends on the model
    as it stands, each tower is tried first. An `Engine` does that for a job that trains.
    """
    if model is None:
        raise UserError("Name a model with --model, such as google/siglip-base-patch16-224.")
    if any_kind and model == SMALL_NETWORK:
        require_no_revision(how, f"{SMALL_NETWORK} is built in")
        return Encoder(*small_network(image_size), name="", is_untrained=True)
    model = _unwrapped(model) if isinstance(model, torch.nn.Module) else model
    peft_model = model if isinstance(model, PeftModel) else None
    origin = locate(str(model), how) if isinstance(model, str | Path) else None
    converted = load_other_layout(origin) if origin else None
    if origin:
        model, own_processor = converted or (_load_weights(origin, any_kind), None)
        name, processor = origin.name, processor or own_processor
    else:
        require_no_revision(how, "this one is already loaded")
        name, model = getattr(model, "name_or_path", ""), peft_model.get_base_model() if peft_model else model
    _require_plain(model, peft_model, any_kind)
    if model.config.model_type == "vit":
        model.pooler = None  # most checkpoints have no weights for it, so it would be random
    encoder = Encoder(model.float().eval(), processor, name, peft_model, commit=origin.commit if origin else None)
    encoder.is_converted = bool(origin and converted and not is_stock(origin))
    encoder.processor = processor or _load_processor(name, origin, encoder.has_text)
    if encoder.has_text:
        _fit_tokenizer(encoder)
        _pool_at_the_end_token(encoder)
    if image_size is not None:
        before = twin(encoder) if encoder.has_text else None
        set_image_size(encoder, image_size)
        encoder.at_own_size = before if before and before.input_size != encoder.input_size else None
    _require_usable_image_tower(encoder)
    if isinstance(how, PrototypeConfig | EvalConfig) and how.has_budget:
        health.require_usable_base(encoder, health.embeddings_of(encoder), how.accept)
    return encoder


def with_pinned_revision(config: Config, model: Any, encoder: Encoder) -> Config:
    """The settings to store, which name the very commit that `model` gave."""
    return replace(config, model=str(model), revision=encoder.commit) if encoder.commit else config


def _unwrapped(model: torch.nn.Module) -> Any:
    """Without torch.compile's or DataParallel's wrapper, whose prefix would be in the name of each saved weight."""
    if any(hasattr(part, "autograd_grad_sample_hooks") for part in model.modules()):
        raise UserError(
            "The model still has Opacus's hooks, and dpclip clips and adds noise itself. Remove the hooks: pass what "
            "the GradSampleModule's to_standard_module() returns."
        )
    if any("._orig_mod" in name for name, _ in model.named_modules()):
        raise UserError(
            "A part of the model is wrapped by torch.compile, which renames its weights. Pass it uncompiled."
        )
    return extract_model_from_parallel(model, keep_torch_compile=False)


def _require_supported(model_type: str | None, name: str, any_kind: bool) -> None:
    supported = {key: family.title for key, family in FAMILIES.items() if family.text or any_kind}
    if model_type not in supported:
        raise UserError(
            f"{name} is not a supported model: its type is {model_type!r}. Use a whole model of one of these "
            f"families, such as google/siglip-base-patch16-224: {', '.join(supported.values())}."
        )


def _require_plain(model: Any, peft_model: Any, any_kind: bool) -> None:
    _require_supported(getattr(getattr(model, "config", None), "model_type", None), type(model).__name__, any_kind)
    is_whole = (
        hasattr(model, "get_text_features") if FAMILIES[model.config.model_type].text else model.base_model is model
    )
    if not is_whole or (hasattr(model, "peft_config") and peft_model is None):
        raise UserError("Pass the plain model that AutoModel loads, or a PeftModel of it.")
    if peft_model is not None:
        adapters.require_usable(peft_model)


def _fit_tokenizer(encoder: Encoder) -> None:
    tokenizer, config = encoder.processor.tokenizer, encoder.model.config.text_config
    require_vocabulary(tokenizer, encoder.name or "the model")
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(f"The tokenizer has more tokens than {encoder.name} knows. Use the model's own.")
    length = config.max_position_embeddings
    if encoder.family.text == "masked":
        tables = [
            layer for name, layer in encoder.tower("text").named_modules() if name.endswith("position_embeddings")
        ]
        unused = max((table.padding_idx + 1 for table in tables if table.padding_idx is not None), default=0)  # RoBERTa
        length = min(length - unused, tokenizer.model_max_length)
    # Set on the tokenizer, so that the export pads as training did.
    padding = {"model_max_length": length, "padding_side": "right"}
    for setting, value in padding.items():
        setattr(tokenizer, setting, value)
    tokenizer.init_kwargs.update(padding)


def _pool_at_the_end_token(encoder: Encoder) -> None:
    """An older CLIP's config takes the highest token for the end, and so would ignore all that follows an added one."""
    tokenizer, config, tower = encoder.processor.tokenizer, encoder.model.config.text_config, encoder.tower("text")
    end = tokenizer.eos_token_id
    if encoder.model.config.model_type != "clip" or config.eos_token_id != _OLD_EOS:
        return
    highest = min(len(tokenizer), config.vocab_size) - 1
    if highest < tokenizer.vocab_size or highest == end:
        return
    if end in (None, _OLD_EOS):
        raise UserError(
            f"With eos_token_id = {_OLD_EOS}, CLIP reads a caption only up to its highest token, which is now an added "
            "one. Use the model without added tokens, or give the end token another id and set eos_token_id to that."
        )
    config.eos_token_id = tower.config.eos_token_id = tower.eos_token_id = end
    encoder.saved_eos, encoder.is_converted = _OLD_EOS, True


def _require_usable_image_tower(encoder: Encoder) -> None:
    tower, (width, height) = encoder.tower("image"), encoder.input_size
    if not getattr(tower, "use_head", True):
        raise UserError(f"{encoder.name} has no image pooling head, so it gives no image embedding. Use a full model.")
    if tower.config.num_channels != 3:
        raise UserError(f"The model takes {tower.config.num_channels} channels. Use one that takes RGB images.")
    if any(getattr(layer, "running_mean", True) is None for layer in encoder.model.modules()):
        raise UserError("A BatchNorm was changed, so that it would mix units. Pass the model as AutoModel loads it.")
    if tower.config.model_type == "vit" and (height, width) != tuple(tower.embeddings.image_size):
        raise UserError(
            f"The image processor gives {width} × {height} pixels, which the model does not take. "
            "Use the model's own, or set both with --image-size."
        )


def _load_weights(origin: Origin, any_kind: bool) -> Any:
    name = origin.name
    if not origin.has("config.json"):
        run_model = Path(name, "model")
        remedy = f"Did you mean {run_model}?" if run_model.is_dir() else "Give a model's folder or a Hub id."
        if Path(name).is_file():
            remedy += f" A checkpoint of open_clip needs its {open_clip.CONFIG} beside it, and --allow-bin."
        raise UserError(f"There is no model at {name}: it has no config.json. {remedy}")
    with _reading(name):
        model_type = PreTrainedConfig.get_config_dict(origin.fetch())[0].get("model_type")
    _require_supported(model_type, name, any_kind)
    folder, is_safe = origin.weights(SAFETENSORS, BIN)
    with _reading(name), tensors_only(name):
        model, report = AutoModel.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=is_safe,
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            **({"add_pooling_layer": False} if model_type == "vit" else {}),
        )
    if report["missing_keys"]:
        raise UserError(f"{name} lacks weights, such as {min(report['missing_keys'])}. Use a whole model.")
    model.name_or_path = model.config.name_or_path = name
    return model


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise unloadable(name, first_line(error)) from error


def _load_processor(name: str, origin: Origin | None, has_text: bool) -> Any:
    remedy = "Save the base model's processor, with any tokenizer, beside the weights, or pass processing_class."
    with explaining((OSError, ValueError, TypeError), f"Cannot load the processor of {name!r}", remedy):
        kind = AutoProcessor if has_text else AutoImageProcessor
        processor = kind.from_pretrained(origin.fetch() if origin else name, trust_remote_code=False)
    if has_text and not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
        raise UserError(f"{name} needs both a tokenizer and an image processor. {remedy}")
    return processor
