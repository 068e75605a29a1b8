"""Each term's gradient, clipped and summed. `dpclip.privacy` chooses the terms and the clip, and adds the noise.

A *row* is one pair with its views. A *term* is a list of rows whose gradient is clipped as a whole, such as a group or
a unit. A step's sensitivity rests on three promises of every `clipped_sum` here:

1. A term's gradient depends on its own rows alone, whichever terms share its pass or its process.
2. It enters the sum times `clip_rule(norm)`, where the norm is over all parameters together, and is not understated.
3. A row or a term that is not finite is left out, and changes no other.

Read in this order:

- `objective.py`: what a loss must promise for that to hold.
- `reference.py`: the sum by plain autograd, one term at a time. It defines the right answer.
- `fast_path.py`: the same sum, with many terms in one pass. `taps.py` hooks the model's layers, which record each
  term's gradient on the tape of `tape.py`, in one of the forms of `forms.py`. `linear.py` does so for linear layers
  that run as one product.
- `parallel.py`: the fast path over several processes. This is what a step calls.
- `bank_cosines.py` for `--method anchored`, and `pairwise.py` for `--method logit`.

This package imports neither transformers nor the rest of dpclip.
"""
