"""Does bf16 on this device pass the dry run's check of rounding, at a real model's size? gpu.sh runs this."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from workloads import SHAPES, Workload

from dpclip import DPConfig
from dpclip.training.dry_run import dry_run_step
from dpclip.training.engine import Engine
from dpclip.utils.launch import start_accelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="siglip-b16", help=f"a Hub id, a folder, or one of: {', '.join(SHAPES)}")
    parser.add_argument("--image-size", type=int, help="(default: the model's own)")
    options = parser.parse_args()
    workload = Workload(options.model, 256)
    settings = partial(DPConfig, noise_multiplier=1.0, batch_size=256, precision="bf16", image_size=options.image_size)
    for method, tune in (("gcl", "lora"), ("gcl", "full"), ("anchored", "lora+head")):
        config = settings(method=method, tune=tune)
        with TemporaryDirectory() as cache:
            engine = Engine(
                workload.encoder(config), workload.records(config), config, start_accelerator(), Path(cache)
            )
            dry_run_step(engine, config)
        print(f"{method}, {tune}: {'bf16 holds' if engine.bf16 else 'falls back to fp32'}")


if __name__ == "__main__":
    main()
