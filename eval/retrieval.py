"""Recall and MRR by captions, or nDCG@10, MRR and mAP by judged queries. Takes the flags of `dpclip eval`."""

from functools import partial

from dpclip.cli import run_script, score
from dpclip.config import EvalConfig

if __name__ == "__main__":
    run_script(partial(score, "retrieval"), EvalConfig, __doc__)
