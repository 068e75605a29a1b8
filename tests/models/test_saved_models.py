"""Models as other programs save or wrap them: each gives the right result, or is refused before anything is spent."""

import json
import shutil

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from make_open_clip_fixtures import FIXTURES, write_settings
from model_hub import Repo, standing_in
from opacus import GradSampleModule
from peft import LoraConfig, PeftModel, get_peft_model
from releases import card_of, files_in, record_of
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoProcessor, CLIPTextModelWithProjection, CLIPVisionModelWithProjection

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.models.origin import OPEN_CLIP_WEIGHTS as WEIGHTS


def train(model, rows, output, **settings):
    plan = {"noise_multiplier": 1.0, "steps": 2, "batch_size": 12, "declared_units": len(rows), "learning_rate": 0.02}
    return DPTrainer(model, DPConfig(output=output, precision="fp32", **plan | settings), rows).train().model_folder


def inputs_for(folder, texts=("red thing", "a cat")):
    images = [tiny.picture(seed) for seed in range(len(texts))]
    return AutoProcessor.from_pretrained(folder)(images=images, text=list(texts), padding=True, return_tensors="pt")


@torch.no_grad()
def embeddings(model, inputs):
    output = model(**inputs)
    return torch.cat([output.image_embeds, output.text_embeds])


def assert_adapter_fits(base, folder):
    inputs, adapted = inputs_for(folder), PeftModel.from_pretrained(AutoModel.from_pretrained(base), folder / "adapter")
    expected = embeddings(AutoModel.from_pretrained(folder), inputs)
    torch.testing.assert_close(embeddings(adapted, inputs), expected, rtol=0, atol=2e-5)
    assert (embeddings(AutoModel.from_pretrained(base), inputs) - expected).abs().max() > 1e-3


def base_of_adapter(folder):
    stated = json.loads((folder / "adapter/adapter_config.json").read_text())
    return stated["base_model_name_or_path"], stated["revision"]


