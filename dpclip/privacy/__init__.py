"""Everything that the guarantee rests on, besides `dpclip.gradients`, which computes the clipped sum.

Every guarantee here compares two data sets that differ by adding or removing one *unit*: an image with all of its
captions, or all rows that share a key. A *term* is what gets clipped: one unit's gradient, or one group's. A
*sensitivity* is the most that one unit can move a value in L2 norm, and a *noise multiplier* σ is always the noise's
standard deviation ÷ that sensitivity. An *event* describes one release to the accountant.

How one step's ε arises, in the order in which to read:

1. `count.py` publishes N, a noisy number of units, at a cost of ε_c. The sampling rate is q = batch size / N.
2. `plan.py` fixes q, σ, the clipping norm C and the sensitivity: C if a term is one unit, and 2C if it is a group.
3. `mechanism.py` runs the step. It writes the event `PoissonGaussian(q, σ)` (`events.py`) to disk (`ledger.py`), and
   only then samples each unit with probability q (`randomness.py`). `dpclip.gradients` computes each term's gradient
   from its own units alone, and sums them under the mechanism's weights, min(1, C / norm). The mechanism adds noise of
   standard deviation σ × sensitivity to each coordinate, and divides by a public constant.
4. `accounting.py` composes the ledger's events into one ε at δ, and ε_c is added. C has cancelled, so ε depends only
   on q, σ, the steps and δ. One step at q = 0.01, σ = 1 and δ = 1e-5 has ε = 0.205, and 1,000 steps have 1.834.

The other mechanisms are `sketch.py` (anchored negatives), `moments.py`, `selective.py`, `prototypes.py` and
`scores.py`. Across runs, `composition.py` adds up a model's ancestors, and `account.py` caps all jobs on a data set
(`entries.py`), or on each of its units (`roster.py`). `tradeoff.py` bounds membership tests, and turns an attack's
success into a lower bound on ε. `advantage.py` finds the budget that keeps such tests within a risk, and `merging.py`
shortens the events of many runs.

This package imports neither transformers nor the rest of dpclip, and nothing outside it draws noise or states a
sensitivity or an ε.
"""
