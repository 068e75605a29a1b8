"""The baseline that the prototypes are measured against."""

import importlib
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from dpclip import PrototypeConfig
from dpclip.privacy.prototypes import Examples, Members


def test_the_probes_closed_form_is_the_sum_of_clipped_gradients(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    generator, clip = torch.Generator().manual_seed(0), 0.9
    inputs, labels = functional.normalize(torch.randn(12, 5, generator=generator), dim=1), torch.arange(12) % 3
    weights = torch.randn(3, 5, generator=generator, requires_grad=True)
    losses = functional.cross_entropy(inputs @ weights.T, labels, reduction="none")
    gradients = [torch.autograd.grad(loss, weights, retain_graph=True)[0] for loss in losses]
    assert min(map(torch.norm, gradients)) < clip < max(map(torch.norm, gradients))
    arrays = (tensor.detach().numpy() for tensor in (weights @ inputs.T, torch.eye(3)[:, labels], inputs))
    total = importlib.import_module("private_probe").clipped_sum(*arrays, clip)
    assert torch.allclose(torch.from_numpy(total), sum(each / max(clip, each.norm()) for each in gradients), atol=1e-5)


@pytest.mark.parametrize("variant", ["mean", "probe"])
def test_what_dpclip_releases_is_scored_with_a_noisy_count_that_is_paid_for(monkeypatch, variant):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark, plans = importlib.import_module("prototypes"), []
    images, labels = torch.randn(300, 4, generator=torch.Generator().manual_seed(0)), torch.arange(300) % 3
    members = Members.of_rows(images, range(300), labels.tolist(), 3)
    examples = Examples.of_rows(images, range(300), functional.one_hot(labels).bool())
    task, variant_of = benchmark.Task(300, members, examples, images[:3], None, images, labels), benchmark.variant_of

    def watched(*arguments):
        plans.append((made := variant_of(*arguments)).plan)
        return made

    monkeypatch.setattr(benchmark, "variant_of", watched)
    benchmark.prototype_scores(task, PrototypeConfig(epsilon=1, variant=variant), range(3))
    free = variant_of(PrototypeConfig(epsilon=1, variant=variant, declared_units=300), 300, task.texts, None).plan
    assert {plan.units for plan in plans} != {300}
    assert min(plan.noise_multiplier for plan in plans) > 1.01 * free.noise_multiplier
