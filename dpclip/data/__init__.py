"""From what the user names to the pairs of a step, one way:

`sources` picks one of the `readers`, which gives a `table`. Its `columns` make `rows` (keys and `images`), and
`records` add their captions and `labels`. `splits` holds some out, and `units` groups the rest by their `keys`.
"""
