"""Converted checkpoints against what open_clip itself gave, and what is refused."""

import json
import shutil

import pytest
import torch
from make_open_clip_fixtures import CASES, FIXTURES, TEXTS, pictures, write_settings
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize
from transformers import AutoModel, AutoProcessor

from dpclip import UserError
from dpclip.config.model import LoadingSettings
from dpclip.models.loading import load_encoder
from dpclip.models.origin import OPEN_CLIP_CONFIG as CONFIG
from dpclip.models.origin import OPEN_CLIP_WEIGHTS as WEIGHTS

EXPECTED = load_file(FIXTURES / "expected.safetensors")


def load(name, **how):
    encoder = load_encoder(name, how=LoadingSettings(**how))
    return encoder.model, encoder.processor


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    def write(case, changes=(), tensors=()):
        """`changes` maps dotted keys of the config to values. A tensor of None is left out."""
        monkeypatch.chdir(tmp_path)
        write_settings(case, tmp_path)
        settings = json.loads((tmp_path / CONFIG).read_text())
        for key, value in dict(changes).items():
            *sections, last = key.split(".")
            section = settings if sections == ["preprocess_cfg"] else settings["model_cfg"]
            (section[sections[0]] if sections else section)[last] = value
        (tmp_path / CONFIG).write_text(json.dumps(settings))
        weights = load_file(FIXTURES / f"{case}.safetensors") | dict(tensors)
        save_file({name: tensor for name, tensor in weights.items() if tensor is not None}, tmp_path / WEIGHTS)
        return str(tmp_path)

    return write


@torch.no_grad()
def distance(case, model, processor):
    """The largest difference from open_clip's normalised embeddings."""
    inputs = processor(text=TEXTS, images=pictures(), padding="max_length", truncation=True, return_tensors="pt")
    assert torch.equal(inputs["input_ids"], EXPECTED[f"{case}.tokens"])
    torch.testing.assert_close(inputs["pixel_values"], EXPECTED[f"{case}.pixels"])
    images = model.get_image_features(inputs.pop("pixel_values")).pooler_output
    texts = model.get_text_features(**inputs).pooler_output
    expected = torch.cat([EXPECTED[f"{case}.images"], EXPECTED[f"{case}.texts"]])
    return (normalize(torch.cat([images, texts]).float()) - expected).abs().max()


@pytest.mark.parametrize("case", CASES)
def test_embeds_as_open_clip_does_and_so_does_its_export(case, checkpoint, tmp_path):
    name = checkpoint(case)
    model, processor = load(name)
    assert model.name_or_path == name and not model.training
    assert {(each.dtype, each.requires_grad) for each in model.parameters()} == {(torch.float32, True)}
    assert model.logit_scale == load_file(tmp_path / WEIGHTS)["logit_scale"]
    assert model.config.text_config.max_position_embeddings == 16
    model.save_pretrained("export")
    processor.save_pretrained("export")
    assert not load_encoder("export").is_converted
    for pair in (model, processor), (AutoModel.from_pretrained("export"), AutoProcessor.from_pretrained("export")):
        assert distance(case, *pair) < (1e-4 if case in ("biomed", "bert_linear") else 2e-6)


@pytest.mark.parametrize("case", ["biomed", "bert_linear"])
def test_a_carried_head_stands_low_precision_and_updates(case, checkpoint):
    model, processor = load(checkpoint(case))
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast("cpu", dtype):
            assert distance(case, model, processor) < 0.02
    torch.manual_seed(0)
    inject_adapter_in_model(LoraConfig(target_modules=["query", "key", "value", "attention.output.dense"]), model)
    for parameter in model.parameters():  # as far as noise carries Adam in 100 steps at a rate of 1e-5
        parameter.data += 1e-4 * torch.randn_like(parameter)
    assert distance(case, model, processor) < 0.03


def test_what_changes_no_embedding_is_accepted(checkpoint):
    changes = {"vision_cfg.patch_dropout": 0.5, "vision_cfg.ls_init_value": None, "vision_cfg.timm_proj_bias": False}
    old = {"text.transformer.embeddings.position_ids": torch.arange(24)[None]}
    assert distance("biomed", *load(checkpoint("biomed", changes, old))) < 1e-4


