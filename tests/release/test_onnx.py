"""`export --format onnx`. A conversion takes seconds, so the tests share two."""

import getpass
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import releases
import tiny
import torch
from onnxruntime import InferenceSession
from PIL import ExifTags, Image
from releases import card_of, files_in, forge, record_of, refusal, rewrite, train_on

import dpclip
from dpclip.cli import main
from dpclip.data.images import load
from dpclip.release.onnx import graphs, tokens
from dpclip.utils.errors import UserError

release = releases.release  # a fixture
TEXTS = ["A Red Thing, 10/12 <new>!", "", "blue " * 40, "x"]
ONNX = ("--format", "onnx", "--output")


@pytest.fixture(scope="module")
def exports(models, rows, tmp_path_factory):
    """CLIP from its checkpoint. SigLIP 2 from its release, at another image size, and as if it were over 2 GB."""
    root = tmp_path_factory.mktemp("onnx")
    base = tiny.save_model("clip", root / "base", eos_token_id=2)
    train_on(base, rows, root / "clip-run", learning_rate=0.05).train()
    train_on(models["siglip2"], rows, root / "siglip2-run", learning_rate=0.05, image_size=16).train()
    assert main(["export", str(root / "clip-run"), "--model", str(base), *ONNX, str(root / "clip")]) == 0
    (root / f".siglip2.{'0' * 32}").mkdir()  # as a kill leaves it
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "_MOST_BYTES_INSIDE", 0)
        assert main(["export", str(root / "siglip2-run"), *ONNX, str(root / "siglip2")]) == 0
    return root


def snippet_of(folder, monkeypatch):
    """Runs the card's code where neither torch nor transformers can be imported."""
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        for name in ("torch", "transformers", "dpclip"):
            patch.setitem(sys.modules, name, None)
        exec(card_of(folder).rpartition("```python")[2].partition("```")[0], names := {})
    return names


@torch.no_grad()
def directions(encoder, side, items):
    inputs = encoder.text_inputs(items) if side == "text" else encoder.image_inputs(items)
    return torch.nn.functional.normalize(encoder.embed(side, inputs)).numpy()


@pytest.mark.parametrize("family", ["clip", "siglip2"])
def test_the_cards_code_gives_the_tuned_embeddings(exports, family, monkeypatch):
    names, encoder = snippet_of(exports / family, monkeypatch), tiny.load(exports / f"{family}-run/model")
    images = [tiny.picture(seed) for seed in range(5)]
    images[0].putalpha(100)
    images[1].getexif()[ExifTags.Base.Orientation] = 6
    images[2] = Image.fromarray(np.asarray(images[2])[..., 0].astype(np.uint16) * 16)
    upright = [load(tiny.png(image)) for image in images]
    upright[1] = images[1].rotate(-90, expand=True)
    for some in (slice(None), slice(-1, None)):
        assert np.allclose(names["embed_texts"](TEXTS[some]), directions(encoder, "text", TEXTS[some]), atol=1e-4)
        assert np.allclose(names["embed_images"](images[some]), directions(encoder, "image", upright[some]), atol=1e-4)


def test_a_long_text_that_lost_its_end_token_is_pooled_as_in_training(exports):
    encoder = tiny.load(exports / "clip")
    cut = encoder.processor.tokenizer([TEXTS[2]], return_tensors="np")["input_ids"][:, :24]
    [found] = InferenceSession(exports / "clip/onnx/text_model.onnx").run(None, {"input_ids": cut})
    assert np.allclose(found / np.linalg.norm(found), directions(encoder, "text", [TEXTS[2]]), atol=1e-4)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "naflex"])
def test_the_tokenizer_alone_gives_trainings_tokens(models, family):
    encoder = tiny.load(models[family])
    for text, expected in zip(TEXTS, encoder.tokenised(TEXTS)["input_ids"].tolist(), strict=True):
        ids = tokens.standalone(encoder).encode(text).ids
        assert ids + [encoder.processor.tokenizer.pad_token_id] * (len(expected) - len(ids)) == expected


def test_a_masked_text_tower_and_a_model_of_images_alone(models, vision_models, tmp_path):
    encoder = tiny.load(models["vit-bert"])
    tokens.standalone(encoder).save(str(tmp_path / "tokenizer.json"))
    assert graphs.write(encoder, "text", tmp_path).inputs == ["input_ids", "attention_mask"]
    assert graphs.write(tiny.load(vision_models["resnet"]), "image", tmp_path).file == "onnx/model.onnx"


def test_the_layout_is_that_of_transformers_js(exports):
    def names(file):
        session = InferenceSession(exports / file)
        return [value.name for value in (*session.get_inputs(), *session.get_outputs())]

    assert names("clip/onnx/text_model.onnx") == ["input_ids", "text_embeds"]
    assert names("clip/onnx/vision_model.onnx") == ["pixel_values", "image_embeds"]
    assert names("siglip2/onnx/text_model.onnx") == ["input_ids", "pooler_output"]
    assert names("siglip2/onnx/vision_model.onnx") == ["pixel_values", "pooler_output"]
    for family, external in (("clip", {}), ("siglip2", {"text_model.onnx": 1, "vision_model.onnx": 1})):
        config = json.loads((exports / family / "config.json").read_bytes())
        assert config["transformers.js_config"] == {"dtype": "fp32", "use_external_data_format": external}
    assert json.loads((exports / "siglip2/preprocessor_config.json").read_bytes())["size"]["width"] == 16


