"""Small random models with the real architectures and processors, and small data sets."""

import io
import json
import string
from functools import partial

import numpy as np
import sentencepiece
import torch
import transformers
from datasets import ClassLabel, Dataset, Features, Value
from datasets import Image as ImageFeature
from PIL import Image

from dpclip import DPConfig
from dpclip.data.records import Records
from dpclip.data.table import Table
from dpclip.models.loading import load_encoder
from dpclip.training.engine import Engine
from dpclip.utils.launch import start_accelerator

FAMILIES = (
    "clip",
    "siglip",
    "siglip2",
    "naflex",
    "metaclip2",
    "chinese",
    "altclip",
    "align",
    "vit-bert",
    "dino-roberta",
)
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (230, 220, 30)}
CHARACTERS = string.ascii_letters + string.digits + "."
load = partial(load_encoder, any_kind=True)
_LIKE_CLIP = {
    "clip": ("CLIPConfig", "CLIPProcessor", "CLIPImageProcessorPil"),
    "metaclip2": ("MetaClip2Config", "CLIPProcessor", "CLIPImageProcessorPil"),
    "chinese": ("ChineseCLIPConfig", "ChineseCLIPProcessor", "ChineseCLIPImageProcessorPil"),
    "altclip": ("AltCLIPConfig", "AltCLIPProcessor", "CLIPImageProcessorPil"),
}


