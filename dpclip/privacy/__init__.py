"""Everything that the guarantee rests on, besides `dpclip.gradients`.

A unit is an image with all of its captions, or all rows that share a key. Every guarantee here compares two data sets
that differ by adding or removing one unit. A sensitivity is the most that this can move a value before its noise.

Start with `mechanism.py`. This package imports neither transformers nor the rest of dpclip, and nothing
outside it draws noise or states a sensitivity or an ε.
"""
