"""Small random vision encoders with the real architectures and processors."""

import torch
import transformers

FAMILIES = ("vit", "dinov2", "swiglu", "resnet", "bottleneck")


def save_model(family, folder):
    """As most checkpoints are: with a classifier on top, and so ViT without a pooler."""
    tower = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
    if family == "vit":
        config = transformers.ViTConfig(**tower, intermediate_size=32, image_size=32, hidden_dropout_prob=0.2)
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    elif family in ("dinov2", "swiglu"):  # its table of positions is for a larger image than it is given
        config = transformers.Dinov2Config(**tower, mlp_ratio=2, image_size=48, use_swiglu_ffn=family == "swiglu")
        processor = transformers.BitImageProcessorPil(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
    else:
        kind = "basic" if family == "resnet" else "bottleneck"
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 2], layer_type=kind)
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config)
    with torch.no_grad():
        for tensor in model.state_dict().values():  # zero biases and unit norms would hide mistakes
            if tensor.is_floating_point():
                tensor += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
