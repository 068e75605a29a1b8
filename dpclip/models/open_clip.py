"""Converting open_clip's checkpoints to stock transformers models. Whatever is not understood is refused by name."""

import re
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from PIL.Image import Resampling
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from safetensors.torch import load_file
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from dpclip.models.origin import OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS, Origin
from dpclip.utils.errors import UserError, explaining
from dpclip.utils.hub import download_failure

_BIN = "open_clip_pytorch_model.bin"
_SCOPE = "Of open_clip's models, use its ViT with CLIP's text tower, or its or timm's plain ViT with a BERT."
_Tensors = dict[str, torch.Tensor]

# Applied in turn. The results are the names in files, which outlast those of modules. Braces mark stacked tensors.
_RENAMES = {
    r"^visual\.(proj|head\.proj\.weight)$": "visual_projection.weight",
    r"^(text\.)?(text_projection|proj\.weight)$": "text_projection.weight",
    r"^visual\.conv1": "vision_model.embeddings.patch_embedding",
    r"^visual\.class_embedding": "vision_model.embeddings.class_embedding",
    r"^visual\.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    r"^visual\.ln_pre": "vision_model.pre_layrnorm",
    r"^visual\.ln_post": "vision_model.post_layernorm",
    r"^visual\.transformer\.resblocks": "vision_model.encoder.layers",
    r"^(text\.)?token_embedding": "text_model.embeddings.token_embedding",
    r"^(text\.)?positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^(text\.)?ln_final": "text_model.final_layer_norm",
    r"^(text\.)?transformer\.resblocks": "text_model.encoder.layers",
    r"\.ln_(\d)\.": r".layer_norm\1.",
    r"\.attn\.in_proj_": ".self_attn.{q,k,v}_proj.",
    r"\.attn\.out_proj": ".self_attn.out_proj",
    r"\.c_fc": ".fc1",
    r"\.c_proj": ".fc2",
    r"^text\.transformer": "text_model",
    r"^visual\.trunk\.cls_token": "vision_model.embeddings.cls_token",
    r"^visual\.trunk\.pos_embed": "vision_model.embeddings.position_embeddings",
    r"^visual\.trunk\.patch_embed\.proj": "vision_model.embeddings.patch_embeddings.projection",
    r"^visual\.trunk\.norm\.": "vision_model.layernorm.",
    r"(trunk.*)\.norm1": r"\1.layernorm_before",
    r"(trunk.*)\.norm2": r"\1.layernorm_after",
    r"(trunk.*)\.attn\.qkv": r"\1.attention.attention.{query,key,value}",
    r"(trunk.*)\.attn\.proj": r"\1.attention.output.dense",
    r"(trunk.*)\.mlp\.fc1": r"\1.intermediate.dense",
    r"(trunk.*)\.mlp\.fc2": r"\1.output.dense",
    r"^visual\.trunk\.blocks": "vision_model.encoder.layer",
}
_TIMM_SIZES = {"tiny": (192, 12, 3), "small": (384, 12, 6), "base": (768, 12, 12), "large": (1024, 24, 16)}
_TIMM_NAME = rf"^vit_({'|'.join(_TIMM_SIZES)})_patch(8|14|16|32)_\d+(\.\w+)?$"
# Keys that have no effect on an embedding, and options that have none while they are off.
_INERT = (
    r"(timm|hf)_model_pretrained|(timm|patch)_drop\w*|output_(tokens|dict)|custom_text|init_logit_scale|size|fill_color"
)
_OFF = r"ls_init_value|attentional_pool|no_(ln_pre|causal_mask)|(act|norm|tokenizer)_kwargs|embed_cls|(timm_)?proj_bias"
# tanh bends by the square of their product. Smaller ones would leave weights that an update overwhelms.
_NORM_SCALE, _POOLER_SCALE = 0.02, 0.5
_HEAD_GAIN = 32.0  # drowns what rounding and training leave of a cancelled residual, and stays within float16


class _Section(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """A part of open_clip_config.json, with open_clip's defaults."""

    @model_validator(mode="before")
    @classmethod
    def _without_harmless_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if not re.fullmatch(_INERT if v else f"{_INERT}|{_OFF}", k)}


