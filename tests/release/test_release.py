"""What a run writes: a model that plain libraries load, and nothing private outside `private/`."""

import hashlib
import json
import os
import re
from pathlib import Path

import pytest
import tiny
import torch
from accelerate.tracking import GeneralTracker
from datasets import ClassLabel
from huggingface_hub import ModelCard
from peft import PeftModel
from releases import card_of, files_in
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import normalize
from transformers import AutoModel, AutoProcessor

from dpclip import DPConfig, DPTrainer, UserError
from dpclip.config.file import read_settings
from dpclip.gradients.tape import Tape
from dpclip.privacy.accounting import compose
from dpclip.privacy.events import PoissonGaussian
from dpclip.runs import job


@torch.no_grad()
def assert_plain_libraries_agree(run, base_folder, rows, monkeypatch):
    """The export, and the adapter on the base model, give the embeddings that training ended with."""
    engine, export, trained = run._engine, job.export, []
    pairs = tiny.terms_of(engine, [3])[0]

    def embed_then_export(*arguments, **options):
        with torch.no_grad():
            images, texts = engine.objective.pairs.embed(pairs, Tape())
        trained.extend([normalize(images[:, 0]).cpu(), normalize(texts).cpu()])
        return export(*arguments, **options)

    monkeypatch.setattr(job, "export", embed_then_export)
    with torch.enable_grad():
        folder = run.train().model_folder
    captions = [text.lower() if engine.tuning.encoder.family.lower_case else text for text in rows[:3]["caption"]]
    processor = AutoProcessor.from_pretrained(folder)
    inputs = processor(images=rows[:3]["image"], text=captions, padding="max_length", return_tensors="pt")

    def embed(model, **options):
        output = model(**inputs, **options)
        return [output.image_embeds, output.text_embeds]

    torch.testing.assert_close(embed(AutoModel.from_pretrained(folder)), trained, rtol=0, atol=2e-5)
    base = AutoModel.from_pretrained(base_folder)
    resized = {"interpolate_pos_encoding": True} if run.args.image_size and "spatial_shapes" not in inputs else {}
    if resized and base.config.model_type in ("align", "vision-text-dual-encoder"):  # they have no such option
        base, resized = tiny.load(base, AutoProcessor.from_pretrained(base_folder), run.args.image_size).model, {}
    assert (embed(base, **resized)[1] - trained[1]).abs().max() > 1e-3
    assert (folder / "adapter").exists() == (run.args.tune != "full")
    if run.args.tune != "full":
        adapted = PeftModel.from_pretrained(base, folder / "adapter", torch_device="cpu")
        torch.testing.assert_close(embed(adapted, **resized), trained, rtol=0, atol=2e-5)
    return inputs


@pytest.mark.parametrize(
    ("family", "tune", "image_size"),
    [
        *((family, "head", None) for family in tiny.FAMILIES),
        *((family, "lora+head", 48) for family in tiny.FAMILIES),
        ("clip", "lora", None),
        ("siglip", "head", 48),
        ("siglip", "full", 48),
        ("align", "full", None),
    ],
)
def test_plain_libraries_and_the_cards_snippet_load_the_export(
    trainer, models, rows, monkeypatch, family, tune, image_size
):
    run = trainer(family, tune=tune, image_size=image_size, learning_rate=0.02)
    pixels = assert_plain_libraries_agree(run, models[family], rows, monkeypatch)["pixel_values"]
    if image_size:
        assert pixels.shape[1:] == ((9, 768) if family == "naflex" else (3, 48, 48))
    monkeypatch.chdir(f"{run.args.output}/model")
    [snippet] = re.findall(r"```python\n(.*?)```", card_of(Path()), re.DOTALL)
    printed = []
    exec(snippet, {"print": printed.append})
    assert printed[0].shape == (1, 2) and printed[0].sum().item() == pytest.approx(1)


def test_the_real_siglip(download, rows, tmp_path, monkeypatch):
    name = download("google/siglip-base-patch16-224")
    settings = {"image_size": 48, "micro_batch_size": 4, "batch_size": 4, "steps": 1, "learning_rate": 0.01}
    settings |= {"method": "gcl", "precision": "fp32", "declared_units": 32, "loss": "sigmoid"}
    run = DPTrainer(name, DPConfig(output=tmp_path, noise_multiplier=1, **settings), rows)
    assert_plain_libraries_agree(run, name, rows, monkeypatch)
    assert ModelCard.load(tmp_path / "model/README.md").data.base_model == name


def test_privacy_json_states_what_was_done(trainer):
    result = trainer(noise_multiplier=None, epsilon=3, steps=4, batch_size=8, clip_norm=0.25).train()
    files = files_in(result.model_folder)
    stated = json.loads(files.pop("privacy.json"))
    [event] = stated["events"]
    expected = {"format_version": 3, "private": True, "delta": 1e-5, "unit": "image", "units": 32, "method": "gcl"}
    assert stated.items() >= (expected | {"clip_norm": 0.25, "sensitivity": 0.5, "groups": 2}).items()
    assert (event["kind"], event["sampling_rate"], event["steps"]) == ("poisson_gaussian", 0.25, 4)
    assert 2.98 < stated["epsilon"] == compose([PoissonGaussian(0.25, event["noise_multiplier"], 4)], 1e-5).epsilon <= 3
    assert stated["files"] == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert f"ε = {stated['epsilon']}, δ = 1e-05" in files["README.md"].decode()
    assert json.loads((result.model_folder.parent / "private/ledger.json").read_text())["events"] == [event]