@pytest.mark.parametrize(
    ("case", "key", "value", "named"),
    [
        ("clip", "multimodal_cfg", {"width": 8}, None),
        ("clip", "init_logit_bias", -10, None),
        ("clip", "quick_gelu", "false", None),
        ("clip", "vision_cfg", [], None),
        ("clip", "vision_cfg.layers", [3, 4, 6, 3], None),
        ("clip", "vision_cfg.pool_type", "avg", None),
        ("clip", "vision_cfg.norm_kwargs", {"eps": 1e-6}, None),
        ("clip", "vision_cfg.head_width", 64, "0 heads"),
        ("clip", "vision_cfg.layers", 1, "unexpected: vision_model.encoder.layers.1"),
        ("clip", "vision_cfg.mlp_ratio", 4, "mismatched.*fc1"),
        ("clip", "vision_cfg.timm_model_name", "vit_base_patch16_224", "timm_model_name without"),
        ("clip", "text_cfg.no_causal_mask", True, None),
        ("clip", "text_cfg.tokenizer_kwargs", {"clean": "canonicalize"}, None),
        ("clip", "text_cfg.vocab_size", 57, "end token"),
        ("clip", "preprocess_cfg.resize_mode", "longest", None),
        ("clip", "preprocess_cfg.std", [1, 1, 0], None),
        ("biomed", "vision_cfg.timm_model_name", "vit_base_patch16_siglip_224", None),
        ("biomed", "vision_cfg.timm_model_kwargs", {"act_layer": "relu"}, "act_layer"),
        ("biomed", "vision_cfg.timm_pool", "avg", "timm_pool 'avg'"),
        ("biomed", "text_cfg.hf_pooler_type", "mean_pooler", "mean_pooler"),
        ("biomed", "text_cfg.hf_pooler_type", "cls_pooler", "'cls_pooler' with hf_proj_type 'mlp'"),
        ("biomed", "text_cfg.hf_model_name", "/no/such/folder", "hf_model_name"),
        ("bert_linear", "text_cfg.hf_proj_type", "mlp", "lacks 'text.proj.0.weight'"),
        ("bert_linear", "text_cfg.hf_pooler_type", "cls_pooler", "missing: text_model.pooler"),
        ("bert_pooler", "text_cfg.hf_pooler_type", "cls_last_hidden_state_pooler", "spare tensor text_model.pooler"),
    ],
)
def test_a_setting_is_refused_by_name(case, key, value, named, checkpoint):
    with pytest.raises(UserError, match=named or key):
        load(checkpoint(case, {key: value}))


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("model_type", "roberta", "no BERT"),
        ("hidden_act", "gelu_new", "exact GELU"),
        ("pad_token_id", 1, "pads with another token"),
        ("num_hidden_layers", 1, "spare tensor text_model.encoder.layer.1"),
        ("hidden_size", "16", "hidden_size"),
    ],
)
def test_another_text_tower_is_refused(key, value, named, checkpoint, tmp_path):
    name, file = checkpoint("biomed"), tmp_path / "bert/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    with pytest.raises(UserError, match=named):
        load(name)


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        ("logit_bias", torch.zeros(()), "unexpected: logit_bias"),
        ("visual.transformer.resblocks.0.ls_1.gamma", torch.ones(16), "unexpected.*ls_1.gamma"),
        ("text.ln_final.bias", torch.ones(12), "spare tensor"),
        ("ln_final.bias", None, "missing.*final_layer_norm.bias"),
        ("ln_final.bias", torch.ones(12, dtype=torch.int8), "ln_final.bias, which holds torch.int8"),
    ],
)
def test_every_tensor_is_accounted_for(name, tensor, named, checkpoint):
    with pytest.raises(UserError, match=named):
        load(checkpoint("clip", tensors={name: tensor}))


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        (CONFIG, '{"model_cfg": ', "not readable JSON"),
        (CONFIG, "[]", "the whole file"),
        (CONFIG, "{}", "model_cfg: Field required"),
        (WEIGHTS, "version https://git-lfs", "whole weights"),
        ("tokenizer.json", "{}", "tokenizer .* is unreadable"),
    ],
)
def test_a_damaged_file_is_a_clear_error(file, content, named, checkpoint, tmp_path):
    name = checkpoint("clip")
    (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=named):
        load(name)


def test_a_folder_without_a_tokenizer_takes_the_one_that_it_names(checkpoint, tmp_path):
    name = checkpoint("biomed")
    shutil.move("tokenizer.json", "elsewhere")
    with pytest.raises(UserError, match="has no vocabulary"):
        load(name)
    shutil.move("elsewhere", "bert/tokenizer.json")
    assert distance("biomed", *load(name)) < 1e-4


def test_a_pickle_is_read_on_request_and_for_its_tensors_only(checkpoint, tmp_path):
    name = checkpoint("biomed")
    torch.save(load_file(WEIGHTS), "open_clip_pytorch_model.bin")
    (tmp_path / WEIGHTS).unlink()
    with pytest.raises(UserError, match=r"never opened.*--allow-bin"):
        load(name)
    assert distance("biomed", *load(name, allow_bin=True)) < 1e-4
    for content, fault in (({"epoch": 3}, "no state dict"), ({"path": tmp_path}, "more than tensors")):
        torch.save(content, "open_clip_pytorch_model.bin")
        with pytest.raises(UserError, match=fault):
            load(name, allow_bin=True)


@pytest.mark.parametrize(("case", "tune"), [("clip", "head"), ("biomed", "lora"), ("biomed", "full")])
def test_a_converted_model_trains_and_exports_from_the_command_line(case, tune, checkpoint, cli, parquet):
    name, flags = checkpoint(case), ["--tune", tune, "--steps", 2, "--data", parquet, "--json"]
    status, out, errors = cli("train", "--model", name, "--epsilon", 8, "--output", "run", *flags)
    assert status == 0, errors
    result = json.loads(out)
    for model, scores in ((name, result["base"]), (result["model"], result["tuned"])):
        retrieval = json.loads(cli("eval", "retrieval", "--model", model, "--data", parquet, "--json")[1])["metrics"]
        assert retrieval.items() <= scores.items()
    assert cli("export", "run", "--output", "again")[0] == cli("verify", "again")[0] == 0
