"""Opening a model and making it ready: in float32, with no remote code, and from a pickle only if that is allowed."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from accelerate.utils import extract_model_from_parallel
from torch import nn

# In transformers 5.17, the top-level name asks for torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from dpclip.config import SMALL_NETWORK
from dpclip.config.commands import EvalConfig, PrototypeConfig
from dpclip.config.model import LoadingSettings, ModelSettings
from dpclip.models import open_clip
from dpclip.models.encoder import Encoder
from dpclip.models.families import FAMILIES, Family
from dpclip.models.origin import BIN, OPEN_CLIP_CONFIG, SAFETENSORS, Origin, locate, require_no_revision
from dpclip.utils.errors import UserError, explaining

Config = TypeVar("Config", bound=ModelSettings)


def load_encoder(
    model: Any,
    processor: Any = None,
    image_size: int | None = None,
    *,
    any_kind: bool = False,
    how: LoadingSettings | None = None,
) -> Encoder:
    """Load a model, and refuse one that dpclip cannot use.

    Args:
        model: A Hub id, a folder, a transformers model or a `PeftModel`. An object is changed in place.
        processor: Takes the place of the model's own.
        image_size: Changes the model's input size for good, so that its export needs no special call.
        any_kind: Accept a vision model as well as a dual encoder.
        how: The revision, and whether a pickle may be read. If these are the settings of a job that spends budget on
            the model as it stands, each tower's health is checked too.

    Returns:
        The model in float32 and evaluation mode, with its processor.
    """
    how = how or LoadingSettings()
    if model is None:
        raise UserError("Name a model with --model, such as google/siglip-base-patch16-224.")
    if any_kind and model == SMALL_NETWORK:
        require_no_revision(how, f"{SMALL_NETWORK} is built in")
        return _small_network(image_size or 28)
    if isinstance(model, str | Path):
        encoder = _from_files(locate(str(model), how), processor, any_kind)
    else:
        require_no_revision(how, "this one is already loaded")
        encoder = _from_object(model, processor, any_kind)
    if encoder.family.optional_pooler:
        encoder.model.pooler = None
    encoder.model.float().eval()
    if encoder.has_text:
        _fit_tokenizer(encoder)
        _pool_at_the_end_token(encoder)
    if image_size is not None:
        before = _copy_sharing_weights(encoder) if encoder.has_text else None
        preprocessing = encoder.image_processor.to_json_string()
        _set_image_size(encoder, image_size)
        encoder.is_resized = encoder.image_processor.to_json_string() != preprocessing
        encoder.at_own_size = before if before and before.input_size != encoder.input_size else None
    _require_usable_image_tower(encoder)
    if isinstance(how, PrototypeConfig | EvalConfig) and how.has_budget:
        from dpclip.models import health

        health.require_usable_base(encoder, health.embeddings_of(encoder), how.accept)
    return encoder


def with_pinned_revision(config: Config, model: Any, encoder: Encoder) -> Config:
    """Return the settings to store, which name the commit that `encoder` was loaded from, if it has one."""
    return replace(config, model=str(model), revision=encoder.commit) if encoder.commit else config


def _small_network(side: int) -> Encoder:
    """A ResNet to train from scratch, with a public start. Its BatchNorm layers stay the identity."""
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 256], depths=[1, 1], layer_type="bottleneck"
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.ResNetModel(config)
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):  # with no norm, the start must keep the activations' size
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    processor = transformers.ViTImageProcessorPil(size={"height": side, "width": side}, do_convert_rgb=True)
    return Encoder(model.eval(), processor, name="", is_untrained=True)


def _from_files(origin: Origin, processor: Any, any_kind: bool) -> Encoder:
    with origin.explaining_faults():
        part = origin.model_subfolder()
        is_open_clip = not part and origin.is_open_clip()
        model, converted = open_clip.load(origin) if is_open_clip else (_load_model(origin, part, any_kind), None)
    _require_plain(model, None, any_kind)
    model.name_or_path = model.config.name_or_path = origin.name
    encoder = Encoder(model, None, origin.name, commit=origin.commit, is_converted=is_open_clip or bool(part))
    encoder.processor = processor or converted or _load_processor(encoder, origin.fetch(part=part))
    return encoder


def _load_model(origin: Origin, part: str, any_kind: bool) -> Any:
    name = origin.name
    if not part and not origin.has("config.json"):
        run_model = Path(name, "model")
        remedy = f"Did you mean {run_model}?" if run_model.is_dir() else "Give a model's folder or a Hub id."
        if Path(name).is_file():
            remedy += f" A checkpoint of open_clip needs its {OPEN_CLIP_CONFIG} beside it, and --allow-bin."
        raise UserError(f"There is no model at {name}: it has no config.json. {remedy}")
    config, _ = transformers.PreTrainedConfig.get_config_dict(origin.fetch(part=part))
    family = _supported_family(config.get("model_type"), name, any_kind)
    folder, is_safe = origin.fetch_weights(SAFETENSORS, BIN, part)
    model, report = transformers.AutoModel.from_pretrained(
        folder,
        dtype=torch.float32,
        use_safetensors=is_safe,
        weights_only=True,
        trust_remote_code=False,
        output_loading_info=True,
        **({"add_pooling_layer": False} if family.optional_pooler else {}),
    )
    if report["missing_keys"]:
        raise UserError(f"{name} lacks weights, such as {min(report['missing_keys'])}. Use a whole model.")
    return model


def _from_object(given: Any, processor: Any, any_kind: bool) -> Encoder:
    from peft import PeftModel  # slow, and a model from files needs none of it

    if isinstance(given, nn.Module):  # a wrapper's prefix would be in the name of each saved weight
        if any(hasattr(part, "autograd_grad_sample_hooks") for part in given.modules()):
            raise UserError(
                "The model still has Opacus's hooks, and dpclip clips and adds noise itself. Remove the hooks: pass "
                "what the GradSampleModule's to_standard_module() returns."
            )
        if any("._orig_mod" in name for name, _ in given.named_modules()):
            raise UserError("torch.compile wraps a part of the model, and so renames its weights. Pass it uncompiled.")
        given = extract_model_from_parallel(given, keep_torch_compile=False)
    peft_model = given if isinstance(given, PeftModel) else None
    model = given.get_base_model() if peft_model else given
    _require_plain(model, peft_model, any_kind)
    encoder = Encoder(model, None, getattr(given, "name_or_path", ""), peft_model)
    encoder.processor = processor or _load_processor(encoder, encoder.name)
    return encoder


def _require_plain(model: Any, peft_model: Any, any_kind: bool) -> None:
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    family = _supported_family(model_type, type(model).__name__, any_kind)
    is_whole = hasattr(model, "get_text_features") if family.text else model.base_model is model
    if not is_whole or (hasattr(model, "peft_config") and peft_model is None):
        raise UserError("Pass the plain model that AutoModel loads, or a PeftModel of it.")
    if peft_model is not None:
        from dpclip.models import adapters

        adapters.require_usable(peft_model)


def _supported_family(model_type: str | None, name: str, any_kind: bool) -> Family:
    supported = {key: family for key, family in FAMILIES.items() if family.text or any_kind}
    if model_type not in supported:
        raise UserError(
            f"{name} is not a supported model: its type is {model_type!r}. Use a whole model of one of these families, "
            f"such as google/siglip-base-patch16-224: {', '.join(family.title for family in supported.values())}."
        )
    return supported[model_type]


def _load_processor(encoder: Encoder, source: Path | str) -> Any:
    remedy = "Save the base model's processor, with any tokenizer, beside the weights, or pass processing_class."
    with explaining((OSError, ValueError, TypeError), f"Cannot load the processor of {encoder.name!r}", remedy):
        kind = transformers.AutoProcessor if encoder.has_text else AutoImageProcessor
        processor = kind.from_pretrained(source, trust_remote_code=False)
    if encoder.has_text and not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
        raise UserError(f"{encoder.name} needs both a tokenizer and an image processor. {remedy}")
    return processor


def _fit_tokenizer(encoder: Encoder) -> None:
    tokenizer, config = encoder.processor.tokenizer, encoder.model.config.text_config
    # With no files, transformers makes a tokenizer of the special tokens, and for some kinds a space.
    is_empty = tokenizer.vocab_size <= len(set(tokenizer.all_special_ids)) + 1
    if is_empty or tokenizer.vocab_size > config.vocab_size:
        fault = "no vocabulary, so all captions would look alike" if is_empty else "more tokens than the model knows"
        raise UserError(f"The tokenizer of {encoder.name or 'the model'} has {fault}. Save its own beside the weights.")
    length = config.max_position_embeddings
    if encoder.family.text == "masked":
        layers = encoder.tower("text").named_modules()
        paddings = [layer.padding_idx for name, layer in layers if name.endswith("position_embeddings")]
        unused = max((padding + 1 for padding in paddings if padding is not None), default=0)  # as in RoBERTa
        length = min(length - unused, tokenizer.model_max_length)
    # Set on the tokenizer, so that the export pads as training did.
    tokenizer.model_max_length = tokenizer.init_kwargs["model_max_length"] = length
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"


def _pool_at_the_end_token(encoder: Encoder) -> None:
    """An old config takes the highest token for the end, and so would ignore all that follows an added one."""
    tokenizer, config, tower = encoder.processor.tokenizer, encoder.model.config.text_config, encoder.tower("text")
    old, end = encoder.family.old_eos_token_id, tokenizer.eos_token_id
    if old is None or config.eos_token_id != old:
        return
    highest = min(len(tokenizer), config.vocab_size) - 1
    if highest < tokenizer.vocab_size or highest == end:
        return
    if end in (None, old):
        raise UserError(
            f"With eos_token_id = {old}, {encoder.family.title} reads a caption only up to its highest token, which is "
            "now an added one. Use the model without added tokens, or give the end token another id and set "
            "eos_token_id to that."
        )
    config.eos_token_id = tower.config.eos_token_id = tower.eos_token_id = end
    encoder.saved_eos, encoder.is_converted = old, True


def _has_fixed_grid(tower: Any) -> bool:
    """By the tower's own type, since a dual encoder may hold a vision model of another family."""
    return tower.config.model_type in FAMILIES and FAMILIES[tower.config.model_type].fixed_grid


