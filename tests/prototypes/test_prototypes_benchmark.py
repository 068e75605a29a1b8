"""The baseline that the prototypes are measured against."""

import importlib
from pathlib import Path

import torch
from torch.nn import functional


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
