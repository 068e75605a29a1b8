"""Holding the fast path to the plain loop."""

import math
from functools import partial

import torch
from tiny import flat
from torch.nn.functional import cross_entropy

from dpclip.gradients import fast_path, reference
from dpclip.privacy.plan import clip_weights


def assert_same_as_reference(engine, terms, micro_batch, tolerance=2e-4):
    """`micro_batch` may be a tuple, since the reference is the slow part."""
    objective, names = engine.objective, {parameter: name for name, parameter in engine.tuning.trained.items()}
    alone = [reference.clipped_sum(objective, [term], partial(clip_weights, clip_norm=math.inf)) for term in terms]
    norms = torch.cat([own.norms for own in alone])
    clip_rule = partial(clip_weights, clip_norm=float(norms[norms > 0].mean()))  # clips some terms, not all
    weights = clip_rule(norms).tolist()
    sums = [
        sum(weight * own.sums[i] for weight, own in zip(weights, alone, strict=True))
        for i in range(len(objective.parameters))
    ]
    scale = flat(sums).norm()
    assert scale > 0
    for size in micro_batch if isinstance(micro_batch, tuple) else [micro_batch]:
        objective.prefetch(terms, size)
        result = fast_path.clipped_sum(objective, terms, clip_rule, size)
        torch.testing.assert_close(result.norms, norms, rtol=tolerance, atol=1e-6)
        torch.testing.assert_close(result.loss, sum(own.loss for own in alone), rtol=tolerance, atol=1e-6)
        assert result.dropped_rows == sum(own.dropped_rows for own in alone)
        for parameter, got, want in zip(objective.parameters, result.sums, sums, strict=True):
            assert got.dtype == torch.float32
            assert (got - want).norm() <= tolerance * (want.norm() + scale / 100), names.get(parameter)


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