class _Vision(_Section):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    width: PositiveInt = 768
    layers: PositiveInt = 12
    head_width: PositiveInt = 64
    mlp_ratio: PositiveFloat = 4.0
    pool_type: Literal["tok"] = "tok"
    timm_model_name: str | None = Field(default=None, pattern=_TIMM_NAME)
    timm_model_kwargs: dict[Literal["embed_dim", "depth", "num_heads", "img_size"], PositiveInt] | None = None
    timm_pool: str = "avg"
    timm_proj: Literal["linear"] = "linear"


class _Text(_Section):
    context_length: PositiveInt = 77
    vocab_size: PositiveInt = 49408
    width: PositiveInt = 512
    layers: PositiveInt = 12
    heads: PositiveInt = 8
    mlp_ratio: PositiveFloat = 4.0
    pool_type: Literal["argmax"] = "argmax"
    hf_model_name: str | None = None
    hf_tokenizer_name: str | None = None
    hf_pooler_type: str = "mean_pooler"
    hf_proj_type: Literal["linear", "mlp"] = "mlp"


class _Model(_Section):
    embed_dim: PositiveInt
    quick_gelu: bool = False
    vision_cfg: _Vision
    text_cfg: _Text


class _Preprocessing(_Section):
    mean: list[float] = Field(default=OPENAI_CLIP_MEAN, min_length=3, max_length=3)
    std: list[PositiveFloat] = Field(default=OPENAI_CLIP_STD, min_length=3, max_length=3)
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    resize_mode: Literal["shortest", "squash"] = "shortest"
    mode: Literal["RGB"] = "RGB"


class _Settings(_Section):
    model_cfg: _Model
    preprocess_cfg: _Preprocessing = _Preprocessing()


def load(origin: Origin) -> tuple[Any, Any]:
    """Return a float32 transformers model and its processor, which embed as open_clip's checkpoint does."""
    settings = origin.read_json(origin.fetch() / OPEN_CLIP_CONFIG, _Settings, _SCOPE)
    file = _weights_file(origin)
    tensors = _renamed(load_file(file) if file.suffix == ".safetensors" else _unpickled(file))
    config, processor = _convert(tensors, file.parent, settings)
    model, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for kind in ("unexpected", "missing", "mismatched"):
        if keys := report[f"{kind}_keys"]:
            raise UserError(f"{file} does not fit its config ({kind}: {min(keys)}). Use files of one model.")
    return model, processor


def _weights_file(origin: Origin) -> Path:
    """The file that was named, else the one that open_clip publishes, else the only one that its training left."""
    file = origin.checkpoint
    if not file and origin.folder and not origin.has(OPEN_CLIP_WEIGHTS, _BIN):
        checkpoints = list(origin.folder.glob("*.pt"))
        file = max(checkpoints, default=None)
        if len(checkpoints) > 1:
            raise UserError(f"{origin.name} has several checkpoints. Give --model one of them, as in {file}.")
    if file:
        if file.suffix != ".safetensors":
            origin.fetch_weights((), (file.name,))  # refuses, unless a pickle is allowed
        return file
    folder, is_safe = origin.fetch_weights((OPEN_CLIP_WEIGHTS,), (_BIN,))
    return folder / (OPEN_CLIP_WEIGHTS if is_safe else _BIN)


def _unpickled(file: Path) -> _Tensors:
    found = torch.load(file, "cpu", weights_only=True)
    found = found.get("state_dict", found) if isinstance(found, dict) else found  # beside an epoch and an optimizer
    if not (isinstance(found, dict) and all(map(torch.is_tensor, found.values()))):
        raise UserError(f"{file} is no state dict, and has none under 'state_dict'. Save the model's own.")
    return found


