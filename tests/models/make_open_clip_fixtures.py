"""Writes open_clip_fixtures/: tiny random models, with the pixels, tokens and embeddings that open_clip gives.

Run it in an environment of its own. The committed files are from open_clip_torch 4.3.0, timm 1.0.32, torch 2.14.1,
torchvision 0.29.1 and transformers 5.27.1.
"""

import contextlib
import json
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

FIXTURES = Path(__file__).parent / "open_clip_fixtures"
TEXTS = ["a Red  square.", "cat", "a text that is far longer than the context"]
_VIT = {"image_size": 16, "patch_size": 4, "width": 16, "head_width": 4, "layers": 2, "mlp_ratio": 1.5}
_TIMM = {"timm_model_name": "vit_base_patch8_224", "timm_model_pretrained": False, "timm_pool": "", "image_size": 16}
_TIMM |= {"timm_proj": "linear", "timm_model_kwargs": {"img_size": 16, "embed_dim": 12, "depth": 2, "num_heads": 2}}
_CLIP = {"context_length": 16, "vocab_size": 56, "width": 12, "heads": 3, "layers": 2, "hf_tokenizer_name": "."}
_BERT = {"context_length": 16, "hf_model_name": "bert", "hf_tokenizer_name": "bert", "hf_model_pretrained": False}
_BARE = _BERT | {"hf_pooler_type": "cls_last_hidden_state_pooler"}
_SQUASH = {"mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.1], "interpolation": "bilinear", "resize_mode": "squash"}
CASES = {
    "clip": ({"quick_gelu": True, "vision_cfg": _VIT, "text_cfg": _CLIP}, {}),
    "custom_text": ({"custom_text": True, "vision_cfg": _VIT, "text_cfg": _CLIP | {"mlp_ratio": 2}}, _SQUASH),
    "biomed": ({"vision_cfg": _TIMM, "text_cfg": _BARE | {"hf_proj_type": "mlp"}}, {}),
    "bert_linear": ({"vision_cfg": _VIT, "text_cfg": _BARE | {"hf_proj_type": "linear"}}, {}),
    "bert_pooler": (
        {"vision_cfg": _VIT, "text_cfg": _BERT | {"hf_pooler_type": "cls_pooler", "hf_proj_type": "linear"}},
        {},
    ),
}


def pictures():
    draws = np.random.RandomState(0)
    return [Image.fromarray(draws.randint(256, size=(*size, 3), dtype="uint8")) for size in ((32, 48), (40, 20))]


def write_settings(case, folder):
    """All but the weights. The BERT's name is relative to `folder`."""
    model, preprocessing = CASES[case]
    settings = {"model_cfg": {"embed_dim": 8} | model, "preprocess_cfg": preprocessing}
    (folder / "open_clip_config.json").write_text(json.dumps(settings, indent=2))
    letters = string.ascii_lowercase + "."
    if "hf_model_name" in model["text_cfg"]:
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *("##" + letter for letter in letters)]
        shape = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        transformers.BertConfig(vocab_size=60, max_position_embeddings=24, **shape).save_pretrained(folder / "bert")
        tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    else:
        tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = transformers.CLIPTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def main():
    import open_clip

    expected = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write_settings(case, Path(folder))
            torch.manual_seed(0)
            model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{folder}", pretrained_text=False)
            tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(TEXTS)
        for parameter in model.eval().parameters():  # zero biases and unit norms would hide a swapped tensor
            parameter.copy_((parameter + 0.2 * torch.randn_like(parameter)).half())
        save_file(
            {name: tensor.half() for name, tensor in model.state_dict().items()}, FIXTURES / f"{case}.safetensors"
        )
        pixels = torch.stack([preprocess(picture) for picture in pictures()])
        embeddings = {"images": model.encode_image(pixels, True), "texts": model.encode_text(tokens, True)}
        expected |= {
            f"{case}.{key}": value for key, value in (embeddings | {"pixels": pixels, "tokens": tokens}).items()
        }
    save_file(expected, FIXTURES / "expected.safetensors")


if __name__ == "__main__":
    main()
