"""Zero-shot accuracy on labelled images. Takes the flags of `dpclip eval`."""

from functools import partial

from dpclip.cli import run_script, score
from dpclip.config import EvalConfig

if __name__ == "__main__":
    run_script(partial(score, "zeroshot"), EvalConfig, __doc__)
