"""The probes against their definitions, and `dpclip eval probe`."""

import json

import numpy as np
import pytest
import tiny
import torch
from releases import refusal
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy, normalize, one_hot

from dpclip.data.splits import hold_out
from dpclip.evaluation import probe
from dpclip.evaluation.intervals import Cohort
from dpclip.evaluation.metrics import estimates_of, values_of
from dpclip.evaluation.probe import Examples, ProbeSet, probe_outcomes
from dpclip.evaluation.tasks import Embeddings


def blobs(count, width=12):
    """Five overlapping classes, in strongly correlated features."""
    random = torch.Generator().manual_seed(0)
    centres, labels = torch.randn(5, width, generator=random), torch.arange(count) % 5
    mixing = torch.randn(width, width, generator=random) * torch.logspace(0, -2, width)[:, None]
    return (0.6 * centres[labels] + torch.randn(count, width, generator=random)) @ mixing, labels


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("penalty", [0.1, 100.0])
def test_the_regression_reaches_the_optimum_of_the_penalised_cross_entropy(monkeypatch, penalty, classes):
    monkeypatch.setattr(probe, "_PENALTIES", (penalty,))
    features, labels = blobs(400)
    rows, labels = (features - features.mean(0)).double() / features.std(0, correction=0), labels % classes
    layer = torch.nn.Linear(12, classes).double()
    search = torch.optim.LBFGS(layer.parameters(), max_iter=2000, line_search_fn="strong_wolfe")

    def loss():
        search.zero_grad()
        total = cross_entropy(layer(rows), labels, reduction="sum") + penalty * layer.weight.square().sum() / 2
        total.backward()
        return total.detach()

    search.step(loss)
    chances = probe.linear_probe(features, labels, features)
    torch.testing.assert_close(chances, layer(rows).softmax(1).float(), atol=0.01, rtol=0)


