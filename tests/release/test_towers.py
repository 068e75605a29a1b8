"""What a release says of its towers is what its embeddings and fingerprints show."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from releases import card_of, record_of, train_on
from safetensors.torch import load_file, save_file

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.config.commands import PrototypeConfig
from dpclip.prototypes import build_prototypes
from dpclip.release.verify import verify

pytestmark = pytest.mark.usefixtures("no_dry_run")
VALID, AGAIN = "an index of {0} embeddings stays valid", "embed all {0}s again"
SINCE_FIRST, OFFER = "towers_changed_since_first_base", "--freeze image keeps"


@pytest.fixture(scope="module")
def models(models, tmp_path_factory):
    """With a −0 in each matrix, as OpenAI's CLIP has in some. Adding 0 to that changes its bits."""
    folder = tmp_path_factory.mktemp("signed")
    for family in ("clip", "siglip"):
        tensors = load_file(file := shutil.copytree(models[family], folder / family) / "model.safetensors")
        for tensor in (tensor for tensor in tensors.values() if tensor.dim() == 2):
            tensor[0, 0] = -0.0
        save_file(tensors, file, {"format": "pt"})
    return {family: folder / family for family in ("clip", "siglip")}


@torch.no_grad()
def differing(base, export):
    """The towers whose embeddings differ in any bit. Every other one must have its fingerprint too."""
    encoders, rows = [tiny.load(folder) for folder in (base, export)], tiny.dataset(4)[:]
    found = set()
    for side in encoders[0].sides:
        inputs = [own.image_inputs(rows["image"]) if side == "image" else own.text_inputs(["a b"]) for own in encoders]
        if torch.equal(*(own.embed(side, x) for own, x in zip(encoders, inputs, strict=True))):
            assert len({own.fingerprints()[side] for own in encoders}) == 1
        else:
            found.add(side)
    return found


def assert_changed(base, folder, *sides):
    stated, card = record_of(folder), card_of(folder)
    assert differing(base, folder) == set(sides) == {side for side, own in stated["towers_changed"].items() if own}
    [line] = [line for line in card.splitlines() if "this run started from:" in line]
    for side, changed in stated["towers_changed"].items():
        assert (AGAIN.format(side) in line, VALID.format(side) in line) == (changed, not changed)


@pytest.mark.parametrize(
    ("family", "method", "tune"),
    [
        ("clip", "moments", "head"),
        ("siglip", "moments", "head"),
        ("clip", "anchored", "lora+head"),
        ("siglip", "anchored", "full"),
        ("clip", "gcl", "lora"),
        ("siglip", "gcl", "lora+head"),
        ("clip", "batch", "full"),
        ("siglip", "logit", "lora"),
        ("clip", "nonprivate", "head"),
    ],
)
def test_freeze_image_keeps_that_tower_bit_for_bit(trainer, models, family, method, tune):
    noise = {"nonprivate": None, "moments": 0.01}.get(method, 1.0)
    result = trainer(family, method=method, tune=tune, freeze="image", noise_multiplier=noise).train()
    assert_changed(models[family], result.model_folder, "text")
    assert VALID.format("image") in str(result) and OFFER not in str(result)


@pytest.mark.parametrize(
    ("family", "settings", "changed"),
    [
        ("clip", {"method": "moments", "noise_multiplier": 0.01}, ["image", "text"]),
        ("clip", {"method": "moments", "noise_multiplier": 1.0}, ["text"]),  # too weak for two maps
        ("siglip", {"method": "moments", "noise_multiplier": 0.01}, ["text"]),
        ("siglip", {"tune": "head", "image_size": 16}, ["image", "text"]),
        ("siglip", {"tune": "head", "image_size": 32}, ["text"]),  # its own
        ("clip", {"tune": "full", "freeze": "text"}, ["image"]),  # the logits' scale trains too
        *(("clip", {"tune": tune, "blend": 0}, []) for tune in ("head", "lora", "lora+head", "full")),
    ],
)
def test_it_goes_by_the_weights_and_the_preprocessing(trainer, models, family, settings, changed):
    result = trainer(family, **settings).train()
    assert_changed(models[family], result.model_folder, *changed)
    assert result.to_json()["towers_changed"] == record_of(result.model_folder)["towers_changed"]
    assert (OFFER in str(result)) == (len(changed) == 2)