def _require_usable_image_tower(encoder: Encoder) -> None:
    tower, (width, height) = encoder.tower("image"), encoder.input_size
    if not getattr(tower, "use_head", True):
        raise UserError(f"{encoder.name} has no image pooling head, so it gives no image embedding. Use a full model.")
    if tower.config.num_channels != 3:
        raise UserError(f"The model takes {tower.config.num_channels} channels. Use one that takes RGB images.")
    if any(getattr(layer, "running_mean", True) is None for layer in encoder.model.modules()):
        raise UserError("A BatchNorm was changed, so that it would mix units. Pass the model as AutoModel loads it.")
    if _has_fixed_grid(tower) and (height, width) != tuple(tower.embeddings.patch_embeddings.image_size):
        raise UserError(
            f"The image processor gives {width} × {height} pixels, which the model does not take. "
            "Use the model's own, or set both with --image-size."
        )


def _copy_sharing_weights(encoder: Encoder) -> Encoder:
    """It takes no memory for its weights, and so is right only until the original's are trained."""
    shared: dict[int, Any] = {id(p): nn.Parameter(p.data, requires_grad=False) for p in encoder.model.parameters()}
    return Encoder(copy.deepcopy(encoder.model, shared), copy.deepcopy(encoder.processor), encoder.name)