def _convert(tensors: _Tensors, folder: Path, settings: _Settings) -> tuple[Any, Any]:
    """Return the config and the processor, and change `tensors` in place to fit that config."""
    model, pixels = settings.model_cfg, settings.preprocess_cfg
    vision, text = model.vision_cfg, model.text_cfg
    activation = "quick_gelu" if model.quick_gelu else "gelu"
    _require(text.hf_model_name or not vision.timm_model_name, "timm_model_name without hf_model_name")
    tokenizer = _tokenizer(folder, text)
    square = {"height": vision.image_size, "width": vision.image_size}
    images = transformers.CLIPImageProcessorPil(
        size=square if pixels.resize_mode == "squash" else {"shortest_edge": vision.image_size},
        crop_size=square,
        resample=Resampling[pixels.interpolation.upper()],
        image_mean=pixels.mean,
        image_std=pixels.std,
    )
    shared = {"vision_config": _vision_tower(vision, activation, tensors).to_dict(), "projection_dim": model.embed_dim}
    if text.hf_model_name:
        config = transformers.VisionTextDualEncoderConfig(text_config=_bert(text, tokenizer, tensors), **shared)
        return config, transformers.VisionTextDualEncoderProcessor(images, tokenizer)
    # open_clip pools at the highest token, and transformers at the end token.
    _require(tokenizer.eos_token_id == text.vocab_size - 1, "a tokenizer whose end token is not the last of vocab_size")
    tower = _shape(text.width, text.layers, text.heads, text.mlp_ratio) | {"hidden_act": activation}
    tower |= {"vocab_size": text.vocab_size, "max_position_embeddings": text.context_length}
    tower |= {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return transformers.CLIPConfig(text_config=tower, **shared), transformers.CLIPProcessor(images, tokenizer)


def _require(supported: object, what: str) -> None:
    if not supported:
        raise UserError(f"dpclip cannot convert {what}. {_SCOPE}")


def _add(tensors: _Tensors, more: _Tensors) -> None:
    for name, tensor in more.items():
        _require(name not in tensors, f"the spare tensor {name}")
        tensors[name] = tensor.float().contiguous()


def _renamed(source: _Tensors) -> _Tensors:
    tensors: _Tensors = {}
    for saved_name, tensor in source.items():
        name = re.sub(r"^(module\.|_orig_mod\.)+", "", saved_name)  # of DistributedDataParallel and torch.compile
        if name == "text.transformer.embeddings.position_ids":  # 0, 1, 2 ..., which old versions saved
            continue
        _require(tensor.is_floating_point(), f"{name}, which holds {tensor.dtype}")
        tensor = tensor.t() if name.endswith(("visual.proj", "text_projection")) else tensor
        for old, new in _RENAMES.items():
            name = re.sub(old, new, name)
        if stacked := re.fullmatch(r"(.*){(.*)}(.*)", name):
            parts = zip(stacked[2].split(","), tensor.tensor_split(3), strict=True)
            _add(tensors, {stacked[1] + letter + stacked[3]: part.clone() for letter, part in parts})
        else:
            _add(tensors, {name: tensor})
    return tensors


def _tokenizer(folder: Path, text: _Text) -> Any:
    own = any((folder / file).is_file() for file in ("tokenizer.json", "vocab.json", "vocab.txt"))
    source = str(folder) if own else text.hf_tokenizer_name or "openai/clip-vit-base-patch32"
    kind = transformers.AutoTokenizer if text.hf_tokenizer_name else transformers.CLIPTokenizer
    # the tokenizers' errors have no class of their own
    with explaining(Exception, f"The tokenizer {source} is unreadable", "Put it by the weights."):
        return kind.from_pretrained(source, model_max_length=text.context_length, trust_remote_code=False)


def _shape(width: int, layers: int, heads: int, mlp_ratio: float = 4.0) -> dict[str, Any]:
    _require(heads and width % heads == 0, f"a width of {width} with {heads} heads")
    sizes = {"hidden_size": width, "intermediate_size": int(width * mlp_ratio)}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads}


def _dense(name: str, weight: torch.Tensor) -> _Tensors:
    return {f"{name}.weight": weight, f"{name}.bias": torch.zeros(len(weight))}


