"""An export where it is served: other libraries, other accounts, a search index, and logs."""

import json
import os
import shutil
import stat
import sys

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from pyarrow import parquet as pq
from releases import card_of, record_of, refusal, train_on
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoProcessor, pipeline

from dpclip.models.loading import load_encoder
from dpclip.utils import progress

TEXTS = ["red", "A Green Square"]


@pytest.mark.parametrize(("family", "tune"), [("clip", "lora"), ("siglip", "lora+head"), ("naflex", "head")])
@torch.no_grad()
def test_every_library_gives_the_embeddings_of_training(trainer, models, tmp_path, monkeypatch, family, tune):
    # The pipeline pads any SigLIP to 64 tokens.
    monkeypatch.setitem(models, family, tiny.save_model(family, tmp_path / "base", max_position_embeddings=64))
    with torch.enable_grad():
        folder = trainer(family, tune=tune, learning_rate=0.05).train().model_folder
    images, encoder = [tiny.picture(0), tiny.picture(1)], load_encoder(folder)
    expected = torch.cat(
        [encoder.embed("image", encoder.image_inputs(images)), encoder.embed("text", encoder.text_inputs(TEXTS))]
    )
    lowered = [text.lower() for text in TEXTS]
    inputs = AutoProcessor.from_pretrained(folder)(
        images=images, text=lowered, padding="max_length", return_tensors="pt"
    )
    base = AutoModel.from_pretrained(models[family])
    outputs = {"base": [base(**inputs)], "transformers": [AutoModel.from_pretrained(folder)(**inputs)]}
    outputs |= {"peft": [PeftModel.from_pretrained(base, folder / "adapter")(**inputs)], "pipeline": []}
    classify = pipeline("zero-shot-image-classification", model=str(folder), device="cpu")
    classify.model.register_forward_hook(lambda _, __, output: outputs["pipeline"].append(output))
    classify(images, candidate_labels=lowered, hypothesis_template="{}")
    found = {name: torch.cat([*(x.image_embeds for x in own), own[0].text_embeds]) for name, own in outputs.items()}
    served = SentenceTransformer(str(folder), device="cpu")
    found["sentence-transformers"] = torch.cat(
        [served.encode(side, convert_to_tensor=True) for side in (images, TEXTS)]
    )
    least = {name: float(torch.cosine_similarity(own, expected).min()) for name, own in found.items()}
    assert least.pop("base") < 0.99 and min(least.values()) > 0.99999, least


def logits(model, rows):
    encoder = load_encoder(model)
    with torch.no_grad():
        return encoder.model(
            **encoder.image_inputs(rows[:]["image"]), **encoder.text_inputs(rows[:]["caption"])
        ).logits_per_image


@pytest.fixture
def clustered(models, tmp_path, monkeypatch):
    """Gives SigLIP what a pretrained one has: a large part that all of a tower's embeddings share."""
    folder = shutil.copytree(models["siglip"], tmp_path / "clustered")
    model, random = AutoModel.from_pretrained(models["siglip"]), torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        if "norm" in name and name.endswith("bias"):
            tensor.data += 8 * torch.randn(tensor.shape, generator=random)
    model.save_pretrained(folder)
    monkeypatch.setitem(models, "siglip", folder)


def assert_refitted(base, folder, data, source, gain=3):
    """The logits' mean and spread are `gain` times as near to the base model's as they would be without."""
    fit, before, after = record_of(folder)["calibration"], logits(base, data), logits(folder, data)
    unfitted = (after - fit["bias"]) / fit["scale"] * fit["scale_before"] + fit["bias_before"]
    moved = [abs(own.mean() - before.mean()) + abs(own.std() - before.std()) for own in (after, unfitted)]
    assert fit["source"] == source and moved[0] < moved[1] / gain and f"to {fit['bias']:.2f}" in card_of(folder)


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        ({"method": "anchored", "tune": "lora+head", "last_layers": 2}, "the bank of negatives"),
        ({"method": "anchored", "blend": 0.5}, "the bank of negatives"),
        ({"eval_public": True}, "public data"),
    ],
)
def test_unrelated_pairs_keep_their_probabilities(trainer, cli, models, rows, tmp_path, settings, source):
    held_out, settings = tiny.dataset(32, start=100), settings | {"noise_multiplier": 1e-4, "steps": 6}
    run = trainer(held_out=held_out, learning_rate=0.02, output=tmp_path / "run", **settings)
    result, data = run.train(), held_out if "eval_public" in settings else rows
    assert_refitted(models["siglip"], result.model_folder, data, source)
    assert run.model.logit_bias.item() == pytest.approx(result.privacy["calibration"]["bias"])
    export = ["export", tmp_path / "run", "--model", models["siglip"], "--output"]
    assert cli(*export, tmp_path / "again")[0] == cli(*export, tmp_path / "blend", "--blend", 0.4)[0] == 0
    assert torch.equal(logits(tmp_path / "again", data), logits(result.model_folder, data))
    assert_refitted(models["siglip"], tmp_path / "blend", data, source, gain=1)


