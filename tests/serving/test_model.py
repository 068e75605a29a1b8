"""The Python interface, against transformers' plain pass and against the commands."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from PIL import ExifTags, Image
from pyarrow import parquet as pq
from releases import refusal

from dpclip import UserError
from dpclip.models.loading import load_encoder
from dpclip.serving import EmbedConfig, Index, Model, build_index
from dpclip.serving import model as model_module

TEXTS = ["", *(f"{'Red green ' * (n % 7)}thing {n}" for n in range(20))]


@torch.no_grad()
def plainly(folder, side, items):
    encoder = load_encoder(folder, any_kind=True)
    inputs = encoder.text_inputs if side == "text" else encoder.image_inputs
    return torch.nn.functional.normalize(torch.cat([encoder.embed(side, inputs([one])) for one in items])).numpy()


@pytest.fixture(autouse=True)
def short_cuts_for_few_texts(monkeypatch):
    monkeypatch.setitem(model_module._FEW, "text", 8)


def test_every_family_embeds_as_its_plain_pass_does(models, vision_models, monkeypatch):
    monkeypatch.setattr(model_module, "_IMAGES_DECODED_AT_ONCE", 5)
    monkeypatch.setattr(model_module, "_TEXTS_SORTED_AT_ONCE", 15)
    images = [tiny.picture(n).resize((30 + 3 * n, 50)) for n in range(11)]
    for family, folder in (models | vision_models).items():
        model = Model(folder, micro_batch_size=2, long_text="cut")
        for side in model.encoder.sides:
            embed, items = (model.embed_texts, TEXTS) if side == "text" else (model.embed_images, images)
            expected = plainly(folder, side, items)
            assert np.allclose(embed(items), expected, atol=1e-5), (family, side)
            assert np.allclose(embed(items[1]), expected[1], atol=1e-5) and embed([]).shape == (0, expected.shape[1])


def test_an_image_is_the_same_as_a_path_as_bytes_and_opened(models, tmp_path):
    exif, picture = Image.Exif(), tiny.picture(3).resize((40, 60))
    exif[ExifTags.Base.Orientation] = 6
    picture.save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 16).save(tmp_path / "deep.png")
    picture.putalpha(100)
    picture.save(tmp_path / "clear.png")
    model = Model(models["clip"])
    for path in tmp_path.iterdir():
        with Image.open(path) as opened:
            first, *others = model.embed_images([path, str(path), path.read_bytes(), opened])
        assert np.allclose(others, first, atol=1e-6), path


def test_python_gives_the_results_of_the_commands(cli, models, parquet, rows, tmp_path):
    model, path = Model(models["siglip"]), tmp_path / "index"
    build_index(EmbedConfig(model=models["siglip"], data=parquet, output=path))
    assert np.allclose(model.embed_images(rows["image"]), pq.read_table(path)["embedding"].to_pylist(), atol=1e-6)
    index, texts = Index(path, model), ["red", "green " * 200]
    (tmp_path / "queries.txt").write_text("\n".join(texts))
    each = json.loads(cli("search", path, "--queries", tmp_path / "queries.txt", "--json")[1])["queries"]
    assert [(own["id"], own["text"].strip()) for own in each] == [("1", texts[0]), ("2", texts[1].strip())]
    for text, own in zip(texts, each, strict=True):
        expected = [row | {"score": pytest.approx(row["score"], abs=1e-5)} for row in index.search(text)]
        assert json.loads(cli("search", path, "--text", text, "--json")[1])["results"] == expected == own["results"]
    assert cli("search", path, "--queries", tmp_path / "queries.txt")[1].count("cosine") == 2
    (tmp_path / "queries.csv").write_text("query\n" + "\n".join(texts))
    assert json.loads(cli("search", path, "--queries", tmp_path / "queries.csv", "--json")[1])["queries"] == each
    assert len(index.search("red", top_k=10**6)) == len(rows)


def test_threads_share_a_model(models):
    model = Model(models["clip"])
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda n: model.embed_texts(TEXTS[n:])[0], range(20)))
    assert np.allclose(found, model.embed_texts(TEXTS[:20]), atol=1e-5)


@pytest.mark.parametrize(("side", "other"), [("image", "text"), ("text", "image")])
def test_an_index_stays_valid_while_its_own_tower_does(cli, trainer, models, parquet, tmp_path, side, other):
    path = tmp_path / "index"
    build_index(EmbedConfig(model=models["clip"], data=parquet, output=path, side=side))
    same, changed = (
        trainer("clip", freeze=frozen, output=tmp_path / frozen).train().model_folder for frozen in (side, other)
    )
    assert f"another {side} tower" in refusal(cli("search", path, "--text", "red", "--model", changed))
    query = {"text": "red"} if side == "image" else {"image": tiny.picture(0)}
    tuned = Index(path, same).search(**query)
    assert tuned != Index(path).search(**query)
    assert build_index(EmbedConfig(model=same, data=parquet, output=path, append=True)).embedded == 0
    assert Index(path).search(**query) == tuned


def test_mistakes_in_python(models, vision_models, parquet, tmp_path):
    build_index(EmbedConfig(model=models["clip"], data=parquet, output=(path := tmp_path / "index")))
    index, other = Index(path), shutil.copytree(models["clip"], tmp_path / "other")
    index.model.encoder.image_processor.do_normalize = False
    index.model.encoder.processor.save_pretrained(other)
    for call, message in (
        (lambda: Index(path, other), "or preprocessing"),
        (lambda: index.search(), "one query"),
        (lambda: index.search("red", top_k=0), "at least 1"),
        (lambda: index.search_texts("red"), "list of texts"),
        (lambda: index.search_vectors([[1.0]]), "finite numbers"),
        (lambda: index.model.embed_texts(["red", None]), "None is no text"),
        (lambda: index.model.embed_images([tmp_path / "gone.png"]), "gone.png"),
        (lambda: index.model.embed_images([b"text"]), "not in a known image format"),
        (lambda: index.model.embed_images([3]), "int is no image"),
        (lambda: Model(vision_models["vit"]).embed_texts("red"), "no text tower"),
    ):
        with pytest.raises(UserError, match=message):
            call()