def _set_image_size(encoder: Encoder, size: int) -> None:
    tower, images = encoder.tower("image"), encoder.image_processor
    patch_size = getattr(tower.config, "patch_size", None) or 1
    if size % patch_size:
        lower = max(1, size // patch_size) * patch_size
        raise UserError(
            f"--image-size must be a multiple of this model's patch size, {patch_size}, but is {size}. "
            f"Try {lower} or {lower + patch_size}."
        )
    patches = (size // patch_size) ** 2
    if encoder.family.masks_patches:
        images.max_num_patches = patches
        # Siglip2Processor overrides its image processor with 256, and yields only to the tokenizer's settings.
        encoder.processor.tokenizer.init_kwargs["max_num_patches"] = patches
        return
    has_position_layer = hasattr(getattr(tower, "embeddings", None), "position_embedding")
    if has_position_layer and size == tower.config.image_size:
        return
    if has_position_layer or _has_fixed_grid(tower):  # the others take any size as they are
        _interpolate_positions(tower, size, patches)

    square, resized = {"height": size, "width": size}, size
    if getattr(images, "do_center_crop", False):
        if not has_position_layer:  # the crop keeps its share of the image
            resized = round(size * (images.size.get("shortest_edge") or 0) / images.crop_size["height"])
        images.crop_size = type(images.crop_size)(**square)
    images.size = type(images.size)(**({"shortest_edge": resized} if images.size.get("shortest_edge") else square))


@torch.no_grad()
def _interpolate_positions(tower: Any, size: int, patches: int) -> None:
    embeddings = tower.embeddings
    positions = patches + (hasattr(embeddings, "class_embedding") or hasattr(embeddings, "cls_token"))
    tokens = torch.empty(1, positions, tower.config.hidden_size)
    table = embeddings.interpolate_pos_encoding(tokens, size, size).contiguous()
    tower.config.image_size = size
    if _has_fixed_grid(tower):
        embeddings.position_embeddings = nn.Parameter(table, requires_grad=False)
        embeddings.image_size = embeddings.patch_embeddings.image_size = (size, size)
        embeddings.patch_embeddings.num_patches = patches
    else:
        embeddings.position_embedding = nn.Embedding.from_pretrained(table[0])
        embeddings.position_ids = torch.arange(positions, device=table.device)[None]
        embeddings.image_size, embeddings.num_patches, embeddings.num_positions = size, patches, positions
