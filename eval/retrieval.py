"""Recall at 1, 5 and 10, from captions to images and back. Takes the flags of `dpclip eval`."""

from functools import partial

from dpclip.cli import run_script, score
from dpclip.config import EvalConfig

if __name__ == "__main__":
    run_script(partial(score, "retrieval"), EvalConfig, __doc__)
