"""`dpclip prototypes --variant probe`: its sensitivity, its noise and its release."""

import json
import math

import numpy as np
import pytest
import test_prototypes
import tiny
import torch
from datasets import concatenate_datasets
from releases import card_of, refusal
from test_prototypes import CLASSES, snippet_of
from torch.nn import functional

from dpclip import PrototypeConfig
from dpclip.privacy import prototypes
from dpclip.privacy.prototypes import Examples, MeanPlan, ProbePlan, probe_inputs, release
from dpclip.privacy.randomness import RandomStream
from dpclip.prototypes.classifier import Probe
from dpclip.prototypes.sources import read_sources
from dpclip.release.verify import verify

build, command, labels = test_prototypes.build, test_prototypes.command, test_prototypes.labels  # fixtures
WIDTH, LABELS = 6, 5
either_loss = pytest.mark.parametrize("multi_label", [False, True])


def made_up(rows, multi_label, seed):
    """Embeddings, owners and targets."""
    random = torch.Generator().manual_seed(seed)
    chances = torch.rand(rows, LABELS, generator=random)
    targets = chances < 0.6 if multi_label else chances == chances.max(1, keepdim=True).values
    return torch.randn(rows, WIDTH, generator=random), torch.randint(8, [rows], generator=random).tolist(), targets


class Replay:
    """Notes each sum and its std, and lets through the releases of `earlier` if there is one."""

    def __init__(self, earlier=None):
        self.sums, self.stds, self.releases, self._earlier = [], [], [], earlier
        self._random = RandomStream("test", 0)

    def add_gaussian_(self, tensor, std):
        self.sums.append(tensor.clone())
        self.stds.append(std)
        self._random.add_gaussian_(tensor, std)
        if self._earlier:
            tensor.copy_(self._earlier.releases[len(self.releases)])
        self.releases.append(tensor.clone())


@either_loss
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rows", [1, 30])
def test_one_unit_moves_every_sum_by_at_most_1_and_nothing_else(multi_label, seed, rows):
    embeddings, owners, targets = made_up(40, multi_label, seed)
    start = 20 * torch.randn(LABELS, WIDTH, generator=torch.Generator().manual_seed(seed))
    own = 1e6 * embeddings[:1].expand(rows, -1)  # all pull one way, to every label or to the least likely one
    labels = ((torch.arange(LABELS) == (start @ own[0]).argmin()) | multi_label).expand(rows, -1)
    plan, without = ProbePlan(9, 1e-5, 1.0, start, multi_label), Replay()
    first = plan.draw(Examples.of_rows(embeddings, owners, targets), without)
    beside = Examples.of_rows(torch.cat([own, embeddings]), [99] * rows + owners, torch.cat([labels, targets]))
    second = plan.draw(beside, replayed := Replay(without))
    moves = [float((a - b).norm()) for a, b in zip(without.sums, replayed.sums, strict=True)]
    assert max(moves) <= 1 + 1e-9 and min(moves[:2]) > 0.999 and max(moves[2:]) > 0.01
    assert all(map(torch.equal, first, second)), "given the releases, the result reads no private value"
    assert replayed.stds == [event.noise_multiplier for event in plan.events for _ in range(event.steps)]


@either_loss
def test_the_closed_form_is_the_sum_of_autograds_clipped_gradients(multi_label, monkeypatch):
    monkeypatch.setattr(prototypes, "_LOGITS_AT_ONCE", 7 * LABELS)
    embeddings, owners, targets = made_up(20, multi_label, 0)
    embeddings[3, 0] = torch.nan
    examples, offsets = Examples.of_rows(embeddings, owners, targets), torch.linspace(-2, 1, LABELS).double()
    inputs = probe_inputs(examples.vectors, examples.vectors.mean(0))
    weights = (3 * inputs[:LABELS]).requires_grad_()
    expected, owners = torch.zeros_like(weights), owners[:3] + owners[4:]
    for row, target, owner in zip(inputs, examples.targets.double(), owners, strict=True):
        logits = weights @ row + offsets
        loss = functional.binary_cross_entropy_with_logits if multi_label else functional.cross_entropy
        [gradient] = torch.autograd.grad(loss(logits, target, reduction="sum"), weights)
        expected += gradient / gradient.norm().clamp(min=prototypes._CLIP) / owners.count(owner)
    plan = ProbePlan(8, 1e-5, 1.0, weights[:, 1:], multi_label)
    assert torch.allclose(plan.clipped_sum(examples, inputs, weights.detach(), offsets), expected)


