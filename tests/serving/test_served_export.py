"""An export where it is served: other libraries, other accounts, and logs."""

import os
import stat
import sys

import pytest
import tiny
import torch
from peft import PeftModel
from releases import card_of, train_on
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