@pytest.mark.parametrize(
    "settings",
    [
        *({"tune": tune} for tune in ("lora", "head", "lora+head")),
        {"tune": "full", "temperature": 0.1},
        *({"method": method} for method in ("batch", "logit", "anchored")),
    ],
    ids=str,
)
@pytest.mark.usefixtures("clustered")
def test_a_run_with_no_public_data_and_no_clear_sketch_is_refitted(trainer, cli, models, rows, tmp_path, settings):
    run, base = tmp_path / "run", models["siglip"]
    folder = trainer(output=run, learning_rate=0.06, insecure_seed=0, **settings).train().model_folder
    assert_refitted(base, folder, rows, "made-up inputs", gain=1)
    for share in (0, 0.5):
        assert cli("export", run, "--model", base, "--blend", share, "--output", tmp_path / str(share))[0] == 0
    assert_is_base(tmp_path / "0", base)
    assert_refitted(base, tmp_path / "0.5", rows, "made-up inputs", gain=1)


def assert_is_base(folder, base):
    found, expected = (load_file(own / "model.safetensors") for own in (folder, base))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert "calibration" not in record_of(folder)


@pytest.mark.parametrize(
    "settings", [{"eval_public": True}, {"method": "anchored", "noise_multiplier": 1e-4}, {"tune": "full"}], ids=str
)
def test_a_blend_of_0_is_the_base_model(trainer, cli, models, tmp_path, settings):
    settings, base = settings | {"held_out": tiny.dataset(9, start=100), "learning_rate": 0.03}, models["siglip"]
    assert_is_base(trainer(blend=0, **settings).train().model_folder, base)
    trainer(output=tmp_path / "run", **settings).train()
    assert cli("export", tmp_path / "run", "--model", base, "--blend", 0, "--output", tmp_path / "0")[0] == 0
    assert_is_base(tmp_path / "0", base)


@pytest.mark.parametrize("tune", ["head", "lora+head"])
def test_made_up_pairs_that_move_each_their_own_way_bring_no_refit(trainer, tune):
    """They say nothing of the data then, and in these two runs a refit would do harm."""
    assert "calibration" not in trainer(tune=tune, learning_rate=0.03, insecure_seed=0).train().privacy


def test_a_trained_scale_is_exported_as_it_is(trainer, models):
    result = trainer(tune="full", learning_rate=0.03, held_out=tiny.dataset(9, start=100), eval_public=True).train()
    base, tuned = (load_file(own / "model.safetensors") for own in (models["siglip"], result.model_folder))
    trained = load_file(result.model_folder.parent / "private/checkpoint.safetensors")
    scale = trained["weight/logit_scale"]
    assert tuned["logit_scale"] == scale != base["logit_scale"] and tuned["logit_bias"] == base["logit_bias"]
    assert "calibration" not in result.privacy


@pytest.mark.usefixtures("clustered")
def test_the_refit_reads_no_private_data(trainer):
    runs = [trainer(held_out=tiny.dataset(9, start), method="anchored", insecure_seed=0) for start in (100, 200)]
    fits = [run.train().privacy["calibration"] for run in runs]
    assert fits[0] == fits[1]


@pytest.mark.usefixtures("clustered")
def test_the_checkpoint_of_an_unfinished_run_is_refitted(stop, cli, models, tmp_path):
    run = stop(2, method="anchored", insecure_seed=0)
    assert cli("export", run, "--model", models["siglip"], "--output", tmp_path / "early")[0] == 0
    assert record_of(tmp_path / "early")["calibration"]["source"] == "made-up inputs"