@pytest.mark.parametrize(("count", "neighbours"), [(5, 2), (250, 15), (400, 20), (900, 20)])
def test_the_nearest_by_cosine_vote_by_the_inverse_of_their_distance(count, neighbours):
    features, labels = blobs(count + 50)
    votes = probe.nearest_neighbours(features[:count], labels[:count], features[count:])
    directions = normalize(features.double())
    distances, places = torch.cdist(directions[count:], directions[:count]).topk(neighbours, largest=False)
    expected = (one_hot(labels[places], 5) / distances[..., None]).sum(1)
    torch.testing.assert_close(votes, normalize(expected, p=1).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("count", range(2, 12))
def test_a_probe_fits_whichever_classes_its_set_aside_fifth_takes(count):
    for rare in range(count):
        labels = (torch.arange(count) == rare).long()
        chances = probe.linear_probe(torch.eye(2)[labels], labels, torch.eye(2))
        assert chances[1, 1] > chances[0, 1]


def test_the_largest_class_does_not_outvote_the_others_among_few_images():
    """As with real embeddings, an image is only somewhat nearer to its own class than to the others."""
    labels = torch.tensor([0] * 24 + [1, 2, 3] * 4)
    noise = torch.randn(2, len(labels), 256, generator=torch.Generator().manual_seed(0))
    fitted, queries = torch.eye(256)[labels] + noise / 16
    assert torch.equal(probe.nearest_neighbours(fitted, labels, queries).argmax(1), labels)


def test_the_penalty_is_weak_enough_to_use_faint_directions():
    features, labels = blobs(3000)
    features = torch.cat([1e3 * features, torch.ones(3000, 1)], dim=1)
    found = probe.linear_probe(features[:2000], labels[:2000], features[2000:]).argmax(1)
    free = LogisticRegression(C=1e6, solver="newton-cholesky").fit(features[:2000, :-1].double() / 1e3, labels[:2000])
    best = free.score(features[2000:, :-1].double() / 1e3, labels[2000:])
    assert (found == labels[2000:]).float().mean() > best - 0.03


def test_a_class_that_was_not_fitted_is_missed():
    fitted = Examples(torch.eye(3)[[0, 1] * 10], ["a", "b"] * 10, np.arange(20))
    outcomes = probe_outcomes(fitted, Examples(torch.eye(3)[[0, 0, 1, 2]], ["a", "a", "b", "c"], np.arange(4)))
    scores = values_of(estimates_of(outcomes, Cohort.of_all(np.arange(4))))
    assert scores["acc1"] == scores["knn_acc1"] == 0.75 and scores["acc5"] is None
    assert scores["mean_per_class_recall"] == scores["knn_mean_per_class_recall"] == pytest.approx(2 / 3)


def embeddings_of(images):
    return Embeddings(images, torch.ones(len(images), dtype=torch.bool), torch.zeros(0))


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_a_model_that_has_collapsed_or_diverged_scores_badly(rows, value):
    scores = ProbeSet(tiny.records(rows)).score(embeddings_of(torch.full((len(rows), 3), value)))
    assert scores["acc1"] <= 0.5 and scores["knn_acc1"] <= 0.5


def test_a_unit_is_either_fitted_or_scored(monkeypatch):
    rows = tiny.dataset(120).add_column("person", [f"p{row // 2}" for row in range(120)])
    _, held_out = hold_out(tiny.records(rows, unit_column="person"), 0.25)
    monkeypatch.setattr(probe, "probe_outcomes", lambda *sides: sides)
    sides = ProbeSet(held_out).outcomes(embeddings_of(torch.arange(len(held_out))[:, None]))
    fitted, scored = ({held_out.unit_keys[int(row)] for row in side.features} for side in sides)
    assert fitted and scored and not fitted & scored and fitted | scored == set(held_out.unit_keys)


@pytest.mark.parametrize("family", ["clip", "resnet"])
def test_it_fits_on_train_scores_the_held_out_split_and_says_what_is_private(
    cli, models, vision_models, parquet, family
):
    arguments = ["eval", "probe", "--model", (models | vision_models)[family], "--data", parquet]
    result = json.loads(cli(*arguments, "--json")[1])
    assert (result["task"], result["fitted_on"], result["split"]) == ("probe", "train", "validation")
    assert result["metrics"]["acc1"] > 0.9 and result["metrics"]["knn_acc1"] > 0.9
    assert "not itself private" in result["note"] and result["note"] in cli(*arguments)[1]


def test_labels_match_by_name_across_splits_and_bad_rows_are_left_out(cli, vision_models, tmp_path):
    names = list(tiny.COLOURS)

    def row(seed, label=None):
        return {"image": {"bytes": tiny.png(tiny.picture(seed)), "path": None}, "label": label}

    broken = {"image": {"bytes": b"broken", "path": None}, "label": "red"}
    train = [broken, row(99), *(row(seed, names[seed % 4]) for seed in range(24))]
    test = [broken, row(98), *(row(seed, "yellow") for seed in range(103, 120, 4))]
    for split, rows in {"train": train, "test": test}.items():
        tiny.Dataset.from_list(rows).to_parquet(tmp_path / f"{split}.parquet")
    _, out, err = cli("eval", "probe", "--model", vision_models["vit"], "--data", tmp_path, "--json")
    assert json.loads(out)["metrics"]["acc1"] == 1 and "1 unreadable" in err


def test_what_cannot_be_probed_is_refused(cli, vision_models, rows, tmp_path):
    rows.select_columns("image").to_parquet(tmp_path / "unlabelled.parquet")
    rows.select(range(0, 32, 4)).to_parquet(tmp_path / "red.parquet")
    arguments = ["--model", vision_models["vit"], "--data"]
    assert "--label-column" in refusal(cli("eval", "probe", *arguments, tmp_path / "unlabelled.parquet"))
    assert "two classes" in refusal(cli("eval", "probe", *arguments, tmp_path / "red.parquet"))
    assert "Use a whole model" in refusal(cli("eval", "zeroshot", *arguments, tmp_path / "red.parquet"))
