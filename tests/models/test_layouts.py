"""Telling layouts apart, in folders and on the Hub, and sentence-transformers' folders."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from make_open_clip_fixtures import FIXTURES, write_settings
from model_hub import Repo, standing_in
from transformers import AutoModel

from dpclip import UserError
from dpclip.config.model import LoadingSettings
from dpclip.models.loading import load_encoder
from dpclip.models.origin import OPEN_CLIP_WEIGHTS as WEIGHTS
from dpclip.models.origin import locate

OLD = "sentence_transformers.models."
NEW = "sentence_transformers.base.modules.transformer.Transformer"
NORMALIZE = ("1_Normalize", "sentence_transformers.base.modules.normalize.Normalize")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def modular(models, folder):
    def write(*modules, inside="0_CLIPModel"):
        shutil.copytree(models["clip"], folder / inside, dirs_exist_ok=True)
        rows = [{"idx": i, "name": str(i), "path": path, "type": kind} for i, (path, kind) in enumerate(modules)]
        (folder / "modules.json").write_text(json.dumps(rows))
        return str(folder)

    return write


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with standing_in(monkeypatch, tmp_path) as hub:
        yield hub


def publish(hub, folder):
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hub.repos["me/model"] = Repo(False, [files | {"pytorch_model.bin": b"pickle"}])
    return "me/model"


def add_open_clip(folder):
    write_settings("clip", folder)
    shutil.copy(FIXTURES / "clip.safetensors", folder / WEIGHTS)


def same_weights(model, folder):
    torch.testing.assert_close(model.state_dict(), AutoModel.from_pretrained(folder).state_dict(), rtol=0, atol=0)


def test_the_model_in_a_subfolder_loads(modular, models):
    name = modular(("0_CLIPModel", OLD + "CLIPModel"), NORMALIZE)
    encoder = load_encoder(name)
    same_weights(encoder.model, models["clip"])
    assert encoder.model.name_or_path == name and encoder.is_converted


def test_a_model_in_the_root_is_left_to_auto_model(modular, folder):
    assert not load_encoder(modular(("", NEW), NORMALIZE, inside="")).is_converted
    name = modular(("", NEW), ("1_Pooling", OLD + "Pooling"), inside="")
    (folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="its type is 'bert'"):
        load_encoder(name)


def test_a_path_with_no_model_is_a_clear_error(models, folder):
    for name in folder, folder / "absent", models["clip"] / "config.json":
        with pytest.raises(UserError, match="There is no model at"):
            load_encoder(name)


@pytest.mark.parametrize("inside", ["", "0_CLIPModel"])
def test_what_would_change_the_embeddings_is_refused(inside, modular, folder):
    with pytest.raises(UserError, match=r"models\.Dense would change"):
        load_encoder(modular((inside, NEW), NORMALIZE, ("2_Dense", OLD + "Dense"), inside=inside))
    with pytest.raises(UserError, match=r"custom_st\.Transformer"):
        load_encoder(modular((inside, "custom_st.Transformer"), inside=inside))
    (folder / "config_sentence_transformers.json").write_text('{"default_prompt_name": null, "truncate_dim": 4}')
    with pytest.raises(UserError, match="truncate_dim"):
        load_encoder(modular((inside, NEW), inside=inside))


def test_a_module_stays_inside_its_folder(modular, models, folder):
    (folder / "link").symlink_to(models["clip"])
    for path in "../elsewhere", str(models["clip"]), "link":
        with pytest.raises(UserError, match="outside its folder"):
            load_encoder(modular((path, NEW)))


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("modules.json", "[{", "not readable JSON"),
        ("modules.json", "{}", "valid list"),
        ("modules.json", '[{"path": 0}]', "0.path.*0.type"),
        ("0_CLIPModel/config.json", None, "config.json"),
        ("0_CLIPModel/model.safetensors", None, "never opened"),
        ("0_CLIPModel/tokenizer.json", None, "tokenizer"),
        ("0_CLIPModel/processor_config.json", None, "processor"),
    ],
)
def test_a_damaged_or_missing_file_is_a_clear_error(file, content, named, modular, folder):
    name = modular(("0_CLIPModel", NEW))
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(UserError, match=named):
        load_encoder(name)


def test_telling_a_plain_repository_costs_its_listing_and_its_config(hub, models):
    origin = locate(publish(hub, models["clip"]), LoadingSettings())
    assert not origin.model_subfolder() and not origin.is_open_clip()
    assert hub.calls == ["info", "download", "download"]  # HEAD, then GET


@pytest.mark.parametrize("layout", ["modules", "open_clip", "hf-hub:"])
def test_a_repository_loads_and_then_does_offline(layout, hub, modular, folder, monkeypatch):
    if layout == "modules":
        modular(("0_CLIPModel", OLD + "CLIPModel"))
    else:
        add_open_clip(folder)
        (folder / "config.json").write_text('{"architecture": "vit_base_patch32_clip_224"}')  # timm's
        (folder / "model.safetensors").write_text("timm's")
    name = ("hf-hub:" if layout == "hf-hub:" else "") + publish(hub, folder)
    online = load_encoder(name).model
    assert not any(b"pytorch_model.bin" in request for request in hub.received)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.calls.clear()
    offline = load_encoder(name).model
    torch.testing.assert_close(online.state_dict(), offline.state_dict())
    assert offline.name_or_path == name.removeprefix("hf-hub:") and not hub.calls


def test_of_two_layouts_that_of_transformers_wins_if_it_has_safetensors(hub, models, folder, monkeypatch):
    add_open_clip(folder)
    shutil.copytree(models["clip"], folder, dirs_exist_ok=True)
    name = publish(hub, folder)
    for given in name, folder, f"hf-hub:{name}":
        same_weights(load_encoder(given).model, models["clip"])
    assert not any(WEIGHTS.encode() in request for request in hub.received)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    same_weights(load_encoder(name).model, models["clip"])
    (folder / "model.safetensors").unlink()
    add_open_clip(folder)
    assert load_encoder(folder).model.config.projection_dim == 8


@pytest.mark.parametrize("name", ["me/absent", "hf-hub:me/absent"])
def test_a_name_that_is_not_there_is_a_clear_error(hub, name):
    with pytest.raises(UserError, match="could not be fetched"):
        load_encoder(name)
    assert hub.calls == ["info"]
