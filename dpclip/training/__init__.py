"""A training run. `trainer.py` reads from its start to its end, and `engine.py` has the one loop.

A term is what gets clipped: a group, or a single unit. `Engine.step` calls these:

1. `mechanism.draw` (privacy/mechanism.py) charges the ledger, samples the units, and makes terms of them.
2. `units.draw` (data/units.py) draws each unit's images and captions.
3. `objective.clipped_sum` (methods/base/contrastive.py) runs the model's own forward pass, and gives each term's loss.
4. `fast_path.clipped_sum` (gradients/fast_path.py) runs one backward pass for many terms, in which hooks, the taps,
   record each term's gradient. It clips and sums them.
5. `mechanism.release_` adds the noise, and divides by a public constant.
6. `optimizer.step` sees that release and nothing else.

Under selective release, the first four repeat until the mechanism accepts a batch. `moments` has one step, which solves
its closed form.

gradients/reference.py computes the same sum by plain autograd. The tests hold the fast path to it, and each run first
compares the two on the user's own model. A tensor with no tap takes a slow, correct path.

With several processes, the main one draws the step, and whole terms are dealt out. It then receives the sums, adds the
noise once, updates, and broadcasts the weights. So no random key leaves that process.
"""