def test_a_blend_that_noisy_scores_chose(trainer, models):
    run = trainer("clip", tune="head", blend="auto", learning_rate=0.3, insecure_seed=0)
    result = run.train()
    assert_changed(models["clip"], result.model_folder, *(["image", "text"] if result.privacy["blend"] else []))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"bias": "all", "modules_to_save": ["post_layernorm"]}])
def test_the_users_adapter_on_a_frozen_tower_changes_no_bit(models, rows, tmp_path, options):
    config = DPConfig(output=tmp_path, noise_multiplier=1, steps=1, freeze="image")
    run = DPTrainer(models["clip"], config, rows, peft_config=LoraConfig(target_modules=["q_proj"], **options))
    assert_changed(models["clip"], run.train().model_folder, "text")


def test_an_adapter_that_does_not_start_at_zero(models, rows, tmp_path):
    config = DPConfig(output=tmp_path, noise_multiplier=1, steps=1, freeze="image")
    for start in (False, "pissa"):
        adapter = LoraConfig(target_modules=["q_proj"], init_lora_weights=start)
        with pytest.raises(UserError, match="changes the image tower"):
            DPTrainer(models["clip"], config, rows, peft_config=adapter)
    adapter = LoraConfig(target_modules=r"text_model.*q_proj", init_lora_weights="pissa")
    assert DPTrainer(models["clip"], config, rows, peft_config=adapter)
    given = get_peft_model(
        tiny.load(models["clip"]).model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    assert_changed(models["clip"], DPTrainer(given, config, rows).train().model_folder, "image", "text")


def test_a_checkpoint_says_it_at_its_own_blend(stop, models, done, cli, tmp_path):
    run, base = stop(2, family="clip", tune="head"), ["--model", models["clip"]]
    printed = done("export", run, *base, "--output", tmp_path / "whole")
    assert printed["towers_changed"] == {"image": True, "text": True} and verify(tmp_path / "whole")
    assert_changed(models["clip"], tmp_path / "whole", "image", "text")
    assert VALID.format("text") in cli("export", run, *base, "--blend", 0, "--output", tmp_path / "none")[1]
    assert_changed(models["clip"], tmp_path / "none")


def test_a_continued_model_is_compared_with_the_first_base_too(models, rows, tmp_path):
    def train(base, name, freeze):
        return train_on(base, rows, tmp_path / name, tune="head", freeze=freeze).train().model_folder

    first = train(models["clip"], "first", "image")
    kept, swapped = train(first, "kept", "image"), train(first, "swapped", "text")
    assert SINCE_FIRST not in record_of(first) and verify(kept) and verify(swapped)
    assert record_of(kept)[SINCE_FIRST] == {"image": False, "text": True} and differing(models["clip"], kept) == {
        "text"
    }
    assert f"first run: the image tower is unchanged, so {VALID.format('image')}" in card_of(kept)
    assert_changed(first, swapped, "image")
    assert record_of(swapped)[SINCE_FIRST] == {"image": True, "text": True}

    altered = tiny.load(first).model
    altered.visual_projection.weight.data += 0.01
    stated = record_of(train(altered, "altered", "image"))
    assert (stated["towers_changed"]["image"], stated[SINCE_FIRST]["image"]) == (False, True)


def test_an_older_ancestor_leaves_it_open(rows, tmp_path):
    older = Path(__file__).parents[1] / "format_2/finished/model"
    assert "towers_changed" not in json.loads((older / "privacy.json").read_bytes())
    folder = train_on(older, rows, tmp_path / "run", freeze="image", disjoint_units=True).train().model_folder
    assert verify(folder).record[SINCE_FIRST] == {"image": None, "text": True}
    assert "an earlier run did not record whether the image tower changed" in card_of(folder)


@pytest.mark.parametrize(("size", "changed"), [(None, []), (48, ["image"])])
def test_prototypes_change_only_the_preprocessing(vision_models, rows, tmp_path, size, changed):
    config = PrototypeConfig(output=tmp_path, variant="mean", labels=list(tiny.COLOURS), epsilon=1, image_size=size)
    result = build_prototypes(vision_models["resnet"], config, rows)
    assert_changed(vision_models["resnet"], result.model_folder, *changed)
    assert result.privacy["towers_changed"] == {"image": bool(changed)}


def test_a_model_of_images_alone_has_one_tower(vision_models, rows, tmp_path):
    result = train_on(vision_models["vit"], rows, tmp_path / "run").train()
    assert_changed(vision_models["vit"], result.model_folder, "image")
    assert "text tower" not in card_of(result.model_folder) and OFFER not in str(result)
