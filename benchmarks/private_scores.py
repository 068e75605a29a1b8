"""How far private recall@1 is from the exact one, over many draws of its noise. Run it on public data."""

import argparse
import math
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from dpclip.config import DPConfig, EvalConfig
from dpclip.encoding.embedder import Embedder
from dpclip.evaluation.held_out import HeldOut
from dpclip.evaluation.private import ScoredUnits
from dpclip.evaluation.tasks import EvalSet
from dpclip.models.loading import load_encoder
from dpclip.models.tuning import Tuning
from dpclip.privacy.ledger import Ledger
from dpclip.privacy.plan import plan_scores
from dpclip.privacy.randomness import RandomStream
from dpclip.privacy.scores import DIRECTIONS, MEAN_RECALL, release_scores
from dpclip.utils.processes import World
from dpclip.utils.tables import percent, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--draws", type=int, default=200)
    given, random = parser.parse_args(), RandomStream("scores")
    records = HeldOut.of(EvalConfig(data=given.data)).records
    tuning = Tuning(load_encoder(given.model, image_size=given.image_size))
    event = plan_scores(("count", "scores"), given.epsilon, 1e-5)["scores"]  # as `dpclip eval` pays
    with tempfile.TemporaryDirectory() as scratch:
        embedder = Embedder(tuning, World(torch.device("cpu")), None, DPConfig(cache_dir=scratch))
        data, units = EvalSet(records, ["retrieval"]), ScoredUnits(records, ["retrieval"])
        exact = {name: value or 0.0 for name, value in data.score(data.embed(embedder)).items()}
        exact[MEAN_RECALL] = fmean(exact[name] for name in DIRECTIONS)
        sample = units.draw(["retrieval"], len(units), None, random)
        tasks = sample.tasks([sample.embed(embedder)])
        ledgers = (Ledger(Path(scratch, f"ledger-{draw}.json")) for draw in range(given.draws))
        draws = [release_scores(tasks, sample.galleries, event, ledger, random)[0] for ledger in ledgers]
    rows = []
    for name in (MEAN_RECALL, *DIRECTIONS):
        errors = [draw[name].value - exact[name] for draw in draws]
        covered = fmean(low <= exact[name] <= high for low, high in (draw[name].interval for draw in draws))
        figures = exact[name], fmean(errors), math.sqrt(fmean(error**2 for error in errors)), covered
        rows.append([name, *map(percent, figures)])
    print(table(["score (%)", "exact", "bias", "root mean square error", "coverage"], rows))


if __name__ == "__main__":
    main()
