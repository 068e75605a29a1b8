"""Everything that the guarantee rests on, besides `dpclip.gradients`.

Start with `mechanism.py`. This package imports neither transformers nor the rest of dpclip, and nothing
outside it draws noise or states a sensitivity or an ε.
"""