@pytest.mark.parametrize("settings", [{"method": "nonprivate"}, {"noise_multiplier": 0}, {"insecure_seed": 0}])
def test_a_run_with_no_guarantee_says_so(trainer, settings):
    folder = trainer(**settings).train().model_folder
    stated = json.loads((folder / "privacy.json").read_text())
    assert (stated["private"], stated["epsilon"]) == (False, None)
    assert ModelCard.load(folder / "README.md").text.strip().startswith("**This model has NO privacy guarantee")


@pytest.mark.parametrize("family", ["clip", "siglip2"])
@pytest.mark.parametrize("tune", ["lora", "head"])
def test_only_the_weights_depend_on_the_private_data(trainer, models, tmp_path, family, tune):
    """Same N and settings; other images, captions, counts of units and rows, and held-out scores."""
    settings = {"tune": tune, "loss": "sigmoid" if family == "siglip2" else "infonce"}  # a refit follows the weights
    first = trainer(family, tiny.dataset(12), tiny.dataset(5, 50), **settings).train()
    second = trainer(
        family, tiny.coco_rows(range(100, 113)), tiny.coco_rows(range(7)), declared_units=12, **settings
    ).train()
    files, others = files_in(first.model_folder), files_in(second.model_folder)
    differing = {name for name in files | others if files[name] != others[name]}
    assert differing == {"model.safetensors", "adapter/adapter_model.safetensors", "privacy.json"}
    assert first.privacy == second.privacy
    for name, data in files.items():
        assert os.fsencode(models[family].parent) not in data and os.fsencode(tmp_path) not in data, name
    assert (b"Lower-case" in files["README.md"]) == (family == "siglip2")


def test_the_private_folder(trainer):
    run = trainer(report_to=["tensorboard"], steps=3, templates=["a {}"])
    root = run.train().model_folder.parent
    assert {path.name for path in root.iterdir()} == {"model", "private"}
    private = root / "private"
    assert private.stat().st_mode & 0o777 == 0o700
    assert {p.name for p in private.iterdir()} - {"lock"} == {
        "checkpoint.safetensors",
        "config.yaml",
        "fingerprints.json",
        "ledger.json",
        "report.html",
        "result.json",
        "steps.jsonl",
        "tensorboard",
        "units.npz",
    }
    assert DPConfig(**read_settings(private / "config.yaml", DPConfig)) == run.args
    losses = [json.loads(line)["loss"] for line in (private / "steps.jsonl").read_text().splitlines()]
    board = EventAccumulator(str(private / "tensorboard")).Reload()
    assert len(losses) == 3 and [event.value for event in board.Scalars("loss")] == pytest.approx(losses)


class Recorder(GeneralTracker):
    name, requires_logging_directory, tracker = "recorder", False, None

    def __init__(self, model_folder):
        super().__init__()
        self.model_folder, self.writes = model_folder, []

    def start(self):
        assert self.model_folder.exists(), "started before the last step"

    def log(self, values, step=None):
        self.writes.append(values)


@pytest.mark.parametrize("public", [False, True])
def test_scores_leave_the_run_only_if_declared_public(trainer, tmp_path, public):
    recorder = Recorder(tmp_path / "run/model")
    result = trainer(
        held_out=tiny.dataset(6, 50),
        eval_public=public,
        output=tmp_path / "run",
        trackers=[recorder],
        license="Apache-2.0",
    ).train()
    [written] = recorder.writes
    settings = {"epsilon", "delta", "units", "groups", "clip_norm", "sensitivity", "sampling_rate", "noise_multiplier"}
    assert {name for name in written if "/" not in name} == settings | {"steps", "pairs_per_unit"}
    assert any("/" in name for name in written) == public
    assert ("retrieval_recall" in (result.model_folder / "README.md").read_text()) == public
    assert "retrieval_recall@1" in str(result) and "acc1" in str(result)
    data = ModelCard(card_of(result.model_folder)).data
    indexed = {each.metric_type: each.metric_value for each in data.eval_results or ()}
    assert indexed == pytest.approx({name: x for name, x in result.tuned.items() if public and x is not None}, abs=1e-4)
    assert data.license == "apache-2.0"


def test_training_data_cannot_be_declared_public(trainer, rows):
    with pytest.raises(UserError, match="1 of its rows have an image of the private data: row 0"):
        trainer(held_out=rows.select([3]), eval_public=True)
    coco = tiny.coco_rows(range(12))
    with pytest.raises(UserError, match="rows have an image of the private data: row 0"):
        trainer(train=coco, held_out=coco.remove_columns("cocoid"), eval_public=True)


def test_published_scores_ignore_classes_that_only_the_private_data_has(trainer):
    def base_scores(private_classes):
        public, classes = tiny.dataset(20, 50), ClassLabel(names=[*private_classes, *tiny.COLOURS])
        labels = [colour + len(private_classes) for colour in public["colour"]]
        public = public.remove_columns("colour").add_column("colour", labels, feature=classes)
        return trainer(held_out=public, eval_public=True, steps=1).train().base

    assert base_scores([]) == base_scores(["rare disease", "another"])


def test_a_copy_of_a_large_table_stays_private_and_goes_with_the_run(trainer, parquet, monkeypatch):
    monkeypatch.setattr("dpclip.data.readers.storage.MEMORY_LIMIT", 0)
    run = trainer(train=parquet)
    copies = list(run._folder.private.rglob("*.arrow"))
    assert [copy.parent.stat().st_mode & 0o777 for copy in copies] == [0o700] * 2
    run.train()
    assert not list(run._folder.root.rglob("*.arrow"))