@pytest.mark.parametrize(
    "settings", [{"loss": "sigmoid"}, {"eval_public": True, "optimizer": "sgd", "schedule": "constant"}]
)
@pytest.mark.usefixtures("clustered")
def test_no_refit_comes_under_the_sigmoid_loss_or_plain_sgd(trainer, models, settings):
    result = trainer(held_out=tiny.dataset(9, start=100), **settings).train()
    base, tuned = (AutoModel.from_pretrained(name) for name in (models["siglip"], result.model_folder))
    assert "calibration" not in result.privacy and torch.equal(base.logit_bias, tuned.logit_bias)
    assert "sigmoid probabilities, so refit" in card_of(result.model_folder)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_the_export_follows_the_umask_and_private_stays_closed(trainer, umask, mode):
    earlier = os.umask(umask)
    try:
        folder = trainer().train().model_folder
    finally:
        os.umask(earlier)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (folder.parent, folder, *folder.rglob("*"))}
    assert modes == {(False, mode), (True, 0o777 & ~umask)}
    assert stat.S_IMODE((folder.parent / "private").stat().st_mode) == 0o700


def test_the_card_names_each_event_and_leads_with_disjoint_units(trainer, tmp_path):
    settings = {"method": "anchored", "tune": "lora+head", "blend": "auto", "private_scores": True}
    settings |= {"held_out": tiny.dataset(9, start=100)}
    folder = trainer(**settings).train().model_folder
    names = [
        line.split("**")[1] for line in card_of(folder).splitlines() if "noise multiplier" in line and "**" in line
    ]
    sketch = [f"Sketch of the {x} embeddings ({y})" for x in ("image", "text") for y in ("mean", "second moment")]
    scores = ["Count of the units to score", "Scores that chose the blend", "Published scores"]
    assert names == [*sketch, "Training steps"] * 2 + scores and "--disjoint-units" not in card_of(folder)
    child = train_on(folder, tiny.dataset(32, start=200), tmp_path / "child", disjoint_units=True).train()
    assert "--disjoint-units" in card_of(child.model_folder).split("---\n\n")[1].partition("\n")[0]


def test_a_log_file_gets_a_line_now_and_then(capsys, monkeypatch):
    clock = iter(range(0, 10**6))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock) / 10)
    assert not sys.stderr.isatty()
    for count, most in ((50, 0), (1000, 8)):
        for _ in progress.bar(range(count), "Encoding", leave=False):
            next(clock)
        err = capsys.readouterr().err
        assert "\r" not in err and "\x1b" not in err and bool(most) <= err.count("Encoding: ") <= most


@pytest.fixture
def index(cli, models, parquet, tmp_path):
    def embed(*flags):
        path = tmp_path / "index.parquet"
        status, out, err = cli("embed", "--model", models["siglip"], "--data", parquet, "--output", path, *flags)
        assert status == 0 and "Embeddings of private data are private" in out, err
        return path

    return embed


def test_an_image_or_a_text_finds_itself(cli, index, rows, tmp_path):
    path = index()
    stored = pq.read_table(path)
    vectors = np.stack(stored["embedding"].to_numpy())
    assert vectors.dtype == np.float32 and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert stored["caption"].to_pylist() == list(rows["caption"]) and stat.S_IMODE(path.stat().st_mode) == 0o600
    rows[7]["image"].save(tmp_path / "query.png")
    found = json.loads(cli("search", path, "--image", tmp_path / "query.png", "--top-k", 3, "--json")[1])["results"]
    assert [own["id"] for own in found] == np.argsort(-vectors @ vectors[7])[:3].tolist() and found[0]["row"] == 7
    path.unlink()
    status, out, _ = cli("search", index("--side", "text"), "--text", rows[3]["caption"], "--top-k", 1)
    assert status == 0 and rows[3]["caption"] in out and "1.0000" in out


def test_mistakes_in_embedding_and_searching(cli, index, models, parquet, tmp_path):
    path, source = index(), ["embed", "--model", models["clip"], "--data", parquet, "--output"]
    (tmp_path / "cut.parquet").write_bytes(path.read_bytes()[:-100])
    for arguments, message in (
        ([*source, path], "nothing is overwritten"),
        ([*source, path / "below.parquet"], "Cannot write"),
        (["search", path], "--text or --image"),
        (["search", path, "--text", "a", "--model", models["clip"]], "not the model that wrote"),
        (["search", path, "--image", path], "Cannot read --image"),
        (["search", parquet / "train.parquet", "--text", "a"], "dpclip embed"),
        (["search", tmp_path / "cut.parquet", "--text", "a"], "dpclip embed"),
    ):
        assert message in refusal(cli(*arguments))