@pytest.fixture
def open_clip(tmp_path):
    (folder := tmp_path / "open_clip").mkdir()
    write_settings("clip", folder)
    shutil.copy(FIXTURES / "clip.safetensors", folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("kept", ["nothing", "tokenizer_config.json"])
@pytest.mark.parametrize("family", ["clip", "chinese", "altclip", "siglip2", "naflex"])
def test_a_model_without_its_tokenizer_files_is_refused(models, rows, tmp_path, family, kept):
    folder = shutil.copytree(models[family], tmp_path / "base")
    for file in folder.glob("tokenizer*"):
        file.name == kept or file.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        train(folder, rows, tmp_path / "run")
    assert not (tmp_path / "run/private/ledger.json").exists()


def with_old_eos(source, folder, added):
    model, processor = AutoModel.from_pretrained(source), AutoProcessor.from_pretrained(source)
    processor.tokenizer.add_tokens(added)
    model.text_model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    model.config.text_config.eos_token_id, model.config.text_config.vocab_size = 2, len(processor.tokenizer)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def test_an_added_token_does_not_take_the_end_tokens_place(models, rows, tmp_path):
    base, texts = with_old_eos(models["clip"], tmp_path / "base", ["sks"]), ["sks cat", "sks dog"]
    encoder = tiny.load(base)
    assert torch.dist(*encoder.embed("text", encoder.text_inputs(texts))) > 0.01
    folder = train(base, rows, tmp_path / "run")
    assert torch.dist(*embeddings(AutoModel.from_pretrained(folder), inputs_for(folder, texts))[2:]) > 0.01


@pytest.mark.parametrize("added", [[], ["sks"]])
def test_an_old_config_keeps_the_fingerprint_that_stored_runs_have(models, tmp_path, added):
    base = with_old_eos(models["clip"], tmp_path / "base", added)
    as_saved = type(encoder := tiny.load(base))(AutoModel.from_pretrained(base), encoder.processor, "")
    assert encoder.fingerprints() == as_saved.fingerprints()


def test_a_compiled_model_trains_as_the_plain_one(models, rows, tmp_path):
    folder = train(torch.compile(AutoModel.from_pretrained(models["clip"])), rows, tmp_path, tune="lora")
    assert load_file(folder / "model.safetensors").keys() == load_file(models["clip"] / "model.safetensors").keys()
    assert_adapter_fits(models["clip"], folder)


def test_a_folder_from_which_transformers_would_load_an_adapter_is_refused(models, tmp_path):
    folder = shutil.copytree(models["clip"], tmp_path / "base")
    get_peft_model(AutoModel.from_pretrained(folder), LoraConfig(target_modules=["fc1"])).save_pretrained(folder)
    with pytest.raises(UserError, match="plain model"):
        tiny.load(folder)


def test_a_compiled_part_is_refused(models):
    model = AutoModel.from_pretrained(models["clip"])
    adapted = get_peft_model(
        torch.compile(AutoModel.from_pretrained(models["clip"])), LoraConfig(target_modules=["fc1"])
    )
    model.vision_model = torch.compile(model.vision_model)
    for given in (model, adapted):
        with pytest.raises(UserError, match=r"torch\.compile"):
            tiny.load(given)


def test_opacus_hooks_are_refused_until_they_are_removed(models, rows, tmp_path):
    lora = LoraConfig(target_modules=["q_proj"])
    wrapped = GradSampleModule(get_peft_model(AutoModel.from_pretrained(models["clip"]), lora).train())
    for given in (wrapped._module, wrapped):
        with pytest.raises(UserError, match=r"to_standard_module\(\)"):
            train(given, rows, tmp_path)
    assert_adapter_fits(models["clip"], train(wrapped.to_standard_module(), rows, tmp_path))


@pytest.mark.parametrize("library", ["open_clip", "transformers"])
@torch.no_grad()
def test_each_tower_of_an_export_loads_alone(open_clip, models, rows, tmp_path, library):
    with torch.enable_grad():
        folder = train(open_clip if library == "open_clip" else models["clip"], rows, tmp_path / "run")
    inputs = inputs_for(folder)
    images = CLIPVisionModelWithProjection.from_pretrained(folder)(inputs["pixel_values"]).image_embeds
    texts = CLIPTextModelWithProjection.from_pretrained(folder)(inputs["input_ids"]).text_embeds
    alone = torch.nn.functional.normalize(torch.cat([images, texts]))
    torch.testing.assert_close(alone, embeddings(AutoModel.from_pretrained(folder), inputs))


def test_a_checkpoint_of_open_clips_training_loads(cli, open_clip, parquet, tmp_path):
    expected = tiny.load(open_clip).model.state_dict()
    weights = {"_orig_mod.module." + name: tensor for name, tensor in load_file(open_clip / WEIGHTS).items()}
    optimizer = torch.optim.AdamW([torch.zeros(1)]).state_dict()
    torch.save({"epoch": 3, "name": "mine", "state_dict": weights, "optimizer": optimizer}, open_clip / "epoch_3.pt")
    (open_clip / WEIGHTS).unlink()
    save_file(weights, open_clip / "final.safetensors")
    allowing = DPConfig(allow_bin=True)
    for name in ("epoch_3.pt", "", "final.safetensors"):
        torch.testing.assert_close(tiny.load(open_clip / name, how=allowing).model.state_dict(), expected)
        if name != "final.safetensors":
            with pytest.raises(UserError, match="--allow-bin"):
                tiny.load(open_clip / name)
    shutil.copy(open_clip / "epoch_3.pt", open_clip / "epoch_4.pt")
    with pytest.raises(UserError, match=r"several checkpoints.*epoch_4\.pt"):
        tiny.load(open_clip, how=allowing)
    with pytest.raises(UserError, match=r"open_clip_config\.json beside it"):
        tiny.load(shutil.copy(open_clip / "epoch_3.pt", tmp_path), how=allowing)
    flags = ["--data", parquet, "--noise-multiplier", 1, "--steps", 1, "--output", tmp_path / "run"]
    assert cli("train", "--model", open_clip / "epoch_3.pt", "--allow-bin", *flags)[0] == 0
    assert cli("export", tmp_path / "run", "--output", tmp_path / "again")[0] == 0


def test_the_adapter_of_a_converted_model_fits_the_blend_of_zero(cli, open_clip, rows, tmp_path, monkeypatch):
    with standing_in(monkeypatch, tmp_path) as hub:
        hub.repos["org/open-clip"] = Repo(False, [files_in(open_clip)])
        folder = train("org/open-clip", rows, tmp_path / "run")
        assert cli("export", tmp_path / "run", "--blend", 0, "--output", tmp_path / "base")[0] == 0
    assert base_of_adapter(folder) == (None, None) and record_of(folder)["base_model"] == "org/open-clip"
    assert "has no base on the Hub" in card_of(folder)
    assert_adapter_fits(tmp_path / "base", folder)


def test_a_continued_model_names_the_first_base_and_its_adapter_does_not(cli, models, rows, tmp_path, monkeypatch):
    with standing_in(monkeypatch, tmp_path) as hub:
        hub.repos["org/base"] = Repo(False, [files_in(models["clip"]) | {"README.md": b"---\nlicense: mit\n---\n"}])
        first = train("org/base", rows, tmp_path / "first")
    commit, second = record_of(first)["base_model_commit"], train(first, rows, tmp_path / "second")
    third = train(AutoModel.from_pretrained(second), rows, tmp_path / "third")
    assert cli("export", tmp_path / "second", "--model", first, "--output", tmp_path / "again")[0] == 0
    assert base_of_adapter(first) == ("org/base", commit) and "has no base" not in card_of(first)
    for folder in (second, third, tmp_path / "again"):
        card = ModelCard(card_of(folder))
        assert (card.data.base_model, card.data.license) == ("org/base", "mit") and commit in card.text
        assert base_of_adapter(folder) == (None, None) and "an earlier dpclip model" in card.text
        assert str(tmp_path) not in card.content and cli("verify", folder)[0] == 0
