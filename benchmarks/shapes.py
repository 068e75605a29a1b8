"""The tokens that a step of CLIP computes in passes of a fixed shape, against passes cut to their contents."""

import argparse
import tempfile
from pathlib import Path

from workloads import Workload

from dpclip import DPConfig
from dpclip.data.units import Pair
from dpclip.gradients import fast_path
from dpclip.training.engine import Engine
from dpclip.utils.devices import start_accelerator
from dpclip.utils.tables import table


def tokens(engine: Engine, terms: list[list[Pair]], *, fixed_shapes: bool) -> tuple[int, int]:
    """Of the text tower, and of the image tower."""
    engine.compute_in(bf16=fixed_shapes, fixed_shapes=fixed_shapes)
    encoder, text, rows = engine.tuning.encoder, 0, 0
    for pairs in fast_path.passes(terms, engine.pairs_a_pass, engine.objective):
        text += encoder.text_inputs([pair.caption for pair in pairs], to_bucket=fixed_shapes)["input_ids"].numel()
        rows += len(pairs)
    return text, rows * encoder.model.vision_model.embeddings.num_positions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captions", metavar="SOURCE", required=True)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1024, 8192])
    parser.add_argument("--micro-batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    workload, rows = Workload("clip-b32", 2 * max(options.batch_sizes), captions=options.captions), []
    for size in options.batch_sizes:
        settings = {"batch_size": size, "steps": options.steps, "micro_batch_size": options.micro_batch_size}
        config = DPConfig(method="gcl", noise_multiplier=1, precision="fp32", insecure_seed=0, **settings)
        engine = Engine(workload.encoder(config), workload.records(config), config, start_accelerator())
        with tempfile.TemporaryDirectory() as folder:
            mechanism = engine.method.mechanism(Path(folder, "ledger.json"), 0)
            draws = [mechanism.draw() for _ in range(options.steps)]
        steps = [[[pair for unit in term for pair in engine.units.draw_pairs(unit)] for term in draw] for draw in draws]
        free, fixed = (
            [sum(tower) for tower in zip(*(tokens(engine, terms, fixed_shapes=shape) for terms in steps), strict=True)]
            for shape in (False, True)
        )
        ratios = [fixed[0] / free[0], fixed[1] / free[1], sum(fixed) / sum(free)]
        rows.append([f"{size:,}", *(f"{ratio:.2f}" for ratio in ratios)])
    print(table(["batch", "text tokens", "image tokens", "all tokens"], rows))


if __name__ == "__main__":
    main()