def save_model(family, folder, **text_settings):
    folder.mkdir(parents=True)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokenizer = _tokenizer(family, folder)
    text = tower | {"vocab_size": len(tokenizer), "max_position_embeddings": 24, "bos_token_id": None}
    text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id} | text_settings
    vision, square = tower | {"patch_size": 8, "image_size": 32}, {"height": 32, "width": 32}
    cropped = {"size": {"shortest_edge": 32}, "crop_size": square}
    if family in _LIKE_CLIP:
        config_class, processor_class, images = (getattr(transformers, name) for name in _LIKE_CLIP[family])
        config = config_class(
            text_config=text | ({"project_dim": 24} if family == "altclip" else {}),
            vision_config=vision,
            projection_dim=16,
        )
        processor = processor_class(images(**cropped), tokenizer)
    elif family == "align":
        blocks = {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2]}
        blocks |= {"num_block_repeats": [1, 2], "expand_ratios": [1, 2], "depthwise_padding": [], "hidden_dim": 24}
        vision = blocks | {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 32}
        config = transformers.AlignConfig(text_config=text, vision_config=vision, projection_dim=24)
        config.initializer_range = config.vision_config.initializer_range = 0.2
        processor = transformers.AlignProcessor(transformers.EfficientNetImageProcessorPil(size=square), tokenizer)
    elif family in ("vit-bert", "dino-roberta"):
        if family == "vit-bert":
            towers = transformers.ViTConfig(**vision), transformers.BertConfig(**text)
        else:  # its table of positions is for a larger image than it is given
            towers = transformers.Dinov2Config(**vision | {"image_size": 48}), transformers.XLMRobertaConfig(**text)
        config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(*towers, projection_dim=16)
        processor = transformers.VisionTextDualEncoderProcessor(transformers.BitImageProcessorPil(**cropped), tokenizer)
    elif family == "naflex":
        vision = tower | {"patch_size": 16, "num_patches": 16}
        config = transformers.Siglip2Config(text_config=text, vision_config=vision)
        tokenizer.init_kwargs["max_num_patches"] = 12
        processor = transformers.Siglip2Processor(transformers.Siglip2ImageProcessorPil(max_num_patches=12), tokenizer)
    else:
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        processor = transformers.SiglipProcessor(transformers.SiglipImageProcessorPil(size=square), tokenizer)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # zero biases and unit norms would hide mistakes
            parameter += 0.03 * torch.randn_like(parameter)
        model.temperature.fill_(0.1) if family == "align" else model.logit_scale.fill_(2.3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _tokenizer(family, folder):
    if family == "clip":
        tokens = [*CHARACTERS, *(c + "</w>" for c in CHARACTERS), "<|startoftext|>", "<|endoftext|>"]
        return transformers.CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    if family in ("chinese", "align", "vit-bert"):
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *("##" + c for c in CHARACTERS)]
        return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}, do_lower_case=False)
    if family in ("metaclip2", "altclip", "dino-roberta"):
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *CHARACTERS, "<mask>"]
        return transformers.XLMRobertaTokenizer(vocab=[(token, 0.0) for token in tokens])
    if family == "siglip":
        with (folder / "spiece.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([CHARACTERS]), model_writer=file, model_type="char", vocab_size=67, minloglevel=2
            )
        return transformers.SiglipTokenizer(str(folder / "spiece.model"), model_input_names=["input_ids"])
    vocab = {token: i for i, token in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *CHARACTERS])}
    if family == "siglip2":
        return transformers.GemmaTokenizer(vocab=vocab, merges=[], model_input_names=["input_ids"])
    return transformers.Siglip2Tokenizer(vocab=vocab, merges=[])  # this one returns an attention mask


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def picture(seed):
    """A noisy patch of one colour, of its own size."""
    random = np.random.default_rng(seed)
    colour = list(COLOURS.values())[seed % len(COLOURS)]
    pixels = random.normal(colour, 60, (*random.integers(20, 60, 2), 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def dataset(count, start=0):
    seeds = range(start, start + count)
    columns = {
        "image": [{"bytes": png(picture(seed)), "path": None} for seed in seeds],
        "caption": [f"{list(COLOURS)[seed % len(COLOURS)]} Thing {seed}" for seed in seeds],
        "colour": [seed % len(COLOURS) for seed in seeds],
    }
    features = Features(image=ImageFeature(), caption=Value("string"), colour=ClassLabel(names=list(COLOURS)))
    return Dataset.from_dict(columns, features)


def records(rows, **settings):
    return Records(Table(rows), DPConfig(**settings))


def engine(model, rows, run_cache=None, **settings):
    """An engine a little way into training: at the start, half of LoRA's gradients are zero."""
    config = DPConfig(**{"method": "gcl", "noise_multiplier": 1.0, "precision": "fp32", "insecure_seed": 0} | settings)
    encoder = load(model, image_size=config.image_size)
    result = Engine(encoder, Records(Table(rows), config), config, start_accelerator(), run_cache)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in result.objective.parameters:
            parameter += 0.03 * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return result


def scale_pixels(monkeypatch, engine, factors):
    """By unit, as the model gets them: on the fast path and the plain one."""
    finished = engine.feed.decoder.finished

    def scaled(pairs, decoded):
        inputs = finished(pairs, decoded)
        own = torch.tensor([factors.get(pair.unit, 1.0) for pair in pairs for _ in range(1 + len(pair.views))])
        return inputs | {"pixel_values": (inputs["pixel_values"].movedim(0, -1) * own).movedim(-1, 0)}

    monkeypatch.setattr(engine.feed.decoder, "finished", scaled)


def terms_of(engine, sizes):
    """The first units' pairs, dealt into terms of these sizes."""
    units = iter(range(len(engine.units)))
    return [[pair for _ in range(size) for pair in engine.units.draw_pairs(next(units))] for size in sizes]


def model_inputs(encoder, columns):
    inputs = encoder.image_inputs(columns["image"]) | encoder.text_inputs(columns["caption"])
    return {name: tensor.to(encoder.device) for name, tensor in inputs.items()}


def distinct(inputs):
    """How many of a pass's inputs are no dummies."""
    return len(next(iter(inputs.values())).unique(dim=0))


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double().cpu()


def coco_rows(seeds):
    """The schema of COCO on the Hub: one row a caption, with the image repeated."""
    rows = [
        {
            "image": {"bytes": png(picture(seed)), "path": None},
            "filename": f"COCO_{seed}.jpg",
            "cocoid": seed,
            "caption": f"view {number} of thing {seed}",
        }
        for seed in seeds
        for number in range(3)
    ]
    return Dataset.from_list(rows).cast_column("image", ImageFeature())


def save_official_coco(folder, splits):
    """`splits` maps a name such as "train2017" to its image ids. Each image has two captions."""
    (folder / "annotations").mkdir(parents=True)
    for split, ids in splits.items():
        (folder / split).mkdir()
        for image_id in ids:
            picture(image_id).save(folder / split / f"{image_id}.png")
        captions = [(image_id, f"view {number} of thing {image_id}") for number in range(2) for image_id in ids]
        document = {
            "images": [{"id": image_id, "file_name": f"{image_id}.png"} for image_id in ids],
            "annotations": [{"id": i, "image_id": owner, "caption": text} for i, (owner, text) in enumerate(captions)],
        }
        (folder / f"annotations/captions_{split}.json").write_text(json.dumps(document))
    return folder
