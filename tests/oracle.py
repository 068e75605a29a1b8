"""Holding the fast path to the plain loop."""

import math
from functools import partial

import torch
from tiny import flat
from torch.nn.functional import cross_entropy

from dpclip.gradients import fast_path, reference
from dpclip.privacy.plan import clip_weights


def assert_same_as_reference(engine, terms, micro_batch, tolerance=2e-4):
    norms = reference.clipped_sum(engine.objective, terms, partial(clip_weights, clip_norm=math.inf)).norms
    clip_rule = partial(clip_weights, clip_norm=float(norms[norms > 0].mean()))  # clips some terms, not all
    expected = reference.clipped_sum(engine.objective, terms, clip_rule)
    engine.objective.prefetch(terms, micro_batch)
    result = fast_path.clipped_sum(engine.objective, terms, clip_rule, micro_batch)
    scale = flat(expected.sums).norm()
    assert scale > 0
    torch.testing.assert_close(result.norms, expected.norms, rtol=tolerance, atol=1e-6)
    torch.testing.assert_close(result.loss, expected.loss, rtol=tolerance, atol=1e-6)
    assert result.dropped_rows == expected.dropped_rows
    names = {parameter: name for name, parameter in engine.tuning.trained.items()}
    for name, got, want in zip(map(names.get, engine.objective.parameters), result.sums, expected.sums, strict=True):
        assert got.dtype == torch.float32
        assert (got - want).norm() <= tolerance * (want.norm() + scale / 100), name


def logit_loss(cosines, temperature, spread_out):
    own, logits = torch.arange(len(cosines)), cosines / temperature
    both = cross_entropy(logits, own, reduction="sum") + cross_entropy(logits.T, own, reduction="sum")
    return both / 2 + spread_out * cosines[own[:, None] != own].square().sum() / (len(cosines) - 1)


def logit_sum(engine, batch, clip_rule, micro_batch=8):
    return engine.objective.clipped_sum([batch], clip_rule, micro_batch, engine.world, lambda share: None)


def brute_force_logit_sum(engine, batch):
    """From all n² gradients. Also a clip that about half reach, the norms of the pairs' own, and the loss."""
    images, texts, *_ = engine.objective.encode(batch, None)
    cosines, parameters = images[:, 0] @ texts.T, engine.objective.parameters
    gradients = torch.stack([flat(torch.autograd.grad(s, parameters, retain_graph=True)) for s in cosines.flatten()])
    loss = logit_loss(cosines, engine.config.temperature or 1.0, engine.config.spread_out)
    norms = gradients.norm(dim=1)
    clipped = gradients * (norms.median() / norms).clamp(max=1)[:, None]
    total = flat(torch.autograd.grad(loss, cosines)) @ clipped
    return total, partial(clip_weights, clip_norm=float(norms.median())), norms.view_as(cosines).diagonal(), loss.item()