def _vision_tower(vision: _Vision, activation: str, tensors: _Tensors) -> Any:
    if not (timm := re.match(_TIMM_NAME, vision.timm_model_name or "")):
        shape = _shape(vision.width, vision.layers, vision.width // vision.head_width, vision.mlp_ratio)
        shape |= {"image_size": vision.image_size, "patch_size": vision.patch_size}
        return transformers.CLIPVisionConfig(**shape, hidden_act=activation)
    _require(vision.timm_pool in ("", "token"), f"timm_pool {vision.timm_pool!r}")
    (width, layers, heads), given = _TIMM_SIZES[timm[1]], vision.timm_model_kwargs or {}
    shape = _shape(given.get("embed_dim", width), given.get("depth", layers), given.get("num_heads", heads))
    _add(tensors, _dense("vision_model.pooler.dense", torch.eye(shape["hidden_size"])))  # timm has no pooler
    shape |= {"image_size": vision.image_size, "patch_size": int(timm[2])}
    return transformers.ViTConfig(**shape, layer_norm_eps=1e-6, pooler_act="linear")


def _bert(text: _Text, tokenizer: Any, tensors: _Tensors) -> dict[str, Any]:
    try:
        given = transformers.PreTrainedConfig.get_config_dict(text.hf_model_name)[0]
    except OSError as error:
        failure = download_failure("model", str(text.hf_model_name), error)
        raise UserError(f"The checkpoint needs the config.json of the BERT in hf_model_name. {failure}") from error
    _require(given.get("model_type") == "bert", f"hf_model_name {text.hf_model_name!r}, which has no BERT's config")
    bert = transformers.BertConfig.from_dict(given)
    _require(tokenizer.pad_token_id == bert.pad_token_id, "a tokenizer that pads with another token than its BERT")
    # The model's own length then tells every reader where open_clip cuts a text.
    tokenizer.model_max_length = bert.max_position_embeddings = min(bert.max_position_embeddings, text.context_length)
    positions = "text_model.embeddings.position_embeddings.weight"
    tensors[positions] = tensors[positions][: text.context_length].clone()
    if (text.hf_pooler_type, text.hf_proj_type) != ("cls_pooler", "linear"):
        head = f"hf_pooler_type {text.hf_pooler_type!r} with hf_proj_type {text.hf_proj_type!r}"
        _require(text.hf_pooler_type == "cls_last_hidden_state_pooler", head)
        _carry_head(bert, text.hf_proj_type == "mlp", tensors)
    return bert.to_dict()


def _carry_head(bert: Any, mlp: bool, tensors: _Tensors) -> None:
    """Express a head on the bare class token through BERT's dense-tanh pooler, up to the embedding's length.

    The last norm shrinks its output to where tanh is straight, and the pooler is a rotation, which spreads outliers
    and which the projection undoes. The first half of a Linear-GELU-Linear head becomes one more layer, whose attention
    is zero, and whose feed-forward part also cancels its own residual, as GELU(-x) - GELU(x) = -x.
    """
    width, layer = bert.hidden_size, f"text_model.encoder.layer.{bert.num_hidden_layers - 1}"
    draws = torch.randn(width, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    draws[:, 0] = 1  # so that the other columns have a mean of zero, and a norm only rescales their sums
    rotation = torch.linalg.qr(draws).Q
    if mlp:
        first, second = tensors.pop("text.proj.0.weight"), tensors.pop("text.proj.2.weight")
        spare = bert.intermediate_size - 2 * width - len(first)
        fits = spare >= 0 and len(first) < width and bert.hidden_act == "gelu"
        _require(fits, "hf_proj_type 'mlp' on this BERT, which is too narrow for embed_dim or has no exact GELU")
        last, layer = layer, f"text_model.encoder.layer.{bert.num_hidden_layers}"
        bert.num_hidden_layers += 1
        eye, ones, basis = torch.eye(width), torch.ones(width), rotation[:, 1 : len(first) + 1]
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            _add(tensors, _dense(f"{layer}.attention.{part}", torch.zeros(width, width)))
        for part in ("weight", "bias"):  # a norm leaves a normalised input as it is
            tensors[f"{layer}.attention.output.LayerNorm.{part}"] = tensors.pop(f"{last}.output.LayerNorm.{part}")
        into = torch.cat([first, eye, -eye, torch.zeros(spare, width)])
        out = torch.cat([_HEAD_GAIN * basis, -eye, eye, torch.zeros(width, spare)], dim=1)
        _add(tensors, _dense(f"{layer}.intermediate.dense", into) | _dense(f"{layer}.output.dense", out))
        _add(tensors, _dense(f"{last}.output.LayerNorm", ones) | _dense(f"{layer}.output.LayerNorm", ones.clone()))
        _add(tensors, {"text_projection.weight": second.double() @ basis.T})
    for part in ("weight", "bias"):
        tensors[f"{layer}.output.LayerNorm.{part}"] = _NORM_SCALE * tensors[f"{layer}.output.LayerNorm.{part}"]
    _add(tensors, _dense("text_model.pooler.dense", _POOLER_SCALE * rotation))
    tensors["text_projection.weight"] = (tensors["text_projection.weight"].double() @ rotation.T).float()
