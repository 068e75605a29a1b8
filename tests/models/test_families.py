"""A model family is one row of the table."""

import ast
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import dpclip
from dpclip import DPConfig, DPTrainer
from dpclip.models.families import FAMILIES, Family


def test_every_family_has_a_tiny_model(models, vision_models):
    folders = [*models.values(), *vision_models.values()]
    assert {transformers.AutoConfig.from_pretrained(folder).model_type for folder in folders} == set(FAMILIES)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_a_row_gives_the_models_own_text_embeddings(models, family):
    encoder, captions = tiny.load(models[family]), ["a", "a longer one"]
    inputs = encoder.processor.tokenizer(captions, padding="max_length", return_tensors="pt")
    expected = encoder.model.get_text_features(**inputs, return_dict=True).pooler_output
    torch.testing.assert_close(encoder.embed("text", encoder.text_inputs(captions)), expected, rtol=0, atol=1e-5)


def test_no_code_compares_with_a_familys_name():
    for path in Path(dpclip.__file__).parent.rglob("*.py"):
        comparisons = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Compare)]
        constants = {node.value for one in comparisons for node in ast.walk(one) if isinstance(node, ast.Constant)}
        assert not constants & set(FAMILIES), path


def test_a_new_row_is_enough_to_train_and_export(monkeypatch, rows, tmp_path):
    monkeypatch.setitem(FAMILIES, "convnext", Family("ConvNeXt"))
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=1.0)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "base")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(tmp_path / "base")
    settings = {"method": "gcl", "tune": "full", "noise_multiplier": 1.0, "steps": 1, "declared_units": len(rows)}
    result = DPTrainer(tmp_path / "base", DPConfig(output=tmp_path / "run", **settings), rows).train()
    base, tuned = (tiny.load(folder) for folder in (tmp_path / "base", result.model_folder))
    inputs = base.image_inputs([tiny.picture(0)])
    assert not torch.equal(base.embed("image", inputs), tuned.embed("image", inputs))
