"""The sum of clipped gradients, one for each term: `packed.py` is the fast path, `reference.py` the oracle.

A *row* is one pair with its views. A *term* is a list of rows whose gradient is clipped as a whole. This
package imports neither transformers nor the rest of dpclip.
"""