@pytest.mark.parametrize(("units", "epsilon"), [(50, 8), (5000, 1)])
def test_all_releases_together_are_charged_as_one_gaussian(units, epsilon, tmp_path):
    plan = ProbePlan.create(units, None, epsilon, None, torch.zeros(LABELS, WIDTH))
    together = sum(event.steps / event.noise_multiplier**2 for event in plan.events) ** -0.5
    assert together == pytest.approx(MeanPlan.create(units, None, epsilon).noise_multiplier, rel=0.01)
    nobody = Examples.of_rows(torch.zeros(0, WIDTH), [], torch.zeros(0, LABELS, dtype=torch.bool))
    drawn, statement = release(plan, nobody, tmp_path / "ledger.json")
    assert 0.98 * epsilon < statement["epsilon"] <= epsilon and drawn.by_class.isfinite().all() and drawn.by_class.all()


def test_the_noisy_class_sizes_rescue_a_rare_class():
    random, labels = torch.Generator().manual_seed(0), torch.tensor([0] * 3000 + [1] * 150)

    def embeddings(labels):
        return torch.eye(WIDTH)[labels] + 0.7 * torch.randn(len(labels), WIDTH, generator=random) + 2

    examples = Examples.of_rows(embeddings(labels), range(len(labels)), functional.one_hot(labels).bool())
    drawn = ProbePlan(len(labels), 1e-5, 2.0, torch.zeros(2, WIDTH)).draw(examples, RandomStream("test", 0))
    recalls = [(Probe.of(drawn).predict(embeddings(torch.full([500], k))) == k).double().mean() for k in (0, 1)]
    assert min(recalls) > 0.7


def with_findings(rows):
    """Red things have two findings, and yellow ones none."""
    return rows.add_column("found", [["warm|dark", "dark", "cold", "No Finding"][colour] for colour in rows["colour"]])


def test_an_image_has_the_labels_of_all_its_rows(rows, caplog):
    cells = ["warm", "No Finding", "", "dark|cold"]
    data = concatenate_datasets([rows.select(range(3)), rows.select([0])]).add_column("found", cells)
    settings = {
        "variant": "probe",
        "multi_label": True,
        "label_column": "found",
        "labels": ["warm", "dark", "cold", "x"],
    }
    sources = read_sources(PrototypeConfig(epsilon=1, **settings), data, None, None, None)
    assert sources.units == 3 and sources.private.rows == [0, 1] and "blank label" in caplog.text
    assert sources.private.targets.int().tolist() == [[1, 1, 1, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("family", ["siglip", "dinov2"])
def test_the_cards_code_gives_each_image_its_labels(build, rows, capsys, caplog, family):
    settings = {"variant": "probe", "multi_label": True, "label_column": "found", "labels": ["warm", "dark", "cold"]}
    result = build(family, with_findings(rows), with_findings(tiny.dataset(8, start=100)), eval_public=True, **settings)
    assert result.metrics == {"mean_average_precision": 1, "mean_auroc": 1} and "'No Finding'" in caplog.text
    classify = snippet_of(*[result.model_folder] * 2)
    capsys.readouterr()
    for seed in range(100, 104):
        classify(tiny.picture(seed))
    assert capsys.readouterr().out.splitlines() == ["['warm', 'dark']", "['dark']", "['cold']", "[]"]
    assert "mean_auroc" in card_of(result.model_folder) and "rarest" not in str(result)


def test_a_release_verifies_and_an_account_pays_for_all_of_it(command, cli, tmp_path):
    account = tmp_path / "account"
    assert cli("account", "open", account, "--epsilon", 8, "--delta", 1e-5)[0] == 0
    status, out, err = command("--variant", "probe", "--account", account, "--share", 0.75, "--json")
    assert status == 0, err
    result, folder = json.loads(out), tmp_path / "run/model"
    assert verify(folder).recomputed_epsilon == 8 and result["variant"] == "probe"
    assert [event["kind"] for event in result["events"]] == ["gaussian", "gaussian", "poisson_gaussian"]
    assert all(name in card_of(folder) for name in ("Centre of all", "Size of each class", "Training steps"))
    classify = snippet_of(folder, folder)
    right = [int(classify(tiny.picture(seed))["scores"].argmax()) == seed % len(CLASSES) for seed in range(100, 112)]
    assert result["metrics"]["accuracy"] == pytest.approx(np.mean(right))
    assert math.isclose(json.loads(cli("account", "show", account, "--json")[1])["used"], 0.75, abs_tol=0.01)
    assert "account" in refusal(
        command("--variant", "probe", "--account", account, "--share", 0.5, "--output", tmp_path / "2")
    )


def test_the_probe_is_the_default(command, tmp_path):
    status, out, err = command("--epsilon", 1, "--json")
    assert status == 0, err
    assert json.loads(out)["variant"] == PrototypeConfig(epsilon=1).variant == "probe"
    assert {path.stem for path in (tmp_path / "run/model").glob("*.safetensors")} == {"model", "probe"}


def test_several_labels_are_for_the_probe_alone(command):
    assert "is for --variant probe" in refusal(command("--epsilon", 1, "--variant", "mean", "--multi-label"))
