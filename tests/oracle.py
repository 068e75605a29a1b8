"""Holding the fast path to the plain loop."""

import math
from functools import partial

import torch
from tiny import flat

from dpclip.gradients import packed, reference
from dpclip.privacy.clipping import clip_weights


def assert_same_as_reference(learner, terms, micro_batch, tolerance=2e-4):
    norms = reference.clipped_sum(learner.objective, terms, partial(clip_weights, clip_norm=math.inf)).norms
    weigh = partial(clip_weights, clip_norm=float(norms[norms > 0].mean()))  # clips some terms, not all
    expected = reference.clipped_sum(learner.objective, terms, weigh)
    learner.objective.pairs.expect(packed.passes(terms, micro_batch))
    result = packed.clipped_sum(learner.objective, terms, weigh, micro_batch)
    scale = flat(expected.sums).norm()
    assert scale > 0
    torch.testing.assert_close(result.norms, expected.norms, rtol=tolerance, atol=1e-6)
    torch.testing.assert_close(result.loss, expected.loss, rtol=tolerance, atol=1e-6)
    assert result.dropped_rows == expected.dropped_rows
    for name, got, want in zip(learner.tuning.named_parameters(), result.sums, expected.sums, strict=True):
        assert got.dtype == torch.float32
        assert (got - want).norm() <= tolerance * (want.norm() + scale / 100), name
