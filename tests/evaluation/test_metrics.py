"""The chunked metrics against the full matrix, and `dpclip eval` against plain transformers."""

import json
import tempfile

import evaluate
import numpy as np
import pytest
import tiny
import torch
from datasets import Dataset
from sklearn.metrics import balanced_accuracy_score
from torch.nn.functional import normalize
from transformers import AutoModel, AutoProcessor

from dpclip.evaluation import RetrievalRecall, ZeroShotAccuracy, ranking


def recalls(texts, images, owners):
    scores, positive = normalize(texts) @ normalize(images).T, owners[:, None] == torch.arange(len(images))
    found = {}
    for side, (table, hits) in {"image": (scores, positive), "text": (scores.T, positive.T)}.items():
        ranked = hits.gather(1, table.argsort(dim=1, descending=True, stable=True))
        found |= {f"{side}_retrieval_recall@{k}": ranked[:, :k].any(1).float().mean().item() for k in (1, 5, 10)}
        found[f"{side}_retrieval_mrr"] = (1 / (ranked.int().argmax(1) + 1)).mean().item()
    return found


def embeddings(count, tied):
    return torch.eye(4)[torch.randint(4, (count,))] if tied else torch.randn(count, 4)


@pytest.mark.parametrize("seed", range(10))
def test_retrieval_equals_the_full_matrix_ties_included(monkeypatch, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(ranking, "_TILE_ON_A_CPU", 7)
    count = int(torch.randint(2, 40, ()))
    owners = torch.cat([torch.arange(count), torch.randint(count, (2 * count,))])[torch.randperm(3 * count)]
    texts, images = embeddings(len(owners), seed % 2), embeddings(count, seed % 2)
    found = RetrievalRecall().compute(predictions=texts, references=owners, images=images)
    assert found == pytest.approx(recalls(texts, images, owners))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(6))
def test_zero_shot_equals_the_full_matrix(monkeypatch, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(ranking, "_TILE_ON_A_CPU", 4)
    images, classes, labels = embeddings(60, seed % 2), embeddings(9, seed % 2), torch.randint(7, (60,))
    metric = ZeroShotAccuracy()
    for part in torch.arange(60).split(25):
        metric.add_batch(predictions=images[part], references=labels[part])
    ranked = (normalize(images) @ normalize(classes).T).argsort(dim=1, descending=True, stable=True)
    assert metric.compute(classes=classes) == pytest.approx(
        {
            "acc1": (ranked[:, 0] == labels).float().mean().item(),
            "acc5": (ranked[:, :5] == labels[:, None]).any(1).float().mean().item(),
            "mean_per_class_recall": balanced_accuracy_score(labels, ranked[:, 0]),
        }
    )


@pytest.mark.parametrize(("value", "recall"), [(1.0, 1 / 20), (np.nan, 0)])
def test_a_broken_model_does_not_score_well(value, recall):
    same = np.full((20, 1), value)
    found = RetrievalRecall().compute(predictions=same, references=np.arange(20), images=same)
    assert found["image_retrieval_recall@1"] == found["text_retrieval_recall@1"] == recall


def test_metrics_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    metric = ZeroShotAccuracy()
    metric.add_batch(predictions=np.eye(2), references=[0, 1])
    assert isinstance(metric, evaluate.Metric) and not any(tmp_path.iterdir())
    assert metric.compute(classes=np.eye(2)) == {"acc1": 1, "acc5": None, "mean_per_class_recall": 1}


@torch.no_grad()
def plain_embeddings(folder, images, texts):
    processor = AutoProcessor.from_pretrained(folder)
    padding = {"padding": "max_length", "max_length": 24, "padding_side": "right", "truncation": True}
    output = AutoModel.from_pretrained(folder)(**processor(images=images, text=texts, return_tensors="pt", **padding))
    return output.image_embeds, output.text_embeds


@pytest.mark.parametrize("family", ["clip", "naflex"])
def test_eval_retrieval_groups_captions_by_image_and_skips_unreadable_ones(cli, models, tmp_path, family):
    rows = tiny.coco_rows(range(14))
    broken = {"image": {"bytes": b"broken", "path": None}, "filename": "", "cocoid": 99, "caption": "lost"}
    Dataset.from_list([broken, *rows.data.to_pylist()]).to_parquet(tmp_path / "rows.parquet")
    status, out, err = cli(
        "eval", "retrieval", "--model", models[family], "--data", tmp_path / "rows.parquet", "--json"
    )
    images, texts = plain_embeddings(models[family], [tiny.picture(i) for i in range(14)], rows[:]["caption"])
    assert status == 0 and "leave out 1 unreadable" in err
    assert json.loads(out).keys() >= {"dataset", "model", "task", "metrics"}
    assert json.loads(out)["metrics"] == pytest.approx(recalls(texts, images, torch.arange(14).repeat_interleave(3)))


def test_eval_zeroshot_averages_each_class_over_its_templates(cli, models, tmp_path):
    names, templates = list("abcdefg"), ["{}", "one {} there", "{} {} {}"]
    truth = np.random.default_rng(0).permutation(np.arange(70) % 7)
    tiny.dataset(70).select_columns("image").add_column("label", [names[i] for i in truth]).to_parquet(
        tmp_path / "x.pq"
    )
    (tmp_path / "templates").write_text("\n".join(templates))
    arguments = ["--model", models["siglip"], "--data", tmp_path / "x.pq", "--templates", tmp_path / "templates"]
    prompts = [template.replace("{}", name) for name in names for template in templates]
    images, texts = plain_embeddings(models["siglip"], [tiny.picture(i) for i in range(70)], prompts)
    ranked = (images @ normalize(texts.view(7, 3, -1).mean(1)).T).argsort(descending=True).numpy()
    for limit in (70, 30):
        found = json.loads(cli("eval", "zeroshot", *arguments, "--eval-limit", limit, "--json")[1])["metrics"]
        hits = (ranked == truth[:, None])[:limit]
        assert (found["acc1"], found["acc5"]) == pytest.approx((hits[:, 0].mean(), hits[:, :5].any(1).mean()))
