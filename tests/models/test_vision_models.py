"""Loading vision encoders."""

import shutil

import pytest
import tiny
import tiny_vision
import torch
import transformers
from safetensors.torch import load_file

from dpclip import UserError

PICTURES = [tiny.picture(seed) for seed in range(3)]


def embed(encoder):
    return encoder.embed("image", encoder.image_inputs(PICTURES))


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_an_embedding_is_what_the_checkpoints_classifier_reads(vision_models, family):
    encoder, seen = tiny.load(vision_models[family]), []
    whole = transformers.AutoModelForImageClassification.from_pretrained(vision_models[family])
    whole.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    whole(**encoder.image_inputs(PICTURES))
    torch.testing.assert_close(embed(encoder), seen[0].flatten(1)[:, : encoder.width])


def test_a_random_pooler_is_dropped_from_a_model_object(vision_models):
    encoder = tiny.load(transformers.AutoModel.from_pretrained(vision_models["vit"]).bfloat16())
    assert not any("pooler" in name for name in encoder.model.state_dict())
    assert embed(encoder).dtype == torch.float32


@pytest.mark.parametrize("family", ["vit", "dinov2", "resnet"])
def test_an_image_size_is_saved_with_the_model(vision_models, family, tmp_path):
    encoder = tiny.load(vision_models[family], image_size=16)
    encoder.model.save_pretrained(tmp_path)
    encoder.processor.save_pretrained(tmp_path)
    again = tiny.load(tmp_path)
    assert again.input_size == (16, 16)
    torch.testing.assert_close(embed(again), embed(encoder))


def test_a_model_with_two_towers_loads_as_one(models):
    assert tiny.load(models["clip"]).sides == ("image", "text")


def test_what_cannot_be_used_is_refused(vision_models, tmp_path):
    pickled = shutil.copytree(vision_models["resnet"], tmp_path / "pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    transformers.ConvNextConfig().save_pretrained(tmp_path / "other")
    vit = vision_models["vit"]
    for arguments, message in [
        ((pickled,), "never opened"),
        ((tmp_path / "other",), "its type is 'convnext'"),
        ((transformers.AutoModelForImageClassification.from_pretrained(vit),), "plain model"),
        ((vit, None, 20), "multiple of this model's patch size"),
        ((vit, transformers.ViTImageProcessorPil()), "224 × 224"),
        ((vit, transformers.ViTImageProcessorPil(do_resize=False)), "one size"),
    ]:
        with pytest.raises(UserError, match=message):
            tiny.load(*arguments)