def test_no_file_says_where_it_was_made(exports):
    places = [str(exports), str(Path(dpclip.__file__).parent), sys.prefix, f"/{getpass.getuser()}/", "site-packages"]
    for family in ("clip", "siglip2"):
        for name, content in files_in(exports / family).items():
            assert not [place for place in places if place.encode() in content], name
            if name.endswith(".onnx"):
                text = str(onnx.load_from_string(content))
                assert "metadata_props" not in text and "doc_string" not in text


@pytest.mark.parametrize("family", ["clip", "siglip2"])
def test_it_is_the_same_release_with_more_files(exports, family, done):
    source, folder = exports / f"{family}-run/model", exports / family
    assert record_of(folder) | {"files": 0} == record_of(source) | {"files": 0}
    assert card_of(folder).startswith(card_of(source))
    assert {*done("verify", folder)["files"], "privacy.json"} == set(files_in(folder))
    assert set(done("push", folder, "--repo", "me/model", "--dry-run")["files"]) == set(files_in(folder))
    review = done("review", folder)
    assert review["verified"] and Path(review["page"]).is_relative_to(exports / f"{family}-run")
    assert not list(exports.glob(".*"))


def test_a_run_goes_on_from_it_with_its_ledger(exports, rows, tmp_path):
    result = train_on(exports / "siglip2", rows, tmp_path / "next").train()
    assert len(result.privacy["runs"]) == 2 and result.epsilon > record_of(exports / "siglip2")["epsilon"]
    assert tiny.load(exports / "siglip2").fingerprints() == tiny.load(exports / "siglip2-run/model").fingerprints()


@pytest.mark.parametrize(
    "name", ["onnx/text_model.onnx", "onnx/vision_model.onnx_data", "onnx/model.onnx", "onnx/model.onnx_data"]
)
def test_a_changed_or_unlisted_graph_fails(exports, name, cli, tmp_path):
    folder = shutil.copytree(exports / "siglip2", tmp_path / "copy")
    with (folder / name).open("ab") as file:
        file.write(b"x")
    assert name in refusal(cli("verify", folder))
    assert name in refusal(cli("push", folder, "--repo", "me/model", "--dry-run"))


@pytest.mark.parametrize("fault", ["weights", "unlisted", "epsilon", "no guarantee"])
def test_an_altered_release_is_not_converted(release, fault, cli, tmp_path):
    if fault == "epsilon":
        forge(release, str(record_of(release)["epsilon"]), "0.123")
    else:
        with (release / ("added_tokens.json" if fault == "unlisted" else "tokenizer.json")).open("a") as file:
            file.write(" ")
    if fault == "no guarantee":
        rewrite(release, private=False)
    assert "fails verification" in refusal(cli("export", release, *ONNX, tmp_path / "out"))
    assert list(tmp_path.iterdir()) == [release]


def test_a_graph_that_differs_from_torch_leaves_nothing(release, cli, tmp_path, monkeypatch):
    def forward(self, pixels):
        assert not list(tmp_path.glob(".*/privacy.json"))  # what a kill would leave now is no release
        return pixels.flatten(1)[:, :16]

    monkeypatch.setattr(graphs._ImageTower, "forward", forward)
    assert "image embeddings differ from torch's" in refusal(cli("export", release, *ONNX, tmp_path / "out"))
    assert list(tmp_path.iterdir()) == [release]


def test_what_cannot_be_converted_is_refused_by_name(exports, release, trainer, cli, tmp_path):
    def refused(source, *flags, output=tmp_path / "out"):
        return refusal(cli("export", source, *ONNX, output, *flags))

    assert "NaFlex" in refused(trainer("naflex").train().model_folder.parent)
    assert "dpclip prototypes" in refused(Path(__file__).parents[1] / "format_1/classifier")
    assert "already" in refused(exports / "clip") and "no dpclip release" in refused(tmp_path / "absent")
    assert "Drop --blend" in refused(release, "--blend", 0.5) and "--output" in refused(release, output=release / "x")
    assert not (tmp_path / "out").exists()
    encoder = tiny.load(release)
    encoder.processor.tokenizer = object()
    with pytest.raises(UserError, match="has no tokenizer"):
        tokens.standalone(encoder)


def test_without_the_extra_the_error_comes_first(cli, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("dpclip.release.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("dpclip.release.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "[onnx]" in refusal(cli("export", tmp_path / "absent", *ONNX, tmp_path / "out"))


def test_the_benchmark_runs(exports, tmp_path, monkeypatch, capsys):
    tiny.picture(0).save(photo := tmp_path / "photo.png")
    (texts := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    monkeypatch.setattr(sys, "argv", ["", str(exports / "clip"), "--photos", str(photo), "--texts", str(texts)])
    runpy.run_path(Path(__file__).parents[2] / "benchmarks/onnx_queries.py", run_name="__main__")
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert min(float(row[3]) for row in rows) > 0.9999
